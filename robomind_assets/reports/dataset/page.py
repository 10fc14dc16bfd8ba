"""Writing the page itself: the overview, a short row for every episode, and notes that load with an episode."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from robomind_assets.dataset.compact_summary import summarise
from robomind_assets.dataset.own_columns import own_values
from robomind_assets.lake.read import differences
from robomind_assets.lake.read.release import Release
from robomind_assets.model.layout import ACTION, STATE, Layout, digest
from robomind_assets.model.records import Finding, ReleasedEpisode
from robomind_assets.reports import templates
from robomind_assets.reports.dataset import assumptions, overview, sampling, settings_file
from robomind_assets.reports.dataset.folder import NOTES, PAGE, as_script, keep_only, write_whole
from robomind_assets.settings import heading

SOURCE = Path(__file__).parent
EPISODES_PER_NOTE = 100
MAX_ROWS_SHOWN = 500


def write_page(
    release: Release,
    ranked: Sequence[ReleasedEpisode],
    recordings: Sequence[str],
    folder: Path,
    lag_seconds: float | None = None,
) -> Path:
    """`recordings` names the folder of each of the episodes, which come worst first."""
    previous, changes = _changes(release)
    notes = _write_notes(ranked, folder / NOTES)
    data = {
        "dataset": release.dataset,
        "release": release.name,
        "warehouse": release.warehouse,
        "excludes": json.loads(release.record.rules or "{}").get("exclude", []),
        "settings": settings_file.where_to_edit(release),
        "changes": changes,
        "episodes": [
            _row(episode, name, notes[episode.episode_key]) for episode, name in zip(ranked, recordings, strict=True)
        ],
    }
    actions, sampled = overview.actions(release)
    page = _template().render(
        data=data,
        record=release.record,
        robots=sorted({episode.robot for episode in ranked}),
        total=overview.Totals.of(ranked),
        tasks=overview.tasks(ranked),
        kinds=overview.finding_kinds(overview.not_excluded(ranked)),
        listed_kinds=overview.finding_kinds(ranked),
        lengths=overview.lengths(ranked),
        actions=actions,
        sampled=sampled,
        lag_seconds=lag_seconds,
        colour_samples=assumptions.colour_samples(ranked, recordings),
        compact=summarise(ranked),
        assumed_rate=assumptions.assumed_rate(ranked),
        settings_table=heading(release.dataset),
        rejected=release.rejected.slice(0, MAX_ROWS_SHOWN).to_pylist(),
        previous=previous,
        changes=changes,
        gone=("removed", "rejected"),
        max_rows=MAX_ROWS_SHOWN,
    )
    (folder / "static").mkdir(exist_ok=True)
    for file in (SOURCE / "static").iterdir():
        shutil.copyfile(file, folder / "static" / file.name)
    write_whole(folder / PAGE, page)
    keep_only(folder / NOTES, set(notes.values()))
    return folder / PAGE


def _changes(release: Release) -> tuple[str | None, dict[str, list[str]]]:
    """The release before this one, and the keys of the episodes that differ from it in each way."""
    if not (since := differences.since_previous(release)):
        return None, {}
    return since[0], {way: keys for way, keys in vars(since[1]).items() if keys}


def _row(episode: ReleasedEpisode, recording: str, note: str) -> dict[str, Any]:
    columns = {name: value for name, value in own_values(episode).items() if isinstance(value, str | int | float)}
    return ({"columns": columns} if columns else {}) | {
        "key": episode.episode_key,
        "index": episode.episode_index,
        "task": episode.task,
        "instruction": episode.instruction,
        "split": episode.split,
        "success": episode.success,
        "frames": episode.frame_count,
        "kept": [episode.start_frame, episode.stop_frame],
        "fps": episode.fps,
        "fpsAssumed": episode.streams.fps_assumed,
        "excluded": episode.excluded,
        "used": episode.default,
        "kinds": overview.kinds_of(episode),
        "severity": round(max((finding["severity"] for finding in episode.findings), default=0), 2),
        "pictured": bool(episode.cameras),
        "recording": recording,
        "note": note,
    }


def _write_notes(episodes: Sequence[ReleasedEpisode], folder: Path) -> dict[str, str]:
    """Write what is too long for the list, and return each episode's file."""
    ordered = sorted(episodes, key=lambda episode: episode.episode_index)
    files: dict[str, str] = {}
    for first in range(0, len(ordered), EPISODES_PER_NOTE):
        part = ordered[first : first + EPISODES_PER_NOTE]
        notes = {
            episode.episode_index: {
                "findings": [
                    _with_plots(found, episode.streams) for found in sampling.severest_first(episode.findings)
                ],
                "wordings": episode.other_instructions,
                "steps": episode.steps,
                "description": episode.description,
                "failure": episode.failure_reason,
            }
            for episode in part
        }
        script = as_script(notes)
        name = f"{digest(script)}.js"
        if not (folder / name).exists():
            write_whole(folder / name, script)
        files |= {episode.episode_key: name for episode in part}
    return files


def _with_plots(finding: Finding, layout: Layout) -> dict[str, Any]:
    """A stuck signal's message names no component, so those that are made from the signal are listed."""
    if finding["kind"] != "stuck_signal":
        return dict(finding)
    recipe, widths = layout.recipe, {signal.name: signal.width for signal in layout.signals}
    components: dict[str, list[str]] = {}
    for role, feature, signals in (("state", STATE, recipe.state), ("action", ACTION, recipe.action)):
        sources = (signal for signal in signals for _ in range(widths[signal]))
        for name, source in zip(recipe.features.get(feature, ()), sources, strict=True):
            if finding["stream"] in (source, feature):
                components.setdefault(role, []).append(name)
    return dict(finding) | ({"components": components} if components else {})


def _template() -> jinja2.Template:
    environment = templates.environment(SOURCE)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {"short": "{:.3g}".format, "duration": _duration}
    return environment.get_template("page.html")


def _duration(seconds: float) -> str:
    if seconds >= 3600:
        return f"{seconds / 3600:,.1f} h"
    return f"{seconds / 60:.1f} min" if seconds >= 60 else f"{seconds:.0f} s"
