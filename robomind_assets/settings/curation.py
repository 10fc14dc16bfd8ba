"""The `curation` table of a dataset: which episodes and frames a release holds, and under what labels."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt

from robomind_assets.settings.base import Section, Strings

type Split = Literal["train", "val"]


def _ordered(span: tuple[int, int]) -> tuple[int, int]:
    if span[0] >= span[1]:
        raise ValueError("write [first frame kept, first frame dropped], the smaller number first")
    return span


def _no_indexes(keys: object) -> object:
    """Keys are the same in every warehouse that is built from the files, and indexes need not be."""
    if indexes := [str(key) for key in (keys if isinstance(keys, list) else [keys]) if isinstance(key, int)]:
        raise ValueError(
            f'this takes keys. For indexes, write exclude_where = "episode_index IN ({", ".join(indexes)})"'
        )
    return keys


class Curation(Section):
    """Episodes are named by their key, or by a pattern in which `*` stands for anything."""

    exclude: Annotated[Strings, BeforeValidator(_no_indexes)] = ()
    exclude_findings: Strings = ()
    exclude_where: Strings = ()
    trim_idle: bool = False
    trim: dict[str, Annotated[tuple[NonNegativeInt, NonNegativeInt], AfterValidator(_ordered)]] = Field(
        default_factory=dict
    )
    instruction: dict[str, str] = Field(default_factory=dict)
    split: dict[str, Split] = Field(default_factory=dict)
