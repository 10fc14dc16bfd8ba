"""`robomind build --compact`: size, PSNR and depth decoding against the source, and time against LeRobot's encoder.

Give a folder that holds h5_agilex_3rgb, or a folder of MP4s of one size, which are first written as such JPEG episodes.
Builds are whole commands. LeRobot converts the colour pictures only, so it is set beside the build without depth.
"""

import argparse
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import av
import cv2
import h5py
import numpy as np

import robomind_assets as rm
from benchmarks.lerobot_export import DATASET
from benchmarks.timing import ROBOMIND, print_table, run, set_page_cache, size, spread
from robomind_assets import demo
from robomind_assets.lake.read.release import Release
from robomind_assets.media import mp4_writer, pictures
from robomind_assets.media.clips import Clip, ClipReader
from robomind_assets.model.layout import Array

COLOUR_ONLY, WITH_DEPTH = "build --compact, depth left out", "build --compact, with depth"
PEER = "add_frame, streaming_encoding=True"
CAMERAS = ("camera_front", "camera_left_wrist", "camera_right_wrist")
FRAME_STEP, DEPTH_FRAMES = 11, 100


def write_corpus(videos: Sequence[Path], corpus: Path, wanted_pictures: int) -> None:
    """An episode for each video, in turn until there are enough pictures. JPEGs are OpenCV's, as RoboMIND's are."""
    clips = []
    for video in videos:
        with av.open(str(video)) as container:
            frames = (frame.to_ndarray(format="rgb24") for frame in container.decode(video=0))
            clips.append([cv2.imencode(".jpg", frame)[1].tobytes() for frame in frames])
    random, written = np.random.default_rng(0), 0
    for number, clip in enumerate(itertools.cycle(clips)):
        if written >= wanted_pictures:
            return
        names = (f"{arm}/joint_position_{side}" for arm in ("master", "puppet") for side in ("left", "right"))
        demo.write_episode(
            corpus / DATASET / f"task/success_episodes/train/{number}/data/trajectory.hdf5",
            {name: demo.motion(random, len(clip), 7) for name in names},
            {f"observations/rgb_images/{camera}": clip for camera in CAMERAS},
        )
        written += len(CAMERAS) * len(clip)


def convert(contender: str, corpus: Path, out: Path, settings: str) -> float:
    out.mkdir()
    environment = {"ROBOMIND_CACHE": out / "cache", "HF_HOME": out, "HF_HUB_OFFLINE": 1}
    if contender == PEER:
        command = (sys.executable, "-m", "benchmarks.lerobot_export", corpus, "--peer", PEER, "--out", out / "out")
    else:
        depth = str(contender == WITH_DEPTH).lower()
        (config := out / "robomind.toml").write_text(f"[datasets.{DATASET}]\ncompact_depth = {depth}\n{settings}\n")
        where = ("--data", corpus, "--warehouse", out / "warehouse", "--config", config)
        command = (*ROBOMIND, "build", DATASET, *where, "--compact")
    set_page_cache(corpus)
    return run(*command, **environment).seconds


def clips_with_sources(release: Release, corpus: Path, kind: str) -> Iterator[tuple[Clip, Array]]:
    for position, episode in enumerate(release.rows()):
        with h5py.File(corpus / episode.episode_key) as file:
            for camera in episode.streams.cameras:
                if camera.kind == kind:
                    yield release.clip(position, camera.key), file[camera.source][()]


def played_by_opencv(clip: Clip, file: Path) -> Iterator[Array]:
    """Every `FRAME_STEP`th frame, through an MP4 and OpenCV's own FFmpeg."""
    packets = ClipReader().fetch([(clip, frame) for frame in range(len(clip))])
    mp4_writer.write_mp4(file, clip.track, np.arange(len(clip)), packets, clip.camera.size, 30)
    player = cv2.VideoCapture(str(file))
    for frame in range(len(clip)):
        if not player.grab():
            raise SystemExit(f"OpenCV could not play frame {frame} of {clip.episode_key}")
        if frame % FRAME_STEP == 0:
            yield player.retrieve()[1][..., ::-1]


def print_colour(release: Release, corpus: Path, scratch: Path) -> None:
    def decibels(errors: Sequence[float]) -> float:
        return float(10 * np.log10(255**2 / np.mean(errors)))

    jpeg_bytes, files = 0, set()
    errors: dict[str, list[float]] = {"OpenCV's player": [], "our reader": []}
    for clip, source in clips_with_sources(release, corpus, "colour"):
        jpeg_bytes += sum(map(len, source))
        files.add(Path(clip.file))
        # AgileX's recorder handed RGB to OpenCV, so that is what comes back.
        originals = [cv2.imdecode(payload, cv2.IMREAD_COLOR) for payload in source[::FRAME_STEP]]
        decoded = (
            played_by_opencv(clip, scratch / "clip.mp4"),
            ClipReader().decode(clip, range(0, len(clip), FRAME_STEP)),
        )
        for found, frames in zip(errors.values(), decoded, strict=True):
            pairs = zip(originals, frames, strict=True)
            found.append(np.mean([cv2.norm(one, other.copy(), cv2.NORM_L2SQR) / one.size for one, other in pairs]))
    stored = sum(file.stat().st_size for file in files)
    recorded = statistics.median(episode.compact_psnr for episode in release.rows())
    print_table(
        ("JPEG MB", "Compact MB", "Smaller", *(f"PSNR by {name} (worst clip)" for name in errors), "PSNR recorded"),
        [
            (
                *(f"{jpeg_bytes / 1e6:.1f}", f"{stored / 1e6:.1f}", f"{jpeg_bytes / stored:.1f}x"),
                *(f"{decibels(found):.1f} ({decibels([max(found)]):.1f})" for found in errors.values()),
                f"{recorded:.1f}",
            )
        ],
    )


def print_depth(release: Release, corpus: Path) -> None:
    def rate(decode: Callable[[bytes], object], payloads: Sequence[bytes]) -> float:
        started = time.process_time()
        for payload in payloads:
            decode(payload)
        return len(payloads) / (time.process_time() - started)

    clip, source = next(clips_with_sources(release, corpus, "depth"))
    pngs, out = [payload.tobytes() for payload in source[:DEPTH_FRAMES]], pictures.empty(clip.camera)
    packed = list(ClipReader().fetch([(clip, frame) for frame in range(len(pngs))]))
    forms = {
        "PNG, by OpenCV": (pngs, lambda data: cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)),
        "compact": (packed, lambda data: pictures.decode_into(data, clip.camera, out)),
    }
    for png, ours in zip(pngs, packed, strict=True):
        np.testing.assert_array_equal(pictures.decode(ours, clip.camera)[..., 0], forms["PNG, by OpenCV"][1](png))
    rates = np.median([[rate(decode, payloads) for payloads, decode in forms.values()] for _ in range(5)], axis=0)
    print_table(
        ("Depth", "KB a picture", "Decoded per CPU second", "Against PNG"),
        (
            (name, f"{np.mean(list(map(len, payloads))) / 1000:.0f}", f"{own:.0f}", f"{own / rates[0]:.1f}x")
            for (name, (payloads, _)), own in zip(forms.items(), rates, strict=True)
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help=f"a folder that holds {DATASET}, or MP4s")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--pictures", type=int, default=9000, help="how many to make of MP4s, by repeating them")
    parser.add_argument("--settings", default="", help='lines of the dataset\'s table, such as "compact_crf = 20"')
    parser.add_argument("--no-peer", action="store_true", help="leave out LeRobot, which takes most of the time")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch, corpus = Path(folder), arguments.source
        if not (corpus / DATASET).is_dir():
            if not (videos := sorted(corpus.rglob("*.mp4"))):
                parser.error(f"{corpus} holds neither {DATASET} nor MP4s")
            write_corpus(videos, corpus := scratch / "corpus", arguments.pictures)
        with h5py.File(next((corpus / DATASET).rglob("trajectory.hdf5"))) as file:
            has_depth = "observations/depth_images" in file
        contenders = [COLOUR_ONLY, *[WITH_DEPTH] * has_depth, *[PEER] * (not arguments.no_peer)]
        seconds: dict[str, list[float]] = {contender: [] for contender in contenders}
        for number, (place, contender) in itertools.product(range(arguments.rounds), enumerate(contenders)):
            seconds[contender].append(convert(contender, corpus, scratch / f"{number}-{place}", arguments.settings))
        last = statistics.median(seconds[contenders[-1]])
        print_table(
            ("Contender", "Seconds", "MB written", "Speed over the last row's"),
            (
                (
                    name,
                    spread(times),
                    f"{size(scratch / f'0-{place}' / ('out' if name == PEER else 'warehouse')) / 1e6:.1f}",
                    f"{last / statistics.median(times):.1f}x",
                )
                for place, (name, times) in enumerate(seconds.items())
            ),
        )
        print()
        print_colour(rm.open(scratch / "0-0/warehouse").source, corpus, scratch)
        if has_depth:
            print()
            print_depth(rm.open(scratch / "0-1/warehouse").source, corpus)


if __name__ == "__main__":
    main()
