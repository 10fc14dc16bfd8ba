"""LeRobot datasets."""

from collections.abc import Iterator

from robomind_assets.sources.base import Found, Listing


def find(listing: Listing) -> Iterator[Found]:
    return iter(())
