"""Reading published releases, through an index that is cached on the reader's machine."""
