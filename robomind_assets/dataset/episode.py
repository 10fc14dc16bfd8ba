"""One episode of a release as NumPy arrays, for looking at it. Nothing is read until it is asked for."""

import base64
import html
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from robomind_assets import storage
from robomind_assets.dataset.release_store import ReleaseStore
from robomind_assets.lake.read.release import Release
from robomind_assets.media import pictures
from robomind_assets.media.clips import ClipReader
from robomind_assets.media.picture_sequence import PictureSequence
from robomind_assets.media.video_encoding import SMALLEST_SIDE, Encoding
from robomind_assets.model.errors import unknown
from robomind_assets.model.layout import Array
from robomind_assets.model.records import ReleasedEpisode

PLAYER_HEIGHT = 240
# A notebook keeps the video in its file, so longer episodes play every second or third frame.
MOST_PLAYER_FRAMES = 900
PLAYER_ENCODING = Encoding("h264", crf=26, keyframe_interval=15)


class Pictures:
    """One camera's frames, decoded when indexed: (height, width, 3) RGB, or (height, width, 1) millimetres."""

    def __init__(self, recorded: PictureSequence, frames: Array) -> None:
        self._recorded, self._frames = recorded, frames
        nothing = pictures.empty(recorded.clip.camera, 0)
        self.shape, self.dtype = (len(frames), *nothing.shape[1:]), nothing.dtype

    def __repr__(self) -> str:
        return f"<pictures of {self._recorded.clip.camera.name}: {self.shape} {self.dtype}>"

    def __len__(self) -> int:
        return len(self._frames)

    def __getitem__(self, index: Any) -> Array:
        first, *within = index if isinstance(index, tuple) else (index,)
        if first is Ellipsis or first is None:
            return np.asarray(self[:][index])
        frames = self._frames[first]
        return np.asarray(self._recorded[frames][(slice(None),) * frames.ndim + tuple(within)])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def preview(self, position: int, size: tuple[int, int]) -> Array:
        """One picture at another size. It is black if none was recorded."""
        frame = int(self._frames[position])
        if not self._recorded.clip.has_picture(frame):
            return np.zeros_like(pictures.empty(self._recorded.clip.camera, size=size))
        return self._recorded.resized(*size)[frame]


class UnknownColumn(KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


class EpisodeView(Mapping[str, Any]):
    """The frames that curation keeps, by column name. `info` is the episode's row of `episodes()`."""

    def __init__(self, release: Release, options: storage.Options, position: int, info: dict[str, Any]) -> None:
        self.info, self._position = info, position
        self._store, self._reader = ReleaseStore(release, options), ClipReader(options, release.relinked)
        self._frames = np.arange(info["start_frame"], info["stop_frame"])
        offered = self._store.columns
        self._columns = [key for key in offered.names if offered.supplied(key)[position]]
        self._arrays = {array.name: array for array in release.layout(position).arrays}

    def __repr__(self) -> str:
        return f"<{self._caption()}: {', '.join(self)}>"

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self._columns, *self._arrays]))

    def __len__(self) -> int:
        return len({*self._columns, *self._arrays})

    def __contains__(self, key: object) -> bool:
        return key in self._columns or key in self._arrays

    def __getitem__(self, key: str) -> Any:
        release = self._store.release
        if key not in self:
            raise UnknownColumn(str(unknown("column", key, self)))
        if key not in self._columns:
            row = ReleasedEpisode(**release.episodes.slice(self._position, 1).to_pylist()[0])
            return release.groups([row])[0].array(row, self._arrays[key])
        if key in self._store.columns.cameras:
            return Pictures(PictureSequence(self._reader, release.clip(self._position, key)), self._frames)
        return self._store.read({key: release.starts[self._position] + self._frames}, np.empty)[key]

    def _repr_html_(self) -> str:
        """What a notebook shows: the colour cameras side by side, in a video that needs no server."""
        caption = f"<p>{html.escape(self._caption())}</p>"
        cameras = self._store.release.layout(self._position).colour_cameras
        views = [(self[camera.key], _player_size(camera.size)) for camera in cameras if camera.usable]
        if not views:
            return caption
        step = -(-len(self._frames) // MOST_PLAYER_FRAMES)
        strips = (
            np.hstack([view.preview(position, size) for view, size in views])
            for position in range(0, len(self._frames), step)
        )
        with tempfile.TemporaryDirectory() as folder:
            path, width = Path(folder, "episode.mp4"), sum(size[1] for _, size in views)
            PLAYER_ENCODING.write(path, [strips], (PLAYER_HEIGHT, width), self.info["fps"] / step)
            video = base64.b64encode(path.read_bytes()).decode()
        return (
            f'{caption}<video controls loop muted style="max-width:100%" src="data:video/mp4;base64,{video}"></video>'
        )

    def _caption(self) -> str:
        info = self.info
        notes = [repr(info["instruction"] or info["task"]), f"{len(self._frames):,} frames", info["split"]]
        notes += ["failed"] * (not info["success"]) + ["excluded"] * (info["excluded"] is not None)
        return f"Episode {info['episode_index']}, {info['episode_key']} ({', '.join(notes)})"


def _player_size(size: tuple[int, int]) -> tuple[int, int]:
    """Video needs even sides."""
    return PLAYER_HEIGHT, max(SMALLEST_SIDE, 2 * round(size[1] * PLAYER_HEIGHT / size[0] / 2))
