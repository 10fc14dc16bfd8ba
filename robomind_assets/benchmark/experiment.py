"""What both back ends are asked to do, and what one run of it found. Both are kept as JSON files."""

from pathlib import Path
from typing import Literal, NamedTuple, Self

from pydantic import ValidationError

from robomind_assets.dataset.normalizer import Normalizer
from robomind_assets.model.errors import RobomindError, first_problem
from robomind_assets.model.layout import Frozen, Layout, digest
from robomind_assets.settings.benchmark import Benchmark

type Backend = Literal["hdf5", "paimon"]
BACKENDS: dict[Backend, str] = {"hdf5": "HDF5", "paimon": "Paimon"}


class Document(Frozen):
    format_version: Literal[1] = 1

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self.model_dump_json(), encoding="utf-8")

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise RobomindError(
                f"{path} is no benchmark {cls.__name__.lower()} ({first_problem(error)}). "
                "`robomind benchmark prepare` writes an experiment, and `run` a result."
            ) from None


class SourceEpisode(Frozen):
    """An episode's HDF5 file. `layout` counts into `Sources.layouts`; `kept` is the span left by curation.

    `held` are the frames before a trim or a gap, whose `next_state` action is their own state.
    """

    key: str
    path: str
    fingerprint: str
    split: str
    layout: int
    frame_count: int
    kept: tuple[int, int]
    held: tuple[int, ...] = ()


class Sources(Frozen):
    """All that it takes to read a release's default episodes from their files, without the warehouse."""

    episodes: dict[int, SourceEpisode]
    layouts: list[Layout]
    cameras: dict[str, tuple[int, int]]


class Window(NamedTuple):
    """`position` is its index in `data.windows(...)`; the episode and the frame say the same to the HDF5 back end."""

    position: int
    episode_index: int
    frame_index: int


class Experiment(Document):
    config: Benchmark
    warehouse: str
    dataset: str
    release: str
    snapshots: dict[str, int]
    sources: Sources
    normalizer: Normalizer
    windows: dict[str, list[Window]]

    @property
    def name(self) -> str:
        return digest(self.model_dump(mode="json"))

    @property
    def fingerprints(self) -> dict[str, str]:
        return {episode.key: episode.fingerprint for episode in self.sources.episodes.values()}


class Measurements(Frozen):
    first_batch_seconds: float
    fetch_per_second: float
    fetch_per_cpu_second: float
    loader_per_second: float
    workers_per_second: float
    step_seconds: float
    peak_rss_megabytes: float
    allocated_megabytes: float


class Result(Document):
    """Beside the experiment stands what the back end really met and delivered, which is what `compare` goes by."""

    backend: Backend
    started: float
    ended: float
    experiment: Experiment
    environment: dict[str, str]
    fingerprints: dict[str, str]
    snapshots: dict[str, int]
    normalizer: Normalizer
    windows: dict[str, list[tuple[int, int]]]
    tensors: dict[str, dict[str, str]]
    losses: list[float]
    validation_loss: float | None
    measurements: Measurements
