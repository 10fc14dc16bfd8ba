"""Opening source files to see what they hold. What is found is kept in their rows until they or the settings change."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from robomind_assets import formats
from robomind_assets.execution.context import BuildContext
from robomind_assets.execution.engines import WorkerDied, in_batches, per_episode
from robomind_assets.model.errors import BadEpisode, UnreadableEpisode
from robomind_assets.model.layout import digest
from robomind_assets.model.records import RawFile
from robomind_assets.settings import DatasetSettings

BATCH = 32
CRASHED = "Reading the file crashed or hung its worker, twice. Try with fewer --workers; if that fails, replace it."
# Settings that `interpret` applies to a described episode. The others change what is read from the file.
CORRECTIONS = {"state", "action", "state_names", "action_names", "colour_order", "fps", "arms", "camera_slots"}
METHOD = "describe@2"


def reader_version(settings: DatasetSettings, described: bool, method: str = METHOD) -> str:
    """A file that was refused gets another chance after any change of settings."""
    overrides = {
        key: value for key, value in settings.robot_overrides.items() if not (described and key in CORRECTIONS)
    }
    return digest(method, settings.robot, overrides)


def is_described(raw: RawFile, settings: DatasetSettings) -> bool:
    return raw.reader_version == reader_version(settings, described=raw.rejection is None)


def describe_files(build: BuildContext, files: list[RawFile]) -> Iterator[RawFile]:
    """Each file with its description or its rejection, in any order."""
    batches = in_batches(files, BATCH, 2 * build.engine.workers)
    with build.progress.task("Reading episodes", len(files)) as advance:
        for batch, described in per_episode(build.engine, partial(_describe_batch, build.dataset_settings), batches):
            advance(len(batch))
            if isinstance(described, WorkerDied):
                described = [rejected(batch[0], UnreadableEpisode(CRASHED), build.dataset_settings)]
            yield from described


def _describe_batch(settings: DatasetSettings, batch: Sequence[RawFile]) -> list[RawFile]:
    return [describe(settings, raw) for raw in batch]


def describe(settings: DatasetSettings, raw: RawFile) -> RawFile:
    try:
        found = formats.source(raw.format).describe(raw, settings)
    except BadEpisode as error:
        return rejected(raw, error, settings)
    return replace(
        raw,
        reader_version=reader_version(settings, described=True),
        rejection=None,
        frame_count=found.frame_count,
        source_layout=found.layout.text,
        source_instruction=found.instruction,
        source_fps=found.fps,
        source_success=found.success,
        signals_digest=found.signals_digest,
    )


def rejected(raw: RawFile, error: Exception, settings: DatasetSettings) -> RawFile:
    version = "" if isinstance(error, UnreadableEpisode) else reader_version(settings, described=False)
    return replace(raw, rejection=str(error), reader_version=version, source_layout="", signals_digest="")
