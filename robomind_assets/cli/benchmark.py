"""`robomind benchmark`."""
