"""`robomind gc`: removing the files that nothing needs."""
