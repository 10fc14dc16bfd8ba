"""The `benchmark` table of a dataset: the experiment that both back ends run. These are the packaged defaults."""

from typing import Annotated, TypeAlias

from pydantic import Field

from robomind_assets.settings.base import Section

Count: TypeAlias = Annotated[int, Field(ge=1, le=1024)]
Side: TypeAlias = Annotated[int, Field(ge=32, le=2048)]


class Benchmark(Section):
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    horizon: Count = 32
    batch_size: Count = 16
    batches: Count = 24
    validation_batches: Count = 1
    steps: Annotated[int, Field(ge=2, le=100_000)] = 6
    learning_rate: Annotated[float, Field(gt=0)] = 3e-4
    model_width: Annotated[int, Field(ge=16, le=1024, multiple_of=16)] = 64
    model_image_size: tuple[Side, Side] = (48, 64)
    workers: Annotated[int, Field(ge=1, le=64)] = 2
    threads: Annotated[int, Field(ge=1, le=256)] = 2
    rounds: Annotated[int, Field(ge=3, le=100)] = 3
