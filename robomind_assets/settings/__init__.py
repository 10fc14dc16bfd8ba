"""Settings, from arguments first, then the environment, then `robomind.toml`, then defaults."""

import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveInt,
    PrivateAttr,
    StringConstraints,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from robomind_assets import storage
from robomind_assets.model.compaction import CompactSettings
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.records import EMBEDDING, FINDING_KINDS
from robomind_assets.settings.base import ONE_OR_MORE, Section, Side, Size, Strings, UnknownKey, one_of, parse_size
from robomind_assets.settings.benchmark import Benchmark
from robomind_assets.settings.curation import Curation
from robomind_assets.settings.mixture import MixtureSettings
from robomind_assets.settings.quality import Quality
from robomind_assets.settings.robot import Robot
from robomind_assets.settings.similarity import Similarity
from robomind_assets.storage import patterns

FILE_NAME = "robomind.toml"
DATASET_NAME = r"^\w[\w-]{0,119}$"


def _reference(text: str) -> str:
    if not re.fullmatch(r"\w+(\.\w+)*:[A-Za-z][A-Za-z0-9_]*", text):
        raise ValueError('write a function as "MODULE:FUNCTION", such as "my_lab.columns:progress"')
    return text


type References = Annotated[tuple[Annotated[str, AfterValidator(_reference)], ...], ONE_OR_MORE]


def _parse_rendition(value: Any) -> Any:
    if isinstance(value, str) and (match := re.fullmatch(r"(.*\d)[\s-]+([a-z]+)\s*", value)):
        fit = one_of("fit", match[2], ("stretch", "pad", "crop"))
        return parse_size(match[1]) if fit == "stretch" else (*parse_size(match[1]), fit)
    return parse_size(value)


type Rendition = Annotated[
    tuple[Side, Side] | tuple[Side, Side, Literal["pad", "crop"]], BeforeValidator(_parse_rendition)
]


def as_size(size: object) -> tuple[int, int] | None:
    try:
        return None if size is None else TypeAdapter(Size).validate_python(size)
    except ValidationError:
        raise RobomindError(f'The image size is {size!r}. Give (height, width) or "224x224", up to 8192.') from None


def _refuse_two_modes(table: Any) -> Any:
    if table.link and table.compact:
        raise ValueError("`link` and `compact` are both true, but pictures are either linked or compacted; choose one")
    return table


class DatasetSettings(Robot):
    """One `[datasets.NAME]` table. The keys of `Robot` override the built-in robot, or describe a new one."""

    path: Strings = ()
    storage_options: dict[str, str | bool | int | float] = Field(default_factory=dict, repr=False, exclude=True)
    format: str | None = None
    robot: str | None = None
    link: bool | None = None
    compact: bool | None = None
    compact_crf: Annotated[int, Field(ge=1, le=51)] = 24
    compact_keyframe_interval: Annotated[int, Field(ge=1, le=250)] = 8
    compact_size: Size | None = None
    compact_depth: bool = True
    vector_format: Literal["parquet", "vortex"] | None = None
    validation_fraction: Annotated[float, Field(ge=0, lt=1)] = 0
    renditions: Annotated[tuple[Rendition, ...], ONE_OR_MORE] = ()
    rendition_quality: Annotated[int, Field(ge=1, le=100)] = 90
    labels: Annotated[str, StringConstraints(min_length=1)] | None = None
    columns: References = ()
    checks: References = ()
    similarity: Similarity | None = None
    quality: Quality = Quality()
    curation: Curation = Curation()
    benchmark: Benchmark = Benchmark()

    _code_folder: str | None = PrivateAttr(None)

    _check_mode = model_validator(mode="after")(_refuse_two_modes)

    @model_validator(mode="after")
    def _check_format(self) -> Self:
        if self.source_format == "own" and not (self.path and re.fullmatch(r"\w+(\.\w+)*:\w+", self.format or "")):
            raise ValueError('a format of your own is written "MODULE:CLASS", and needs a `path`')
        return self

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        names = [reference.partition(":")[2] for reference in (*self.columns, *self.checks)]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"two functions are named {name}; rename one of them")
            if name in (*FINDING_KINDS, EMBEDDING):
                raise ValueError(f"{name} is the name of a built-in finding or column; rename the function")
        for kind in (*self.quality.ignore, *self.curation.exclude_findings):
            one_of("finding", kind, (*FINDING_KINDS, *names[len(self.columns) :]))
        return self

    @property
    def compact_settings(self) -> CompactSettings:
        """What compacting would use, whether or not it is asked for."""
        return CompactSettings(
            crf=self.compact_crf,
            keyframe_interval=self.compact_keyframe_interval,
            size=self.compact_size,
            depth=self.compact_depth,
        )

    @property
    def functions(self) -> dict[str, str]:
        """The user's columns and then checks, as "module:name" by name."""
        return {reference.partition(":")[2]: reference for reference in (*self.columns, *self.checks)}

    @property
    def derived_names(self) -> list[str]:
        """Of what these settings add to a release, as the ledger has them."""
        return [*self.functions, *([EMBEDDING] if self.similarity else [])]

    @property
    def code_folder(self) -> str | None:
        """`Settings.code_folder` for a format of the user's own. It travels to the workers, and is never stored."""
        return self._code_folder

    @property
    def source_format(self) -> str | None:
        """The package that reads the dataset, if the settings say."""
        return "own" if ":" in (self.format or "") else self.format

    @property
    def robot_overrides(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in sorted(self.model_fields_set) if key in Robot.model_fields}


class Settings(Section):
    data: str | None = None
    warehouse: str = "warehouse"
    engine: Literal["local", "ray"] = "local"
    ray_address: str | None = None
    workers: PositiveInt | None = None
    commit_seconds: NonNegativeFloat = 30
    wait_seconds: NonNegativeFloat = 600
    link: bool | None = None
    compact: bool | None = None
    prune: Annotated[bool | Strings, Field(union_mode="left_to_right")] = False
    datasets: dict[Annotated[str, StringConstraints(pattern=DATASET_NAME)], DatasetSettings] = Field(
        default_factory=dict
    )
    mixtures: dict[Annotated[str, StringConstraints(pattern=DATASET_NAME)], MixtureSettings] = Field(
        default_factory=dict
    )

    _file: str | None = PrivateAttr(None)
    _code_folders: dict[str, str] = PrivateAttr(default_factory=dict)
    _check_mode = model_validator(mode="after")(_refuse_two_modes)

    @property
    def file(self) -> str | None:
        """The robomind.toml that was read."""
        return self._file

    def code_folder(self, dataset: str) -> str | None:
        """Where a dataset's functions may be, beside what is installed. None if no code may be imported for it.

        Only settings that the user chose may name code: not those found in a data folder, or stored in a warehouse.
        """
        return self._code_folders.get(dataset)

    def with_mixture_renditions(self, name: str, dataset: DatasetSettings) -> DatasetSettings:
        """A dataset's settings, with the renditions that the mixtures of it read."""
        needed = [mixture.rendition for mixture in self.mixtures.values() if name in mixture.datasets]
        renditions = tuple(dict.fromkeys([*dataset.renditions, *needed]))
        return dataset.model_copy(update={"renditions": renditions}) if needed else dataset

    def with_datasets(self, datasets: Mapping[str, DatasetSettings]) -> Settings:
        return self.model_copy(update={"datasets": self.datasets | dict(datasets)})

    def dataset(self, name: str) -> DatasetSettings:
        return self.datasets.get(name) or DatasetSettings()


PLACES: dict[str, type[Section]] = {
    "above the first heading": Settings,
    "under [datasets.NAME]": DatasetSettings,
    "under [datasets.NAME.curation]": Curation,
    "under [datasets.NAME.quality]": Quality,
    "under [mixtures.NAME]": MixtureSettings,
}


def load(config: str | os.PathLike[str] | None = None, **arguments: Any) -> Settings:
    """The settings in force, with absolute locations. Arguments that are None do not count."""
    given = {key: os.environ.get(f"ROBOMIND_{key.upper()}") for key in ("data", "warehouse")}
    given = {key: value for key, value in given.items() if value}
    given |= {key: value for key, value in arguments.items() if value is not None}
    given |= {key: storage.absolute(given[key] or ".", key == "data") for key in ("data", "warehouse") if key in given}
    if "ray_address" in given:
        given.setdefault("engine", "ray")
    for mode, other in (("link", "compact"), ("compact", "link")):
        if given.get(mode):
            given.setdefault(other, None)  # An argument's mode replaces the file's.
    file = find_file(config, given.get("data"))
    written = _read(file) if file else Settings()
    folder = file.parent if file else Path()
    placed = {
        "data": written.data and _beside(folder, written.data, source=True),
        "warehouse": _beside(folder if "warehouse" in written.model_fields_set else Path(), written.warehouse),
        "datasets": _placed_datasets(written, folder),
    }
    settings = _validate(dict(written) | placed | given, "Arguments")
    settings._file = str(file) if file else None
    if "datasets" in given:
        settings._code_folders = dict.fromkeys(settings.datasets, str(Path.cwd()))
    elif file == find_file(config, None):
        settings._code_folders = dict.fromkeys(settings.datasets, str(folder))
    for name, dataset in settings.datasets.items():
        if dataset.source_format == "own":
            dataset._code_folder = settings.code_folder(name)
    return settings


def load_datasets(file: Path) -> dict[str, DatasetSettings]:
    return _placed_datasets(_read(file), file.parent)


def _placed_datasets(written: Settings, folder: Path) -> dict[str, DatasetSettings]:
    return {
        name: written.with_mixture_renditions(name, _placed(dataset, folder))
        for name, dataset in written.datasets.items()
    }


def _placed(dataset: DatasetSettings, folder: Path) -> DatasetSettings:
    placed = {
        "path": tuple(_beside(folder, path, source=True) for path in dataset.path),
        "labels": dataset.labels and _beside(folder, dataset.labels, source=True),
        "similarity": dataset.similarity and _placed_model(dataset.similarity, folder),
    }
    return dataset.model_copy(update={key: value for key, value in placed.items() if value})


def _placed_model(similarity: Similarity, folder: Path) -> Similarity:
    """A model is a folder if it is written as one or there is one, and else a name on the Hub."""
    is_folder = similarity.model.startswith((".", "/", "~")) or (folder / similarity.model).is_dir()
    return similarity.model_copy(update={"model": _beside(folder, similarity.model)}) if is_folder else similarity


def heading(dataset: str) -> str:
    """The line that starts a dataset's table. TOML allows only ASCII in a key without quotes."""
    return f"[datasets.{dataset}]" if dataset.isascii() else f'[datasets."{dataset}"]'


def find_file(config: str | os.PathLike[str] | None, data: str | None) -> Path | None:
    """The named file, else `robomind.toml` in the current folder, else in the data folder."""
    if named := config or os.environ.get("ROBOMIND_CONFIG"):
        return Path(named).absolute()
    folders = (".", patterns.root(data)) if data else (".",)
    return next((file for folder in folders if (file := Path(folder, FILE_NAME).absolute()).is_file()), None)


def _beside(folder: Path, location: str, source: bool = False) -> str:
    return storage.absolute(location if storage.is_remote(location) else folder / Path(location).expanduser(), source)


def _read(file: Path) -> Settings:
    try:
        return _validate(tomllib.loads(file.read_text(encoding="utf-8-sig")), str(file))
    except tomllib.TOMLDecodeError as error:
        repeated = str(error).startswith(("Cannot declare", "Cannot overwrite"))
        remedy = "Write each heading and key once" if repeated else "Quote text, and write true in lower case"
        raise RobomindError(f"{file} is not valid TOML: {error}. {remedy}.") from error
    except (OSError, UnicodeError) as error:
        raise RobomindError(f"{file} cannot be read: {error}. Check its path, and save it as UTF-8.") from error


def _problem(error: Mapping[str, Any]) -> str:
    """A key that is right but in the wrong table is told its place."""
    message: str = error["msg"].removeprefix("Value error, ")
    cause = error.get("ctx", {}).get("error")
    if not isinstance(cause, UnknownKey):
        return message
    if places := " or ".join(place for place, section in PLACES.items() if cause.key in section.model_fields):
        nearest = f"{message} If not," if message.endswith("?") else f"unknown key {cause.key!r} here;"
        return f"{nearest} it belongs {places}"
    if not error["loc"] and isinstance(error["input"][cause.key], dict) and not message.endswith("?"):
        return f"unknown table [{cause.key}]; a dataset's is written {heading(cause.key)}"
    return message


def _validate(table: dict[str, Any], origin: str) -> Settings:
    try:
        return Settings.model_validate(table)
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, each['loc'])) or 'top level'}: {_problem(each)}" for each in error.errors())
        raise RobomindError(f"{origin}: {'; '.join(problems).replace('valid tuple', 'list in [brackets]')}") from None
