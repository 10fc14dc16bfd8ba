"""What a build would find at a path and store of it. The warehouse and the sources are left as they are."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from robomind_assets import formats, storage
from robomind_assets.formats.base import Labels, Surveyor, dataset_name
from robomind_assets.formats.colour_check import ColourCheck, check_colours
from robomind_assets.formats.hdf5.paths import SUFFIXES
from robomind_assets.formats.hdf5.starter import survey
from robomind_assets.formats.locations import is_under, overlapping
from robomind_assets.model.errors import BadEpisode, RobomindError, UnknownLayout
from robomind_assets.model.layout import Layout
from robomind_assets.model.records import RawFile
from robomind_assets.settings import Settings
from robomind_assets.storage import patterns

MOST_EPISODES_TRIED = 20


@dataclass(frozen=True)
class Sample:
    """A dataset's first sound episode. `colours_problem` says why its `colours` are not shown."""

    episode_key: str
    frame_count: int
    fps: float | None
    instruction: str | None
    labels: Labels
    layout: Layout
    colours: ColourCheck | None = None
    colours_problem: str | None = None


@dataclass(frozen=True)
class Inspection:
    """A sample or else the problem, perhaps with what the source holds and settings to start from.

    `episodes` leaves out those in the `archives`, which only a build counts.
    """

    dataset: str
    episodes: int
    size_bytes: int
    sample: Sample | None = None
    problem: str | None = None
    tree: list[str] = field(default_factory=list)
    starter: str | None = None
    archives: int = 0


def inspect(
    path: str, settings: Settings, pictures: Path | None = None, note: formats.Note | None = None
) -> list[Inspection]:
    """Each dataset's frame in both colour orders is written to the folder `pictures`, or else to the cache."""
    # Settings still apply to the files at this path, but datasets placed elsewhere are not looked at.
    datasets = {
        name: dataset.model_copy(update={"path": inside})
        for name, dataset in settings.datasets.items()
        if (inside := tuple(root if is_under(root, [path]) else path for root in overlapping(dataset.path, path)))
        or not dataset.path
    }
    settings = settings.model_copy(update={"data": path, "datasets": datasets})
    try:
        names = formats.dataset_names(settings, note=note)
    except formats.NoSources:
        listed = formats.files_at(path, None)
        files = sorted(file for file in listed if file.lower().endswith(SUFFIXES))
        if not files:
            raise
        folder = path.rpartition("/")[0] if files == [path] else patterns.root(path)
        name = dataset_name(folder.rpartition("/")[2])
        found = survey(files[0], name, folder, None)
        size = sum(file.size for file in storage.infos(files))
        problem = found.obstacle or f"{files[0]} is in no known layout."
        return [Inspection(name, len(files), size, None, problem, found.tree, found.settings)]
    with formats.SharedSearch(settings).in_use():
        return [_inspect_or_explain(name, settings, pictures) for name in names]


def _inspect_or_explain(name: str, settings: Settings, pictures: Path | None) -> Inspection:
    """A dataset that a build would refuse does not hide the others."""
    files: list[RawFile] = []
    try:
        files = formats.raw_files(settings, name)
        for format in dict.fromkeys(raw.format for raw in files):
            formats.source(format).check([raw for raw in files if raw.format == format], None, settings.dataset(name))
        found = _with_survey(_inspect(name, files, settings, pictures), files, settings)
    except RobomindError as error:
        found = Inspection(name, len(files), sum(raw.size_bytes for raw in files), problem=str(error))
    archives = sum(raw.format == "archive" for raw in files)
    return replace(found, episodes=found.episodes - archives, archives=archives)


def _with_survey(found: Inspection, files: list[RawFile], settings: Settings) -> Inspection:
    sampled = [raw for raw in files if found.sample and raw.episode_key == found.sample.episode_key]
    for raw in sampled or files[:MOST_EPISODES_TRIED]:
        if isinstance(source := formats.source(raw.format), Surveyor):
            with suppress(BadEpisode):
                surveyed = source.survey(raw, found.dataset, settings.dataset(found.dataset))
                return replace(found, tree=surveyed.tree, starter=surveyed.settings)
    return found


def _inspect(name: str, files: list[RawFile], everything: Settings, pictures: Path | None) -> Inspection:
    settings, size, problem = everything.dataset(name), sum(raw.size_bytes for raw in files), None
    all_unknown = True
    for raw in files[:MOST_EPISODES_TRIED]:
        source = formats.source(raw.format)
        try:
            found = source.interpret(source.describe(raw, settings), settings)
        except BadEpisode as error:
            problem = problem or f"{raw.path}: {error}"
            all_unknown &= isinstance(error, UnknownLayout)
            continue
        raw = replace(raw, source_layout=found.layout.text, signals_digest=found.signals_digest)
        labels = source.labeller(settings)(replace(raw, source_instruction=found.instruction))
        instruction = found.instruction or labels.instruction
        sample = Sample(raw.episode_key, found.frame_count, found.fps, instruction, labels, found.layout)
        if storage.is_remote(raw.path) and not pictures:
            sample = replace(sample, colours_problem="Pass --pictures DIR to fetch the episode and see a frame.")
        else:
            try:
                sample = replace(
                    sample, colours=check_colours(raw, found, settings, pictures and pictures / f"{name}.jpg")
                )
            except RobomindError as error:
                sample = replace(sample, colours_problem=str(error))
        return Inspection(name, len(files), size, sample)
    if not files or files[0].format != "hdf5":
        return Inspection(name, len(files), size, None, problem or "It has no frames.")
    try:
        surveyed = survey(files[0].path, name, None, settings.storage_options)
    except BadEpisode:
        return Inspection(name, len(files), size, None, problem)
    # Guesses must not take the place of a robot that is known.
    starter = surveyed.settings if all_unknown else None
    return Inspection(name, len(files), size, None, surveyed.obstacle or problem, surveyed.tree, starter)
