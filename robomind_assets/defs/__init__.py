"""Assets, checks, partitions, the resource and automation. The only importer of dagster."""
