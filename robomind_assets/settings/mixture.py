"""One `[mixtures.NAME]` table."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, StrictBool, model_validator

from robomind_assets.model.layout import Fit, FittedSize, fitted
from robomind_assets.settings.base import Section, Size


def _by_name(datasets: object) -> object:
    names = [datasets] if isinstance(datasets, str) else datasets
    return dict.fromkeys(names) if isinstance(names, list) and all(isinstance(name, str) for name in names) else names


class MixtureSettings(Section):
    """`datasets` gives each one's weight, or None for all if they are listed. The other keys are `windows()`'s."""

    datasets: Annotated[dict[str, PositiveFloat | None], BeforeValidator(_by_name), Field(min_length=1)]
    power: Annotated[float, Field(ge=0, le=1)] | None = None
    width: PositiveInt = 32
    horizon: Annotated[int, Field(ge=1, le=10_000)] = 50
    fps: PositiveFloat | None = None
    space: Literal["joints", "pose"] = "joints"
    rotation: Literal["6d", "quaternion", "axis_angle", "euler"] = "6d"
    actions: Literal["absolute", "relative", "delta"] = "absolute"
    grippers: Literal["recorded", "unit"] = "recorded"
    normalize: StrictBool | Literal["mean", "quantile"] = True
    image_size: Size = (224, 224)
    fit: Fit = "pad"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.power is not None and self.weights:
            raise ValueError("`power` weighs a list of datasets by their frames; leave it out, or the weights")
        return self

    @property
    def weights(self) -> list[float] | None:
        return [weight for weight in self.datasets.values() if weight] or None

    @property
    def rendition(self) -> FittedSize:
        return fitted(self.image_size, self.fit)
