"""What LeRobot knows of a dataset apart from its frames: the `meta/` folder of format v3."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from robomind_assets.model.errors import RobomindError
from robomind_assets.model.layout import Array

Feature: TypeAlias = dict[str, Any]
Statistics: TypeAlias = dict[str, dict[str, Array]]

FILES_PER_CHUNK = 1000
DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
CONTROL_FEATURES: dict[str, Feature] = {
    name: {"dtype": "float32" if name == "timestamp" else "int64", "shape": (1,), "names": None}
    for name in ("timestamp", "frame_index", "episode_index", "index", "task_index")
}
# LeRobot looks tasks up in a pandas index.
TASKS_INDEX = {
    "index_columns": ["task"],
    "columns": [{"name": "task", "field_name": "task", "pandas_type": "unicode", "numpy_type": "object"}],
}


def is_picture(feature: Feature) -> bool:
    return feature["dtype"] in ("image", "video")


def is_depth(feature: Feature) -> bool:
    info = feature.get("info") or {}
    return bool(info.get("is_depth_map") or info.get("video.is_depth_map"))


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
        declared = self.features | {key: each for key, each in CONTROL_FEATURES.items() if key not in self.features}
        for key, feature in declared.items():
            if not {"dtype", "shape"} <= feature.keys():
                raise RobomindError(f'Give the feature {key} a dtype and a shape: {{"dtype": "float32", "shape": [7]}}')
        self.features = {key: each | {"shape": tuple(each["shape"])} for key, each in declared.items()}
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
    def load(cls, root: str | os.PathLike[str]) -> "Meta":
        """Read the `meta/` folder of a v3 dataset."""
        folder = Path(root, "meta")
        try:
            info = json.loads((folder / "info.json").read_bytes())
            episodes = pq.read_table(folder / "episodes", columns=["episode_index", "length"]).sort_by("episode_index")
            tasks = pq.read_table(folder / "tasks.parquet").sort_by("task_index").drop_columns("task_index")
            stats = json.loads(file.read_bytes()) if (file := folder / "stats.json").exists() else {}
            return cls(
                info["fps"],
                info["features"],
                episodes["length"].to_numpy(),
                tasks[0].to_pylist(),
                {key: {name: np.array(values) for name, values in each.items()} for key, each in stats.items()},
                info.get("robot_type"),
                info.get("splits", {}),
            )
        except (OSError, ValueError, KeyError) as error:
            raise RobomindError(f"{folder} is not the meta folder of a LeRobot v3 dataset: {error!r}") from error

    def write(self, root: Path, episode_columns: Mapping[str, Any], storage_format: str | None = None) -> None:
        """Write `meta/`. `episode_columns` join the numbering in the episode table."""
        folder = root / "meta"
        (folder / "episodes/chunk-000").mkdir(parents=True, exist_ok=True)
        info = {
            "codebase_version": "v3.0",
            "robot_type": self.robot_type,
            "total_episodes": self.total_episodes,
            "total_frames": self.total_frames,
            "total_tasks": len(self.tasks),
            "chunks_size": FILES_PER_CHUNK,
            "data_files_size_in_mb": 100,
            "video_files_size_in_mb": 200,
            "fps": self.fps,
            "splits": self.splits,
            "data_path": DATA_PATH,
            "video_path": VIDEO_PATH if any(each["dtype"] == "video" for each in self.features.values()) else None,
            "features": self.features,
        }
        write_json(folder / "info.json", info | ({"storage_format": storage_format} if storage_format else {}))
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


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=4, default=np.ndarray.tolist) + "\n", encoding="utf-8")
