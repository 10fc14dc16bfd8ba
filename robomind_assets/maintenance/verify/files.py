"""Reading stored files back, to tell whether they still hold what was written. Each check returns a fault or None."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow.fs as pafs

from robomind_assets import storage
from robomind_assets.lake import paimon
from robomind_assets.lake.columns import parse_size_name
from robomind_assets.lake.frames import Frames, Group
from robomind_assets.lake.paimon import DataFile, Snapshot
from robomind_assets.lake.parquet import DamagedFile, read_parquet
from robomind_assets.media.clips import NO_PICTURE, Clip, ClipReader, DamagedPicture
from robomind_assets.model.layout import digest
from robomind_assets.model.records import ReleasedEpisode
from robomind_assets.storage.outages import raise_if_outage

PICTURES_AT_ONCE = 256


def file_fault(file: DataFile) -> str | None:
    found = storage.info(file.file_path)
    if found.type == pafs.FileType.NotFound:
        return f"{file.file_path} is missing."
    if found.size != file.file_size:
        return f"{file.file_path} has {found.size:,} bytes, and was written with {file.file_size:,}."
    if file.file_name.endswith(".parquet"):
        try:
            read_parquet(file.file_path)
        except DamagedFile as error:
            return str(error.args[0])
    return None


def live_row_count(frames: Frames, snapshot: Snapshot, live_files: Iterable[DataFile]) -> int:
    """The rows that any Paimon engine would read."""
    groups = {file.first_row_id: file.row_count for file in live_files}
    return sum(groups.values()) - paimon.deleted_row_count(frames.table, snapshot)


class EpisodeChecker:
    """Checks episodes, and reads no file or clip twice however many releases hold it."""

    def __init__(self, options: storage.Options, sources: Mapping[str, str]) -> None:
        """`sources` says where the latest build saw each linked episode."""
        self._reader, self._sources = ClipReader(options), sources
        self._faults: dict[str, str | None] = {}
        self.pictures = self.picture_bytes = 0

    def fault(self, group: Group[Any], episode: ReleasedEpisode) -> str | None:
        for file in group.files:
            if file.file_path not in self._faults:
                self._faults[file.file_path] = file_fault(file)
            if fault := self._faults[file.file_path]:
                return fault
        try:
            return _signals_fault(group, episode) or self._pictures_fault(group, episode)
        except Exception as error:
            raise_if_outage(error)
            folder = group.files[0].file_path.rpartition("/")[0]
            return f"Its files in {folder} do not read back ({type(error).__name__}: {error})."

    def _pictures_fault(self, group: Group[Any], episode: ReleasedEpisode) -> str | None:
        sizes = list(map(parse_size_name, episode.renditions))
        for camera in episode.streams.cameras:
            for size in [None, *sizes] if camera.kind == "colour" else [None]:
                clip = group.clip(episode, camera, size)
                fault = self._clip_fault(clip)
                if fault and clip.linked and (source := self._sources.get(episode.episode_key)):
                    moved = source + clip.file.removeprefix(episode.linked_path or "")
                    fault = self._clip_fault(replace(clip, file=moved))
                if fault:
                    return fault
        return None

    def _clip_fault(self, clip: Clip) -> str | None:
        key = digest(clip.file, clip.spans.tobytes().hex())
        if key not in self._faults:
            self._faults[key] = self._read(clip)
        return self._faults[key]

    def _read(self, clip: Clip) -> str | None:
        if clip.camera.is_video:
            clip.track  # noqa: B018 (parsing checks it)
        frames = np.flatnonzero(clip.spans[:, 1] != NO_PICTURE).tolist()
        done = 0
        try:
            for start in range(0, len(frames), PICTURES_AT_ONCE):
                for data in self._reader.fetch([(clip, frame) for frame in frames[start : start + PICTURES_AT_ONCE]]):
                    done += 1
                    self.pictures += 1
                    self.picture_bytes += len(data)
        except DamagedPicture as error:
            raise_if_outage(error)
            what = f"cannot be read ({error.__cause__})" if error.__cause__ else "has changed since it was stored"
            return f"Camera {clip.camera.name}, frame {frames[done]}: {clip.file} {what}."
        return None


def _signals_fault(group: Group[Any], episode: ReleasedEpisode) -> str | None:
    episode_index, frame_index = group.read(episode, ["episode_index", "frame_index"])
    if not (
        np.array_equal(frame_index.to_numpy(), np.arange(episode.frame_count))
        and (episode_index.to_numpy() == episode.episode_index).all()
    ):
        return f"Its {episode.frame_count:,} frames are not at row {episode.first_row_id:,} of `frames`."
    expected = episode.streams.recipe.apply(group.signals(episode, episode.streams.signals))
    for key, values in group.canonical(episode).items():
        if not np.array_equal(values, expected[key]):
            return f"Its {key} does not follow from its signals."
    return None
