"""`robomind inspect`."""
