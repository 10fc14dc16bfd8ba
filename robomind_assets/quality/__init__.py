"""The episode checks, in two steps.

`signals` and `pictures` measure one episode by itself, once. The `*_findings` modules then compare the stored
measurements with the rest of the dataset, and read no frame.
"""
