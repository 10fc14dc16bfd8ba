"""The same episodes in every store. Converting is slow, so each store is kept with the time that it took."""

import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from benchmarks.timing import size
from robomind_assets.benchmark.prepare import act_windows
from robomind_assets.model.layout import ACTION, STATE
from robomind_assets.reading import Dataset

REPO_ID = "local/peer"
SMALLEST_VIDEO = 64
AXES = ["height", "width", "channels"]


class Unavailable(Exception):
    """Why a peer cannot take part. It is listed with this reason, and the others go on."""


@dataclass(frozen=True)
class Store:
    folder: Path
    size_bytes: int
    conversion_seconds: float | None


def converted(folder: Path, convert: Callable[[Path], object], note: Callable[[str], None]) -> Store:
    """The store in this folder. Its record is written last, so one that was interrupted is made again."""
    record = folder.with_suffix(".json")
    if not (record.exists() and folder.exists()):
        record.unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        note(f"Writing {folder}")
        clock = time.perf_counter()
        with _output_to(folder.with_suffix(".log")):
            convert(folder)
        seconds = time.perf_counter() - clock
        record.write_text(json.dumps({"size_bytes": size(folder), "conversion_seconds": seconds}))
    return Store(folder, **json.loads(record.read_text()))


@contextmanager
def _output_to(log: Path) -> Iterator[None]:
    """Peers draw progress bars as they convert, and their encoders write to standard error past Python."""
    log.parent.mkdir(parents=True, exist_ok=True)
    terminal = os.dup(2)
    with log.open("w") as file, redirect_stdout(file), redirect_stderr(file):
        os.dup2(file.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(terminal, 2)
            os.close(terminal)


def needs(package: str, *modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise Unavailable(f"not installed: {package}")


def to_pypaimon(source: Path, folder: Path) -> None:
    from pypaimon.benchmark.act import robomind_agilex

    try:
        robomind_agilex.ingest_local(source, folder)
        robomind_agilex.materialize_canonical_action(folder)
    except (KeyError, ValueError) as error:
        raise Unavailable(f"reads only RoboMIND's AgileX layout: {error}") from error


def to_lerobot(data: Dataset, folder: Path) -> None:
    """Through LeRobot's own writer at its default quality, on its faster, streaming path."""
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    frames = act_windows(data, None, 1)
    cameras = {each["key"]: (each["height"], each["width"], 3) for each in data.source.record.cameras}
    if any(side < SMALLEST_VIDEO or side % 2 for shape in cameras.values() for side in shape[:2]):
        # On tiny pictures the encoder takes the whole process down.
        raise Unavailable(f"its AV1 encoder needs even sides of at least {SMALLEST_VIDEO} pixels")
    features = {key: {"dtype": "video", "shape": shape, "names": AXES} for key, shape in cameras.items()}
    for key, names in data.component_names.items():
        features[key] = {"dtype": "float32", "shape": (len(names),), "names": names}
    episodes = [each for each in data.source.rows() if each.default]
    writer = LeRobotDataset.create(
        REPO_ID, round(episodes[0].fps), features, folder, streaming_encoding=True, encoder_drop_on_full=False
    )
    ends = set(np.cumsum([each.frame_count for each in episodes]).tolist())
    for position in range(len(frames)):
        frame = frames[position]
        signals = {STATE: frame[STATE].numpy(), ACTION: frame[ACTION][0].numpy(), "task": frame["task"]}
        writer.add_frame(signals | {key: frame[key].permute(1, 2, 0).numpy() for key in cameras})
        if position + 1 in ends:
            writer.save_episode()
    writer.finalize()


def to_lance(mp4: Path, folder: Path) -> None:
    from lerobot_lancedb.convert import convert

    convert(folder, root=mp4)
