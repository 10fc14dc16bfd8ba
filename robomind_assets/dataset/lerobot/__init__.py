"""A release as LeRobot numbers and describes it, for its trainer and for exports."""
