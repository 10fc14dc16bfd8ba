"""`robomind lerobot`."""
