"""Every reader that is measured. Given one seed, all deliver the same windows in the same order."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, cycle, islice, repeat
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import simplejpeg
from torch.utils.data import ConcatDataset, DataLoader, Subset

from benchmarks.peers import stores
from benchmarks.peers.opencv import OpenCvWindows
from benchmarks.peers.stores import Store, Unavailable
from robomind_assets import reading
from robomind_assets.benchmark import prepare
from robomind_assets.benchmark.experiment import Sources
from robomind_assets.benchmark.hdf5 import Hdf5Windows
from robomind_assets.model.layout import ACTION, Array
from robomind_assets.model.records import RawFile
from robomind_assets.settings import Settings
from robomind_assets.settings.curation import Curation
from robomind_assets.training.loader import Samples
from robomind_assets.training.order import Order
from robomind_assets.training.shared_memory import recycled

SMALL = (224, 224)
DECODED_BATCHES = 8
UNNORMALISED = {"qpos_mean": 0, "qpos_std": 1, "action_mean": 0, "action_std": 1}

Build = Callable[[Settings, str], object]


@dataclass(frozen=True)
class Reader:
    """`batches(seed)` never ends. A contender with workers is timed by the clock, not by CPU time."""

    batches: Callable[[int], Iterator[Mapping[str, Any]]]
    store: Store | None
    workers: int = 0


@dataclass
class Field:
    """Some episodes in one work folder. Each public method readies a contender, converting for it if need be."""

    settings: Settings
    name: str
    files: Sequence[RawFile]
    folder: Path
    horizon: int
    batch_size: int
    build: Build
    note: Callable[[str], None]

    def decoding(self) -> Reader:
        """The limit: JPEGs that are in memory already, into one batch that is used again and again."""
        size, source = self._jpeg_size(), Hdf5Windows(self._sources, self.anchors, self.horizon)
        batches = [
            [picture for position in positions for picture in source.payloads(position)]
            for positions in islice(self.order(0), DECODED_BATCHES)
        ]
        pixels = np.empty((len(batches[0]), *size, 3), np.uint8)

        def decode(batch: list[bytes]) -> dict[str, Any]:
            for picture, out in zip(batch, pixels, strict=True):
                simplejpeg.decode_jpeg(picture, buffer=out)
            return {}

        return Reader(lambda seed: map(decode, cycle(batches)), None)

    def ours(self, workers: int = 0, **options: Any) -> Reader:
        windows = prepare.act_windows(self.data, None, self.horizon, **options)
        return Reader(partial(self._loader, windows, workers), self._warehouse, workers)

    def ours_stock(self) -> Reader:
        windows = prepare.act_windows(self.data, None, self.horizon)
        return self._stock(windows, np.arange(len(windows)), self._warehouse)

    def ours_small(self) -> Reader:
        store = self._convert("ours-with-rendition", partial(self._build, self._source, (SMALL,)))
        windows = prepare.act_windows(reading.open(store.folder), None, self.horizon, image_size=SMALL)
        return Reader(partial(self._loader, windows, 0), store)

    def hdf5(self, size: tuple[int, int] | None = None) -> Reader:
        sources = self._sources.but(cameras={key: size or own for key, own in self._sources.cameras.items()})
        # Its files close with each turn: HDF5 would share them with pypaimon's reader, which opens its own.
        windows = partial(Hdf5Windows, sources, self.anchors, self.horizon)
        return Reader(lambda seed: self._loader(windows(), 0, seed), self._source)

    def hdf5_resized(self) -> Reader:
        def resized(batch: Mapping[str, Any]) -> Mapping[str, Any]:
            small = {key: recycled((self.batch_size, *SMALL, 3), np.uint8) for key in self._sources.cameras}
            for key, outs in small.items():
                for pixels, out in zip(batch[key].permute(0, 2, 3, 1).numpy(), outs, strict=True):
                    cv2.resize(pixels, SMALL[::-1], dst=out)
            return {**batch, **small}

        full = self.hdf5()
        return Reader(lambda seed: map(resized, full.batches(seed)), full.store)

    def opencv(self, size: tuple[int, int] | None = None) -> Reader:
        self._jpeg_size()

        def batches(seed: int) -> Iterator[Any]:
            with closing(OpenCvWindows(self._sources, self.anchors, self.horizon, size)) as windows:
                yield from _endless(DataLoader(windows, batch_sampler=self.order(seed)))

        return Reader(batches, self._source)

    def pypaimon_hdf5(self) -> Reader:
        from pypaimon.benchmark.act.hdf5 import Hdf5ACTWindowDataset

        episodes = [each for each in self._pypaimon_episodes if each.frame_count >= self.horizon]
        windows: Any = ConcatDataset(Hdf5ACTWindowDataset(each, UNNORMALISED, self.horizon) for each in episodes)
        return self._stock(windows, self._pypaimon_positions(), self._source)

    def pypaimon(self, pictures: bool = True) -> Reader:
        from pypaimon import multimodal
        from pypaimon.benchmark.act import paimon, robomind_agilex

        store, names = self._pypaimon_store, {each.episode_index: each.episode_id for each in self._pypaimon_episodes}
        lake = multimodal.connect(database=robomind_agilex.DEFAULT_DATABASE, options={"warehouse": str(store.folder)})
        windows = (
            lake.get_table(robomind_agilex.FRAMES_TABLE)
            .scan()
            .to_contiguous_window_dataset(
                frame_offsets={ACTION: range(self.horizon)},
                columns=paimon.QPOS_COLUMNS + paimon.ACTION_COLUMNS + (paimon.IMAGE_COLUMNS if pictures else ()),
                boundary="drop",
                adapter=paimon.PaimonACTAdapter(UNNORMALISED, names) if pictures else _as_arrays,
            )
        )
        return self._stock(windows, self._pypaimon_positions(), store)

    def lerobot(self, lance: bool = False) -> Reader:
        stores.needs("lerobot[dataset]", "lerobot", "datasets")
        if lance:
            stores.needs("lerobot[lancedb-convert]", "lancedb", "lerobot_lancedb")
        from lerobot.datasets.lerobot_dataset import LeRobotDataset

        store = mp4 = self._convert("lerobot-mp4", partial(stores.to_lerobot, self.data))
        if lance:
            store = self._convert("lerobot-lance", partial(stores.to_lance, mp4.folder))
            store = replace(store, conversion_seconds=sum(each.conversion_seconds or 0 for each in (mp4, store)))
        episodes = [each for each in self.data.source.rows() if each.default]
        seconds = [offset / round(episodes[0].fps) for offset in range(self.horizon)]
        frames = LeRobotDataset(stores.REPO_ID, store.folder, delta_timestamps={ACTION: seconds}, return_uint8=True)
        return self._stock(frames, self._positions({each.episode_index: each.frame_count for each in episodes}), store)

    @cached_property
    def data(self) -> reading.Dataset:
        return reading.open(self._warehouse.folder)

    @cached_property
    def anchors(self) -> Array:
        return prepare.anchors_of(self.data, None, self.horizon)

    def order(self, seed: int) -> Order:
        return Order(len(self.anchors), self.batch_size, True, seed, drop_last=True, rank=0, world_size=1)

    def _jpeg_size(self) -> tuple[int, int]:
        cameras = {(each.encoding, each.size) for layout in self._sources.layouts for each in layout.colour_cameras}
        if len(cameras) > 1 or (usual := cameras.pop())[0] != "jpeg":
            raise Unavailable("the pictures are not JPEGs of one size")
        return usual[1]

    def _loader(self, samples: Samples, workers: int, seed: int) -> Iterator[Any]:
        forked: dict[str, Any] = {"persistent_workers": True, "multiprocessing_context": "fork"} if workers else {}
        return _endless(samples.loader(self.batch_size, True, seed=seed, drop_last=True, num_workers=workers, **forked))

    def _stock(self, samples: Any, positions: Array, store: Store) -> Reader:
        """`positions` are the peer's own indices of our windows."""
        same = Subset(samples, positions.tolist())
        return Reader(lambda seed: _endless(DataLoader(same, batch_sampler=self.order(seed))), store)

    def _positions(self, lengths: Mapping[int | None, int]) -> Array:
        """Where our windows are in a dataset that has so many samples of each episode, in this order."""
        starts = dict(zip(lengths, np.cumsum([0, *lengths.values()]), strict=False))
        return np.array([starts[index] + frame for index, frame in self.anchors.tolist()])

    def _pypaimon_positions(self) -> Array:
        ours = {Path(each.path).resolve(): index for index, each in self._sources.episodes.items()}
        lengths = {ours.get(each.path): each.frame_count - self.horizon + 1 for each in self._pypaimon_episodes}
        return self._positions({index: max(0, length) for index, length in lengths.items()})

    @cached_property
    def _pypaimon_store(self) -> Store:
        return self._convert("pypaimon", partial(stores.to_pypaimon, self._source.folder))

    @cached_property
    def _pypaimon_episodes(self) -> list[Any]:
        from pypaimon.benchmark.act.robomind_agilex import discover_episodes

        _ = self._pypaimon_store  # Its importer says whether these are files that pypaimon reads.
        return list(discover_episodes(self._source.folder))

    @cached_property
    def _sources(self) -> Sources:
        return prepare.sources_of(self.data.source)

    @cached_property
    def _source(self) -> Store:
        """A copy, since pypaimon takes a whole folder and refuses links. It also puts every store on one disk."""

        def copy(folder: Path) -> None:
            for raw in self.files:
                (folder / raw.episode_key).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(raw.path, folder / raw.episode_key)

        return replace(self._convert("hdf5", copy), conversion_seconds=None)

    @cached_property
    def _warehouse(self) -> Store:
        return self._convert("ours", partial(self._build, self._source, ()))

    def _convert(self, name: str, convert: Callable[[Path], object]) -> Store:
        return stores.converted(self.folder / name, convert, self.note)

    def _build(self, source: Store, renditions: tuple[tuple[int, int], ...], folder: Path) -> None:
        """Whole episodes in copy mode, since that is what the peers store."""
        plain = {"path": (str(source.folder),), "renditions": renditions, "curation": Curation(), "link": False}
        datasets = {self.name: self.settings.dataset(self.name).model_copy(update=plain)}
        self.build(Settings(warehouse=str(folder), datasets=datasets), self.name)


def _endless(loader: Iterable[Any]) -> Iterator[Any]:
    return chain.from_iterable(repeat(loader))


def _as_arrays(sample: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: np.asarray(values, np.float32) if isinstance(values, list) else values for key, values in sample.items()
    }
