"""The episode checks, in two steps.

`signals`, `clock` and `pictures` measure one episode by itself, once. The `*_findings` modules then judge the stored
measurements against the rest of the dataset, and read no frame.
"""
