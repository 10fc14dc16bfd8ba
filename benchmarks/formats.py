"""Ingestion and shuffled loading for each HDF5 format, at full picture size, beside h5py with OpenCV.

The pictures come from one AgileX file that you name, and are written again in each format's layout.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import cv2
import h5py
import numpy as np

import robomind_assets as rm
from benchmarks.timing import COLD, print_table, set_page_cache, size
from robomind_assets import demo
from robomind_assets.model.layout import Array

EPISODES, FRAMES, BATCH, BATCHES = 6, 200, 16, 15
RENDITION = (224, 224)


def write_formats(root: Path, jpegs: list[bytes]) -> None:
    random = np.random.default_rng(1)
    pixels = np.stack([cv2.imdecode(np.frombuffer(each, np.uint8), cv2.IMREAD_COLOR) for each in jpegs])
    padded = np.array(jpegs).view(np.uint8).reshape(FRAMES, -1)
    for number in range(EPISODES):
        joints = demo.motion(random, FRAMES, 7)
        tail = f"task/success_episodes/{number}/data/trajectory.hdf5"
        top = {"observations/rgb_images/camera_top": jpegs}
        demo.write_episode(root / "h5_ur_1rgb" / tail, {"puppet/joint_position": joints}, top)
        demo.write_episode(
            root / "h5_simulation" / tail, {"franka/joint_position": demo.motion(random, 4 * FRAMES, 8)}, top
        )
        arms = {f"{who}/arm_left_position_align/data": joints for who in ("master", "puppet")}
        demo.write_episode(root / "robomind2" / tail, arms, {"camera_observations/color_images/camera_top": jpegs})
        for name, pictures in (("aloha_jpeg", padded), ("aloha_raw", pixels)):
            arrays = {"observations/qpos": joints, "action": joints, "observations/images/top": pictures}
            demo.write_episode(root / name / f"episode_{number}.hdf5", arrays, {})


def pictures_per_second(batch: Callable[[], object], *folders: Path) -> str:
    """In CPU seconds, or from a cold page cache by the clock, since waiting for the disk takes no CPU time."""
    batch()
    for folder in folders:
        set_page_cache(folder)
    clock = time.perf_counter if COLD else time.process_time
    started = clock()
    for _ in range(BATCHES):
        batch()
    return f"{BATCH * BATCHES / (clock() - started):,.0f}"


def h5py_batches(folder: Path, source: str) -> Callable[[], Array]:
    streams = [h5py.File(path)[source] for path in folder.rglob("*.hdf5")]
    random = np.random.default_rng(0)

    def batch() -> Array:
        rows = (streams[random.integers(EPISODES)][random.integers(FRAMES)] for _ in range(BATCH))
        return np.stack([row if row.ndim == 3 else cv2.imdecode(row, cv2.IMREAD_COLOR) for row in rows])

    return batch


def measure(folder: Path, scratch: Path) -> list[str]:
    builds, loads = [], []
    for link in (False, True):
        warehouse = scratch / f"{folder.name}-{link}"
        set_page_cache(folder)
        started = time.perf_counter()
        rm.build(folder, warehouse, link=link)
        builds.append(f"{time.perf_counter() - started:.1f} s, {size(warehouse) / size(folder):.0%}")
        data = rm.open(warehouse)
        batches = islice(data.windows().loader(BATCH, shuffle=True), BATCHES + 1)
        loads.append(pictures_per_second(batches.__next__, folder if link else warehouse))
    peer = pictures_per_second(h5py_batches(folder, data.source.layout(0).cameras[0].source), folder)
    return [folder.name, f"{size(folder) / 1e6:,.0f}", *builds, *loads, peer]


def rendition_psnr(folder: Path, scratch: Path) -> float:
    """Of a rendition against the same picture decoded and resized on the fly."""
    config = scratch / "robomind.toml"
    config.write_text(f"[datasets.{folder.name}]\nrenditions = [{list(RENDITION)}]")
    rm.build(folder, warehouse := scratch / f"{folder.name}-False", config=config)
    windows = (rm.open(warehouse, release=name).windows(image_size=RENDITION) for name in ("v1", "v2"))
    plain, stored = (each.batch(range(FRAMES))["observation.images.camera_top"].numpy() for each in windows)
    return float(cv2.PSNR(plain.ravel(), stored.ravel()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    with h5py.File(parser.parse_args().file) as file:
        jpegs = [each.tobytes() for each in file["observations/rgb_images/camera_front"][:FRAMES]]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        write_formats(scratch / "data", jpegs)
        folders = sorted((scratch / "data").iterdir())
        rm.build(folders[0], scratch / "warm-up", link=True)
        header = ("Format", "MB", "Copy: time, size", "Link: time, size", "Pictures/s: copy", "link", "h5py")
        print_table(header, [measure(folder, scratch) for folder in folders])
        print(f"\nPSNR of a {RENDITION} rendition: {rendition_psnr(scratch / 'data' / 'h5_ur_1rgb', scratch):.1f} dB")


if __name__ == "__main__":
    main()
