"""The `similarity` table of a dataset: the model that embeds its episodes."""

from typing import Annotated

from pydantic import Field

from robomind_assets.settings.base import Section


class Similarity(Section):
    """`model` is a name on the Hugging Face Hub, or a folder. `frames` is how many it sees of each episode."""

    model: Annotated[str, Field(min_length=1)]
    camera: str | None = None
    frames: Annotated[int, Field(ge=1, le=256)] = 8
    gpu: bool = False
