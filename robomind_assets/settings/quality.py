"""The `quality` table of a dataset: the thresholds of the episode checks."""

from robomind_assets.settings.base import Section


class Quality(Section):
    decode_all: bool = False
