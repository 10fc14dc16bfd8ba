"""Describing and reading one episode."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, lru_cache, partial

import numpy as np
import pyarrow as pa

from robomind_assets import storage
from robomind_assets.dataset.lerobot.info import BOOKKEEPING, INFO, POSITIONS, TIMESTAMP, Feature
from robomind_assets.formats.base import MAX_FRAMES, Description, identifying_signals, signals_digest
from robomind_assets.formats.lerobot import images, metadata, values
from robomind_assets.formats.lerobot.files import CORRECT, Folder
from robomind_assets.formats.lerobot.info import info_at
from robomind_assets.formats.lerobot.listing import FORMAT, EpisodeFiles
from robomind_assets.formats.lerobot.packets import EpisodeVideo
from robomind_assets.formats.lerobot.rows import SIGNAL_BATCH, read_rows
from robomind_assets.model.errors import BadEpisode, UnreadableEpisode
from robomind_assets.model.layout import (
    TASK,
    Array,
    Camera,
    Clock,
    Episode,
    Layout,
    PictureStream,
    Quantisation,
    Signal,
)
from robomind_assets.model.records import RawFile
from robomind_assets.settings import DatasetSettings

TASKS = Signal(name=TASK, dtype="str", shape=())
SECONDS = Signal(name=TIMESTAMP, dtype="float64", shape=())


def describe(raw: RawFile, settings: DatasetSettings) -> Description:
    source = _Source(raw, settings)
    info = source.info
    features = {name: feature for name, feature in info.features.items() if name not in POSITIONS}
    signals = [
        signal for name, feature in features.items() if name in source.columns and (signal := feature.signal(name))
    ]
    for name, feature in features.items():
        in_rows = feature.stored_as == "image" or feature.signal(name)
        if in_rows and name not in (*source.columns, *BOOKKEEPING):
            raise BadEpisode(f"{source.file} has no column {name}. Correct meta/info.json, or `ignore` the feature.")
    table = source.table(signals)
    signals = [values.with_shape_of_rows(features[signal.name], signal, table[signal.name]) for signal in signals]
    arrays = {signal.name: source.signal(table, signal) for signal in signals}
    source.check_order(table)
    videos = {key: source.video(key, table) for key in info.videos}
    cameras = tuple(
        source.camera(key, feature, videos.get(key)) for key, feature in features.items() if feature.is_picture
    )
    count = min((len(video.frames) for video in videos.values()), default=len(table))
    tasks = source.tasks(table)[:count]
    changes = TASK not in features and bool((tasks != tasks[0]).any())
    timed = any(signal.name == TIMESTAMP and signal.dtype != "str" and not signal.shape for signal in signals)
    kept = {*POSITIONS, *(signal.name for signal in signals), *(camera.key for camera in cameras)}
    layout = Layout(
        robot=info.robot_type or FORMAT,
        signals=(*signals, TASKS) if changes else tuple(signals),
        cameras=cameras,
        clock=Clock(signal=TIMESTAMP, seconds_per_tick=1) if timed else None,
        alignment="; ".join(sorted({note for video in videos.values() for note in video.notes()})) or None,
        skipped=tuple(sorted({*source.columns, *features} - kept)),
        contract=tuple(info.contract.items()),
    )
    identifying = {signal.name: arrays[signal.name][:count] for signal in identifying_signals(layout)}
    return Description(layout, count, info.fps, tasks[0] or None, signals_digest(count, identifying))


@contextmanager
def read(raw: RawFile, layout: Layout, frame_count: int, settings: DatasetSettings) -> Iterator[Episode]:
    source = _Source(raw, settings)
    try:
        declared = source.info.features
        table = source.table([signal for signal in layout.signals if signal.name in declared])
        signals = {
            signal.name: (source.signal(table, signal) if signal.name in declared else source.tasks(table))[
                :frame_count
            ]
            for signal in layout.signals
        }
        yield Episode(signals, {}, _Pictures(layout, partial(source.pictures, table, frame_count)))
    finally:
        source.refuse_if_changed()


@lru_cache(maxsize=16)
def _shape_at(folder: Folder, name: str, stamp: str) -> tuple[list[str], int]:
    with folder.reading(name):
        file = folder.parquet(name)
        return file.schema_arrow.names, file.metadata.num_rows


def _changed() -> UnreadableEpisode:
    return UnreadableEpisode("Its files changed or vanished during the build. Build again once they are complete.")


class _Pictures(Mapping[str, PictureStream]):
    """Each camera's stream, opened when it is first asked for, so that reading the signals alone opens no video."""

    def __init__(self, layout: Layout, open_stream: Callable[[Camera], PictureStream]) -> None:
        self._cameras, self._open_stream = {camera.key: camera for camera in layout.cameras}, cache(open_stream)

    def __getitem__(self, key: str) -> PictureStream:
        return self._open_stream(self._cameras[key])

    def __iter__(self) -> Iterator[str]:
        return iter(self._cameras)

    def __len__(self) -> int:
        return len(self._cameras)


class _Source:
    def __init__(self, raw: RawFile, settings: DatasetSettings) -> None:
        self.folder, self.place = (
            Folder(raw.path, settings.storage_options),
            EpisodeFiles.model_validate_json(raw.detail),
        )
        if self.place.fingerprint != raw.fingerprint:
            raise _changed()
        if self.place.fault:
            raise BadEpisode(self.place.fault)
        self.info = info_at(self.folder, settings.ignore, self.place.info_version)
        self.file = self.folder / self.place.data
        self._data = self.folder, self.place.data, self.place.stamps[self.place.data]
        self.columns, file_rows = _shape_at(*self._data)
        self.rows = range(self.place.start, self.place.stop or file_rows)
        if len(self.rows) < max(self.place.length, 1):
            raise BadEpisode(
                f"{self.file} holds {len(self.rows)} of the {self.place.length} frames that the metadata lists for it. "
                "If rows were deleted on purpose, correct its `length` in meta/episodes; if not, restore the file."
            )
        if len(self.rows) > MAX_FRAMES:
            raise BadEpisode(f"{len(self.rows):,} frames are past the limit of {MAX_FRAMES:,}. Split the recording.")

    def table(self, signals: Sequence[Signal]) -> pa.Table:
        wanted = {"frame_index", "task_index", TIMESTAMP, *(signal.name for signal in signals)}
        columns = [name for name in self.columns if name in wanted]
        return pa.Table.from_batches(list(read_rows(*self._data, columns, self.rows, SIGNAL_BATCH)))

    def signal(self, table: pa.Table, signal: Signal) -> Array:
        return values.to_array(table[signal.name], signal, self.file, self.rows.start)

    def check_order(self, table: pa.Table) -> None:
        """Rows may have been deleted, if their timestamps are gone with them."""
        if "frame_index" in self.columns:
            frames = values.integers(table["frame_index"], "frame_index", self.file, self.rows.start)
            wrong = (steps := np.diff(frames)) != 1
            if wrong.any() and TIMESTAMP in self.columns:
                per_frame = np.diff(self.timestamps(table)) / np.maximum(steps, 1)
                wrong &= (steps < 1) | ~(per_frame > 0.75 * abs(np.median(per_frame)))
            if len(jumps := np.flatnonzero(wrong)):
                raise BadEpisode(
                    f"frame_index goes from {frames[jumps[0]]} to {frames[jumps[0] + 1]} at row "
                    f"{self.rows[jumps[0] + 1]} of {self.file}. Sort the rows, or restore those that are missing."
                )

    def timestamps(self, table: pa.Table) -> Array:
        """In seconds. Where there is no such column of numbers, they are made as LeRobot makes them."""
        if TIMESTAMP in self.columns:
            with suppress(BadEpisode):
                return self.signal(table, SECONDS)
        if "frame_index" in self.columns:
            return values.integers(table["frame_index"], "frame_index", self.file, self.rows.start) / self.info.fps
        return np.arange(len(table)) / self.info.fps

    def tasks(self, table: pa.Table) -> Array:
        """Each frame's task; where its `task_index` says nothing, the episode's."""
        usual = self.place.tasks[0][1] if self.place.tasks else ""
        if "task_index" not in self.columns:
            return np.full(len(self.rows), usual, object)
        texts = metadata.tasks_at(self.folder, self.place.tasks_file, self.place.tasks_stamp)
        indexes = values.integers(table["task_index"], "task_index", self.file, self.rows.start)
        return np.array([texts.get(index, usual) for index in indexes.tolist()], object)

    def video(self, key: str, table: pa.Table) -> EpisodeVideo:
        if key not in self.place.videos:
            raise _changed()
        footage = self.place.videos[key]
        return EpisodeVideo(
            self.folder, footage, self.place.stamps[footage.file], self.timestamps(table), self.info.fps
        )

    def camera(self, key: str, feature: Feature, video: EpisodeVideo | None) -> Camera:
        if video is None:
            unit = feature.details.get("depth_unit")
            return images.describe_images(*self._data, key, feature.is_depth, unit and str(unit))
        height, width = video.video.height, video.video.width
        camera = Camera(key=key, source=key, kind="colour", height=height, width=width, encoding="video", linkable=True)
        with self.folder.reading(INFO, CORRECT):
            return (
                camera.but(kind="depth", quantisation=Quantisation.declared(feature.details))
                if feature.is_depth
                else camera
            )

    def pictures(self, table: pa.Table, frame_count: int, camera: Camera) -> PictureStream:
        if camera.is_video:
            return self.video(camera.key, table).read(frame_count)
        return PictureStream(self.file, images.read_images(*self._data, camera, self.rows[:frame_count]))

    def refuse_if_changed(self) -> None:
        with self.folder.reading(self.place.data):
            now = storage.infos([self.folder / name for name in self.place.stamps], self.folder.options)
        if list(map(storage.fingerprint, now)) != list(self.place.stamps.values()):
            raise _changed()
