"""The public calls that read a release, in turn in one process. `benchmarks.commands` runs this on its warehouse.

It prints each call's seconds and CPU seconds as JSON. Imports have lines of their own.
"""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from itertools import islice
from typing import Any

import robomind_assets as rm

BATCH, BATCHES, SAMPLES = 16, 8, 32
CHUNK = {"action": range(16)}
SIZE = (224, 224)
costs: dict[str, tuple[float, float]] = {}


@contextmanager
def timed(label: str) -> Iterator[None]:
    started, used = time.perf_counter(), time.process_time()
    yield
    costs[label] = time.perf_counter() - started, time.process_time() - used


def batches(samples: Any, shuffle: bool | str = True) -> None:
    for _ in islice(samples.loader(BATCH, shuffle=shuffle), BATCHES):
        pass


def items(samples: Any) -> None:
    for number in range(SAMPLES):
        samples[number * len(samples) // SAMPLES]


def without_torch(warehouse: str, name: str) -> None:
    with timed("`rm.open` with its imports, on an empty cache"):
        data = rm.open(warehouse, name)
        repr(data)
    with timed("`rm.datasets`, `releases`, `episodes`, `rejected`, `statistics`, `normalizer`"):
        rm.datasets(warehouse), data.releases(), data.episodes(), data.rejected(), data.statistics(), data.normalizer()
    first, last = (data.episodes()["episode_index"][position].as_py() for position in (0, -1))
    camera = data.source.record.cameras[0]["key"]
    for label, number in (("the first time", first), ("later", last)):
        with timed(f"`episode`: its actions and a picture, {label}"):
            episode = data.episode(number)
            episode["action"], episode[camera][0]
    with timed("`episode_arrays`"):
        data.episode_arrays(last)
    for label in ("the first time", "later"):
        with timed(f"`sql`, {label}"):
            data.sql("SELECT task, count(*) FROM frames JOIN episodes USING (episode_index) GROUP BY task")


def with_torch(warehouse: str, name: str, mixture: str, compact: str) -> None:
    with timed("importing torch"):
        import_module("torch").set_num_threads(1)
    data, many = rm.open(warehouse, name), f"{BATCHES} batches of {BATCH}"
    with timed("`windows`, to a sample"):
        windows = data.windows(offsets=CHUNK)
        windows[0]
    with timed(f"`windows`: {SAMPLES} samples by index"):
        items(windows)
    with timed(f"`loader`: {many}"):
        batches(windows)
    with timed("`loader` on a 224x224 rendition"):
        batches(data.windows(offsets=CHUNK, image_size=SIZE, fit="pad"))
    with timed("importing TorchCodec"):
        import_module("torchcodec.decoders")
    with timed("`loader` with `encoded=True` and `rm.decode`"):
        for batch in islice(data.windows(offsets=CHUNK, encoded=True).loader(BATCH, shuffle=True), BATCHES):
            rm.decode(batch)
    for option, shuffle in (("True", True), ('"runs"', "runs")):
        video = rm.open(compact, name).windows(offsets=CHUNK)
        video[0]
        with timed(f"`loader` on compact video, `shuffle={option}`"):
            batches(video, shuffle)
    with timed("relative, normalised actions at another rate: `statistics` and `restore`"):
        relative = data.windows(offsets=CHUNK, cameras=[], fps=15, actions="relative", normalize="quantile")
        relative.statistics(), relative.restore((sample := relative[0])["action"], sample["observation.state"])
    with timed(f"`rm.mix`: {many}"):
        batches(rm.mix([data.windows(offsets=CHUNK, image_size=SIZE, fit="pad")] * 2, weights=[3, 1], width=32))
    with timed(f"a published mixture: {many}"):
        batches(rm.open(warehouse, mixture).windows())
    with timed(f"`lerobot`: {SAMPLES} items"):
        items(data.lerobot())
    with timed("importing LeRobot"):
        import_module("robomind_assets.training.lerobot.backend")
    with timed("`lerobot_root`"):
        data.lerobot_root()


if __name__ == "__main__":
    without_torch(*sys.argv[1:3])
    with_torch(*sys.argv[1:])
    print(json.dumps(costs))
