"""`robomind report`."""
