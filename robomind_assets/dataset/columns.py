"""The columns that a release offers, and which of its episodes can supply a choice of them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

import numpy as np

from robomind_assets.dataset.options import flag
from robomind_assets.lake.read.release import Release
from robomind_assets.model.errors import RobomindError, unknown
from robomind_assets.model.layout import CAMERA_SLOTS, TASK, Array, Camera, Layout, Signal

ALWAYS = ("episode_index", "frame_index", "task")
ON_REQUEST = ("timestamp", "subtask", "episode_key")


def in_split(release: Release, split: str | None) -> Array:
    """Whether each episode is in this split; None stands for any."""
    splits = release.episodes["split"].to_numpy()
    if split is not None and split not in splits:
        table = f"[datasets.{release.dataset}]"
        remedy = f"To hold episodes out, set `validation_fraction` under {table} in robomind.toml." * (split == "val")
        raise unknown("split", split, sorted(set(splits)), remedy)
    return np.ones(len(splits), bool) if split is None else np.asarray(splits == split)


def with_assumed_rate(release: Release) -> Array:
    """Whether each episode's `fps` is a guess."""
    layouts, which = release.layouts
    return np.asarray(np.array([layout.fps_assumed for layout in layouts])[which])


class Columns:
    """Shapes and sizes are the commonest over the whole release, so that train and val agree."""

    def __init__(self, release: Release) -> None:
        self._release = release
        layouts, which = release.layouts
        self.canonical = layouts[0].recipe.features
        self.usual_layout = layouts[np.bincount(which).argmax()]
        self.signals: dict[str, Signal] = {}
        self.cameras: dict[str, Camera] = {}
        for number, _ in Counter(which.tolist()).most_common():
            for signal in layouts[number].signals:
                self._offer(signal)
            for camera in layouts[number].cameras:
                if camera.usable:
                    self.cameras.setdefault(camera.key, camera)
        self.default_cameras = [camera["key"] for camera in release.record.cameras]
        for each in release.record.cameras:
            self.cameras[each["key"]] = self.cameras[each["key"]].but(height=each["height"], width=each["width"])

    def _offer(self, signal: Signal) -> None:
        if (signal.name, signal.dtype) == (TASK, "str"):
            return  # It reaches samples as `task`.
        # ALOHA's own `action`, for one, stays within reach at its own precision.
        key = f"source/{signal.name}" if signal.name in (*self.canonical, *ALWAYS, *ON_REQUEST) else signal.name
        usual = self.signals.setdefault(key, signal)
        if usual.shape == signal.shape and usual.dtype != signal.dtype:
            self.signals[key] = usual.but(dtype=np.promote_types(usual.dtype, signal.dtype).name)

    @property
    def names(self) -> list[str]:
        return [*self.canonical, *self.cameras, *ALWAYS, *ON_REQUEST, *self.signals]

    def expand(self, patterns: Iterable[str]) -> list[str]:
        """Column names, with `*` standing for anything."""
        names, chosen = self.names, []
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            found = [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]
            if not found:
                raise unknown("column", pattern, names)
            chosen += found
        return chosen

    def choose(self, columns: Sequence[str] | None, cameras: Sequence[str] | None, depth: bool) -> list[str]:
        chosen = list(self.canonical) if columns is None else self.expand(columns)
        colour = {camera.name: key for key, camera in self.cameras.items() if camera.kind == "colour"}
        if cameras is None and columns is None:
            chosen += self.default_cameras
        for camera in [cameras] if isinstance(cameras, str) else cameras or ():
            if camera not in colour and camera not in colour.values():
                raise unknown("camera", camera, colour)
            chosen.append(colour.get(camera, camera))
        if flag("depth", depth):
            shown = {name for name, key in colour.items() if key in chosen}
            depths = [key for key, camera in self.cameras.items() if camera.kind == "depth"]
            if not depths:
                raise RobomindError(f"{self._release.dataset} has no usable depth. Leave out depth=True.")
            chosen += [key for key in depths if self.cameras[key].name in shown] or depths
        return list(dict.fromkeys([*chosen, *ALWAYS]))

    def supplied(self, key: str) -> Array:
        """Whether each episode has this column."""

        def has(layout: Layout) -> bool:
            if key in self.cameras:
                return bool((camera := layout.camera(key)) and camera.usable)
            if key in self.signals:
                return bool(
                    (signal := layout.signal(self.signals[key].name)) and signal.shape == self.signals[key].shape
                )
            return True

        layouts, which = self._release.layouts
        return np.asarray(np.array([has(layout) for layout in layouts])[which])

    def usual_sizes(self, episodes: Array) -> dict[str, tuple[int, int]]:
        """For the cameras whose usual size none of these episodes has, their commonest."""
        layouts, which = self._release.layouts
        counts: dict[str, Counter[tuple[int, int]]] = {key: Counter() for key in self.cameras}
        for number, count in Counter(which[episodes].tolist()).items():
            for camera in (camera for camera in layouts[number].cameras if camera.usable):
                counts[camera.key][camera.size] += count
        return {key: own.most_common(1)[0][0] for key, own in counts.items() if own and not own[self.cameras[key].size]}

    def in_slots(self, keys: Iterable[str]) -> dict[str, str]:
        """Which of these colour cameras fills each slot of a mixture. One that is named after a slot fills it."""
        names = {
            self.cameras[key].name: key for key in keys if key in self.cameras and self.cameras[key].kind == "colour"
        }
        wanted = {slot: (*dict(self.usual_layout.camera_slots).get(slot, ()), slot) for slot in CAMERA_SLOTS}
        found = {slot: [names[name] for name in own if name in names] for slot, own in wanted.items()}
        return {slot: keys[0] for slot, keys in found.items() if keys}

    def no_slots(self) -> RobomindError:
        dataset, camera = self._release.dataset, next(iter(self.cameras.values())).name
        return RobomindError(
            f"No slot is known for these cameras of {dataset}. Under [datasets.{dataset}] in robomind.toml, write "
            f'camera_slots = {{ base = "{camera}" }}, with left_wrist and right_wrist if it has those, and build again.'
        )

    def of_other_size(self, key: str, size: tuple[int, int]) -> Array:
        """Whether each episode's pictures differ from this size."""
        layouts, which = self._release.layouts
        cameras = (layout.camera(key) for layout in layouts)
        return np.asarray(np.array([bool(camera and camera.size != size) for camera in cameras])[which])
