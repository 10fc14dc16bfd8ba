"""Reading a release without torch: episodes, filters, columns, statistics and LeRobot's view of them."""
