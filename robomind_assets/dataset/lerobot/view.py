"""A release as LeRobot numbers it. The facade, the `paimon` storage format and the export all read through this."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from robomind_assets import storage
from robomind_assets.dataset import filters
from robomind_assets.dataset.columns import ALWAYS, Columns, in_split, with_assumed_rate
from robomind_assets.dataset.lerobot.meta import CONTROL_FEATURES, Feature, Meta
from robomind_assets.dataset.options import flag, positive_number
from robomind_assets.dataset.reader import ReleaseReader
from robomind_assets.dataset.release_store import ReleaseStore
from robomind_assets.dataset.spaces.timeline import RATE_TOLERANCE, Timeline, assumed_rate_note
from robomind_assets.dataset.store import Allocate, Pixels, Read
from robomind_assets.lake.read.release import Release
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.layout import ACTION, STATE, Array, Camera, Fit, Signal, digest
from robomind_assets.settings import as_size

log = logging.getLogger("robomind_assets")

ORIGIN_FILE = "robomind_release.json"
# Changes when the same release would get other episodes or values, so that nothing made before is taken for current.
NUMBERING = "an episode for each segment@3"
AXES = ["height", "width", "channels"]


@dataclass(frozen=True)
class Choices:
    """What a view holds; `Dataset.lerobot` describes each. It survives JSON, since checkpoints record it.

    With `signals_in_state` the signals follow the state's own components, where every policy reads them.
    GR00T's `annotations` are numbers in the source's list of tasks, which is not the view's list.
    """

    cameras: Sequence[str] | None = None
    depth: bool = False
    signals: Sequence[str] = ()
    image_size: tuple[int, int] | None = None
    fit: Fit | None = None
    where: str | None = None
    fraction: float = 1
    signals_in_state: bool = False
    annotations: bool = True

    def __post_init__(self) -> None:
        vars(self).update(depth=flag("depth", self.depth), image_size=as_size(self.image_size))
        if positive_number("fraction", self.fraction) > 1:
            raise RobomindError(f"fraction is {self.fraction}. Give a share of the episodes, up to 1.")
        if not isinstance(self.where, str | None):
            raise RobomindError(
                """Write this filter in SQL, as in where="task = 'pour'", so that it can be recorded."""
            )


class View:
    """The kept frames of the default episodes, train before val, at one rate and numbered consecutively from 0.

    Each segment is one of LeRobot's episodes, since only an episode's end stops LeRobot's windows.
    It is a `FrameStore` whose rows are LeRobot's `index`. It pickles to a few names.
    """

    def __init__(
        self, release: Release, storage_options: storage.Options = None, split: str | None = "train", **choices: Any
    ) -> None:
        self.release, self.storage_options, self.split = release, storage_options, split
        self.choices = chosen = Choices(**choices)
        sizes = Columns(release).usual_sizes(self._default) if chosen.where else None
        self.store = ReleaseStore(release, storage_options, chosen.image_size, fit=chosen.fit, sizes=sizes)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(View, **vars(self.choices)), (self.release, self.storage_options, self.split)

    def of_split(self, split: str) -> View:
        return self if split == self.split else View(self.release, self.storage_options, split, **vars(self.choices))

    def without_unasked_depth(self) -> View:
        """An imported dataset shows its depth unless cameras are chosen, so this chooses the default ones."""
        offered = self.store.columns
        shown = (offered.cameras[column] for column in self.columns.values() if column in offered.cameras)
        if self.choices.depth or all(camera.kind == "colour" for camera in shown):
            return self
        choices = vars(self.choices) | {"cameras": offered.default_cameras}
        return View(self.release, self.storage_options, self.split, **choices)

    @cached_property
    def timeline(self) -> Timeline:
        timeline = Timeline(self.store, self.fps, RATE_TOLERANCE)
        timeline.refuse_assumed_rate(self._default & (timeline.frames_per_step != 1), "brought to LeRobot's one rate")
        return timeline

    @property
    def has_published_statistics(self) -> bool:
        """Whether the release's own statistics are those of this view's state and action."""
        return not (self.choices.where or self.choices.fraction < 1 or self._resampled.any() or self.state_signals)

    @property
    def origin(self) -> dict[str, Any]:
        """All that it takes to open this view again, but for credentials, and the rate that a policy learns from it."""
        release = self.release
        return {
            "warehouse": release.warehouse,
            "dataset": release.dataset,
            "release": release.name,
            "digest": release.record.digest,
            "fps": self.fps,
            "fps_assumed": self.fps_assumed,
            "view": {"split": self.split} | vars(self.choices),
        }

    @classmethod
    def reopen(cls, origin: Mapping[str, Any], storage_options: storage.Options = None) -> View:
        release = Release(origin["warehouse"], origin["dataset"], origin["release"])
        if release.record.digest != origin["digest"]:
            raise RobomindError(
                f"{release.dataset} {release.name} in {release.warehouse} holds other data than the release of that "
                "name did before. Use the original warehouse, or start afresh from this release."
            )
        return cls(release, storage_options, **origin["view"])

    def prepare(self) -> None:
        """Build the cache now, so that workers only map it, and say what LeRobot will not see as recorded."""
        self.store.prepare([*self.columns.values(), *self.state_signals])
        if left_out := int((self._in_split & ~self._complete).sum()):
            log.warning("%d episodes of %s lack a chosen column and are left out.", left_out, self.release.dataset)
        _, parts = np.unique(self.positions, return_counts=True)
        if split := int((parts > 1).sum()):
            log.warning("%d episodes have gaps in their clock. LeRobot gets each unbroken part as an episode.", split)
        if self.fps_assumed:
            log.warning("%s", assumed_rate_note(self.release.dataset, self.fps))
        if other := int((self._resampled & self._in_split).sum()):
            log.warning("LeRobot has one rate, so %d episodes are resampled to %s Hz.", other, self.fps)

    @cached_property
    def meta(self) -> Meta:
        """Without statistics, which take a while: see `statistics.train_statistics`."""
        splits = self._of_episodes("split")
        ranges = {name: np.flatnonzero(splits == name) for name in dict.fromkeys(splits)}
        return Meta(
            self.fps,
            {key: self._feature(key, column) for key, column in self.columns.items()},
            (self.timeline.segments.stops - self.timeline.segments.starts)[self._segment_numbers],
            list(self._task_numbers),
            robot_type=self.release.layout(self.positions[0]).robot,
            splits={name: f"{numbers[0]}:{numbers[-1] + 1}" for name, numbers in ranges.items()},
        )

    def episode_columns(self) -> dict[str, Any]:
        """For LeRobot's episode table. The key, the index and the first frame lead back to the release."""
        tasks = [list(dict.fromkeys(self._stored("task", rows))) for rows in self._task_changes]
        first_frames = self._first_rows - self.release.starts[self.positions]
        return {
            "tasks": tasks,
            "episode_key": self._of_episodes("episode_key"),
            "release_episode_index": self.release_episode_indices,
            "start_frame": first_frames,
        }

    @property
    def release_episode_indices(self) -> Array:
        """For each of LeRobot's episodes, its `episode_index` everywhere else."""
        return self._of_episodes("episode_index")

    def read(self, rows: Mapping[str, Array], allocate: Allocate) -> Read:
        stored = {self.columns[key]: self._steps(indices) for key, indices in rows.items() if key in self.columns}
        read: dict[str, Any] = self.timeline.read(stored, allocate)
        if STATE in rows and self.state_signals:
            steps = stored[column := self.columns[STATE]]
            parts = [read[column], *(self.timeline.values(signal, steps) for signal in self.state_signals)]
            read[column] = np.concatenate([part.reshape(*steps.shape, -1) for part in parts], -1, dtype=np.float32)
        return {
            key: self._shaped(key, indices, read) if key in self.columns else self._control(key, indices)
            for key, indices in rows.items()
        }

    def values(self, key: str, indices: Array) -> Array:
        """One feature, with pictures as (..., height, width, channels)."""
        read: Any = self.read({key: indices}, np.empty)[key]
        return np.asarray(read.values if isinstance(read, Pixels) else read)

    def release_rows(self, indices: Array) -> Array:
        """Of the nearest recorded frames."""
        return self.timeline.nearest(self._steps(indices))

    def _steps(self, indices: Array) -> Array:
        episodes, frames = self.meta.locate(indices)
        return np.asarray(self.timeline.segments.starts[self._segment_numbers[episodes]] + frames)

    @cached_property
    def _resampled(self) -> Array:
        return np.asarray(self._default & (self.timeline.frames_per_step != 1))

    @cached_property
    def state_signals(self) -> list[str]:
        """The signals that follow the state's own components."""
        offered = self.store.columns
        signals = list(dict.fromkeys(offered.expand(self.choices.signals))) if self.choices.signals_in_state else []
        for key in signals:
            if key not in offered.signals or offered.signals[key].dtype == "str" or STATE not in offered.canonical:
                raise RobomindError(f"{key} cannot join {STATE}: that takes a state, and a signal of numbers.")
        return signals

    @cached_property
    def columns(self) -> dict[str, str]:
        """The release's column for each feature. Derived columns are kept, and all of an imported dataset's own."""
        offered, choices = self.store.columns, self.choices
        chosen = offered.choose(None, choices.cameras, choices.depth)
        chosen += [] if choices.signals_in_state else offered.expand(choices.signals)
        per_frame = {key: signal for key, signal in offered.signals.items() if not signal.is_episode_vector}
        own = [key for key, signal in per_frame.items() if signal.derived or self._imported]
        if not choices.annotations:
            own = [key for key in own if not (key.startswith("annotation.") and "int" in per_frame[key].dtype)]
        if self._imported and choices.cameras is None:
            own += [key for key, camera in offered.cameras.items() if camera.kind == "depth"]
        chosen += [key for key in own if offered.supplied(key)[self._default].all()]
        derived = (*ALWAYS, *CONTROL_FEATURES, *offered.canonical)
        # LeRobot takes a slash in a name for nesting.
        others = {key.replace("/", "."): key for key in chosen if key.removeprefix("source/") not in derived}
        recipe = self.release.layout(0).recipe
        # An imported state or action keeps its own type and shape, unless settings make it from something else.
        made_of = {STATE: recipe.state, ACTION: () if recipe.next_state else recipe.action}
        as_recorded = [key for key in made_of if self._imported and made_of[key] == (key,)]
        return {key: f"source/{key}" if key in as_recorded else key for key in offered.canonical} | others

    @cached_property
    def positions(self) -> Array:
        """Where each episode is in the release. The parts of one whose clock has gaps share a position."""
        return np.asarray(self.store.segments.positions[self._segment_numbers])

    @cached_property
    def _segment_numbers(self) -> Array:
        splits = self.release.episodes["split"].to_numpy()
        self._require_episodes()
        positions = self.store.segments.positions
        numbers = np.flatnonzero((self._in_split & self._complete)[positions])
        splits = splits[positions[numbers]]
        return np.asarray(numbers[np.lexsort((splits, splits != "train"))])

    def _require_episodes(self) -> None:
        if not (in_split(self.release, self.split).any() and self.has_episodes):
            raise RobomindError(
                f"{self.release.dataset} {self.release.name} has no {self.split or 'usable'} episode that is "
                f"successful, not excluded, and has all of {', '.join(self.columns)}."
                + (f" It must also match {self.choices.where!r}." if self.choices.where else "")
            )

    @property
    def has_episodes(self) -> bool:
        return bool((self._in_split & self._complete).any())

    @cached_property
    def fps(self) -> float:
        """Of rates that differ, the rounded median."""
        self._require_episodes()
        rates = self.release.episodes["fps"].to_numpy()[self._default]
        rate = float(np.median(rates))
        return max(1, round(rate)) if np.ptp(rates) or rate.is_integer() else rate

    @property
    def fps_assumed(self) -> bool:
        """Whether `fps` rests on any episode whose rate is a guess."""
        return bool(with_assumed_rate(self.release)[self._default].any())

    @cached_property
    def _default(self) -> Array:
        """With other cameras chosen, an episode needs those instead of the default ones."""
        episodes = self.release.episodes
        chosen = np.array(episodes["default" if self.choices.cameras is None else "success"])
        chosen &= episodes["excluded"].is_null().to_numpy()
        if self.choices.where:
            chosen &= filters.matching(ReleaseReader(self.release).episodes(), self.choices.where)
        if self.choices.fraction < 1:
            # By a hash of the key, so that a smaller fraction is part of a larger one.
            ranks = np.array([digest("fraction", key) for key in episodes["episode_key"].to_pylist()])
            splits = episodes["split"].to_numpy()
            for split in set(splits):
                own = np.flatnonzero(chosen & (splits == split))
                chosen[own[ranks[own].argsort()[math.ceil(round(self.choices.fraction * len(own), 9)) :]]] = False
        return chosen

    @cached_property
    def _in_split(self) -> Array:
        return np.asarray(
            self._default & (self.split is None or self.release.episodes["split"].to_numpy() == self.split)
        )

    @cached_property
    def _complete(self) -> Array:
        return np.all(
            [self.store.columns.supplied(column) for column in [*self.columns.values(), *self.state_signals]], axis=0
        )

    @cached_property
    def _imported(self) -> bool:
        return bool(self.release.layout(0).contract)

    @cached_property
    def _first_rows(self) -> Array:
        return np.asarray(self.store.segments.starts[self._segment_numbers])

    @cached_property
    def _stop_rows(self) -> Array:
        return np.asarray(self.store.segments.stops[self._segment_numbers])

    def _of_episodes(self, column: str) -> Array:
        return np.asarray(self.release.episodes[column].to_numpy()[self.positions])

    def _stored(self, column: str, rows: Array) -> Any:
        return self.store.read({column: rows}, np.empty)[column]

    @cached_property
    def _task_changes(self) -> list[Array]:
        """The rows of each episode at which a task begins."""
        begins, stops = self.release.tasks[0], self._stop_rows
        spans = map(slice, begins.searchsorted(self._first_rows, "right") - 1, begins.searchsorted(stops), strict=True)
        return [begins[span] for span in spans]

    @cached_property
    def _task_numbers(self) -> dict[str, int]:
        """In the source's order if it had one, else as they appear."""
        rows = np.concatenate(self._task_changes)
        if self._has_own("task_index"):
            rows = rows[np.argsort(self._stored("task_index", rows), kind="stable")]
        return {task: number for number, task in enumerate(dict.fromkeys(self._stored("task", rows)))}

    def _has_own(self, column: str) -> bool:
        offered = self.store.columns
        return self._imported and column in offered.signals and bool(offered.supplied(column)[self.positions].all())

    @cached_property
    def _has_clock(self) -> bool:
        return self._has_own("source/timestamp") and not self._resampled.any()

    def _control(self, key: str, indices: Array) -> Array:
        episodes, frames = self.meta.locate(indices)
        rows = self.release_rows(indices)
        if key == "task":
            return np.asarray(self._stored("task", rows))
        if key == "task_index":
            return np.asarray(np.vectorize(self._task_numbers.__getitem__, [np.int64])(self._stored("task", rows)))
        if key == "timestamp" and self._has_clock:
            origins = self.release.starts[self.positions[episodes]]
            now, kept_from, began = self._stored("source/timestamp", np.stack([rows, rows - frames, origins]))
            return np.asarray(now - (kept_from - began), np.float32)
        if key == "timestamp":
            return np.asarray(frames / self.fps, np.float32)
        return np.array({"frame_index": frames, "episode_index": episodes, "index": indices}[key])

    def _shaped(self, key: str, rows: Array, read: Mapping[str, Any]) -> Any:
        values = read[self.columns[key]]
        return values.reshape(rows.shape) if self.meta.features[key]["shape"] == (1,) else values

    def _feature(self, key: str, column: str) -> Feature:
        offered = self.store.columns
        if column in offered.cameras:
            return _picture_feature(offered.cameras[column], self.store.size(column), self._imported)
        names = offered.canonical.get(key)
        if key == STATE and self.state_signals:
            widths = {signal: offered.signals[signal].width for signal in self.state_signals}
            names = (*offered.canonical[key], *(f"{name}_{i}" for name, width in widths.items() for i in range(width)))
            return {"dtype": "float32", "shape": (len(names),), "names": names}
        if column in offered.canonical:
            return {"dtype": "float32", "shape": (len(offered.canonical[column]),), "names": names}
        signal = offered.signals.get(column) or Signal(name=column, dtype="str", shape=())
        dtype = "string" if signal.dtype == "str" else signal.dtype
        return {"dtype": dtype, "shape": signal.shape or (1,), "names": names or signal.names}


def _picture_feature(camera: Camera, size: tuple[int, int], imported: bool) -> Feature:
    if camera.kind == "depth":
        info = {"is_depth_map": True, "depth_unit": "mm"}
        return {"dtype": "video" if camera.is_video else "image", "shape": (*size, 1), "names": AXES, "info": info}
    # LeRobot hands its trainer uint8 only for video, so only what it recorded as images is declared so.
    return {"dtype": "image" if imported and not camera.is_video else "video", "shape": (*size, 3), "names": AXES}
