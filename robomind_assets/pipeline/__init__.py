"""One module per asset, each with a plain function that does its work. Nothing here imports Dagster.

Each stage takes a `BuildContext`, decides from the tables what is left to do, and does only that.
"""
