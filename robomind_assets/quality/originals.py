"""What was seen of a compact episode's pictures before they were encoded, which hides repeats and duplicates."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from robomind_assets.model.layout import Array, Frozen
from robomind_assets.quality.measurements import pictures_digest, repeats, runs

# Stands for no error at all.
HIGHEST_PSNR = 99.0


class Stretch(Frozen):
    """Frames of one camera, both ends included, and the greatest brightness among them."""

    camera: str
    start: int
    end: int
    brightness: float


class Originals(Frozen):
    """`black` is under `black_level`, the threshold of the time. `psnr` is that of the video against the originals."""

    digest: str
    black_level: float
    black: tuple[Stretch, ...]
    frozen: tuple[Stretch, ...]
    psnr: float | None

    @classmethod
    def measure(
        cls, spans: Mapping[str, Array], brightness: Mapping[str, Array], black_level: float, psnr: float | None
    ) -> Originals:
        """`spans` are of every colour camera, and `brightness` of each frame of those that were encoded."""
        black: list[Stretch] = []
        frozen: list[Stretch] = []
        for key, levels in brightness.items():
            contents = spans[key][:, 1:]
            black += _stretches(key, runs(levels < black_level), levels)
            frozen += _stretches(key, repeats((contents[1:] == contents[:-1]).all(axis=1)), levels)
        digest = pictures_digest(list(spans.values()))
        return cls(digest=digest, black_level=black_level, black=tuple(black), frozen=tuple(frozen), psnr=psnr)

    @classmethod
    def parse(cls, text: str) -> Originals | None:
        return cls.model_validate_json(text) if text else None

    @cached_property
    def text(self) -> str:
        return self.model_dump_json()


def psnr(squared_errors: Sequence[float]) -> float | None:
    """In decibels, from the mean squared error of each of some 8-bit pictures."""
    if not squared_errors:
        return None
    mean = sum(squared_errors) / len(squared_errors)
    return min(round(10 * math.log10(255**2 / mean), 2), HIGHEST_PSNR) if mean else HIGHEST_PSNR


def _stretches(key: str, found: list[tuple[int, int]], levels: Array) -> Iterator[Stretch]:
    for start, end in found:
        yield Stretch(camera=key, start=start, end=end, brightness=round(float(levels[start : end + 1].max()), 3))
