"""How a robot's HDF5 files are laid out. Users and `formats/hdf5/robots.toml` describe robots with the same keys."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from robomind_assets.model.layout import CameraSlot, ColourOrder, RecordedRotation, Side
from robomind_assets.settings.base import Section, Strings

NEXT_STATE = "next_state"


def _expand_ranges(names: tuple[str, ...]) -> tuple[str, ...]:
    """`joint_{0..2}` stands for joint_0, joint_1 and joint_2."""
    expanded = []
    for name in names:
        match = re.fullmatch(r"(.*)\{(\d{1,3})\.\.(\d{1,3})\}(.*)", name)
        expanded += [f"{match[1]}{i}{match[4]}" for i in range(int(match[2]), int(match[3]) + 1)] if match else [name]
    return tuple(expanded)


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


type Names = Annotated[Strings, AfterValidator(_expand_ranges)]
type Paths = Annotated[Strings, AfterValidator(lambda paths: tuple(path.strip("/") for path in paths))]
type OnePath = Annotated[str, AfterValidator(lambda path: path.strip("/"))]


class ArmSettings(Section):
    """One `arms.left` or `arms.right` table. `joints` and `gripper` name components, and take `*`."""

    joints: Names = ()
    gripper: Names = ()
    gripper_range: tuple[float, float] | None = None
    pose: OnePath | None = None
    action_pose: OnePath | None = None
    rotation: RecordedRotation | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.gripper_range and self.gripper_range[0] == self.gripper_range[1]:
            raise ValueError("gripper_range is [OPEN, CLOSED], which must differ")
        return self


class Robot(Section):
    """Paths are those of datasets in the file; `cameras`, `depth`, `streams`, `ignore` and `widths` take `*`."""

    state: Paths = ()
    action: Paths = ()
    state_names: Names = ()
    action_names: Names = ()
    partial: bool = False
    widths: dict[str, PositiveInt] = Field(default_factory=dict)
    cameras: Paths = ()
    depth: Paths = ()
    streams: Paths = ()
    ignore: Paths = ()
    colour_order: Annotated[ColourOrder, BeforeValidator(_lower)] = "standard"
    colour_order_group: str | None = None
    fps: PositiveFloat = 30.0
    timestamps: OnePath | None = None
    instruction: str | None = None
    align: Literal["exact", "resample", "nearest", "previous", "interpolate"] = "exact"
    align_to: PositiveFloat | OnePath | None = None
    tolerance: NonNegativeFloat | dict[str, NonNegativeFloat] | None = None
    clocks: dict[str, OnePath] = Field(default_factory=dict)
    joints: Names = ()
    upside_down: bool | None = None
    episode_column: str | None = None
    order_column: str | None = None
    arms: dict[Side, ArmSettings] = Field(default_factory=dict)
    camera_slots: dict[CameraSlot, Strings] = Field(default_factory=dict)
