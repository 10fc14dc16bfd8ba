"""Importing a LeRobot dataset beside pypaimon, and shuffled reads of its video beside LeRobot's own back ends.

The corpus is a v2.1 dataset with video. It is repeated, converted to v3 by LeRobot, and also rewritten with PNG images.
Every import runs in a process of its own, and its clock starts once its modules are loaded.
"""

import argparse
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks import timing

BATCH, RENDITION, IMAGE_SIZE = 16, (224, 224), (320, 240)
# Lance comes last: no worker may be forked once its threads have started.
READERS = {
    "original": "robomind, video",
    "rendition": f"robomind, {RENDITION[0]}x{RENDITION[1]} rendition",
    "video": "LeRobot, MP4",
    "lance": "LeRobot, Lance",
}


def repeat(source: Path, root: Path, copies: int) -> None:
    """A v3 dataset with each episode of a v2.1 one `copies` times."""
    import pyarrow as pa
    import pyarrow.parquet as pq
    from lerobot.scripts.convert_dataset_v21_to_v30 import convert_dataset

    info = json.loads((source / "meta/info.json").read_text())
    videos = [key for key, feature in info["features"].items() if feature["dtype"] == "video"]
    count, frames = info["total_episodes"], 0

    def path(base: Path, pattern: str, episode: int, key: str = "") -> Path:
        return base / info[pattern].format(
            episode_chunk=episode // info["chunks_size"], episode_index=episode, video_key=key
        )

    for episode in range(count * copies):
        for pattern, key in [("data_path", ""), *(("video_path", key) for key in videos)]:
            path(root, pattern, episode, key).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path(source, pattern, episode % count, key), path(root, pattern, episode, key))
        table = pq.read_table(path(root, "data_path", episode))
        for name, values in (("episode_index", [episode] * len(table)), ("index", range(frames, frames + len(table)))):
            table = table.set_column(table.column_names.index(name), name, pa.array(values, pa.int64()))
        # A build stores a recording once, so each copy must differ.
        state = table["observation.state"]
        shifted = pa.array(
            [[value + episode // count * 1e-3 for value in row] for row in state.to_pylist()], state.type
        )
        table = table.set_column(table.column_names.index("observation.state"), "observation.state", shifted)
        pq.write_table(table, path(root, "data_path", episode))
        frames += len(table)
    (root / "meta").mkdir()
    shutil.copyfile(source / "meta/tasks.jsonl", root / "meta/tasks.jsonl")
    for name in ("meta/episodes.jsonl", "meta/episodes_stats.jsonl"):
        rows = [json.loads(line) for line in (source / name).read_text().splitlines()] * copies
        (root / name).write_text("".join(json.dumps(row | {"episode_index": n}) + "\n" for n, row in enumerate(rows)))
    (root / "meta/info.json").write_text(json.dumps(info | {"total_episodes": count * copies, "total_frames": frames}))
    convert_dataset("benchmark/video", root=root, push_to_hub=False)


def with_images(source: Path, root: Path, distinct: int) -> None:
    """The same rows with PNG images in place of video, in a row group per episode as LeRobot writes them."""
    import av
    import cv2
    import pyarrow as pa
    import pyarrow.parquet as pq

    shutil.copytree(source, root, ignore=shutil.ignore_patterns("videos"))
    info, images = json.loads((root / "meta/info.json").read_text()), {}
    for key, feature in info["features"].items():
        if feature["dtype"] == "video":
            with av.open(str(min((source / "videos" / key).rglob("*.mp4")))) as video:
                frames = (each.to_ndarray(format="bgr24") for each in islice(video.decode(video=0), distinct))
                images[key] = [cv2.imencode(".png", cv2.resize(each, IMAGE_SIZE))[1].tobytes() for each in frames]
            info["features"][key] = {"dtype": "image", "shape": [*IMAGE_SIZE[::-1], 3], "names": feature["names"]}
    (root / "meta/info.json").write_text(json.dumps(info | {"video_path": None}))
    picture = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    for file in (root / "data").rglob("*.parquet"):
        table = pq.read_table(file).replace_schema_metadata()
        with pq.ParquetWriter(file, pa.schema([*table.schema, *((key, picture) for key in images)])) as writer:
            for episode in table["episode_index"].unique():
                rows = table.filter(pa.compute.equal(table["episode_index"], episode))
                for key, pngs in images.items():
                    cells = [{"bytes": pngs[index % len(pngs)]} for index in rows["index"].to_pylist()]
                    rows = rows.append_column(key, pa.array(cells, picture))
                writer.write_table(rows)


def prepare(source: Path, work: Path, copies: int) -> None:
    from lerobot_lancedb.convert import convert

    import robomind_assets as rm

    repeat(source, work / "video", copies)
    with_images(work / "video", work / "images", distinct=400)
    convert(work / "lance", root=work / "video")
    (work / "robomind.toml").write_text(f'[datasets.video]\nrenditions = ["{RENDITION[0]}x{RENDITION[1]}"]')
    rm.build(work / "video", work / "warehouse", config=work / "robomind.toml")


def importer(contender: str, root: Path, warehouse: Path) -> Callable[[], object]:
    if contender == "pypaimon":
        import pypaimon.multimodal.lerobot

        import_module("lerobot.datasets.lerobot_dataset")  # pypaimon loads it, and that is not to be timed.
        connection = pypaimon.multimodal.connect(options={"warehouse": str(warehouse)})
        return lambda: connection.load_from_lerobot("frames", root.as_uri())

    from robomind_assets import settings
    from robomind_assets.defs.in_process import materialize
    from robomind_assets.execution.engines.local import LocalEngine
    from robomind_assets.formats import hdf5, lerobot  # noqa: F401

    def store() -> None:
        LocalEngine(None).fork_workers()  # As `robomind build` does.
        materialize(settings.load(data=root, warehouse=warehouse), root.name, ["*frames"])

    return store


def loader(contender: str, work: Path, workers: int) -> Any:
    import torch

    options = {"batch_size": BATCH, "shuffle": True, "num_workers": workers, "persistent_workers": workers > 0}
    if contender in ("video", "lance"):
        from lerobot.datasets.lerobot_dataset import LeRobotDataset

        context = ("spawn" if contender == "lance" else "fork") if workers else None
        dataset = LeRobotDataset("benchmark/video", work / contender, return_uint8=True)
        return torch.utils.data.DataLoader(dataset, multiprocessing_context=context, **options)

    import robomind_assets as rm

    size = RENDITION if contender == "rendition" else None
    return rm.open(work / "warehouse").windows(image_size=size).loader(**options)


def samples_per_second(batches: Any, seconds: float) -> float:
    endless = (len(batch["frame_index"]) for _ in range(10**6) for batch in batches)
    list(islice(endless, 12))  # Past the start of the workers, and what they read ahead meanwhile.
    started, samples = time.perf_counter(), 0
    while time.perf_counter() - started < seconds:
        samples += next(endless)
    return samples / (time.perf_counter() - started)


def child(job: str, contender: str, path: Path, options: argparse.Namespace) -> Any:
    if job == "prepare":
        prepare(options.corpus, path, options.copies)
        return 0
    if job == "read":
        loaders, rates = {}, defaultdict(list)
        for each in list(READERS) * options.rounds:
            loaders[each] = loaders.get(each) or loader(each, path, options.workers)
            rates[each].append(samples_per_second(loaders[each], options.seconds))
        return rates
    with tempfile.TemporaryDirectory(dir=path.parent) as warehouse:
        store = importer(contender, path, Path(warehouse))
        started = time.perf_counter()
        store()
        return time.perf_counter() - started


def compare(work: Path, rounds: int) -> None:
    def measure(*job: object) -> tuple[Any, timing.Cost]:
        command = sys.executable, "-m", "benchmarks.lerobot_import", *sys.argv[1:], "--child", *job
        cost = timing.run(*command, HF_HUB_OFFLINE=1, HF_HOME=work / "hub", ROBOMIND_CACHE=work / "cache")
        return json.loads(cost.output.rpartition("result:")[2].splitlines()[0]), cost

    measure("prepare", "all", work)
    importers = {"pypaimon": "pypaimon `load_from_lerobot`", "robomind": "robomind, through `frames`"}
    results, costs = defaultdict(list), defaultdict(list)
    for _ in range(rounds):
        timing.set_page_cache(work)
        for corpus in ("video", "images"):
            for contender in importers:
                seconds, cost = measure("import", contender, work / corpus)
                results[corpus, contender].append(seconds)
                costs[corpus, contender].append(cost)
    timing.set_page_cache(work)
    results |= measure("read", "all", work)[0]

    median = {key: statistics.median(values) for key, values in results.items()}
    frames = json.loads((work / "video/meta/info.json").read_text())["total_frames"]
    timing.print_table(
        [f"Import of {frames:,} frames", "Contender", "Seconds", "Speed", "With start-up", "Peak MB"],
        [
            (
                f"{corpus}, {timing.size(work / corpus) / 1e6:,.0f} MB",
                importers[contender],
                timing.spread(results[corpus, contender]),
                f"{median[corpus, 'pypaimon'] / median[corpus, contender]:.1f}x",
                timing.spread([each.seconds for each in each_round]),
                f"{max(each.peak_megabytes for each in each_round):,.0f}",
            )
            for (corpus, contender), each_round in costs.items()
        ],
    )
    print()
    best = max(median["video"], median["lance"])
    timing.print_table(
        ["Shuffled reads", "Samples per second", "Against LeRobot's faster"],
        [(label, timing.spread(results[key]), f"{median[key] / best:.1f}x") for key, label in READERS.items()],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a LeRobot v2.1 dataset with video")
    parser.add_argument("--copies", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=3, help="of reading, for each contender and round")
    parser.add_argument("--workers", type=int, default=os.cpu_count(), help="of each DataLoader")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print("result:", json.dumps(child(*options.child[:2], Path(options.child[2]), options)), flush=True)
        return
    with tempfile.TemporaryDirectory() as work:
        compare(Path(work), options.rounds)


if __name__ == "__main__":
    main()
