"""The Dagster code location. ROBOMIND_DATA and ROBOMIND_WAREHOUSE, or robomind.toml, say where things are."""

from robomind_assets.defs.location import defs

__all__ = ["defs"]
