"""One dataset of a mixture, with its samples under the names and in the shapes that all of them share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from robomind_assets.dataset.spaces.action_space import ActionSpace
from robomind_assets.dataset.spaces.describe import unknown_arms
from robomind_assets.dataset.spaces.reader import SpaceReader
from robomind_assets.dataset.spaces.slots import in_slots
from robomind_assets.dataset.store import Destinations
from robomind_assets.media import pictures
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.layout import CAMERA_SLOTS, Array
from robomind_assets.training.assembler import Assembler
from robomind_assets.training.windows import Windows

SLOT_KEYS: dict[str, str] = {slot: f"observation.images.{slot}" for slot in CAMERA_SLOTS}


@dataclass(frozen=True)
class Member:
    """`cameras` gives the dataset's own camera for each of the mixture's that it has.

    `pictures` has the shape and type of one sample of each of the mixture's cameras.
    `constants` are the values of a sample for the columns that the dataset does not read itself.
    """

    windows: Windows
    assembler: Assembler
    space: ActionSpace
    features: dict[str, object]
    cameras: dict[str, str]
    pictures: dict[str, tuple[tuple[int, ...], Any]]
    constants: dict[str, Array]

    @classmethod
    def alike(cls, datasets: Sequence[Windows], width: int | None) -> list[Member]:
        """Raises unless their samples can share a batch."""
        members = [_as_it_is(windows) if width is None else _in_slots(windows, width) for windows in datasets]
        if width is not None and (seeing := next((member for member in members if member.cameras), None)):
            members = [_with_every_slot(member, seeing) for member in members]
        first = members[0].features
        for number, other in enumerate(member.features for member in members):
            if key := next((key for key in first | other if first.get(key) != other.get(key)), None):
                raise RobomindError(
                    f"Datasets 0 and {number} differ in {key}: {first.get(key, 'absent')} against "
                    f"{other.get(key, 'absent')}. Give them the same columns, offsets and image_size."
                    + ("" if width else " For unlike robots, pass width=32.")
                )
        return members

    def read(self, indices: Array, into: Destinations) -> dict[str, Array]:
        """Pictures are decoded `into` place, and the other columns returned. A constant has one row for all."""
        for key in into.keys() - self.cameras.keys():
            for out in into[key]:
                out[...] = 0
        own = {camera: into[key] for key, camera in self.cameras.items()}
        read = self.assembler.read(self.windows.locate(indices), np.empty, into=own)
        names = {
            f"{own}{end}": f"{key}{end}" for key, own in self.cameras.items() for end in ("_is_pad", "_is_missing")
        }
        constants = {key: one[None] for key, one in self.constants.items()}
        return constants | {names.get(key, key): values for key, values in read.items()}

    def finish(self, sample: dict[str, Any]) -> Any:
        """Apply the dataset's `transforms`, and then its `adapter`."""
        names = {own: key for key, own in self.cameras.items()}
        for own, transform in self.windows.transforms.items():
            if own in self.assembler.columns:
                sample[names.get(own, own)] = transform(sample[names.get(own, own)])
        return self.windows.adapter(sample) if self.windows.adapter else sample

    def expect(self, indices: Array) -> None:
        if self.windows.timeline.store.reads_ahead:
            self.windows.timeline.expect(self.assembler.rows(self.windows.locate(indices))[0])


def _as_it_is(windows: Windows) -> Member:
    store, assembler = windows.timeline.store, windows.assembler
    shapes = {}
    for key in (key for key in assembler.columns if key in store.columns.cameras):
        one = pictures.empty(store.columns.cameras[key], 0, size=store.size(key))
        shapes[key] = (*np.shape(assembler.offsets.get(key, 0)), *one.shape[1:]), one.dtype
    return Member(windows, assembler, windows.action_space, windows.features, {key: key for key in shapes}, shapes, {})


def _in_slots(windows: Windows, width: int) -> Member:
    own, store = _as_it_is(windows), windows.timeline.store
    dataset, offered = store.release.dataset, store.columns
    if store.encoded:
        raise RobomindError("A mixture with a width decodes its pictures itself. Leave out encoded=True.")
    if not offered.usual_layout.arms:
        raise unknown_arms(dataset)
    colour = [key for key in own.cameras if offered.cameras[key].kind == "colour"]
    slots = {SLOT_KEYS[slot]: key for slot, key in offered.in_slots(colour).items()}
    if colour and not slots:
        raise offered.no_slots()
    space = in_slots(own.space, width)
    columns = [key for key in own.assembler.columns if key not in colour or key in slots.values()]
    offsets = {key: span for key, span in own.assembler.offsets.items() if key in columns}
    assembler = replace(own.assembler, columns=columns, offsets=offsets, space=SpaceReader(windows.timeline, space))
    masks = {f"{key}_mask": space.mask(key) for key in space.names if key in columns}
    features = {key: value for key, value in own.features.items() if key.removeprefix("offsets of ") not in colour}
    features |= {key: {"components": tuple(names)} for key, names in space.names.items() if key in columns}
    for key, camera in slots.items():
        features |= _camera_features(own.features, camera, key)
    cameras = {key: key for key in own.cameras if key not in colour} | slots
    shapes = {key: own.pictures[camera] for key, camera in cameras.items()}
    return Member(windows, assembler, space, features, cameras, shapes, masks)


def _with_every_slot(member: Member, seeing: Member) -> Member:
    """Every slot is like the first that `seeing` fills. An empty one is black."""
    like = next((key for key in SLOT_KEYS.values() if key in seeing.cameras), None)
    if like is None:
        return member
    features, constants, steps = dict(member.features), dict(member.constants), seeing.pictures[like][0][:-3]
    for key in SLOT_KEYS.values():
        usual = _camera_features(seeing.features, like, key)
        if key in member.cameras and (own := _camera_features(member.features, key, key)) != usual:
            raise RobomindError(
                f"{member.cameras[key]} of {member.space.dataset} is {own}, and the mixture's cameras are {usual}. "
                "Give every dataset the same image_size, and every camera the same offsets."
            )
        features |= usual
        constants[f"{key}_is_missing"] = np.full(steps, key not in member.cameras)
        if steps:
            constants[f"{key}_is_pad"] = np.zeros(steps, bool)
    shapes = member.pictures | dict.fromkeys(SLOT_KEYS.values(), seeing.pictures[like])
    return replace(member, features=features, pictures=shapes, constants=constants)


def _camera_features(features: Mapping[str, object], camera: str, name: str) -> dict[str, object]:
    return {prefix + name: features[prefix + camera] for prefix in ("", "offsets of ") if prefix + camera in features}
