"""One plain function per asset, and the engines that map their work over episodes.

Each stage takes a `Run`, decides from the tables what is left to do, and does only that.
"""
