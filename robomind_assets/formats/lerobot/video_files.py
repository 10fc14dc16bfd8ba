"""Finding a camera's MP4s: where `video_path` says, or else in the one folder that is named after the camera."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import count

from robomind_assets.dataset.lerobot.info import Info

NUMBER = re.compile(r"\d+")


class VideoFiles:
    """One camera's files among `files`. A v2 file is numbered by its episode, a v3 file by its chunk and its index."""

    def __init__(self, info: Info, key: str, files: Collection[str]) -> None:
        self._info, self.key, self._files = info, key, files
        self._elsewhere: dict[tuple[int, ...], str] = {}
        self._any_declared = False
        self._declared(0, 0, 0)

    @property
    def any_found(self) -> bool:
        """Whether any path that was asked for so far exists."""
        return self._any_declared or bool(self._elsewhere)

    def path(self, episode: int, chunk: int | None = None, index: int | None = None) -> str | None:
        """Where the file is or ought to be. None if neither is known."""
        if chunk is None or index is None:
            return self._elsewhere.get((episode,)) or self._declared(
                episode, episode // self._info.chunks_size, episode
            )
        return self._elsewhere.get((chunk, index)) or self._declared(episode, chunk, index)

    def in_order(self) -> Iterator[str]:
        """The v3 files from the first one on, until one is missing."""
        seen = set()
        for number in count():
            name = self.path(number, *divmod(number, self._info.chunks_size))
            if name is None or name not in self._files or name in seen:
                return
            seen.add(name)
            yield name

    def look_elsewhere(self) -> bool:
        """Only if no declared file exists, and only one folder fits: another may hold a stale copy."""
        name = _short_name(self.key)
        if self._any_declared or [_short_name(key) for key in self._info.videos].count(name) > 1:
            return False
        width = 1 if self._info.file_per_episode else 2
        by_pattern = defaultdict(list)
        for file in (file for file in self._files if file.endswith(".mp4")):
            parts = file.removesuffix(".mp4").split("/")
            if camera := next((part for part in parts if _short_name(part) == name), None):
                rest = "/".join(part for part in parts if part != camera)
                numbers = tuple(map(int, NUMBER.findall(rest)[-width:]))
                by_pattern[camera, parts[0], NUMBER.sub("", rest)].append((numbers, file))
        if len(by_pattern) == 1:
            (numbered,) = by_pattern.values()
            self._elsewhere = dict(numbered) if len(dict(numbered)) == len(numbered) else {}
        return bool(self._elsewhere)

    def _declared(self, episode: int, chunk: int, index: int) -> str | None:
        if self._elsewhere:
            return None
        fields = {"episode_index": episode, "file_index": index, "chunk_index": chunk, "episode_chunk": chunk}
        try:
            name = (self._info.video_path or "").format(video_key=self.key, **fields)
        except LookupError, ValueError, AttributeError, TypeError:
            return None
        self._any_declared |= name in self._files
        return name or None


def _short_name(key: str) -> str:
    """`observation.images.Top-Left`, `observation_image_top_left` and `top_left` are one camera."""
    letters = re.sub(r"[\W_]", "", key.lower())
    return re.sub(r"^(observations?)?(images?)?", "", letters) or "image"


def folders(files: Collection[str]) -> list[str]:
    """Those that hold MP4s."""
    return sorted({file.rpartition("/")[0] or "." for file in files if file.endswith(".mp4")})
