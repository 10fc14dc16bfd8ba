"""The page about one release of a dataset: plain files that a browser opens with no server and no network."""
