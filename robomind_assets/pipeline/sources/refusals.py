"""Why a build is refused. These checks run before anything is written, so a refused build changes nothing."""

import difflib
from collections import defaultdict
from collections.abc import Mapping, Sequence

import pyarrow as pa

from robomind_assets import formats
from robomind_assets.dataset import filters
from robomind_assets.execution.context import BuildContext, StoredEpisode
from robomind_assets.formats.base import Description
from robomind_assets.formats.locations import is_found_under, place
from robomind_assets.lake import paths
from robomind_assets.lake.frames import Frames
from robomind_assets.lake.schemas import schema_of
from robomind_assets.model.errors import BadEpisode, RobomindError
from robomind_assets.model.layout import Layout
from robomind_assets.model.records import EpisodeRow, RawFile, ReleasedEpisode
from robomind_assets.pipeline.curation import labels
from robomind_assets.settings import heading

SIMILAR_NAME = 0.85


def check_settings(build: BuildContext, listed: Sequence[RawFile], rows: Mapping[str, EpisodeRow]) -> None:
    if listed or rows:
        _refuse_misspelt_dataset(build)
    Frames.check_vector_format(build.db, build.dataset_settings.vector_format)
    no_episodes = pa.Table.from_pylist([], schema_of(ReleasedEpisode))
    for name, column in labels.empty_columns(labels.check_sheet(build)).items():
        no_episodes = no_episodes.append_column(name, column)
    # The columns that functions make are known only once they have run.
    for condition in () if build.dataset_settings.columns else build.dataset_settings.curation.exclude_where:
        filters.matching(no_episodes, condition)
    stored = next((row.streams for row in rows.values() if row.accepted), None)
    by_format = defaultdict(list)
    for raw in listed:
        by_format[raw.format].append(raw)
    for format, files in by_format.items():
        formats.source(format).check(files, stored, build.dataset_settings)


def check_sources(
    build: BuildContext,
    before: Sequence[RawFile],
    listed: Sequence[RawFile],
    after: Sequence[RawFile],
    stored: Mapping[str, StoredEpisode],
) -> None:
    """`listed` are the files that this build found, and `after` all the rows that it would write."""
    if listed and all(raw.rejection for raw in listed):
        sound = {(place(raw), raw.fingerprint) for raw in before if raw.source_layout}
        by_settings = any((place(raw), raw.fingerprint) in sound and raw.reader_version for raw in listed)
        folders = [*build.dataset_settings.path, *filter(None, [build.settings.data])]
        elsewhere = folders and not any(is_found_under(raw, folders) for raw in before)
        if by_settings or elsewhere or not stored:
            raise _none_usable(build, len(listed), listed[0].name, str(listed[0].rejection))
    _refuse_wrong_corrections(build, after, stored)
    if build.asked_to_copy or build.compact_asked:
        linked = (raw for raw in after if raw.episode_key in stored and stored[raw.episode_key].ledger.linked_path)
        if unusable := {raw.episode_key: raw for raw in linked if not raw.present or raw.rejection}:
            key, raw = next(iter(unusable.items()))
            raise cannot_copy(len(unusable), key, raw.rejection or f"Its source {raw.path} is gone.")


def cannot_copy(count: int, key: str, reason: str) -> RobomindError:
    return RobomindError(
        f"{count:,} of the linked episodes cannot be copied, so keep their sources. {key}: {reason} "
        "Restore the sources, give the folder that they are now in with --data, or remove the episodes with --prune."
    )


def _refuse_wrong_corrections(
    build: BuildContext, files: Sequence[RawFile], stored: Mapping[str, StoredEpisode]
) -> None:
    """Settings such as `state` may fit no episode at all."""
    layouts: dict[tuple[str, str], str] = {}
    for raw in files:
        kept = stored[raw.episode_key].row.source_layout if raw.episode_key in stored else ""
        for text in filter(None, (raw.source_layout, kept)):
            layouts.setdefault((raw.format, text), raw.episode_key)
    refused = []
    for (format, text), key in layouts.items():
        try:
            formats.source(format).interpret(Description(Layout.parse(text), 0), build.dataset_settings)
        except BadEpisode as error:
            refused.append((key, str(error)))
        else:
            return
    if refused:
        raise _none_usable(build, len(files), *refused[0])
    if not files:
        raise RobomindError(f"That would prune every episode. To do so, delete {build.db.folder}.")


def _none_usable(build: BuildContext, count: int, key: str, reason: str) -> RobomindError:
    return RobomindError(f"None of the {count} episodes of {build.db.dataset} can be used. {key}: {reason}")


def _refuse_misspelt_dataset(build: BuildContext) -> None:
    """Rules written for `cusp` would silently not apply to `cups`."""
    name, written = build.db.dataset, build.settings.datasets
    placeless = [] if name in written else [other for other, settings in written.items() if not settings.path]
    alike = [other for other in placeless if _nearly(name.lower(), other.lower())]
    real = set(paths.dataset_names(build.settings.warehouse)) if alike else set()
    if set(alike) - real and build.settings.data:
        real |= set(formats.dataset_names(build.settings))
    for misspelt in (other for other in alike if other not in real):
        raise RobomindError(
            f"{build.settings.file or 'robomind.toml'} has settings for {misspelt!r}, which is no dataset here; "
            f"did you mean {name!r}? If not, give {name} a {heading(name)} table of its own, which may be empty."
        )


def _nearly(name: str, other: str) -> bool:
    """Long names that are mostly alike, or short ones with a letter changed, added, dropped or swapped."""
    matcher = difflib.SequenceMatcher(None, name, other)
    shared = sum(block.size for block in matcher.get_matching_blocks())
    return matcher.ratio() >= SIMILAR_NAME or (shared > 1 and max(len(name), len(other)) - shared <= 1)
