"""Bags beside pypaimon's `load_from_rosbag`, the memory that a long bag takes, and thousands of demos in one file."""

import argparse
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
import simplejpeg
from rosbags.rosbag1 import Writer
from rosbags.typesys import Stores, get_typestore

from benchmarks.timing import ROBOMIND, print_table, run, set_page_cache, size, spread

CAMERAS = ("front", "left_wrist", "right_wrist")
JOINT_TOPICS = {"state": "/joint_states", "action": "/joint_commands"}
JOINTS = [f"{side}_joint_{number}" for side in ("left", "right") for number in range(7)]
FPS, JOINT_RATE = 30, 100


def write_bag(path: Path, seed: int, seconds: int, jpegs: list[np.ndarray]) -> None:
    """Three cameras at 30 Hz, and the states and commands of 14 joints at 100 Hz."""
    store = get_typestore(Stores.ROS1_NOETIC)
    types, start = store.types, 1_700_000_000 * 10**9
    events = [(n * 10**9 // FPS, f"/{name}/image_raw/compressed", n) for n in range(seconds * FPS) for name in CAMERAS]
    events += [
        (n * 10**9 // JOINT_RATE, topic, n) for n in range(seconds * JOINT_RATE) for topic in JOINT_TOPICS.values()
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    connections: dict[str, Any] = {}
    with Writer(path) as writer:
        for time, topic, number in sorted(events):
            header = types["std_msgs/msg/Header"](
                number, types["builtin_interfaces/msg/Time"](*divmod(start + time, 10**9)), ""
            )
            if topic in JOINT_TOPICS.values():
                angles = np.sin(number / JOINT_RATE + np.arange(len(JOINTS)) + seed)
                measured = np.cos(angles) if topic == JOINT_TOPICS["state"] else np.empty(0)
                message = types["sensor_msgs/msg/JointState"](header, JOINTS, angles, measured, measured)
            else:
                message = types["sensor_msgs/msg/CompressedImage"](header, "jpeg", jpegs[number % len(jpegs)])
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, message.__msgtype__, typestore=store)
            writer.write(connections[topic], start + time, store.serialize_ros1(message, message.__msgtype__))


def pictures(noise: int) -> list[np.ndarray]:
    """640x480 JPEGs. With a noise of 14 they have about 60 KB, as a real camera's do, and with none 5 KB."""
    random = np.random.default_rng(0)
    frames = (random.integers(60 + shade, 61 + shade + noise, (480, 640, 3), np.uint8) for shade in range(0, 120, 4))
    return [np.frombuffer(simplejpeg.encode_jpeg(frame, 88, colorsubsampling="420"), np.uint8) for frame in frames]


def peer(folder: Path, warehouse: Path) -> None:
    """The same frames: the nearest sample of each stream to each front picture, and the pictures as they are."""
    import pypaimon.multimodal

    vector = pa.list_(pa.float64())
    signals = dict.fromkeys(("state", "velocity", "effort", "action"), vector)
    schema = pa.schema(
        {"episode": pa.string(), "time_ns": pa.int64()} | signals | dict.fromkeys(CAMERAS, pa.large_binary())
    )

    def transform(reader: Any, source: Any) -> Iterator[pa.Table]:
        streams: dict[str, list[Any]] = {}
        for connection, _, data in reader.messages():
            streams.setdefault(connection.topic, []).append(reader.deserialize(data, connection.msgtype))
        times = {
            topic: np.array([m.header.stamp.sec * 10**9 + m.header.stamp.nanosec for m in messages])
            for topic, messages in streams.items()
        }
        frames = times[f"/{CAMERAS[0]}/image_raw/compressed"]
        taken = {
            topic: [streams[topic][n] for n in (own[:-1] + np.diff(own) // 2).searchsorted(frames)]
            for topic, own in times.items()
        }
        states = taken[JOINT_TOPICS["state"]]
        columns = {"episode": [str(source)] * len(frames), "time_ns": frames, "state": [m.position for m in states]}
        columns |= {"velocity": [m.velocity for m in states], "effort": [m.effort for m in states]}
        columns["action"] = [m.position for m in taken[JOINT_TOPICS["action"]]]
        columns |= {name: [m.data.tobytes() for m in taken[f"/{name}/image_raw/compressed"]] for name in CAMERAS}
        yield pa.table(columns, schema=schema)

    connection = pypaimon.multimodal.connect(options={"warehouse": str(warehouse)})
    connection.create_table("frames", schema=schema)
    connection.load_from_rosbag("frames", sorted(map(str, folder.glob("*.bag"))), transform=transform)


def bags(scratch: Path, count: int, rounds: int) -> None:
    folder, out, jpegs = scratch / "bags", scratch / "out", pictures(14)
    for number in range(count):
        write_bag(folder / f"take_{number}.bag", number, 20, jpegs)
    commands = {
        "pypaimon's `load_from_rosbag` (no fsync)": (sys.executable, "-m", __spec__.name, "peer", "--in", scratch),
        "`robomind build`": (*ROBOMIND, "build", "--data", folder, "--warehouse", out),
    }
    costs: dict[str, list[Any]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            os.sync()
            set_page_cache(folder)
            costs[name].append(run(*command, ROBOMIND_CACHE=scratch / "cache"))
            shutil.rmtree(out)
    theirs = next(iter(costs.values()))
    rows = (
        (
            name,
            spread([cost.seconds for cost in own]),
            spread([peer.seconds / cost.seconds for peer, cost in zip(theirs, own, strict=True)]),
            f"{own[0].peak_megabytes:.0f}",
        )
        for name, own in costs.items()
    )
    print_table(
        (f"{count} bags, {size(folder) / 1e9:.1f} GB", "Seconds", "Times pypaimon", "Largest process, MB"), rows
    )


def long_bag(scratch: Path, minutes: int) -> None:
    """One worker does every stage. The pictures are plain, to spare the disk: only one is in memory at a time."""
    run(sys.executable, "-m", __spec__.name, "write-long", "--in", scratch, "--count", minutes)
    build = (*ROBOMIND, "build", "--data", scratch / "bags", "--warehouse", scratch / "out")
    cost = run(*build, "--workers", 1, ROBOMIND_CACHE=scratch / "cache")
    row = (minutes, f"{size(scratch / 'bags') / 1e9:.1f}", f"{cost.seconds:.1f}", f"{cost.peak_megabytes:.0f}")
    print_table(("Minutes", "GB", "Seconds", "Largest process, MB"), [row])


def demos(scratch: Path, most: int) -> None:
    random, rows = np.random.default_rng(0), []
    for count in (most // 10, most // 3, most):
        (folder := scratch / f"demos_{count}").mkdir()
        with h5py.File(folder / "demos.hdf5", "w") as h5:
            for number in range(count):
                group = h5.create_group(f"data/demo_{number}")
                group["actions"], group["obs/joint_pos"] = random.normal(size=(2, 50, 7)).cumsum(axis=1)
                group["obs/agentview_image"] = random.integers(0, 255, (50, 8, 8, 3), np.uint8)
        cost = run(
            *ROBOMIND, "build", "--data", folder, "--warehouse", scratch / "out", ROBOMIND_CACHE=scratch / "cache"
        )
        rows.append((count, f"{cost.seconds:.1f}", f"{cost.peak_megabytes:.0f}"))
    print_table(("Demos in the file", "Seconds", "Largest process, MB"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "part", choices=("bags", "long", "demos", "peer", "write-long"), help="the last two are internal"
    )
    parser.add_argument("--count", type=int, help="bags of 20 s (30), minutes of the long bag (60), or demos (5,000)")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--in", dest="folder", type=Path, help="where to write; by default the temporary folder")
    arguments = parser.parse_args()
    if arguments.part == "peer":
        return peer(arguments.folder / "bags", arguments.folder / "out")
    if arguments.part == "write-long":
        return write_bag(arguments.folder / "bags/long.bag", 0, 60 * arguments.count, pictures(0))
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        if arguments.part == "bags":
            return bags(Path(scratch), arguments.count or 30, arguments.rounds)
        if arguments.part == "long":
            return long_bag(Path(scratch), arguments.count or 60)
        return demos(Path(scratch), arguments.count or 5000)


if __name__ == "__main__":
    main()
