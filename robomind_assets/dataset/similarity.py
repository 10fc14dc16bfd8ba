"""The episodes of a release whose embeddings are nearest to one episode's."""

import numpy as np
import pyarrow as pa

from robomind_assets.dataset.columns import Columns
from robomind_assets.dataset.options import whole_number
from robomind_assets.lake.read.release import Release
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.records import EMBEDDING

SHOWN = ["episode_index", "episode_key", "task", "instruction", "split", "excluded"]


def most_similar(release: Release, position: int, count: int) -> pa.Table:
    count, offered = whole_number("count", count, 1), Columns(release)
    if EMBEDDING not in offered.signals or not offered.signals[EMBEDDING].derived:
        raise RobomindError(
            f"{release.dataset} {release.name} has no embeddings. In its table of robomind.toml, write "
            'similarity.model = "facebook/dinov2-small", and build again.'
        )
    if not (embedded := offered.supplied(EMBEDDING))[position]:
        key = release.episodes["episode_key"][position]
        raise RobomindError(f"{key} has no embedding: it lacks the camera, or its pictures could not be read.")
    embeddings = release.signal(offered.signals[EMBEDDING])
    others, scores = np.setdiff1d(np.flatnonzero(embedded), [position]), embeddings @ embeddings[position]
    nearest = others[np.argsort(-scores[others], kind="stable")[:count]]
    return release.episodes.select(SHOWN).take(nearest).append_column("similarity", pa.array(scores[nearest]))
