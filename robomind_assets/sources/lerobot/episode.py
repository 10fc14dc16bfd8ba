"""Describing and reading one episode."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
import pyarrow as pa

from robomind_assets import storage
from robomind_assets.errors import BadEpisode, UnreadableEpisode
from robomind_assets.layout import TASK, Array, Camera, Clock, Episode, Layout, PictureStream, Quantisation, Signal
from robomind_assets.records import RawFile
from robomind_assets.settings import DatasetSettings
from robomind_assets.sources.base import MAX_FRAMES, Description
from robomind_assets.sources.lerobot import footage, images, metadata, values
from robomind_assets.sources.lerobot.files import Folder
from robomind_assets.sources.lerobot.info import BOOKKEEPING, INFO, POSITIONS, TIMESTAMP, Feature, info_at
from robomind_assets.sources.lerobot.listing import FORMAT, Place
from robomind_assets.sources.lerobot.rows import SIGNAL_BATCH, read_rows

TASKS = Signal(name=TASK, dtype="str", shape=())


def describe(raw: RawFile, settings: DatasetSettings) -> Description:
    source = _Source(raw, settings)
    info, count = info_at(source.folder, settings.ignore, source.place.info_version), len(source.rows)
    features = {name: each for name, each in info.features.items() if name not in POSITIONS}
    signals = [signal for name, each in features.items() if name in source.columns and (signal := each.signal(name))]
    for name, feature in features.items():
        if name not in (*source.columns, *BOOKKEEPING) and feature.dtype != "video" and feature.in_words():
            raise BadEpisode(f"{source.file} has no column {name}. Correct meta/info.json, or `ignore` the feature.")
    cameras = tuple(source.camera(name, each) for name, each in features.items() if each.is_picture)
    table = source.table(signals)
    for signal in signals:
        source.signal(table, signal)
    source.check_order(table)
    tasks = source.tasks(table)
    changes = TASK not in features and bool((tasks != tasks[0]).any())
    timed = any(each.name == TIMESTAMP and each.dtype != "str" and not each.shape for each in signals)
    kept = {*POSITIONS, *(each.name for each in signals), *(each.key for each in cameras)}
    layout = Layout(
        robot=info.robot_type or FORMAT,
        signals=(*signals, TASKS) if changes else tuple(signals),
        cameras=cameras,
        clock=Clock(signal=TIMESTAMP, seconds_per_tick=1) if timed else None,
        skipped=tuple(sorted({*source.columns, *features} - kept)),
        contract=tuple(info.contract.items()),
    )
    return Description(layout, count, info.fps, tasks[0] or None)


@contextmanager
def read(raw: RawFile, layout: Layout, frame_count: int, settings: DatasetSettings) -> Iterator[Episode]:
    source = _Source(raw, settings)
    try:
        declared = info_at(source.folder, settings.ignore, source.place.info_version).features
        table = source.table([each for each in layout.signals if each.name in declared])
        signals = {
            each.name: source.signal(table, each) if each.name in declared else source.tasks(table)
            for each in layout.signals
        }
        yield Episode(signals, {}, {camera.key: source.pictures(camera) for camera in layout.cameras})
    finally:
        source.refuse_if_changed()


@lru_cache(maxsize=16)
def _shape_at(folder: Folder, name: str, stamp: str) -> tuple[list[str], int]:
    with folder.reading(name):
        file = folder.parquet(name)
        return file.schema_arrow.names, file.metadata.num_rows


def _changed() -> UnreadableEpisode:
    return UnreadableEpisode("Its files changed or vanished during the build. Build again once they are complete.")


class _Source:
    def __init__(self, raw: RawFile, settings: DatasetSettings) -> None:
        self.folder, self.place = Folder(raw.path, settings.storage_options), Place.model_validate_json(raw.detail)
        if self.place.fingerprint != raw.fingerprint:
            raise _changed()
        if self.place.fault:
            raise BadEpisode(self.place.fault)
        self.file = self.folder / self.place.data
        self._data = self.folder, self.place.data, self.place.stamps[self.place.data]
        self.columns, file_rows = _shape_at(*self._data)
        self.rows = range(self.place.start, self.place.stop or file_rows)
        if len(self.rows) < max(self.place.length, 1):
            raise BadEpisode(
                f"{self.file} holds {len(self.rows)} of the {self.place.length} frames that the metadata lists for it. "
                "Download the file again."
            )
        if len(self.rows) > MAX_FRAMES:
            raise BadEpisode(f"{len(self.rows):,} frames are past the limit of {MAX_FRAMES:,}. Split the recording.")

    def table(self, signals: Sequence[Signal]) -> pa.Table:
        wanted = {"frame_index", "task_index", *(each.name for each in signals)}
        columns = [name for name in self.columns if name in wanted]
        return pa.Table.from_batches(list(read_rows(*self._data, columns, self.rows, SIGNAL_BATCH)))

    def signal(self, table: pa.Table, signal: Signal) -> Array:
        return values.to_array(table[signal.name], signal, self.file, self.rows.start)

    def check_order(self, table: pa.Table) -> None:
        if "frame_index" in self.columns:
            frames = values.integers(table["frame_index"], "frame_index", self.file, self.rows.start)
            if len(jumps := np.flatnonzero(np.diff(frames) != 1)):
                raise BadEpisode(
                    f"frame_index goes from {frames[jumps[0]]} to {frames[jumps[0] + 1]} at row "
                    f"{self.rows[jumps[0] + 1]} of {self.file}. Sort the rows, or restore those that are missing."
                )

    def tasks(self, table: pa.Table) -> Array:
        """Each frame's task; where its `task_index` says nothing, the episode's."""
        usual = self.place.tasks[0][1] if self.place.tasks else ""
        if "task_index" not in self.columns:
            return np.full(len(self.rows), usual, object)
        texts = metadata.tasks_at(self.folder, self.place.tasks_file, self.place.tasks_stamp)
        indexes = values.integers(table["task_index"], "task_index", self.file, self.rows.start)
        return np.array([texts.get(index, usual) for index in indexes.tolist()], object)

    def camera(self, key: str, feature: Feature) -> Camera:
        if feature.dtype == "image":
            return images.describe_images(*self._data, key, feature.is_depth, feature.details.get("depth_unit"))
        video, _ = footage.locate(*self._footage(key))
        camera = Camera(
            key=key, source=key, kind="colour", height=video.height, width=video.width, encoding="video", linkable=True
        )
        with self.folder.reading(INFO):
            return (
                camera.but(kind="depth", quantisation=Quantisation.declared(feature.details))
                if feature.is_depth
                else camera
            )

    def pictures(self, camera: Camera) -> PictureStream:
        if camera.is_video:
            return footage.read_packets(*self._footage(camera.key))
        return PictureStream(self.file, images.read_images(*self._data, camera, self.rows))

    def _footage(self, key: str) -> tuple[Folder, footage.Footage, str, int]:
        if key not in self.place.videos:
            raise _changed()
        each = self.place.videos[key]
        return self.folder, each, self.place.stamps[each.file], len(self.rows)

    def refuse_if_changed(self) -> None:
        with self.folder.reading(self.place.data):
            now = storage.infos([self.folder / name for name in self.place.stamps], self.folder.options)
        if list(map(storage.fingerprint, now)) != list(self.place.stamps.values()):
            raise _changed()
