"""Writing one release, or part of it, as a warehouse of its own."""
