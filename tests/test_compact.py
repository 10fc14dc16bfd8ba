"""Compact datasets: colour as video close to the source, everything else exact, and no picture lost unasked."""

import json
import shutil
import subprocess
from pathlib import Path

import av
import cv2
import h5py
import numpy as np
import pytest
from typer.testing import CliRunner

import robomind_assets as rm
from robomind_assets import RobomindError, settings
from robomind_assets.cli import app
from robomind_assets.execution import stored_settings
from robomind_assets.lake.read import differences
from robomind_assets.lake.read.release import Release
from robomind_assets.lake.write import ledger
from robomind_assets.maintenance.copy.command import copy_release
from robomind_assets.maintenance.gc.command import collect_garbage
from robomind_assets.maintenance.status import status
from robomind_assets.maintenance.verify.command import verify
from robomind_assets.media import mp4_writer, payloads, pictures
from robomind_assets.media.compact_video import CompactEncoder
from robomind_assets.media.video import Decoders, Video
from robomind_assets.media.video_encoding import Encoding
from robomind_assets.model.compaction import Compaction
from robomind_assets.model.layout import Camera, Layout
from robomind_assets.model.records import Measurement
from robomind_assets.pipeline.compaction.episode import packed_depth
from robomind_assets.pipeline.lerobot_export import export_lerobot
from robomind_assets.settings import DatasetSettings
from tests import lerobot_data, oracle
from tests.factories import AGILEX, FRONT, SHARED, Project
from tests.lerobot_checks import lerobot_warnings
from tests.s3_server import upload
from tests.test_user_columns import calls, write_code

SIZE, FRAMES = (48, 64), 20
COLOUR, DEPTH = "observations/rgb_images/camera_front", "observation.depth.camera_front"
WRIST = "observation.images.camera_left_wrist"
PATCHES = [(255, 0, 0), (0, 255, 0), (0, 0, 255), (0, 0, 0), (255, 255, 255), (200, 120, 40)]


def moving(seed, size=SIZE, frames=FRAMES):
    """True-colour frames that pan over a smooth scene, so that each differs clearly from its neighbours."""
    coarse = np.random.default_rng(seed).integers(60, 200, (3, 8, 3), np.uint8)
    wide = cv2.resize(coarse, (size[1] + 4 * frames, size[0]), interpolation=cv2.INTER_CUBIC)
    return [np.ascontiguousarray(wide[:, 4 * frame : 4 * frame + size[1]]) for frame in range(frames)]


def jpeg(pixels):
    return cv2.imencode(".jpg", pixels)[1].tobytes()


def rewrite(path, by_frame, name=COLOUR):
    with h5py.File(path, "r+") as file:
        for frame, payload in by_frame.items():
            file[name][frame] = np.frombuffer(payload, np.uint8)


def add(project, name, **options):
    path = project.add(name, frames=FRAMES, size=SIZE, **options)
    for number, camera in enumerate(("camera_front", "camera_left_wrist")):
        scene = moving([number, *name.encode()])
        rewrite(path, dict(enumerate(map(jpeg, scene))), f"observations/rgb_images/{camera}")
    return path


def build(project, **options):
    return rm.build(project.data, project.warehouse, [project.dataset], config=project.config, workers=1, **options)[0]


def command(project, *words):
    where = "--warehouse", project.warehouse, "--config", project.config
    done = CliRunner().invoke(app, list(map(str, (*words, *where))), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.output


def psnr(one, other):
    return cv2.PSNR(np.ascontiguousarray(one).reshape(-1, 1), np.ascontiguousarray(other).reshape(-1, 1))


def originals(path):
    return np.stack([oracle.colour(path, "camera_front", frame).transpose(1, 2, 0) for frame in range(FRAMES)])


def stored(project, index=0, key=FRONT, release=None):
    return np.asarray(project.open(release).episode(index)[key])


def assert_compact(project, index, path):
    shown, source = stored(project, index), originals(path)
    assert all(32 < psnr(*pair) < 60 for pair in zip(shown, source, strict=True))
    assert psnr(shown[1:], source[:-1]) < 30
    depth = np.stack([oracle.depth(path, "camera_front", frame)[0] for frame in range(FRAMES)])
    np.testing.assert_array_equal(stored(project, index, DEPTH)[..., 0], depth)
    np.testing.assert_array_equal(stored(project, index, "action"), oracle.action(path))


def rows(project, release=None):
    return Release(str(project.warehouse), project.dataset, release).rows()


def blob_bytes(project):
    return sum(path.stat().st_size for path in project.files("*.blob"))


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """The same files, copied and compact: a sound episode, one with faults, one with a bad picture, and a repeat."""
    exact = Project(tmp_path_factory.mktemp("exact"))
    paths = [add(exact, name) for name in "abc"]
    held, dark = oracle.payloads(paths[1], COLOUR)[3], jpeg(np.full((*SIZE, 3), 2, np.uint8))
    rewrite(paths[1], dict.fromkeys(range(3, 10), held) | dict.fromkeys(range(13, 18), dark))
    rewrite(paths[2], {5: held[:-150] + held[-2:]})
    paths.append(add(exact, "d"))
    for camera in ("camera_front", "camera_left_wrist"):
        name = f"observations/rgb_images/{camera}"
        rewrite(paths[3], dict(enumerate(oracle.payloads(paths[0], name))), name)
    compact = Project(tmp_path_factory.mktemp("compact"), exact.data)
    for project in (exact, compact):
        project.configure(
            'fps = 10\nrenditions = ["24x32"]\nquality.decode_all = true\ncuration.trim = { "*/d/*" = [11, 20] }'
        )
    build(exact)
    said = command(compact, "build", "--compact", "--data", compact.data, "--workers", 1)
    assert "4 episodes stored in compact mode" in said
    return exact, compact, paths


def encoded(stills, **source):
    camera = Camera(key="k", source="s", kind="colour", **source)
    layout = Layout(robot="", signals=(), cameras=(camera,))
    wanted = DatasetSettings().compact_settings
    (camera,) = Compaction.plan(wanted, layout).stored_layout(layout).cameras
    encoder = CompactEncoder(camera, len(stills), wanted)
    return camera, encoder, list(map(encoder.encode, stills))


WRITERS = {
    "swapped jpeg": ("jpeg", "rgb", jpeg),
    "standard jpeg": ("jpeg", "standard", lambda rgb: jpeg(rgb[..., ::-1])),
    "422 jpeg": (
        "jpeg",
        "rgb",
        lambda rgb: cv2.imencode(".jpg", rgb, [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, 0x211111])[1].tobytes(),
    ),
    "png": ("png", "standard", pictures.encode_png),
    "raw rgb": ("raw", "standard", np.ndarray.tobytes),
    "raw bgr": ("raw", "bgr", lambda rgb: rgb[..., ::-1].tobytes()),
}


@pytest.mark.parametrize("size", [(32, 192), (30, 192), (33, 192), (31, 193), (720, 288)], ids=str)
@pytest.mark.parametrize("form", WRITERS)
def test_colours_come_back_true_for_us_and_for_any_player(form, size, tmp_path):
    encoding, order, write = WRITERS[form]
    scene = cv2.resize(np.array([PATCHES], np.uint8), size[::-1], interpolation=cv2.INTER_NEAREST)
    source = {"height": size[0], "width": size[1], "encoding": encoding, "colour_order": order}
    camera, encoder, packets = encoded([write(scene)] * 2, **source)
    ours = pictures.empty(camera)
    Decoders().decode_into(Video(0, camera, encoder.track, packets.__getitem__), 1, ours)
    mp4_writer.write_mp4(tmp_path / "a.mp4", encoder.track, np.arange(2), packets, size, 30)
    with av.open(str(tmp_path / "a.mp4")) as container:
        theirs = list(container.decode(video=0))[1].to_ndarray(format="rgb24")
    middles = np.arange(1, 12, 2) * size[1] // 12
    for shown in (ours, theirs):
        assert shown.shape == scene.shape
        np.testing.assert_allclose(shown[size[0] // 2, middles].astype(int), PATCHES, atol=5)


@pytest.mark.parametrize(("size", "frames"), [((1, 1), 1), ((2, 2), 9), ((3, 8), 17), ((50, 70), 80)], ids=str)
def test_every_frame_is_its_own_at_any_size_and_length(size, frames):
    scene = [np.full((*size, 3), 16 * (frame * 7 % 16), np.uint8) for frame in range(frames)]
    camera, encoder, packets = encoded(list(map(jpeg, scene)), height=size[0], width=size[1], encoding="jpeg")
    out, decoders = pictures.empty(camera), Decoders()
    for frame in np.random.default_rng(0).permutation(frames).tolist():
        decoders.decode_into(Video(0, camera, encoder.track, packets.__getitem__), frame, out)
        np.testing.assert_allclose(out.astype(int), scene[frame], atol=6)
    assert encoder.squared_errors


@pytest.mark.parametrize(
    ("source", "within", "expected"),
    [
        ((480, 640), "224x224", (168, 224)),
        ((720, 1280), "240x320", (180, 320)),
        ((481, 641), "600x700", (481, 641)),
        ((480, 640), "101x640", (100, 134)),
    ],
)
def test_a_size_keeps_the_shape_and_never_enlarges(source, within, expected):
    camera = Camera(key="k", source="s", kind="colour", height=source[0], width=source[1], encoding="jpeg")
    assert DatasetSettings(compact_size=within).compact_settings.size_of(camera) == expected


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_packed_depth_is_exact_at_any_size(dtype):
    random = np.random.default_rng(0)
    for size in [(1, 1), *random.integers(1, 70, (60, 2)).tolist()]:
        pixels = random.integers(0, np.iinfo(dtype).max, size, dtype, endpoint=True)
        np.testing.assert_array_equal(payloads.unpack(payloads.pack_depth(pixels)), pixels, strict=True)


@pytest.mark.parametrize(
    ("suffix", "dtype", "channels", "expected"),
    [
        (".png", "uint8", 1, "packed"),
        (".tiff", "uint16", 1, "packed"),
        (".tiff", "float32", 1, "tiff"),
        (".png", "uint8", 3, "png"),
        (".jpg", "uint8", 1, "jpeg"),
    ],
)
def test_depth_is_packed_only_where_nothing_is_lost(suffix, dtype, channels, expected):
    camera = Camera(key="k", source="s", kind="depth", height=9, width=7, encoding="packed")
    data = cv2.imencode(suffix, np.random.default_rng(0).uniform(0, 255, (9, 7, channels)).astype(dtype))[1].tobytes()
    assert payloads.encoding_of(packed_depth(data, camera), camera) == expected
    np.testing.assert_array_equal(pictures.decode(packed_depth(data, camera), camera), pictures.decode(data, camera))
    assert packed_depth(data[:40], camera) == data[:40]


def test_colour_is_close_and_all_else_exact(pair):
    exact, compact, paths = pair
    assert_compact(compact, 0, paths[0])
    with h5py.File(paths[0]) as file:
        effort = file["puppet/joint_effort_left"][()]
    np.testing.assert_array_equal(stored(compact, 0, "puppet/joint_effort_left"), effort)
    release = Release(str(compact.warehouse), AGILEX)
    depth = release.clip(0, DEPTH)
    assert Path(depth.file).read_bytes()[depth.spans[0, 0] :].startswith(b"\x50\x2a\x4d\x18")
    assert [(row.episode_key, row.digest) for row in rows(compact)] == [(r.episode_key, r.digest) for r in rows(exact)]
    assert verify(compact.settings(workers=1), AGILEX).ok


def test_the_release_records_settings_and_psnr_for_status_and_the_report(pair):
    exact, compact, paths = pair
    middle = FRAMES // 2
    wrist = oracle.colour(paths[0], "camera_left_wrist", middle).transpose(1, 2, 0)
    measured = psnr([stored(compact)[middle], stored(compact, 0, WRIST)[middle]], [originals(paths[0])[middle], wrist])
    assert rows(compact)[0].compact_psnr == pytest.approx(measured, abs=0.1)
    (summary,) = status(str(compact.warehouse), AGILEX).compact
    assert summary.settings == {"crf": 24, "keyframe_interval": 8, "size": None, "depth": True}
    assert (summary.episodes, summary.with_exact_camera) == (4, 1)
    assert summary.lowest_psnr == min(row.compact_psnr for row in rows(compact))
    assert status(str(exact.warehouse), AGILEX).compact == []
    assert f"Compact: {summary}" in command(compact, "status")
    page = compact.build("dataset_report", workers=1)["dataset_report"].page.read_text()
    assert str(summary) in page
    assert "colour_order = &#34;bgr&#34;" in page


def test_the_checks_see_the_pictures_before_they_are_encoded(pair):
    def found(project):
        return [[(f["kind"], f["stream"], f["start_frame"], f["end_frame"]) for f in r.findings] for r in rows(project)]

    exact, compact, _ = pair
    assert found(compact) == found(exact)
    assert {("frozen_picture", FRONT, 3, 9), ("black_picture", FRONT, 13, 17)} <= set(found(compact)[1])
    assert ("undecodable_picture", FRONT, 5, 5) in found(compact)[2]
    digests = [[row.pictures_digest for row in project.db.rows(Measurement)] for project in (exact, compact)]
    assert digests[0] == digests[1]
    assert digests[1][0] == digests[1][3]


def test_a_camera_with_a_damaged_picture_keeps_its_bytes(pair):
    _, compact, paths = pair
    release = Release(str(compact.warehouse), AGILEX)
    clip = release.clip(2, FRONT)
    content = Path(clip.file).read_bytes()
    assert [content[start : start + size] for start, size, _ in clip.spans] == oracle.payloads(paths[2], COLOUR)
    assert release.clip(2, WRIST).camera.is_video


@pytest.mark.parametrize("size", [(16386, 2), (2, 16386)])
def test_a_camera_too_large_for_h264_keeps_its_bytes(project, size):
    path = project.add("a", frames=2, size=size, cameras=["camera_front"], depth=False)
    build(project, compact=True)
    np.testing.assert_array_equal(stored(project)[1], oracle.colour(path, "camera_front", 1).transpose(1, 2, 0))


def test_windows_renditions_and_mixtures_read_it(pair):
    pytest.importorskip("torch")
    exact, compact, _ = pair
    for options in ({}, {"image_size": (24, 32)}, {"image_size": (32, 32), "fit": "pad"}):
        ours, theirs = (project.open().windows(**options) for project in (compact, exact))
        mixed = rm.mix([ours, theirs])
        for index in (0, 11, 2 * FRAMES + 1, len(ours) - 1):
            assert psnr(ours[index][FRONT].numpy(), theirs[index][FRONT].numpy()) > 30
        assert len(next(iter(mixed.loader(4, num_workers=0)))[FRONT]) == 4


def test_an_export_reuses_the_packets(pair, tmp_path):
    _, compact, _ = pair
    with compact.run(workers=1) as run:
        export_lerobot(run, Encoding.asked_for(None, None), str(tmp_path / "out"), where="episode_index = 0")
    (file,) = (tmp_path / "out/videos" / FRONT).rglob("*.mp4")
    clip = Release(str(compact.warehouse), AGILEX).clip(0, FRONT)
    with av.open(str(file)) as container:
        assert container.streams.video[0].guessed_rate == 10
        assert [packet.size for packet in container.demux() if packet.size] == clip.spans[:, 1].tolist()
    with av.open(str(file)) as container:
        shown = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    assert psnr(shown, stored(compact)) > 42


@lerobot_warnings
def test_lerobot_reads_the_packets_of_a_trimmed_episode(pair, tmp_path):
    _, project, _ = pair
    with lerobot_data.lerobot() as LeRobotDataset:
        with project.run(workers=1) as run:
            export_lerobot(run, Encoding.asked_for(None, None), str(tmp_path / "out"), where="episode_index = 3")
        stock = LeRobotDataset("test/out", root=tmp_path / "out")
        shown = [(stock[index][FRONT] * 255).round().byte().permute(1, 2, 0).numpy() for index in range(len(stock))]
    assert len(shown) == 9
    assert psnr(shown, stored(project, 3)) > 42
    with av.open(str(next((tmp_path / "out/videos" / FRONT).rglob("*.mp4")))) as container:
        sizes = [packet.size for packet in container.demux() if packet.size]
    assert sizes == Release(str(project.warehouse), AGILEX).clip(3, FRONT).spans[8:, 1].tolist()


def test_linked_video_is_copied_and_not_encoded_again(tmp_path):
    if not (source := SHARED / "lerobot/g1_bottle_v21").exists():
        pytest.skip("needs the shared LeRobot data")
    project = Project(tmp_path, source, source.name)
    build(project, link=True)
    build(project, compact=True)
    before, after = (Release(str(project.warehouse), source.name, name) for name in ("v1", "v2"))
    clips = [release.clip(0, "observation.images.cam_high") for release in (before, after)]
    assert [clip.linked for clip in clips] == [True, False]
    np.testing.assert_array_equal(clips[0].spans[:, 1:], clips[1].spans[:, 1:])
    assert not build(project).new


def test_the_paired_benchmark_refuses_it(pair):
    pytest.importorskip("torch")
    from robomind_assets.benchmark.prepare import sources_of

    with pytest.raises(RobomindError, match="is compact"):
        sources_of(pair[1].open().source)


def test_a_copy_of_it_is_the_same_and_stays_compact(pair, tmp_path):
    _, compact, _ = pair
    copy = Project(tmp_path)
    copy_release(compact.settings(workers=1), Release(str(compact.warehouse), AGILEX), copy.warehouse)
    np.testing.assert_array_equal(stored(copy, 1), stored(compact, 1))
    (built,) = rm.build(warehouse=copy.warehouse, workers=1)
    assert (built.compact, built.new, built.left_as_stored) == (True, False, {})


def test_the_mode_is_kept_and_episodes_are_known_when_they_move(project):
    path = add(project, "a")
    build(project, compact=True)
    moved = path.parent.parent.rename(path.parent.parent.with_name("z")) / "data" / path.name
    moved.touch()
    shutil.copytree(moved.parent.parent, moved.parent.parent.with_name("zz"))
    new = add(project, "b")
    built = build(project)
    assert (built.stored, built.moved, list(built.duplicates.values())) == (1, 1, [project.key(path)])
    assert_compact(project, 1, new)

    blob = Path(Release(str(project.warehouse), AGILEX).clip(0, FRONT).file)
    blob.write_bytes(bytes(reversed(blob.read_bytes())))
    assert not verify(project.settings(workers=1), AGILEX).ok
    assert build(project).stored == 1
    assert_compact(project, 0, moved)


def test_a_copied_dataset_is_compacted_without_its_sources_and_never_twice(project, tmp_path):
    project.configure('renditions = ["24x32"]')
    paths = [add(project, name) for name in "ab"]
    rewrite(paths[1], {2: b"\xff\xd8\xff broken \xff\xd9"})
    build(project)
    exact = {path: path.stat().st_size for path in project.files("*.blob")}
    away = project.data.rename(tmp_path / "away")
    source = away / paths[0].relative_to(project.data)
    built = build(project, compact=True)
    assert (built.release, built.compacted, built.compacted_without_source) == ("v2", 2, 2)
    assert_compact(project, 0, source)
    changes = differences.between(*(Release(str(project.warehouse), AGILEX, name) for name in ("v1", "v2")))
    assert {way for way, keys in vars(changes).items() if keys} == {"recoded"}

    (tmp_path / "copy").mkdir()
    copy = Project(tmp_path / "copy")
    copy_release(project.settings(workers=1), Release(str(project.warehouse), AGILEX, "v1"), copy.warehouse)
    assert not stored_settings.resolve(settings.Settings(), copy.db).row.compact

    collect_garbage(project.settings(), AGILEX)
    np.testing.assert_array_equal(stored(project, release="v1"), originals(source))
    collect_garbage(project.settings(), AGILEX, drop=["v1"])
    assert not any(path.exists() for path in exact)
    first = stored(project)

    assert len(project.build("frames", compact=False, workers=1)["frames"].left_as_stored) == 2
    project.configure('colour_order = "bgr"\ncompact_crf = 20')
    assert len(build(project, compact=True).left_as_stored) == 2
    np.testing.assert_array_equal(stored(project), first[..., ::-1])

    away.rename(project.data)
    assert build(project).stored == 2
    assert psnr(stored(project), originals(paths[0])[..., ::-1]) > 32
    assert rows(project)[0].streams.camera(FRONT).colour_order == "standard"


def test_a_linked_dataset_is_compacted_resized_and_made_exact_again(project, tmp_path):
    path = add(project, "a")
    build(project, link=True)
    away = project.data.rename(tmp_path / "away")
    with pytest.raises(RobomindError, match="keep their sources"):
        build(project, compact=True)
    away.rename(project.data)
    assert not stored_settings.stored_row(project.db).compact

    project.configure('compact = true\ncompact_size = "24x100"\ncompact_depth = false')
    assert build(project).compacted == 1
    assert rows(project)[0].linked_path is None
    assert DEPTH not in project.open().episode(0)
    halved = [cv2.resize(picture, (32, 24), interpolation=cv2.INTER_AREA) for picture in originals(path)]
    assert psnr(stored(project), halved) > 29
    assert not build(project, link=True).new

    build(project, compact=False)
    np.testing.assert_array_equal(stored(project), originals(path))
    assert DEPTH in project.open().episode(0)
    assert rows(project)[0].compact_settings == ""


def test_columns_keep_their_values_and_a_new_black_level_counts(project):
    brightness = f"""
    @rm.column(inputs=["{FRONT}"], version="1")
    def brightness(episode):
        log(episode.key)
        return [picture.mean() for picture in episode["{FRONT}"]]
    """
    write_code(project.root, brightness)
    path = add(project, "a")
    rewrite(path, {frame: jpeg(np.full((*SIZE, 3), frame + 10, np.uint8)) for frame in range(8, 16)})
    table = 'columns = ["my_lab.columns:brightness"]'
    project.configure(table)
    build(project)
    assert calls(project.root)
    project.configure(f"{table}\ncompact = true")
    build(project)
    assert calls(project.root) == []
    np.testing.assert_allclose(stored(project, 0, "brightness"), originals(path).mean(axis=(1, 2, 3)), rtol=1e-6)
    assert "black_picture" not in {finding["kind"] for finding in rows(project)[0].findings}
    project.configure(f"{table}\nquality.black_level = 40")
    build(project)
    found = [(finding["kind"], finding["start_frame"], finding["end_frame"]) for finding in rows(project)[0].findings]
    assert ("black_picture", 8, 15) in found


@pytest.mark.slow
def test_on_s3_it_equals_the_local_one(pair, project, s3):
    _, compact, _ = pair
    project.data, project.warehouse = upload(compact.data, f"{s3}/data"), f"{s3}/warehouse"
    project.build("*frames", link=True, workers=1)
    assert build(project, compact=True).compacted == 4
    np.testing.assert_array_equal(stored(project, 1), stored(compact, 1))


def test_an_archive_is_compacted_as_it_is_read(pair, project):
    _, compact, paths = pair
    (project.data / AGILEX).mkdir(parents=True)
    archive = project.data / AGILEX / "pick.tar"
    subprocess.run(["tar", "--sort=name", "-cf", archive, "-C", compact.data / AGILEX, "pick"], check=True)
    project.configure("compact = true")
    build(project)
    assert collect_garbage(project.settings(), AGILEX).freed_bytes_by_kind["data"] < blob_bytes(project) / 20
    np.testing.assert_array_equal(stored(project, 1), stored(compact, 1))
    entries = [[(e.digest, e.compaction, e.originals) for e in ledger.read(p.db).values()] for p in (project, compact)]
    assert entries[0] == entries[1]

    project.configure("compact = true\ncompact_crf = 10")
    assert build(project).stored == 4
    assert psnr(stored(project), originals(paths[0])) > psnr(stored(compact), originals(paths[0])) + 1
    assert json.loads(rows(project)[0].compact_settings)["crf"] == 10
    subprocess.run(["tar", "-xf", archive, "-C", archive.parent], check=True)
    assert build(project).stored == 0


def test_linking_and_compacting_exclude_each_other(project):
    project.configure("link = true\ncompact = true")
    with pytest.raises(RobomindError, match="choose one"):
        project.settings()
    project.configure("", top="link = true")
    assert stored_settings.resolve(project.settings(compact=True), project.db).row.link is False
    project.configure("compact = true", top="compact = true")
    assert stored_settings.resolve(project.settings(link=True), project.db).row.compact is False
