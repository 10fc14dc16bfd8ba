"""A release's state and action in one action space: their values, their statistics and their normalisation."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from robomind_assets.dataset.anchors import Anchors, Located
from robomind_assets.dataset.normalizer import STD_FLOOR, Normalizer
from robomind_assets.dataset.spaces import poses
from robomind_assets.dataset.spaces.action_space import ActionSpace
from robomind_assets.dataset.spaces.chunk_statistics import measure_chunks
from robomind_assets.dataset.spaces.timeline import Timeline
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.layout import ACTION, STATE, Array

type Statistics = dict[str, Any]

METHOD = "chunk statistics@1"
ANCHORS_AT_ONCE = 2**13
# Differences between steps are far smaller than positions, so they get a lower floor.
DIFFERENCE_FLOOR = 1e-4


@dataclass(frozen=True)
class SpaceReader:
    """Rows are the timeline's steps."""

    timeline: Timeline
    space: ActionSpace

    @cached_property
    def has_poses(self) -> bool:
        return any(part.kind == "pose" for part in self.space.parts)

    def supplied(self) -> Array:
        """Whether each episode has what this space is made from."""
        store = self.timeline.store
        return poses.has_sound_poses(store) if self.has_poses else np.ones(len(store.release.episodes), bool)

    def require_poses(self, episodes: Array) -> None:
        """Raises if there are such episodes, and pose space would leave them all out."""
        if episodes.any() and not (episodes & self.supplied()).any():
            dataset = self.space.dataset
            raise RobomindError(
                f"None of the chosen episodes of {dataset} has a sound pose: each is missing, not finite, frozen while "
                'the arm moves, or has a quaternion whose length is not 1. Use space="joints", or correct `pose` and '
                f"`rotation` under [datasets.{dataset}.arms] in robomind.toml and build again."
            )

    def read(self, rows: Mapping[str, Array], anchors: Array) -> dict[str, Array]:
        """The state, the action or both, as the model gets them."""
        read, state = {}, None
        if STATE in rows:
            read[STATE] = self.space.encode_state(state := self.of_robot(STATE, rows[STATE]))
        if ACTION in rows:
            if self.space.actions != "absolute" and rows.get(STATE) is not anchors:
                state = self.of_robot(STATE, anchors)
            read[ACTION] = self.space.encode_action(self.of_robot(ACTION, rows[ACTION]), state)
        return read

    def of_robot(self, key: str, steps: Array) -> Array:
        """The robot's own state or command. An arm with no commanded pose is sent to the next step's."""
        timeline, values = self.timeline, self.timeline.values(key, steps)
        if not self.has_poses:
            return values
        names, pieces = timeline.store.columns.canonical[key], []
        for arm in timeline.store.columns.usual_layout.arms:
            commanded = arm.action_pose if key == ACTION else None
            column, positions = poses.pose_column(timeline.store, commanded or str(arm.pose))
            at = timeline.following(steps) if key == ACTION and not commanded else steps
            pieces.append(timeline.values(column, at)[..., positions])
            pieces.append(values[..., [names.index(name) for name in arm.gripper if name in names]])
        return np.concatenate(pieces, axis=-1)

    def statistics(
        self,
        key: str,
        offsets: Array | None = None,
        pad: bool = False,
        per_step: bool = False,
        episodes: Array | None = None,
    ) -> Statistics:
        """Of a feature before normalising, over these episodes or else the default train ones. It is computed once.

        Relative actions are pooled over every chunk: with `pad`, also those that leave their episode.
        Absolute values count once for each step of an episode.
        """
        release = self.timeline.store.release
        is_chunked = offsets is not None and (per_step or (key == ACTION and self.space.actions != "absolute"))
        steps = offsets if is_chunked and offsets is not None else np.zeros(1, np.int64)
        if episodes is None and not is_chunked and self._is_as_recorded(key):
            for row in (row for row in release.statistics if row.feature == key):
                return _as_arrays({name: value for name, value in vars(row).items() if not isinstance(value, str)})
        if episodes is None:
            episodes = release.episodes["default"].to_numpy() & (release.episodes["split"].to_numpy() == "train")
        self.require_poses(episodes)
        if not (chosen := episodes & self.supplied()).any():
            raise RobomindError(
                f"{release.dataset} {release.name} has no train episodes, so nothing to normalise with."
            )
        covered = hashlib.sha256(chosen.tobytes() + self.timeline.frames_per_step.tobytes()).hexdigest()
        name = METHOD, key, steps.tolist(), pad and is_chunked, covered, asdict(replace(self.space, normalizer=None))
        measured = release.computed(name, lambda: self._measure(key, steps, pad, chosen))
        return _as_arrays(measured["per_step" if per_step and is_chunked else "pooled"])

    def normalized(self, method: str, statistics: Mapping[str, Statistics]) -> SpaceReader:
        """`method` is "mean" or "quantile"."""
        middles, scales = {}, {}
        for key, stats in statistics.items():
            floor = np.full(len(self.space.names[key]), STD_FLOOR)
            if key == ACTION and self.space.actions != "absolute":
                floor[[at for part in self.space.parts if part.is_arm for at in part.model[key]]] = DIFFERENCE_FLOOR
            middle, scale = stats["mean"], stats["std"]
            if method == "quantile":
                # A gripper that closes in under 1% of the frames has equal quantiles, so its range is used.
                is_flat = stats["q99"] - stats["q01"] < 2 * floor
                low, high = np.where(is_flat, stats["min"], stats["q01"]), np.where(is_flat, stats["max"], stats["q99"])
                middle, scale = (low + high) / 2, (high - low) / 2
            middles[key], scales[key] = middle.tolist(), np.maximum(scale, floor).tolist()
        return replace(self, space=replace(self.space, normalizer=Normalizer(middles, scales)))

    def _is_as_recorded(self, key: str) -> bool:
        is_changed = any(part.span or part.robot != part.model for part in self.space.parts) or self.has_poses
        return not (is_changed or self.timeline.resamples) and (key == STATE or self.space.actions == "absolute")

    def _measure(self, key: str, offsets: Array, pad: bool, episodes: Array) -> dict[str, Any]:
        segments = self.timeline.segments
        chosen = episodes[segments.positions]
        reach = int(offsets.min()), int(offsets.max())
        anchors = Anchors.over(segments.starts[chosen], segments.stops[chosen], reach, 1, "pad" if pad else "drop")
        blocks = (
            self._steps(key, offsets, anchors.locate(np.arange(start, min(start + ANCHORS_AT_ONCE, len(anchors)))))
            for start in range(0, len(anchors), ANCHORS_AT_ONCE)
        )
        return measure_chunks(blocks, len(anchors), len(offsets), len(self.space.names[key]))

    def _steps(self, key: str, offsets: Array, anchors: Located) -> Iterator[Array]:
        """What `read` gives at each offset, before normalising. Each row is read and converted only once."""
        space = self.space
        wanted = np.clip(anchors.rows + offsets[:, None], anchors.first, anchors.last)
        first = wanted.min()
        is_needed = np.zeros(wanted.max() - first + 1, bool)
        is_needed[wanted - first] = True
        places = np.cumsum(is_needed) - 1
        values = self.of_robot(key, np.flatnonzero(is_needed) + first)
        by_component = [np.ascontiguousarray(own.T) for own in space.split(key, values)]
        references = None
        if key == ACTION and space.actions != "absolute":
            references = space.split(STATE, np.asfortranarray(self.of_robot(STATE, anchors.rows)))
        for rows in wanted:
            at = places[rows - first]
            step = [own.take(at, axis=1, mode="clip").T for own in by_component]
            yield space.join(key, step, references)
            if references and space.actions == "delta":
                references = step


def _as_arrays(statistics: Mapping[str, Any]) -> Statistics:
    return {name: values if name == "count" else np.array(values) for name, values in statistics.items()}
