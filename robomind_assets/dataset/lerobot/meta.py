"""What LeRobot knows of a dataset apart from its frames: the `meta/` folder. `info` models its info.json."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from robomind_assets.dataset.lerobot import info
from robomind_assets.dataset.lerobot.info import FILES_PER_CHUNK, INFO, PATHS, TIMESTAMP, Info
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.layout import Array

# A feature as LeRobot hands it to users. `info.Feature` interprets one.
type Feature = dict[str, Any]
type Statistics = dict[str, dict[str, Array]]

CONTROL_FEATURES: dict[str, Feature] = {
    name: {"dtype": "float32" if name == TIMESTAMP else "int64", "shape": (1,), "names": None}
    for name in (TIMESTAMP, "frame_index", "episode_index", "index", "task_index")
}
# LeRobot looks tasks up in a pandas index.
TASKS_INDEX = {
    "index_columns": ["task"],
    "columns": [{"name": "task", "field_name": "task", "pandas_type": "unicode", "numpy_type": "object"}],
}


def is_picture(feature: Feature) -> bool:
    return info.Feature(**feature).is_picture


def is_depth(feature: Feature) -> bool:
    return bool(feature) and info.Feature(**feature).is_depth


def value_shape(feature: Feature) -> tuple[int, ...]:
    """LeRobot declares a scalar as shape (1,)."""
    return () if feature["shape"] == (1,) else tuple(feature["shape"])


@dataclass
class Meta:
    """Episodes have `lengths` and lie end to end. `features` are as in `info.json`; the control columns are added."""

    fps: float
    features: dict[str, Feature]
    lengths: Sequence[int] | Array
    tasks: Sequence[str]
    stats: Statistics = field(default_factory=dict)
    robot_type: str | None = None
    splits: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        declared = self.features | {
            key: feature for key, feature in CONTROL_FEATURES.items() if key not in self.features
        }
        for key, feature in declared.items():
            if not {"dtype", "shape"} <= feature.keys():
                raise RobomindError(f'Give the feature {key} a dtype and a shape: {{"dtype": "float32", "shape": [7]}}')
        self.features = {key: feature | {"shape": tuple(feature["shape"])} for key, feature in declared.items()}
        self.lengths = np.asarray(self.lengths, np.int64)
        if not (self.fps > 0 and len(self.tasks) and len(self.lengths) and self.lengths.min() > 0):
            raise RobomindError("A dataset needs a positive fps, a task, and episodes of one frame or more.")

    @cached_property
    def starts(self) -> Array:
        """The index of each episode's first frame, and then the number of frames."""
        return np.concatenate([[0], np.cumsum(self.lengths)])

    @property
    def total_episodes(self) -> int:
        return len(self.lengths)

    @property
    def total_frames(self) -> int:
        return int(self.starts[-1])

    @property
    def camera_keys(self) -> list[str]:
        return [key for key, feature in self.features.items() if is_picture(feature)]

    def locate(self, indices: Array) -> tuple[Array, Array]:
        """The episode and the frame of each index."""
        episodes = np.searchsorted(self.starts, indices, side="right") - 1
        return episodes, indices - self.starts[episodes]

    @classmethod
    def load(cls, root: str | os.PathLike[str]) -> Meta:
        """Read the `meta/` folder of a v3 dataset."""
        folder = Path(root, "meta")
        try:
            declared = Info.model_validate_json(Path(root, INFO).read_bytes())
            episodes = pq.read_table(folder / "episodes", columns=["episode_index", "length"]).sort_by("episode_index")
            tasks = pq.read_table(folder / "tasks.parquet").sort_by("task_index").drop_columns("task_index")
            stats = json.loads(file.read_bytes()) if (file := folder / "stats.json").exists() else {}
            return cls(
                int(declared.fps) if declared.fps.is_integer() else declared.fps,
                {key: feature.model_dump(exclude_unset=True) for key, feature in declared.features.items()},
                episodes["length"].to_numpy(),
                tasks[0].to_pylist(),
                {key: {name: np.array(values) for name, values in own.items()} for key, own in stats.items()},
                declared.robot_type,
                declared.splits or {},
            )
        except (OSError, ValueError, KeyError) as error:
            raise RobomindError(f"{folder} is not the meta folder of a LeRobot v3 dataset: {error!r}") from error

    def write(self, root: Path, episode_columns: Mapping[str, Any], storage_format: str | None = None) -> None:
        """Write the `meta/` of format v3. `episode_columns` join the numbering in the episode table."""
        folder = root / "meta"
        (folder / "episodes/chunk-000").mkdir(parents=True, exist_ok=True)
        sizes = {"data_files_size_in_mb": 100, "video_files_size_in_mb": 200}
        write_json(root / INFO, self._info("v3", storage_format) | sizes)
        write_json(folder / "stats.json", self.stats)
        tasks = pa.table({"task_index": np.arange(len(self.tasks)), "task": self.tasks})
        pq.write_table(tasks.replace_schema_metadata({"pandas": json.dumps(TASKS_INDEX)}), folder / "tasks.parquet")
        numbering = {
            "episode_index": np.arange(self.total_episodes),
            "length": self.lengths,
            "dataset_from_index": self.starts[:-1],
            "dataset_to_index": self.starts[1:],
            "meta/episodes/chunk_index": np.zeros(self.total_episodes, np.int64),
            "meta/episodes/file_index": np.zeros(self.total_episodes, np.int64),
        }
        pq.write_table(pa.table(numbering | dict(episode_columns)), folder / "episodes/chunk-000/file-000.parquet")

    def write_v2(self, root: Path, episode_columns: Mapping[str, Any]) -> None:
        """Write the `meta/` of format v2.1, which has no place for the statistics of the whole."""
        folder = root / "meta"
        folder.mkdir(exist_ok=True)
        videos = sum(feature["dtype"] == "video" for feature in self.features.values()) * self.total_episodes
        totals = {"total_videos": videos, "total_chunks": -(-self.total_episodes // FILES_PER_CHUNK)}
        write_json(root / INFO, self._info("v2.1") | totals)
        numbering = {"episode_index": np.arange(self.total_episodes), "length": self.lengths}
        table = pa.table(numbering | dict(episode_columns))

        def rows(columns: Iterable[str]) -> Iterator[dict[str, Any]]:
            return (row for batch in table.select(list(columns)).to_batches(1024) for row in batch.to_pylist())

        def nested(row: dict[str, Any]) -> dict[str, Any]:
            stats: dict[str, dict[str, Any]] = {}
            for column in measured:
                _, key, name = column.split("/")
                stats.setdefault(key, {})[name] = row[column]
            return {"episode_index": row["episode_index"], "stats": stats}

        measured = [column for column in table.column_names if column.startswith("stats/")]
        _write_lines(folder / "episodes.jsonl", rows(column for column in table.column_names if "/" not in column))
        _write_lines(folder / "episodes_stats.jsonl", map(nested, rows(["episode_index", *measured])))
        _write_lines(folder / "tasks.jsonl", ({"task_index": i, "task": task} for i, task in enumerate(self.tasks)))

    def _info(self, version: str, storage_format: str | None = None) -> dict[str, Any]:
        data_path, video_path = PATHS[version]
        declared = Info(
            codebase_version={"v3": "v3.0"}.get(version, version),
            fps=self.fps,
            features={key: info.Feature(**feature) for key, feature in self.features.items()},
            robot_type=self.robot_type,
            total_episodes=self.total_episodes,
            total_frames=self.total_frames,
            splits=self.splits,
            data_path=data_path,
            storage_format=storage_format,
        )
        written = declared.model_dump(exclude=set() if storage_format else {"storage_format"})
        # LeRobot wants a whole rate written as one, and the features as they were given.
        own = {"fps": self.fps, "features": self.features, "total_tasks": len(self.tasks)}
        return written | own | {"video_path": video_path if declared.videos else None}


def _write_lines(path: Path, rows: Iterable[object]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=4, default=np.ndarray.tolist) + "\n", encoding="utf-8")
