"""Timing the readers in alternating rounds, in one process."""

import os
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from statistics import median

import numpy as np
import torch

from benchmarks.peers.readers import SMALL, Build, Field, Reader
from benchmarks.peers.stores import Unavailable
from benchmarks.timing import COLD, PAGE_CACHE, set_page_cache
from robomind_assets import formats
from robomind_assets.benchmark import environment, prepare
from robomind_assets.benchmark.compare import figure, spread
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.layout import ACTION, digest
from robomind_assets.model.records import RawFile
from robomind_assets.settings import Settings

LINES: dict[str, tuple[str, Callable[[Field], Reader]]] = {
    "decoding": ("JPEG decoding alone (the limit)", Field.decoding),
    "ours": ("Ours, `loader()`", Field.ours),
    "ours_stock": ("Ours, stock DataLoader", Field.ours_stock),
    "ours_float": ("Ours, `loader()`, float32", lambda field: field.ours(image_dtype="float32")),
    "hdf5": ("Our tuned HDF5 reader", Field.hdf5),
    "opencv": ("h5py and OpenCV", Field.opencv),
    "pypaimon_hdf5": ("pypaimon's HDF5 ACT dataset, float32", Field.pypaimon_hdf5),
    "pypaimon": ("pypaimon's Paimon ACT dataset, float32", Field.pypaimon),
    "lerobot_mp4": ("LeRobot, MP4", Field.lerobot),
    "lerobot_lance": ("LeRobot, Lance", lambda field: field.lerobot(lance=True)),
    "ours_small": ("224x224: ours, from a rendition", Field.ours_small),
    "hdf5_small": ("224x224: our HDF5 reader, decoding at reduced scale", lambda field: field.hdf5(SMALL)),
    "hdf5_resized": ("224x224: our HDF5 reader, decoding in full and resizing", Field.hdf5_resized),
    "opencv_resized": ("224x224: h5py and OpenCV, decoding and resizing", lambda field: field.opencv(SMALL)),
    "ours_signals": ("No pictures: ours, `loader()`", lambda field: field.ours(cameras=[])),
    "pypaimon_signals": ("No pictures: pypaimon's `ContiguousWindowDataset`", lambda field: field.pypaimon(False)),
    "one_worker": ("By the clock: ours, one worker", lambda field: field.ours(workers=1)),
    "two_workers": ("By the clock: ours, two workers", lambda field: field.ours(workers=2)),
}
RIVALS = {
    "ours": ("decoding", "hdf5", "opencv", "pypaimon_hdf5", "pypaimon", "lerobot_mp4", "lerobot_lance"),
    "ours_stock": ("pypaimon_hdf5", "pypaimon"),
    "ours_float": ("pypaimon_hdf5", "pypaimon"),
    "ours_small": ("hdf5_small", "hdf5_resized", "opencv_resized"),
    "ours_signals": ("pypaimon_signals",),
    "two_workers": ("one_worker",),
}


@dataclass(frozen=True)
class Line:
    """`rates` are windows a second, one for each round."""

    label: str
    rates: list[float] = field(default_factory=list)
    size_bytes: int | None = None
    conversion_seconds: float | None = None
    unavailable: str | None = None


@dataclass(frozen=True)
class Standings:
    setting: str
    environment: dict[str, str]
    lines: dict[str, Line]

    def markdown(self) -> str:
        rows = [
            f"{self.setting} {self.environment['cpu']}, {self.environment['cpu_count']} cores.\n",
            f"| Reader | Windows per {'second' if COLD else 'CPU second'} | Range | MB on disk | Conversion, s |",
            "|---|--:|--:|--:|--:|",
        ]
        for line in self.lines.values():
            cells = [line.unavailable or "", "", "", ""]
            if line.rates:
                stored = (line.size_bytes and line.size_bytes / 1e6, line.conversion_seconds)
                cells = [figure(median(line.rates)), f"{figure(min(line.rates))} to {figure(max(line.rates))}"]
                cells += [figure(each) if each else "" for each in stored]
            rows.append(f"| {line.label} | {' | '.join(cells)} |")
        rows += ["\n| Reader | Against | Ratio | Range |", "|---|---|--:|--:|"]
        for ours, rival in ((self.lines[key], self.lines[each]) for key in RIVALS for each in RIVALS[key]):
            if rival.rates:
                middle, lowest, highest = map(figure, spread(ours.rates, rival.rates))
                rows.append(f"| {ours.label} | {rival.label} | {middle}x | {lowest} to {highest} |")
        return "\n".join(rows)


def compare_readers(
    settings: Settings, name: str, work: Path, episodes: int, seconds: float, build: Build, note: Callable[[str], None]
) -> Standings:
    """Each contender reads for `seconds` a round. The horizon, batch size and rounds are the dataset's settings.

    A cold page cache warms as it is read, so take more episodes than a reader gets through in that time.
    """
    config, files = settings.dataset(name).benchmark, first_files(settings, name, episodes)
    # Nothing that changes only the timing, such as the batch size, may send the stores to a new folder.
    inputs = digest(list(map(vars, files)), settings.dataset(name).model_dump(exclude={"benchmark"}))
    folder = work.absolute() / f"{name}-{len(files)}-{inputs}"
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_CACHE=str(folder / "cache"), LANCEDB_LOG="error")
    # Our forked workers never touch Lance.
    warnings.filterwarnings("ignore", "lancedb fork support")
    torch.set_num_threads(1)  # Idle threads spin, and would be billed as CPU time.
    entrants = Field(settings, name, files, folder, config.horizon, config.batch_size, build, note)
    if len(entrants.anchors) < config.batch_size:
        raise RobomindError(f"{len(entrants.anchors)} windows are too few for one batch. Raise --episodes.")
    contenders, lines = _ready(entrants, config.seed)
    for number in range(config.rounds):
        note(f"Round {number + 1} of {config.rounds}")
        for key in list(contenders)[:: -1 if number % 2 else 1]:
            lines[key].rates.append(config.batch_size * batch_rate(contenders[key], config.seed + number, seconds))
    record = entrants.data.source.record
    cameras = ", ".join(f"{each['width']}x{each['height']}" for each in record.cameras)
    setting = (
        f"{name}: {record.episode_count:,} episodes, {record.frame_count:,} frames, cameras of {cameras}. Shuffled "
        f"windows of {config.horizon} actions in batches of {config.batch_size}, {PAGE_CACHE} page cache, median of "
        f"{config.rounds} alternating rounds. LeRobot's stores are lossy and hold no depth or raw signals. "
        "Our conversion is a whole `robomind build`, with its start-up, quality checks and statistics."
    )
    return Standings(setting, environment.describe(), lines)


def first_files(settings: Settings, name: str, count: int) -> list[RawFile]:
    labels = formats.source("hdf5").labeller(settings.dataset(name))
    local = (raw for raw in formats.raw_files(settings, name) if raw.format == "hdf5" and Path(raw.path).is_file())
    files = list(islice((raw for raw in local if labels(raw).success), count))
    if not files:
        raise RobomindError(f"{name} has no HDF5 source on this machine, and every peer starts from one.")
    return files


def _ready(entrants: Field, seed: int) -> tuple[dict[str, Reader], dict[str, Line]]:
    """Every contender that can run, each checked to deliver the windows that we do."""
    signals = prepare.act_windows(entrants.data, None, entrants.horizon, cameras=[], where={"default": True})
    expected = signals.batch(next(iter(entrants.order(seed))))[ACTION]
    contenders, lines = {}, {}
    for key, (label, enter) in LINES.items():
        try:
            contender = contenders[key] = enter(entrants)
        except Unavailable as reason:
            lines[key] = Line(label, unavailable=str(reason))
            continue
        lines[key] = Line(label)
        if store := contender.store:
            lines[key] = Line(label, [], store.size_bytes, store.conversion_seconds)
            if not np.array_equal(next(contender.batches(seed))[ACTION], expected):
                raise RobomindError(f"{label} gives other actions than ours. Delete {entrants.folder} and try again.")
    return contenders, lines


def batch_rate(contender: Reader, seed: int, seconds: float) -> float:
    if contender.store and not COLD:
        set_page_cache(contender.store.folder)
    batches = contender.batches(seed)
    # Untimed: files are opened, and workers start and touch each of the buffers that they lend.
    for _ in range(1 + 4 * contender.workers):
        next(batches)
    if contender.store and COLD:
        set_page_cache(contender.store.folder)
    # Waiting for the disk takes no CPU time.
    clock = time.perf_counter if contender.workers or COLD else time.process_time
    done, began, deadline = 0, clock(), time.perf_counter() + seconds
    # Workers deliver in turn, so only whole turns are counted.
    while not done or done % max(1, contender.workers) or time.perf_counter() < deadline:
        next(batches)
        done += 1
    return done / (clock() - began)
