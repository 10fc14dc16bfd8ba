"""`robomind maintenance`."""
