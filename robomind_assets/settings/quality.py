"""The `quality` table of a dataset: the thresholds of the episode checks."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from robomind_assets.settings.base import Section, Strings

type Fraction = Annotated[float, Field(ge=0, lt=1)]
type Ratio = Annotated[float, Field(gt=1)]

# Smaller steps are not kept when an episode is measured.
MIN_JUMP = 0.1


class Quality(Section):
    """No threshold has a signal's unit: `*_travel` are fractions of how far it usually moves in an episode."""

    decode_all: bool = False
    ignore: Strings = ()
    grippers: Strings = ()
    stuck_travel: Fraction = 0.002
    stuck_seconds: PositiveFloat = 1.0
    jump_travel: Annotated[float, Field(ge=MIN_JUMP)] = 0.3
    far_travel: PositiveFloat = 0.3
    far_seconds: PositiveFloat = 0.5
    inert_travel: Fraction = 0.02
    gripper_ratio: Ratio = 8.0
    frozen_seconds: PositiveFloat = 0.5
    black_level: Annotated[float, Field(ge=0, le=255)] = 8.0
    gap_frames: PositiveInt = 3
    idle_travel: Fraction = 0.1
    idle_seconds: PositiveFloat = 1.0
    length_ratio: Ratio = 3.0
