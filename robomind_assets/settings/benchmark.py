"""The `benchmark` table of a dataset: the experiment that both back ends run. These are the packaged defaults."""

import tomllib
from collections.abc import Iterable
from typing import Annotated, Self

from pydantic import Field, ValidationError

from robomind_assets.model.errors import RobomindError
from robomind_assets.settings.base import Section

type Count = Annotated[int, Field(ge=1, le=1024)]
type Side = Annotated[int, Field(ge=32, le=2048)]


class Benchmark(Section):
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    horizon: Count = 32
    batch_size: Count = 16
    batches: Count = 24
    validation_batches: Count = 1
    steps: Annotated[int, Field(ge=2, le=100_000)] = 5
    learning_rate: Annotated[float, Field(gt=0)] = 3e-4
    model_width: Annotated[int, Field(ge=16, le=1024, multiple_of=16)] = 64
    model_image_size: tuple[Side, Side] = (32, 32)
    workers: Annotated[int, Field(ge=1, le=64)] = 2
    threads: Annotated[int, Field(ge=1, le=256)] = 1
    rounds: Annotated[int, Field(ge=3, le=100)] = 3

    def overridden(self, assignments: Iterable[str]) -> Self:
        """These settings after some lines of TOML, as `--set` takes them."""
        for assignment in assignments:
            try:
                self = self.model_validate(dict(self) | tomllib.loads(assignment))
            except tomllib.TOMLDecodeError:
                raise RobomindError(f"--set {assignment}: write KEY=VALUE as in TOML, such as steps=100.") from None
            except ValidationError as error:
                problem = error.errors()[0]["msg"].removeprefix("Value error, ")
                raise RobomindError(f"--set {assignment}: {problem}") from None
        return self
