"""`robomind verify`: reading releases back, to find what is damaged."""
