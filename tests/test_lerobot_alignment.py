"""Every picture of a LeRobot video belongs to its row, whatever the rates, the clock and the rows that were deleted."""

import shutil
import tarfile
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import robomind_assets as rm
from robomind_assets import formats
from robomind_assets.formats.inspection import inspect
from robomind_assets.formats.lerobot import packets
from robomind_assets.media.video_encoding import Encoding
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.records import EpisodeRow
from robomind_assets.pipeline.lerobot_export import export_lerobot
from tests import faults, inputs
from tests.factories import Project
from tests.inputs import CAM, LISTED, codes, edit_table, episode, read_code
from tests.lerobot_checks import lerobot_warnings
from tests.lerobot_data import lerobot
from tests.lerobot_inputs import aligned_episodes, build, codes_shown, project_of, rejections, with_edits, with_matrix
from tests.s3_server import upload

pytestmark = lerobot_warnings

OPEN_GOPS = {"crf": "20", "x264-params": "keyint=10:bframes=3:b-adapt=0:scenecut=0:open-gop=1"}
# AV1 blurs the bar codes; test_video.py covers it against a straight decode.
ENCODINGS = [{}, {"options": OPEN_GOPS}, {"options": {"g": "17", "crf": "20"}}]
# Of the rows, and of the video.
RATES = [(30, 30), (10, 30), (30, 15), (15, 30), (30, 10), (20, 20), (25, 50), (20, 30), (30, 20)]


def random_episode(random, number, fps, video_fps):
    """An episode, and whether its timestamps lie on frames, which LeRobot needs."""
    while True:
        ticks = np.arange(random.integers(12, 30))
        frames = int(ticks[-1] * video_fps / fps + 0.5) + 1 + random.choice([0, 0, 1, 7])
        kept = {
            "all": ticks,
            "tail": ticks[random.integers(1, 8) :],
            "head": ticks[: -random.integers(1, 8)],
            "ends": np.delete(ticks, slice(3, random.integers(4, 11))),
            "some": ticks[random.random(len(ticks)) < 0.8],
        }[random.choice(["all", "all", "tail", "head", "ends", "some"])]
        frame_per_row = fps == video_fps and len(kept) == frames
        if frame_per_row or frames != len(kept):
            break
    step = Fraction(video_fps, fps)
    # A faster video gives its nearest frame, the earlier of two; a slower one the frame on show.
    shown = [int(tick * step + Fraction(49, 100) * min(step, 1)) for tick in kept.tolist()]
    timestamps, exact = kept / fps, step.denominator == 1
    if random.random() < 0.4 and 1 in (step.numerator, step.denominator):
        timestamps, exact = timestamps + random.uniform(-0.2, 0.2, len(kept)) / max(fps, video_fps), False
        timestamps *= random.uniform(0.8, 1.2) if frame_per_row else 1
    video = codes(number, frames)
    return episode(
        number,
        rows=[video[frame] for frame in shown],
        video=video,
        timestamp=timestamps,
        frame_index=kept if random.random() < 0.5 else np.arange(len(kept)),
    ), exact


@pytest.mark.parametrize("seed", range(len(RATES)))
def test_random_datasets_are_aligned_and_agree_with_lerobot(tmp_path, seed):
    random, (fps, video_fps) = np.random.default_rng(seed), RATES[seed]
    episodes, exact = zip(*(random_episode(random, number, fps, video_fps) for number in range(16)), strict=True)
    for each, file in zip(episodes, np.cumsum(random.random(16) < 0.3).tolist(), strict=True):
        each["file"] = file
    version = "v2.1" if seed % 3 == 2 else "v3.0"
    encoding = ENCODINGS[(seed + seed // 3) % 3]
    project = project_of(tmp_path, lambda out: inputs.lerobot(out, episodes, version, fps, video_fps, **encoding))
    build(project, link=seed % 2 == 1)
    assert rejections(project) == {}
    assert aligned_episodes(project) == {each["number"]: len(each["rows"]) for each in episodes}
    if version == "v3.0" and video_fps % fps == 0:
        with lerobot() as LeRobotDataset:
            theirs = LeRobotDataset("test/data", project.data / "cubes", return_uint8=True, video_backend="pyav")
        data = project.open()
        assert sum(exact) > 4
        for position in np.flatnonzero(exact).tolist():
            rows = range(*data.source.starts[position : position + 2])
            assert [read_code(theirs[row][CAM]) for row in rows] == codes_shown(data, position)


def thinned_and_repeated(out):
    """Rows that take every third frame, every frame twice, and all frames but the first."""
    episodes = [
        episode(0, 36, rows=codes(0, 36)[::3], timestamp=np.arange(12) / 10),
        episode(1, 8, rows=np.repeat(codes(1, 8), 2).tolist(), timestamp=np.arange(16) / 60),
        episode(2, 20, rows=codes(2, 20)[7:], timestamp=np.arange(7, 20) / 30),
    ]
    inputs.lerobot(out, episodes, options=OPEN_GOPS)


@pytest.mark.parametrize("link", [False, True])
def test_every_reader_sees_the_same_pictures(tmp_path, link):
    project = project_of(tmp_path, thinned_and_repeated, f'renditions = ["{inputs.H - 8}x{inputs.W}"]')
    build(project, link=link)
    if not link:
        shutil.rmtree(project.data)
    data = project.open()
    wanted = data.source.canonical("observation.state")[:, -1].tolist()
    assert aligned_episodes(project) == {0: 12, 1: 16, 2: 13}
    assert [code for n in range(3) for code in codes_shown(data, n, CAM, (inputs.H - 8, inputs.W))] == wanted
    assert faults.verify(project).problems == []
    with project.run(workers=1) as run:
        export_lerobot(run, Encoding("h264", 18), str(tmp_path / "again/data/cubes"))
    again = Project(tmp_path / "again", dataset="cubes")
    build(again)
    assert aligned_episodes(again) == {0: 12, 1: 16, 2: 13}
    with lerobot() as LeRobotDataset:
        for root in (data.lerobot_root(), again.data / "cubes"):
            theirs = LeRobotDataset("test/data", root, return_uint8=True)
            assert [read_code(theirs[row][CAM]) for row in range(len(theirs))] == wanted
    assert [read_code(sample[CAM]) for sample in data.windows()] == wanted


def test_inspect_decodes_a_frame_of_thinned_rows(tmp_path):
    project = project_of(tmp_path, thinned_and_repeated)
    (found,) = inspect(str(project.data), project.settings(), tmp_path)
    assert (found.sample.layout.alignment, found.sample.colours_problem) == (packets.BY_TIMESTAMP, None)


@pytest.mark.slow
def test_linked_to_an_object_store(tmp_path, s3):
    project = project_of(tmp_path, thinned_and_repeated)
    build(project, data=upload(project.data, f"{s3}/sets"), link=True)
    assert aligned_episodes(project) == {0: 12, 1: 16, 2: 13}
    assert faults.verify(project).problems == []


def test_what_cannot_be_matched_is_rejected_with_its_cause(tmp_path):
    def surplus(number, timestamp):
        return episode(number, 30, rows=codes(number, 20), timestamp=timestamp)

    ticks = np.arange(20)
    causes = {
        1: (surplus(1, ticks * 0), "do not advance"),
        2: (surplus(2, ticks / 30 + 1e6), "timestamps run from 1000000.000"),
        3: (surplus(3, ticks % 10 / 30), "go back at frame 10"),
        4: (surplus(4, np.where(ticks == 5, np.nan, ticks / 30)), "not a finite number"),
        5: (episode(5, 20), "has no frame at 0.167 s"),
    }
    drifting = [
        episode(n, 100, video=codes(n, count), timestamp=np.arange(100) / 28) for n, count in ((6, 99), (7, 101))
    ]
    episodes = [episode(0), *(each for each, _ in causes.values()), *drifting]
    project = project_of(tmp_path, lambda out: inputs.lerobot(out, episodes, "v2.1"))
    kept = np.delete(ticks, 5).tolist()
    inputs.write_video(next(project.data.rglob("episode_000005.mp4")), kept, ticks=kept)
    build(project)
    assert aligned_episodes(project) == {0: 40, 6: 99, 7: 100}
    for number, (_, cause) in causes.items():
        assert cause in rejections(project)[number]
        assert "ownload" not in rejections(project)[number]


def test_the_shortest_camera_decides_the_length(tmp_path):
    side = "observation.images.side"
    project = project_of(tmp_path, lambda out: inputs.lerobot(out, inputs.three(), "v2.1", cameras=(CAM, side)))
    inputs.write_video(next(project.data.rglob(f"{side}/episode_000001.mp4")), codes(1, 39))
    build(project)
    assert aligned_episodes(project) == {0: 40, 1: 39, 2: 40}
    assert [row.streams.alignment for row in project.db.rows(EpisodeRow)] == [None, packets.SHORTENED, None]


def lose(root, *patterns):
    for pattern in patterns:
        (path,) = root.glob(pattern)
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def all_from_zero(root):
    edit_table(root / LISTED, lambda rows: [row | {f"videos/{CAM}/from_timestamp": 0.0} for row in rows])


APART = [episode(n, file=n, data_file=n) for n in range(3)]
FAST = [episode(n, rows=codes(n, 40)[::2], file=n) for n in range(2)]
COINCIDENCES = {
    "first data and last video": (APART, {}, ["meta/episodes", "data/*/*0.parquet", "videos/*/*/*2.mp4"], []),
    "last data and first video": (APART, {}, ["meta/episodes", "data/*/*2.parquet", "videos/*/*/*0.mp4"], []),
    "middle data and last video": (APART, {}, ["meta/episodes", "data/*/*1.parquet", "videos/*/*/*2.mp4"], []),
    "last data and last video": (APART, {}, ["meta/episodes", "data/*/*2.parquet", "videos/*/*/*2.mp4"], [0, 1]),
    "one of two fast videos": (FAST, {"fps": 15, "video_fps": 30}, ["meta/episodes", "videos/*/*/*1.mp4"], []),
    "a leftover as long as a lost video": (
        [episode(0, video=codes(0, 80)), episode(1, file=1)],
        {},
        ["videos/*/*/*1.mp4"],
        [0],
    ),
}


@pytest.mark.parametrize("lost", COINCIDENCES)
def test_a_partial_download_never_borrows_another_episodes_video(tmp_path, lost):
    episodes, options, patterns, kept = COINCIDENCES[lost]
    project = project_of(tmp_path, lambda out: lose(inputs.lerobot(out, episodes, **options), *patterns))
    if kept:
        build(project)
        assert list(aligned_episodes(project)) == kept
    else:
        with pytest.raises(RobomindError, match=r"None of the \d episodes"):
            build(project)


def test_episodes_that_claim_one_start_do_not_share_its_pictures(tmp_path):
    episodes = [episode(0, video=codes(0, 45)), episode(1), episode(2)]
    project = project_of(tmp_path, lambda out: all_from_zero(inputs.lerobot(out, episodes)))
    with pytest.raises(RobomindError, match=r"None of the 3 episodes.*`from_timestamp`"):
        build(project)


def test_rotated_and_edited_video(tmp_path):
    project = project_of(tmp_path, lambda out: inputs.lerobot(out, [episode(0, 20), episode(1, 20)], "v2.1"))
    edited, turned = sorted(project.data.rglob("*.mp4"))
    shown = codes(9, 6) + codes(0, 20)[:9] + codes(9, 6) + codes(0, 20)[9:] + codes(9, 5)
    inputs.write_video(edited, shown, options={"g": "8", "crf": "20", "bf": "0"})
    edited.write_bytes(with_edits(edited.read_bytes(), (6, 9), (21, 11)))
    turned.write_bytes(with_matrix(turned.read_bytes(), -1, 0, 0, -1))
    build(project)
    assert codes_shown(project.open(), 0) == codes(0, 20)
    pytest.importorskip("torch")
    assert [read_code(sample[CAM].flip(1, 2)) for sample in project.open().windows()][20:] == codes(1, 20)


def test_reading_the_signals_opens_no_video(tmp_path, monkeypatch):
    project = project_of(tmp_path, inputs.video_one_frame_short)
    source, settings = formats.source("lerobot"), project.settings().dataset("cubes")
    raw = formats.raw_files(project.settings(), "cubes")[1]
    found = source.describe(raw, settings)
    monkeypatch.setattr(packets, "video_at", lambda *_: pytest.fail("a video was opened"))
    with source.read(raw, found.layout, found.frame_count, settings) as read:
        assert read.signals["action"][:, -1].tolist() == codes(1, 39)


def test_only_what_0_1_0_misaligned_is_stored_again(tmp_path):
    """The archive holds four episodes and their warehouse. 1 lost its first rows, and 2 ends with a discarded take."""
    with tarfile.open(Path(__file__).parent / "warehouses" / "format-1-misaligned.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    project = Project(tmp_path, dataset="cubes")
    assert codes_shown(rm.open(project.warehouse), 1) == codes(1, 12)
    before = [row.fingerprint for row in project.db.rows(EpisodeRow)]
    assert [raw.fingerprint for raw in formats.raw_files(project.settings(), "cubes")] == before
    assert build(project)["frames"].stored == 1
    assert aligned_episodes(project) == dict.fromkeys(range(4), 12)
