"""The version of a release's statistics, which changes when they would."""

from collections.abc import Sequence

from robomind_assets.layout import digest
from robomind_assets.records import ReleasedEpisode

METHOD = "moments and exact linear quantiles@1"


def version_of_statistics(train: Sequence[ReleasedEpisode]) -> str:
    covered = [(each.digest, each.streams.recipe.version, each.start_frame, each.stop_frame) for each in train]
    return digest(METHOD, covered)
