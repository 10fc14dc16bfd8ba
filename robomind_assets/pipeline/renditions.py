"""Resized copies of the colour pictures, derived as columns beside the originals."""

from dataclasses import dataclass
from typing import IO

import numpy as np
import pyarrow as pa

from robomind_assets.execution.context import BuildContext, StoredEpisode
from robomind_assets.lake import columns, paimon
from robomind_assets.lake.columns import Column, size_name
from robomind_assets.media import payloads, pictures
from robomind_assets.media.clips import NO_PICTURE, DamagedPicture
from robomind_assets.media.picture_sequence import PictureSequence
from robomind_assets.model.layout import Array, FittedSize, Layout, digest
from robomind_assets.model.records import RENDITION
from robomind_assets.pipeline.derived.derivation import Derivation, Output, Postponed, Workspace
from robomind_assets.pipeline.derived.stage import Derived, derive
from robomind_assets.settings import DatasetSettings
from robomind_assets.storage import disk


@dataclass(frozen=True)
class Rendition(Derivation):
    size: FittedSize
    quality: int

    def version(self, episode: StoredEpisode) -> str:
        orders = [camera.colour_order for camera in episode.row.streams.cameras]
        return f"{size_name(self.size)} {digest('jpeg@1', self.quality, orders)}"

    def outputs(self, layout: Layout, vectors: bool) -> dict[Column, list[Column]]:
        return {
            column(camera, self.size): [columns.picture(camera), columns.link(camera)]
            for camera in sorted(layout.colour_cameras, key=lambda camera: camera.key)
            for column in (columns.picture, columns.checksum)
        }

    def compute(self, episode: StoredEpisode, workspace: Workspace) -> Output:
        made = {}
        for camera in episode.streams.colour_cameras:
            try:
                resized = PictureSequence(workspace.pictures, workspace.group.clip(episode, camera), self.size)
                spans = _render(resized, self.quality, workspace.spool)
            except DamagedPicture as error:
                # A linked source that is away. The episode is read from its originals until a later build gets to it.
                raise Postponed("Its pictures could not be read.") from error
            made[columns.picture(camera, self.size)] = paimon.descriptors(workspace.spool.name, spans)
            made[columns.checksum(camera, self.size)] = pa.array(spans[:, 2], mask=spans[:, 1] == NO_PICTURE)
        return Output(made)


def renditions_of(settings: DatasetSettings) -> list[Rendition]:
    return [Rendition(RENDITION + size_name(size), size, settings.rendition_quality) for size in settings.renditions]


def make_renditions(build: BuildContext) -> Derived:
    return derive(build, renditions_of(build.dataset_settings))


def _render(resized: PictureSequence, quality: int, spool: IO[bytes]) -> Array:
    """A frame that does not decode is left null. Training reads it from its original, and the error names it there."""
    spans = np.full((len(resized), 3), NO_PICTURE, np.int64)
    for frame, pixels in resized.decodable():
        data = pictures.encode_rendition(pixels, quality)
        spans[frame] = spool.tell(), len(data), payloads.checksum(data)
        with disk.naming_temporary_folder():
            while data:
                data = data[spool.write(data) :]
    return spans
