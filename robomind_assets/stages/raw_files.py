"""Finding a dataset's sources and fingerprinting them."""

import difflib
from collections import defaultdict
from dataclasses import dataclass, replace

import pyarrow.fs as pafs

from robomind_assets import sources, storage
from robomind_assets.errors import RobomindError
from robomind_assets.lake import places
from robomind_assets.records import EpisodeRow, RawFile
from robomind_assets.stages.run import Run


@dataclass(frozen=True)
class Listed:
    files: int
    size_bytes: int
    new_or_changed: int
    missing: int
    pruned: int

    @property
    def rows(self) -> int:
        return self.files + self.missing


def list_raw_files(run: Run) -> Listed:
    """Record what is there now. A source that is gone keeps its row, and so its episode, unless the user prunes."""
    before = {raw.episode_key: raw for raw in run.db.rows(RawFile)}
    try:
        listed = sources.raw_files(run.settings, run.db.dataset)
    except sources.NoSources:
        # Copied sources may all be deleted, and the dataset still curated. But an unmounted disk must prune nothing.
        if not before or run.settings.prune:
            raise
        listed = []
    # A source may name episodes whose files are gone. Those already known keep their rows, like any that is unseen.
    found = [raw for raw in listed if raw.present or raw.episode_key not in before or run.settings.prune]
    _check(run, found)
    keys = {raw.episode_key for raw in found}
    unseen = [replace(raw, present=False) for key, raw in before.items() if key not in keys]
    kept = _still_on_disk(run, unseen) if run.settings.prune else unseen
    if found or before:
        run.db.replace(RawFile, sorted([*found, *kept], key=lambda raw: sources.natural_order(raw.episode_key)))
    return Listed(
        files=len(found),
        size_bytes=sum(raw.size_bytes for raw in found),
        new_or_changed=sum(
            raw.episode_key not in before or before[raw.episode_key].fingerprint != raw.fingerprint for raw in found
        ),
        missing=len(kept),
        pruned=len(unseen) - len(kept),
    )


def _check(run: Run, found: list[RawFile]) -> None:
    if found:
        _refuse_misspelt_settings(run)
    stored = next((row.streams for row in run.db.rows(EpisodeRow) if row.accepted), None)
    by_format = defaultdict(list)
    for raw in found:
        by_format[raw.format].append(raw)
    for format, files in by_format.items():
        sources.source(format).check(files, stored, run.dataset)


def _refuse_misspelt_settings(run: Run) -> None:
    """Rules written for `h5_agilex_3RGB` would silently not apply to `h5_agilex_3rgb`."""
    name, configured = run.db.dataset, run.settings.datasets
    placeless = {each.lower(): each for each, settings in configured.items() if not settings.path}
    alike = [] if name in configured else difflib.get_close_matches(name.lower(), placeless, cutoff=0.85)
    real = {*sources.dataset_names(run.settings), *places.dataset_names(run.settings.warehouse)} if alike else set()
    for misspelt in (placeless[each] for each in alike if placeless[each] not in real):
        raise RobomindError(
            f"robomind.toml has settings for {misspelt!r}, which is no dataset here; did you mean {name!r}? "
            f"If not, add an empty [datasets.{name}] table."
        )


def _still_on_disk(run: Run, unseen: list[RawFile]) -> list[RawFile]:
    """A build of one task's folder does not see the other tasks, and must not prune them."""
    root = f"{run.settings.data}/"
    elsewhere = [] if run.dataset.path else [raw for raw in unseen if not f"{raw.path}/".startswith(root)]
    files = storage.infos([raw.path for raw in elsewhere], run.dataset.storage_options)
    return [raw for raw, file in zip(elsewhere, files, strict=True) if file.type != pafs.FileType.NotFound]
