"""Which part of which MP4 is an episode's, by the metadata and, where that fails, by the order of recording.

It runs from its `from_timestamp` to the next episode's, or is a file of its own in v2. Without usable metadata, the
episodes are laid end to end. That needs every file from the first on, at the declared rate, adding up to the declared
frames, each ending with an episode and agreeing with any `from_timestamp` that is given.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

import numpy as np

from robomind_assets.dataset.lerobot.info import Info
from robomind_assets.formats.lerobot.alignment import TOLERANCE_SECONDS, is_rate, usual_step
from robomind_assets.formats.lerobot.files import Folder, video_at
from robomind_assets.formats.lerobot.video_files import VideoFiles
from robomind_assets.media import mp4
from robomind_assets.model.errors import BadEpisode, UnreadableEpisode
from robomind_assets.model.layout import Frozen


class VideoSegment(Frozen):
    """An episode in an MP4: from `seconds`, `until` the next one. With no `seconds`, it is the whole file.

    The metadata has `before` frames ahead of it in the file, of `total`. `exact` says that every episode of the file
    starts on a frame. `counted` says that the episode was placed by counting, at frame `before`.
    """

    file: str
    seconds: float | None = None
    until: float | None = None
    before: int = 0
    total: int = 0
    exact: bool = False
    counted: bool = False

    def frames(self, video: mp4.Mp4, rows: int) -> range:
        # Episodes that fill their file outweigh start times that have drifted, but not times that are exact.
        if self.counted or (self.total == len(video) and not self.exact):
            return range(self.before, min(self.before + rows, len(video)))
        if self.seconds is None:
            return range(len(video))
        return range(video.frame_at(self.seconds), len(video) if self.until is None else video.frame_at(self.until))


def find_footage(
    folder: Folder,
    info: Info,
    files: VideoFiles,
    lengths: Mapping[int, int],
    listed: Mapping[int, Mapping[str, Any]],
    stamps: Mapping[str, str],
) -> dict[int, VideoSegment]:
    """One camera's footage of each episode that can be placed."""
    pointers = {episode: _pointer(row, files.key) for episode, row in listed.items()}
    found = _as_listed(files, info, lengths, pointers)
    if files.look_elsewhere():
        found = _as_listed(files, info, lengths, pointers)
    if info.file_per_episode or all(_is_plausible(found.get(n), lengths[n], info, stamps) for n in lengths):
        return found
    counted = _end_to_end(folder, info, list(files.in_order()), lengths, stamps)
    return found | counted if _agrees(counted, found, pointers, lengths, info.fps) else found


Pointer = tuple[int | None, int | None, float | None]


def _pointer(row: Mapping[str, Any], key: str) -> Pointer:
    """The chunk, the file and the start that the metadata gives."""
    values = (row.get(f"videos/{key}/{name}") for name in ("chunk_index", "file_index", "from_timestamp"))
    chunk, index, seconds = (
        value if isinstance(value, int | float) and np.isfinite(value) else None for value in values
    )
    return (None, None, seconds) if chunk is None or index is None else (int(chunk), int(index), seconds)


def _as_listed(
    files: VideoFiles, info: Info, lengths: Mapping[int, int], pointers: Mapping[int, Pointer]
) -> dict[int, VideoSegment]:
    if info.file_per_episode:
        return {episode: VideoSegment(file=file) for episode in lengths if (file := files.path(episode))}
    starts = defaultdict(list)
    for episode, (chunk, index, seconds) in pointers.items():
        if chunk is not None and seconds is not None and (file := files.path(episode, chunk, index)):
            starts[file].append((float(seconds), episode))
    return {
        episode: segment
        for file in starts
        for episode, segment in _in_file(file, sorted(starts[file]), lengths, info.fps)
    }


def _in_file(
    file: str, starts: list[tuple[float, int]], lengths: Mapping[int, int], fps: float
) -> Iterator[tuple[int, VideoSegment]]:
    counts = [0, *accumulate(lengths[episode] for _, episode in starts)]
    sharing = Counter(seconds for seconds, episode in starts if lengths[episode])
    frames = np.array([seconds for seconds, _ in starts]) * fps
    on_frames = np.abs(frames - frames.round()).max() < TOLERANCE_SECONDS * fps
    exact = bool(on_frames and frames[0] < 0.5 and frames[-1] < counts[-1] and max(sharing.values(), default=1) == 1)
    for number, (seconds, episode) in enumerate(starts):
        # Episodes that claim the same start get no frames by it, not even the last of them.
        until = seconds if sharing[seconds] > 1 else starts[number + 1][0] if number + 1 < len(starts) else None
        yield (
            episode,
            VideoSegment(file=file, seconds=seconds, until=until, before=counts[number], total=counts[-1], exact=exact),
        )


def _is_plausible(footage: VideoSegment | None, length: int, info: Info, files: Mapping[str, str]) -> bool:
    if footage is None or footage.file not in files:
        return False
    return footage.until is None or (footage.until - (footage.seconds or 0)) * info.fps >= length - 0.5


def _end_to_end(
    folder: Folder, info: Info, files: list[str], lengths: Mapping[int, int], stamps: Mapping[str, str]
) -> dict[int, VideoSegment]:
    """LeRobot appends episodes to its videos in order.

    Counting places them only from the first episode and the first file on, with none missing in between, and only if
    the videos have the rows' rate, hold the number of frames that they should, and each end with an episode.
    """
    videos = []
    for name in files:
        try:
            videos.append(video_at(folder, name, stamps[name]))
        except UnreadableEpisode:
            raise
        except BadEpisode:
            break  # A killed recording leaves its last file without an index.
    if not all(is_rate(usual_step(video.seconds, info.fps), info.fps) for video in videos):
        return {}
    episodes = sorted(episode for episode, length in lengths.items() if length)
    if (len(episodes), sum(lengths.values())) != (info.total_episodes, info.total_frames):
        episodes = [episode for number, episode in enumerate(episodes) if episode == number]
    starts = [0, *accumulate(lengths[episode] for episode in episodes)]
    file_starts = [0, *accumulate(map(len, videos))]
    adds_up = file_starts[-1] in (starts[-1], max(starts[-1], info.total_frames))
    was_killed = len(videos) == len(files) - 1 and file_starts[-1] <= info.total_frames
    ends = [start for start in file_starts if start <= starts[-1]]
    if not (adds_up or was_killed) or not set(ends) <= set(starts):
        return {}
    stop = starts[-1] if adds_up else ends[-1]
    numbers = [bisect_right(file_starts, start) - 1 for start in starts if start < stop]
    return {
        episode: VideoSegment(file=files[number], before=start - file_starts[number], counted=True)
        for episode, start, number in zip(episodes, starts, numbers, strict=False)
    }


def _agrees(
    counted: Mapping[int, VideoSegment],
    found: Mapping[int, VideoSegment],
    pointers: Mapping[int, Pointer],
    lengths: Mapping[int, int],
    fps: float,
) -> bool:
    """Whether the listed starts bear the counting out, from the start of each file or of the dataset.

    If they are all zero they say nothing, and the listed files must agree instead.
    """
    starts = {episode: pointers[episode][2] for episode in counted.keys() & pointers.keys()}
    if not any(starts.values()) and all(found[n].file == counted[n].file for n in counted.keys() & found.keys()):
        return True
    overall = dict(zip(counted, accumulate((lengths[episode] for episode in counted), initial=0), strict=False))
    return all(
        seconds is None or min(abs(seconds * fps - counted[n].before), abs(seconds * fps - overall[n])) < 0.5
        for n, seconds in starts.items()
    )
