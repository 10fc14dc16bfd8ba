"""Us beside other readers on the same frames: the one module that imports them, and only if they are installed."""
