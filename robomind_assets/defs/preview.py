"""One picture of a dataset, to see at a glance that its cameras and colours are right."""

from pathlib import Path

import numpy as np

from robomind_assets.execution.context import BuildContext
from robomind_assets.lake.frames import Frames
from robomind_assets.lake.parquet import DamagedFile
from robomind_assets.lake.read import cache
from robomind_assets.media import pictures
from robomind_assets.media.clips import ClipReader, DamagedPicture
from robomind_assets.model.layout import digest

HEIGHT, WIDEST = 160, 640


def preview(build: BuildContext) -> bytes | None:
    """The first episode's colour cameras side by side at its middle frame, as a JPEG."""
    episode = next(iter(build.stored_episodes()), None)
    if episode is None or not (cameras := episode.streams.colour_cameras):
        return None

    def write(path: Path) -> None:
        (group,) = Frames.open(build.db).groups([episode])
        reader, middle = ClipReader(build.dataset_settings.storage_options), [episode.frame_count // 2]
        sizes = [(HEIGHT, min(WIDEST, max(1, HEIGHT * camera.width // camera.height))) for camera in cameras]
        views = [
            reader.decode(group.clip(episode, camera), middle, size)[0]
            for camera, size in zip(cameras, sizes, strict=True)
        ]
        path.write_bytes(pictures.encode_jpeg(np.hstack(views), 80))

    try:
        return cache.file(digest(episode.ledger.digest, episode.layout), "preview.jpg", write).read_bytes()
    except DamagedPicture, DamagedFile:
        return None
