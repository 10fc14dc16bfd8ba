"""A Paimon table with a row for each frame: those that pypaimon's importers write, and any other."""

from collections.abc import Iterator
from functools import partial

from robomind_assets.formats import arrays
from robomind_assets.formats.arrays import check, interpret, labeller
from robomind_assets.formats.arrays.listing import settings_of
from robomind_assets.formats.base import Found, Listing, dataset_name
from robomind_assets.formats.tables.episode import open_episode
from robomind_assets.formats.tables.listing import list_episodes

__all__ = ["check", "describe", "find", "interpret", "labeller", "read"]

ROW_NUMBERS = ("index", "task_index")


def find(listing: Listing) -> Iterator[Found]:
    """Only a table's own folder counts: a warehouse also holds tables of episodes and of statistics."""
    if f"{listing.root}/schema/schema-0" in listing.files:
        dataset = listing.dataset or dataset_name(listing.root.rpartition("/")[2])
        snapshots = [file for file in listing.files if file.startswith(f"{listing.root}/snapshot/")]
        yield Found(dataset, partial(list_episodes, listing.root, settings_of(listing, dataset)), watched=snapshots)


describe, read = partial(arrays.describe, open_episode), partial(arrays.read, open_episode)
