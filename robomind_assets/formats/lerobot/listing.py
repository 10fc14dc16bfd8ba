"""Where each episode of a dataset lies. The data rows decide; the metadata only fills in what they cannot say."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow.fs as pafs

from robomind_assets import storage
from robomind_assets.dataset.lerobot.info import INFO
from robomind_assets.formats.lerobot import metadata, values, video_files
from robomind_assets.formats.lerobot.files import Folder
from robomind_assets.formats.lerobot.footage import VideoSegment, find_footage
from robomind_assets.formats.lerobot.info import read_info
from robomind_assets.model.errors import BadEpisode, RobomindError, UnreadableEpisode
from robomind_assets.model.layout import Frozen, digest
from robomind_assets.model.records import RawFile
from robomind_assets.settings import DatasetSettings

FORMAT = "lerobot"
EPISODE_FILE = re.compile(r".*/episode_(\d+)\.parquet")


class EpisodeFiles(Frozen):
    """A `RawFile.detail`. `stamps` are the fingerprints of the files that the episode lies in."""

    fault: str | None = None
    info_version: str = ""
    data: str = ""
    start: int = 0
    stop: int | None = None
    length: int = 0
    videos: dict[str, VideoSegment] = {}  # noqa: RUF012 (pydantic copies it)
    stamps: dict[str, str] = {}  # noqa: RUF012
    tasks_file: str | None = None
    tasks_stamp: str = ""
    tasks: tuple[tuple[int | None, str], ...] = ()
    split: str | None = None

    @property
    def fingerprint(self) -> str:
        """Adding episodes rewrites `meta/`, so only what it says of this episode counts."""
        derived = {"__all__": {"exact", "counted"}}
        return digest(self.model_dump(exclude={"tasks_stamp": True, "split": True, "videos": derived}))


class Rows(NamedTuple):
    """A run of one episode's rows. With no `stop`, the whole file, which has not been opened."""

    episode: int
    file: str
    start: int
    stop: int | None
    task_indexes: Sequence[int]


def list_episodes(folder: Folder, name: str, files: Sequence[str], settings: DatasetSettings) -> Iterator[RawFile]:
    """An episode whose files are not all there is not `present`: it is rejected, unless it is already stored."""
    listing = _Listing(folder, files, settings)
    for episode, place in listing.places():
        size = sum(listing.sizes[file] // listing.sharers[file] for file in place.stamps)
        key = f"{name}/episode_{episode:06d}" if isinstance(episode, int) else f"{name}/{episode}"
        detail = place.model_dump_json(exclude_defaults=True)
        yield RawFile(key, FORMAT, folder.root, size, place.fingerprint, detail, present=bool(place.stamps))


class _Listing:
    def __init__(self, folder: Folder, files: Sequence[str], settings: DatasetSettings) -> None:
        self.folder, self.info = folder, read_info(folder, settings)
        data_folders = ("data/", f"{(self.info.data_path or 'data').partition('/')[0]}/")
        used = [
            name
            for name in sorted(files)
            if name.endswith(".mp4")
            or name in (*metadata.TASK_FILES, "meta/episodes.jsonl")
            or (name.startswith((*data_folders, "meta/episodes/")) and name.endswith(".parquet"))
        ]
        infos = zip(used, storage.infos([folder / name for name in used], folder.options), strict=True)
        # A dangling symbolic link is listed, but it is a file that is gone.
        found = {name: file for name, file in infos if file.type != pafs.FileType.NotFound}
        self.stamps = {name: storage.fingerprint(file) for name, file in found.items()}
        self.sizes = {name: file.size or 0 for name, file in found.items()}
        self.data_files = [name for name in found if name.startswith(data_folders) and name.endswith(".parquet")]
        self.has_dangling_data = any(name.startswith(data_folders) for name in used if name not in found)
        self.tasks_file = next((name for name in metadata.TASK_FILES if name in files), None)
        self.tasks = metadata.read_tasks(folder, self.tasks_file)
        self.task_indexes = {text: index for index, text in self.tasks.items()}
        self.listed = metadata.read_episodes(folder, found)
        self.sharers: dict[str, int] = defaultdict(int)
        self.broken: dict[str, str] = {}
        self.video_folders = video_files.folders(found)
        self.cameras_found: set[str] = set()

    def places(self) -> list[tuple[int | str, EpisodeFiles]]:
        runs = defaultdict(list)
        for found in storage.overlapped(self._scan, self.data_files, self.folder.root):
            for run in found:
                runs[run.episode].append(run)
        if not (runs or self.listed or self.broken or self.has_dangling_data) and self.info.total_frames:
            raise RobomindError(
                f"{self.folder / INFO} declares {self.info.total_frames:,} frames, but there is no Parquet file "
                "under data/. Download the rest of the dataset."
            )
        chosen = {episode: self._choose(episode, runs[episode]) for episode in sorted(runs)}
        lengths = {episode: self._length(episode) for episode in self.listed} | {
            episode: max(self._length(episode), (rows.stop or 0) - rows.start)
            for episode, rows in chosen.items()
            if rows
        }
        footage = {}
        for key in self.info.videos:
            files = video_files.VideoFiles(self.info, key, self.stamps)
            footage[key] = find_footage(self.folder, self.info, files, lengths, self.listed, self.stamps)
            if files.any_found:
                self.cameras_found.add(key)
        places: list[tuple[int | str, EpisodeFiles]] = []
        version = self.info.version
        for episode, rows in chosen.items():
            videos = {key: found.get(episode) for key, found in footage.items()}
            places.append((episode, self._place(rows, videos, version) if rows else _scattered(runs[episode])))
        return places + list(self._lost(chosen.keys()))

    def _length(self, episode: int) -> int:
        length = self.listed.get(episode, {}).get("length")
        return length if isinstance(length, int) else 0

    def _listed_tasks(self, episode: int) -> list[str]:
        tasks = self.listed.get(episode, {}).get("tasks")
        return [str(task) for task in tasks] if isinstance(tasks, list) else [tasks] if isinstance(tasks, str) else []

    def _scan(self, name: str) -> list[Rows]:
        named = EPISODE_FILE.fullmatch(name)
        # With a file to each episode there can be a hundred thousand to open at every build; the metadata saves that.
        if named and len(tasks := self._listed_tasks(int(named[1]))) == 1 and tasks[0] in self.task_indexes:
            return [Rows(int(named[1]), name, 0, None, [self.task_indexes[tasks[0]]])]
        try:
            with self.folder.reading(name):
                file = self.folder.parquet(name)
                table = file.read(
                    [column for column in ("episode_index", "task_index") if column in file.schema_arrow.names]
                )
                columns = {
                    column: values.integers(table[column], column, self.folder / name) for column in table.column_names
                }
                if not named and "episode_index" not in columns:
                    raise BadEpisode(f"{self.folder / name} has no episode_index column. Add it, or remove the file.")
        except UnreadableEpisode:
            raise
        except BadEpisode as error:
            self.broken[name] = str(error)
            return []
        episodes = np.full(file.metadata.num_rows, int(named[1])) if named else columns["episode_index"]
        bounds = [0, *(np.flatnonzero(np.diff(episodes)) + 1).tolist(), len(episodes)] if len(episodes) else []
        indexes = columns.get("task_index", episodes[:0])
        return [
            Rows(int(episodes[start]), name, start, stop, list(dict.fromkeys(indexes[start:stop].tolist())))
            for start, stop in pairwise(bounds)
        ]

    def _choose(self, episode: int, runs: list[Rows]) -> Rows | None:
        """Editing a dataset can leave an old copy of an episode behind. The metadata must tell which one counts."""
        if len(runs) > 1:
            runs = [run for run in runs if run.stop is None or run.stop - run.start == self._length(episode)]
        if len(runs) > 1:
            pointer = [self.listed[episode].get(f"data/{part}_index") for part in ("chunk", "file")]
            runs = [run for run in runs if list(map(int, re.findall(r"\d+", run.file))) == pointer]
        return runs[0] if len(runs) == 1 else None

    def _place(self, rows: Rows, videos: dict[str, VideoSegment | None], version: str) -> EpisodeFiles:
        for key, video in videos.items():
            if video is None or video.file not in self.stamps:
                return EpisodeFiles(fault=self._no_video(key, video))
        files = [rows.file, *(video.file for video in videos.values() if video)]
        for file in files:
            self.sharers[file] += 1
        known = [(index, self.tasks[index]) for index in rows.task_indexes if index in self.tasks]
        return EpisodeFiles(
            info_version=version,
            data=rows.file,
            start=rows.start,
            stop=rows.stop,
            length=self._length(rows.episode),
            videos={key: video for key, video in videos.items() if video},
            stamps={file: self.stamps[file] for file in files},
            tasks_file=self.tasks_file,
            tasks_stamp=self.stamps.get(self.tasks_file or "", ""),
            tasks=tuple(known or [(None, text) for text in self._listed_tasks(rows.episode)[:1]]),
            split=self.info.split(rows.episode),
        )

    def _no_video(self, key: str, footage: VideoSegment | None) -> str:
        ignore = f"or set `ignore = [{key!r}]` in robomind.toml."
        if key not in self.cameras_found and self.video_folders:
            return (
                f"No video of {key} is where video_path in {self.folder / INFO} says ({self.info.video_path}). MP4s "
                f"lie in {', '.join(self.video_folders[:8])}. Correct the pattern or the folder's name, download the "
                f"camera's files if they are not among those, {ignore}"
            )
        if footage:
            return f"{self.folder.root}/{footage.file} is missing. Download or restore it, {ignore}"
        if self.info.file_per_episode or not self.video_folders:
            return f"Its video of {key} is missing. Download or restore it, {ignore}"
        return (
            f"The metadata does not say where its video of {key} is, and counting frames does not show it beyond "
            f"doubt. Restore meta/episodes and any data or video files that are missing, {ignore}"
        )

    def _lost(self, found: Iterable[int]) -> Iterator[tuple[int | str, EpisodeFiles]]:
        """The episodes that the metadata knows of and the files lack; failing that, the files that cannot be read."""
        known = {*found, *self.listed}
        unknown = (episode for episode in range(self.info.total_episodes) if episode not in known)
        lost = sorted(
            [*self.listed.keys() - set(found), *islice(unknown, max(self.info.total_episodes - len(known), 0))]
        )
        cause = self.broken[min(self.broken)] if self.broken else "If this is a copy, fetch the rest of the dataset."
        for episode in lost:
            yield (
                episode,
                EpisodeFiles(fault=f"The metadata lists it, but no data file that can be read holds it. {cause}"),
            )
        if not lost:
            yield from ((name, EpisodeFiles(fault=fault)) for name, fault in self.broken.items())


def _scattered(runs: list[Rows]) -> EpisodeFiles:
    places = ", ".join(f"{run.file} from row {run.start}" for run in runs[:3])
    return EpisodeFiles(
        fault=f"Its rows lie in {len(runs)} places ({places}). Remove the stale copy, or sort the rows."
    )
