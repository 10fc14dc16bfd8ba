"""What an episode holds, the rows of the tables, and the errors that users see. Nothing here reads or writes a file."""
