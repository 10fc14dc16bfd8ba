"""`robomind status`."""
