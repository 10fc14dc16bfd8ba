"""Writing a release as a standard LeRobot dataset. The folder appears whole or not at all."""

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from filelock import FileLock, Timeout

from robomind_assets import storage
from robomind_assets.dataset.lerobot.info import PATHS
from robomind_assets.dataset.lerobot.meta import Meta, is_depth, write_json
from robomind_assets.dataset.lerobot.statistics import train_statistics
from robomind_assets.dataset.lerobot.view import NUMBERING, ORIGIN_FILE, View
from robomind_assets.dataset.options import one_of
from robomind_assets.execution import engines
from robomind_assets.execution.context import BuildContext
from robomind_assets.formats.lerobot.trainers import Trainer
from robomind_assets.formats.lerobot.writer import Export, File, copyable_codec, write_file
from robomind_assets.lake.read.release import Release
from robomind_assets.media.video_encoding import Encoding, describe_copy
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.layout import digest
from robomind_assets.storage.disk import sync, written_whole

RECORD = f"meta/{ORIGIN_FILE}"
METHOD = "lerobot@2"
# LeRobot finds a frame by a float32 time to within 1e-4 s, which late in a long file it no longer can.
FILE_SECONDS = 240
IMAGE_FILE_FRAMES = 256
LEAST_FILES = 16


@dataclass(frozen=True)
class Exported:
    dataset: str
    release: str
    path: str
    new: bool
    episodes: int
    frames: int
    size_bytes: int
    version: str
    fps: float
    fps_assumed: bool
    usage: str


def export_lerobot(
    build: BuildContext,
    encoding: Encoding | None,
    to: str | None = None,
    release: str | None = None,
    *,
    trainer: Trainer | None = None,
    format: str | None = None,
    split: str = "train",
    **choices: Any,
) -> Exported:
    """Without an `encoding`, pictures are written as images. `split` may be "all". Other options are `View`'s."""
    format = one_of("format", format or ("v2.1" if trainer else "v3"), tuple(PATHS))
    if trainer and format != "v2.1":
        raise RobomindError(f"{trainer.name} reads only the format v2.1. Leave out --format.")
    if trainer and trainer.name == "groot" and not encoding:
        raise RobomindError("groot reads only video. Leave out --images.")
    source = View(
        Release(build.settings.warehouse, build.db.dataset, release),
        build.dataset_settings.storage_options,
        None if split == "all" else split,
        annotations=False,
        **choices,
    )
    location = storage.absolute(to or f"{build.settings.warehouse}/lerobot_export/{build.db.dataset}")
    if storage.is_remote(location):
        raise RobomindError(f"An export is written to a local folder, and {location} is none. Name one with --to.")
    folder = Path(location).resolve()
    export = _plan(source, encoding, trainer, format, folder)
    usage = trainer.usage(source, folder) if trainer else ""
    origin = source.origin | {"encoding": encoding and asdict(encoding), "format": format}
    origin["trainer"] = trainer and asdict(trainer)
    del origin["warehouse"]  # Exports get shared, and its path is nobody else's business.
    version = digest(METHOD, NUMBERING, origin)
    try:
        with _sole_writer(folder):
            if new := not _holds(folder, version):
                with _replacing(folder) as staging:
                    _write(build, replace(export, folder=staging), trainer)
                    write_json(staging / RECORD, origin | {"version": version, "files": _files(staging)})
            size = sum(_files(folder).values())
    except OSError as error:
        raise RobomindError(f"{folder} cannot be written: {error}. Check its free space and permissions.") from None
    return Exported(
        dataset=build.db.dataset,
        release=source.release.name,
        path=str(folder),
        new=new,
        episodes=source.meta.total_episodes,
        frames=source.meta.total_frames,
        size_bytes=size,
        version=version,
        fps=source.fps,
        fps_assumed=source.fps_assumed,
        usage=usage,
    )


def _plan(view: View, encoding: Encoding | None, trainer: Trainer | None, format: str, folder: Path) -> Export:
    """Depth is always written as images, since video would quantise it."""
    features, encodings = dict(view.meta.features), {}
    for key in view.meta.camera_keys:
        features[key] = features[key] | {"dtype": "image"}
        if encoding and not is_depth(features[key]):
            stored = copyable_codec(view, key, encoding)
            own = encodings[key] = replace(encoding, codec=stored) if stored else replace(encoding, copied_codecs=())
            features[key] |= {"dtype": "video", "info": own.describe(features[key]["shape"][:2], view.fps)}
    return Export(view, features, encodings, folder, format, trainer.names(view) if trainer else {})


def _write(build: BuildContext, export: Export, trainer: Trainer | None) -> None:
    view, videos = export.view, list(export.encodings)
    view.prepare()
    statistics = train_statistics(view)
    runs = list(_runs(replace(view.meta, features=export.features)))
    singles = [range(episode, episode + 1) for episode in range(view.meta.total_episodes)]
    copied = [key for key in videos if export.encodings[key].copied_codecs]
    files = [
        File(key, number, episodes)
        for key in (*videos, None)
        for number, episodes in enumerate(singles if export.format == "v2.1" or key in copied else runs)
    ]
    files.sort(key=lambda file: file.episodes.start)
    files_left = np.full(view.meta.total_episodes, len(videos) + 1)
    described: dict[File, pa.Table] = {}
    marker = export.folder.with_name(uuid.uuid4().hex)
    marker.touch()
    with build.progress.task("Exporting", view.meta.total_episodes) as advance:
        for file, table in engines.results(build.engine, partial(_write_if_shared, marker, export), files):
            described[file] = table
            files_left[file.episodes] -= 1
            advance(int((files_left[file.episodes] == 0).sum()))
    if len(_files(export.folder)) < len(files):
        raise _not_shared(export)
    columns = view.episode_columns()
    for key in (None, *videos):
        table = pa.concat_tables(described[file] for file in files if file.video_key == key)
        columns |= zip(table.column_names, table.columns, strict=True)
    features = {export.name(key): feature for key, feature in export.features.items()}
    for key in copied:
        features[export.name(key)]["info"] = describe_copy(features[export.name(key)]["info"], export.path(key, 0))
    meta = replace(view.meta, features=features, stats=statistics)
    (meta.write if export.format == "v3" else meta.write_v2)(export.folder, columns)
    if trainer:
        trainer.write(view, export.folder / "meta", statistics)


def _write_if_shared(marker: Path, export: Export, file: File) -> pa.Table:
    """A worker that cannot see the driver's marker would fill a folder of the same name on its own disk."""
    if not marker.exists():
        raise _not_shared(export)
    return write_file(export, file)


def _not_shared(export: Export) -> RobomindError:
    return RobomindError(
        f"The workers do not share {export.folder.parents[1]} with this machine, so nothing was exported. "
        "Export to a folder that every node has at the same path, or without the Ray cluster."
    )


def _runs(meta: Meta) -> Iterator[range]:
    """The episodes of each file: enough files to keep workers busy, and none that grows with the dataset."""
    has_images = any(feature["dtype"] == "image" for feature in meta.features.values())
    frames = min(IMAGE_FILE_FRAMES if has_images else FILE_SECONDS * meta.fps, meta.total_frames / LEAST_FILES)
    first = 0
    while first < meta.total_episodes:
        stop = max(first + 1, int(np.searchsorted(meta.starts, meta.starts[first] + frames, side="right")) - 1)
        yield range(first, stop)
        first = stop


def _files(folder: Path) -> dict[str, int]:
    """The size of every file and link in a folder."""
    found = (path for path in sorted(folder.rglob("*")) if path.is_symlink() or not path.is_dir())
    return {path.relative_to(folder).as_posix(): path.lstat().st_size for path in found}


def _holds(folder: Path, version: str | None = None) -> bool:
    """Whether all of this export is there. Raises if anything is there that no export wrote."""
    if folder.is_file() or folder.is_mount():
        raise RobomindError(f"{folder} is a file or a mount point, which cannot be replaced. Export to a new folder.")
    files = _files(folder)
    try:
        record = json.loads((folder / RECORD).read_bytes())
        written = {**record["files"], RECORD: files[RECORD]}
    except OSError, ValueError, KeyError, TypeError:
        record, written = {}, {}
    if foreign := [name for name, size in files.items() if written.get(name) != size]:
        raise RobomindError(
            f"{folder} is left alone, since no export wrote its {foreign[0]} as it is now. Export to a new folder."
        )
    return bool(files) and files == written and record.get("version") == version


@contextmanager
def _sole_writer(folder: Path) -> Iterator[None]:
    folder.parent.mkdir(parents=True, exist_ok=True)
    path = folder.with_name(f".{folder.name}.robomind-lock")
    try:
        with FileLock(path, blocking=False):
            try:
                yield
            finally:
                path.unlink(missing_ok=True)
    except Timeout:
        raise RobomindError(f"Another export is writing {folder}. Wait for it, or export to another folder.") from None


@contextmanager
def _replacing(folder: Path) -> Iterator[Path]:
    """A hidden folder that takes the place of `folder` once filled. What a killed export left there is cleared."""
    with written_whole(folder, _swap_in) as scratch:
        (scratch / "new").mkdir(parents=True)
        yield scratch / "new"


def _swap_in(scratch: Path, folder: Path) -> None:
    for path in (scratch / "new").rglob("*"):
        sync(path)
    if folder.exists():
        _holds(folder)  # Again, since an export can take hours.
        folder.rename(scratch / "old")
    (scratch / "new").rename(folder)
    sync(folder.parent)
