"""Which frames of which MP4 are an episode's. They are counted from its first; timestamps only help to find that."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from robomind_assets.errors import BadEpisode, RobomindError, UnreadableEpisode
from robomind_assets.layout import Array, Frozen, Payload, PictureStream
from robomind_assets.media import mp4
from robomind_assets.sources.lerobot.files import Folder
from robomind_assets.sources.lerobot.info import INFO, Info

READ_BYTES = 4 * 2**20


class Footage(Frozen):
    """An episode in an MP4: from `seconds`, `until` the next one. With no `seconds`, from frame `before`.

    The metadata has `before` frames ahead of it in the file, of `total`.
    """

    file: str
    seconds: float | None = None
    until: float | None = None
    before: int = 0
    total: int = 0

    def first_frame(self, video: mp4.Mp4, count: int) -> int:
        # Episodes that fill their file exactly leave no doubt, however far their timestamps have drifted.
        if self.seconds is None or self.total == len(video):
            first, stop = self.before, len(video)
        else:
            first = video.frame_at(self.seconds)
            stop = len(video) if self.until is None else video.frame_at(self.until)
        if stop - first < count:
            raise ValueError(f"it holds {max(stop - first, 0)} of the episode's {count} frames")
        return first


def find_footage(
    folder: Folder,
    info: Info,
    key: str,
    lengths: Mapping[int, int],
    listed: Mapping[int, Mapping[str, Any]],
    stamps: Mapping[str, str],
) -> dict[int, Footage]:
    """One camera's footage of each episode that can be placed."""

    def path(**fields: int) -> str:
        try:
            return (info.video_path or "").format(video_key=key, **fields)
        except (LookupError, ValueError, AttributeError, TypeError) as error:
            raise RobomindError(f"The video_path in {folder / INFO} is no valid pattern. Correct it.") from error

    if info.file_per_episode:
        return {n: Footage(file=path(episode_chunk=n // info.chunks_size, episode_index=n)) for n in lengths}
    starts = defaultdict(list)
    for episode, row in listed.items():
        chunk, file, seconds = (
            row.get(f"videos/{key}/{each}") for each in ("chunk_index", "file_index", "from_timestamp")
        )
        if chunk is not None and file is not None and seconds is not None and np.isfinite([chunk, file, seconds]).all():
            starts[path(chunk_index=int(chunk), file_index=int(file))].append((float(seconds), episode))
    found = {episode: each for file in starts for episode, each in _in_file(file, sorted(starts[file]), lengths)}
    if len(found) == len(lengths) and all(_is_plausible(each, lengths[n], info, stamps) for n, each in found.items()):
        return found
    return _end_to_end(folder, [name for name in sorted(stamps) if key in name.split("/")], lengths, stamps) or found


def _in_file(file: str, starts: list[tuple[float, int]], lengths: Mapping[int, int]) -> Iterator[tuple[int, Footage]]:
    counts = [0, *accumulate(lengths[episode] for _, episode in starts)]
    for number, (seconds, episode) in enumerate(starts):
        until = starts[number + 1][0] if number + 1 < len(starts) else None
        yield episode, Footage(file=file, seconds=seconds, until=until, before=counts[number], total=counts[-1])


def _is_plausible(footage: Footage, length: int, info: Info, files: Collection[str]) -> bool:
    overlaps = footage.until is not None and (footage.until - (footage.seconds or 0)) * info.fps < length - 0.5
    return footage.file in files and not overlaps


def _end_to_end(
    folder: Folder, files: list[str], lengths: Mapping[int, int], stamps: Mapping[str, str]
) -> dict[int, Footage]:
    """LeRobot appends episodes to its videos in order. That is trusted only if each file ends with an episode."""
    try:
        file_starts = [0, *accumulate(len(index_at(folder, name, stamps[name])) for name in files)]
    except UnreadableEpisode:
        raise
    except BadEpisode:
        return {}
    episodes = sorted(episode for episode, length in lengths.items() if length)
    starts = [0, *accumulate(lengths[episode] for episode in episodes)]
    if starts[-1] != file_starts[-1] or not set(file_starts) <= set(starts):
        return {}
    numbers = [bisect_right(file_starts, start) - 1 for start in starts[:-1]]
    return {
        episode: Footage(file=files[number], before=start - file_starts[number])
        for episode, start, number in zip(episodes, starts, numbers, strict=False)
    }


@lru_cache(maxsize=16)
def index_at(folder: Folder, name: str, stamp: str) -> mp4.Mp4:
    """Read once in each worker, for all of a file's episodes."""
    with folder.reading(name), folder.open(name) as file:
        return mp4.index(file.read_at, file.size())


def locate(folder: Folder, footage: Footage, stamp: str, count: int) -> tuple[mp4.Mp4, int]:
    """The video, and the episode's first frame in it."""
    video = index_at(folder, footage.file, stamp)
    with folder.reading(footage.file):
        first = footage.first_frame(video, count)
        if video.spans(first, count).sum(axis=1).max() > video.file_bytes:
            raise ValueError("it is cut short")
    return video, first


def read_packets(folder: Folder, footage: Footage, stamp: str, count: int) -> PictureStream:
    video, first = locate(folder, footage, stamp, count)
    with folder.reading(footage.file), folder.open(footage.file) as file:
        track = video.cut(first, count, file.read_at).to_bytes()
    return PictureStream(folder / footage.file, _packets(folder, footage.file, video.spans(first, count)), track)


def _packets(folder: Folder, name: str, spans: Array) -> Iterator[Payload]:
    cuts = np.flatnonzero(np.diff(np.cumsum(spans[:, 1]) // READ_BYTES)) + 1
    with folder.reading(name), folder.open(name) as file:
        for start, stop in pairwise([0, *cuts, len(spans)]):
            low, high = int(spans[start:stop, 0].min()), int(spans[start:stop].sum(axis=1).max())
            data = memoryview(file.read_at(high - low, low))
            for offset, length in spans[start:stop].tolist():
                yield Payload(data[offset - low : offset - low + length], offset)
