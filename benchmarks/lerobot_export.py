"""RoboMIND files to a LeRobot video dataset: `robomind build --link` and `export`, against `LeRobotDataset.add_frame`.

Every contender is whole processes, from the HDF5 files to a finished folder, at LeRobot's default codec settings.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import ROBOMIND, print_table, run, set_page_cache, size, spread

DATASET = "h5_agilex_3rgb"
OURS = "robomind build --link, then export"
PEERS = {
    "add_frame, with writer threads": {"image_writer_threads": 2 * (os.cpu_count() or 1)},
    "add_frame, streaming_encoding=True": {"streaming_encoding": True, "encoder_drop_on_full": False},
}


def convert_with_lerobot(corpus: Path, out: Path, options: dict[str, object]) -> None:
    import cv2
    import h5py
    import numpy as np
    from lerobot.datasets import LeRobotDataset

    dataset = None
    for path in sorted((corpus / DATASET).rglob("trajectory.hdf5")):
        with h5py.File(path) as file:
            cameras = {f"observation.images.{name}": each for name, each in file["observations/rgb_images"].items()}
            joints = {
                key: np.hstack([file[f"{arms}/joint_position_{side}"] for side in ("left", "right")], dtype=np.float32)
                for key, arms in (("observation.state", "puppet"), ("action", "master"))
            }
            for frame in range(len(joints["action"])):
                pictures = {key: cv2.imdecode(each[frame], cv2.IMREAD_COLOR) for key, each in cameras.items()}
                if dataset is None:
                    axes = ["height", "width", "channels"]
                    features = {key: {"dtype": "float32", "shape": (14,), "names": None} for key in joints}
                    features |= {
                        key: {"dtype": "video", "shape": p.shape, "names": axes} for key, p in pictures.items()
                    }
                    dataset = LeRobotDataset.create("benchmark/export", 30, features, root=out, **options)
                values = {key: each[frame] for key, each in joints.items()}
                dataset.add_frame(pictures | values | {"task": path.parents[4].name})
        dataset.save_episode()
    dataset.finalize()


def convert(contender: str, corpus: Path, scratch: Path) -> float:
    out, environment = scratch / "out", {"ROBOMIND_CACHE": scratch / "cache", "HF_HOME": scratch, "HF_HUB_OFFLINE": 1}
    commands = [(sys.executable, "-m", __spec__.name, corpus, "--peer", contender, "--out", out)]
    if contender == OURS:
        where = (DATASET, "--warehouse", scratch / "warehouse")
        commands = [
            (*ROBOMIND, "build", *where, "--data", corpus, "--link"),
            (*ROBOMIND, "export", *where, "--to", out),
        ]
    return sum(run(*command, **environment).seconds for command in commands)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help=f"a folder that holds {DATASET}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer", choices=PEERS, help=argparse.SUPPRESS)
    parser.add_argument("--out", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.peer:
        convert_with_lerobot(arguments.corpus, arguments.out, PEERS[arguments.peer])
        return
    rates: dict[str, list[float]] = {contender: [] for contender in (OURS, *PEERS)}
    written = {}
    for _ in range(arguments.rounds):
        for contender in rates:
            set_page_cache(arguments.corpus)
            with tempfile.TemporaryDirectory() as scratch:
                seconds = convert(contender, arguments.corpus, Path(scratch))
                frames = json.loads(Path(scratch, "out/meta/info.json").read_bytes())["total_frames"]
                rates[contender].append(frames / seconds)
                written[contender] = frames, f"{size(Path(scratch, 'out/videos')) / 1e6:.1f}"
    ours = statistics.median(rates[OURS])
    print_table(
        ("Contender", "Frames", "Video MB", "Frames per second", "Ours over this"),
        (
            (name, *written[name], spread(each), f"{ours / statistics.median(each):.2f}x")
            for name, each in rates.items()
        ),
    )


if __name__ == "__main__":
    main()
