"""Ordinary HDF5 files that are easy to misread: each is read as it was recorded, or rejected with a true remedy."""

import json
import subprocess
import sys
import tomllib

import cv2
import h5py
import hdf5plugin
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import robomind_assets as rm
from robomind_assets import settings
from robomind_assets.formats import hdf5
from robomind_assets.formats.inspection import inspect
from robomind_assets.maintenance.status import status
from robomind_assets.media.clips import ClipReader
from robomind_assets.model.errors import BadEpisode
from robomind_assets.model.records import RawFile
from robomind_assets.settings import DatasetSettings
from tests import inputs
from tests.factories import Project, is_red, robomind
from tests.s3_server import upload
from tests.test_building import both_modes
from tests.test_formats import write

IMAGES, DEPTH = "observations/images/cam_high", "observations/images_depth/cam_high"
STREAMS = ("observations/qpos", "action", IMAGES)
CAMERA = "observation.images.cam_high"


def frames(data, position, key=CAMERA):
    clip = data.source.clip(position, key)
    return ClipReader().decode(clip, range(len(clip))).transpose(0, 3, 1, 2)


def assert_recorded(data, position, number, count=60):
    """The episode holds the first `count` rows and pictures of `inputs.aloha(path, number)`."""
    shown, rows = inputs.codes(number, 60), slice(*data.source.starts[position : position + 2])
    for feature in ("observation.state", "action"):
        assert np.array_equal(data.source.canonical(feature)[rows], inputs.motion(number, shown)[:count])
    pictures = frames(data, position)
    assert [inputs.read_code(each) for each in pictures] == shown[:count]
    assert all(map(is_red, pictures))


def reasons(data):
    return dict(zip(*data.rejected().to_pydict().values(), strict=True))


def described(path, /, **keys):
    chosen = DatasetSettings(**keys)
    return hdf5.interpret(hdf5.describe(RawFile("key", "hdf5", str(path), 0, ""), chosen), chosen)


@both_modes
def test_the_shared_cases(tmp_path, link):
    project = Project(tmp_path, dataset="cases")
    kept = {
        "aloha_channels_first": [60, 60],
        "rdt_instruction": [60, 60, 60],
        "recording_stopped_early": [60, 40],
        "virtual_action_without_its_source": [],  # Its sound episode is a copy of the one above.
        "webcam_extraneous_bytes": [60],
    }
    for name in kept:
        inputs.CASES[name](project.data / name)
    project.configure('path = "data"')
    project.build(link=link)
    data = project.open()
    expected = [(name, number, count) for name, counts in kept.items() for number, count in enumerate(counts)]
    for position, (row, (name, number, count)) in enumerate(zip(data.source.rows(), expected, strict=True)):
        assert row.episode_key == f"data/{name}/episode_{number}.hdf5"
        assert_recorded(data, position, number, count)
        kinds = {finding["kind"] for finding in row.findings}
        assert "undecodable_picture" not in kinds
        if name == "rdt_instruction":
            assert (row.instruction, "missing_instruction" in kinds) == ("Close the case.", False)
            assert (frames(data, position, "observation.depth.cam_high") == 900).all()
    ((key, reason),) = reasons(data).items()
    assert key == "data/virtual_action_without_its_source/episode_1.hdf5"
    assert "action is a virtual dataset of action in gone.bin, which is missing" in reason


def test_a_webcams_picture_reaches_training_by_both_decoders(tmp_path):
    pytest.importorskip("torchcodec")
    project = Project(tmp_path, dataset="cups")
    inputs.webcam_extraneous_bytes(project.data / "cups")
    project.build()
    assert inputs.misaligned(project.open()) == 0
    assert inputs.read_code(rm.decode(project.open().windows(encoded=True).batch([5]))[CAMERA][0]) == 5


def rewrite(h5, name, rows=slice(None), **options):
    values = h5[name][()]
    del h5[name]
    dataset = h5.create_dataset(name, values.shape, values.dtype, **options)
    if rows is not None:
        dataset[rows] = values[rows]


def move_out(h5, name):
    """Move a dataset or group to a file beside this one, under the name of another dataset of this file."""
    other = f"{h5.filename}.part"
    with h5py.File(other, "w") as part:
        h5.copy(name, part, "decoy")
    del h5[name]
    h5["decoy"] = np.ones((60, 6), np.float32)
    return other.rpartition("/")[2]


def external(name):
    return lambda h5: h5.__setitem__(name, h5py.ExternalLink(move_out(h5, name), "decoy"))


def soft(name):
    def change(h5):
        h5.move(name, "raw/moved")
        h5[name] = h5py.SoftLink("/raw/moved")
        h5["raw/loop"] = h5py.SoftLink("/")

    return change


def soft_through_external(h5):
    h5["outside"] = h5py.ExternalLink(move_out(h5, "action"), "/")
    h5["action"] = h5py.SoftLink("/outside/decoy")


def virtual(rows=60, source="decoy", then=lambda part: None):
    def change(h5):
        layout = h5py.VirtualLayout((60, 6), "f4")
        layout[:rows] = h5py.VirtualSource(move_out(h5, "action"), source, (60, 6))[:rows]
        h5.create_virtual_dataset("action", layout)
        with h5py.File(f"{h5.filename}.part", "r+") as part:
            then(part)

    return change


def relink(name, link):
    return lambda h5: (h5.__delitem__(name), h5.__setitem__(name, link))


def never_filled(h5):
    h5.create_dataset("observations/effort", (60, 6), "f4")
    h5.create_dataset(DEPTH, (60, 8, 8), "u2", chunks=(1, 8, 8))[:10] = 500
    h5["notes"] = h5py.ExternalLink("gone.h5", "notes")


def unknown_filter(h5):
    del h5["action"]
    dataset = h5.create_dataset("action", (60, 6), "f4", chunks=(60, 6), compression=399, allow_unknown_filter=True)
    dataset.id.write_direct_chunk((0, 0), b"compressed")


READ = {
    "soft_dataset": soft("action"),
    "soft_camera": soft(IMAGES),
    "soft_group": soft("observations"),
    "external_dataset": external("action"),
    "external_group": external("observations"),
    "soft_through_external": soft_through_external,
    "virtual": virtual(),
    "blosc": lambda h5: rewrite(h5, IMAGES, **hdf5plugin.Blosc()),
    "zstd": lambda h5: rewrite(h5, "action", **hdf5plugin.Zstd()),
    "never_filled": never_filled,
    "embedded_instruction": lambda h5: h5.__setitem__("instruction", np.ones(8)),
}
REJECTED = {
    "dangling_soft": (relink("action", h5py.SoftLink("/gone")), "action is a link to /gone"),
    "circular_soft": (relink("action", h5py.SoftLink("/action")), "action is a link to /action"),
    "dangling_group": (relink("observations/images", h5py.ExternalLink("gone.h5", "x")), "gone.h5, which is missing"),
    "virtual_in_part": (virtual(rows=40), "part of it has no source"),
    "virtual_misnamed": (virtual(source="other"), "action is a virtual dataset of other"),
    "virtual_unwritten": (virtual(then=lambda part: rewrite(part, "decoy", None)), "not written in full"),
    "action_unwritten": (lambda h5: rewrite(h5, "action", None), "60 of the 60 rows of action were never written"),
    "columns_unwritten": (lambda h5: rewrite(h5, "action", np.s_[:, :3], chunks=(60, 3)), "rows of action were never"),
    "camera_died": (
        lambda h5: rewrite(h5, IMAGES, slice(40), chunks=(1, 64, 112, 3)),
        f"20 of the 60 rows of {IMAGES}",
    ),
    "hole": (lambda h5: rewrite(h5, "action", np.r_[:20, 30:60], chunks=(5, 6)), "the first being row 20"),
    "unknown_filter": (unknown_filter, "filter 399"),
    "float_pixels": (relink(IMAGES, np.zeros((60, 8, 8, 3))), "float64 of shape (60, 8, 8, 3)"),
}


def write_changed(folder, changes):
    for number, change in enumerate(changes):
        inputs.aloha(path := folder / f"episode_{number}.hdf5", number)
        with h5py.File(path, "r+") as h5:
            change(h5)


@both_modes
def test_links_filters_and_values_that_were_never_written(tmp_path, link):
    project = Project(tmp_path, dataset="cups")
    write_changed(project.data / "cups", [*READ.values(), *(change for change, _ in REJECTED.values())])
    project.build(link=link)
    data = project.open()
    found = reasons(data)
    assert len(found) == len(REJECTED), found
    for number, (name, (_, cause)) in enumerate(REJECTED.items(), len(READ)):
        assert cause in found[f"cups/episode_{number}.hdf5"], name
    assert not any("ownload" in reason for reason in found.values())
    for number in range(len(READ)):
        assert_recorded(data, number, number)
    layouts = {name: data.source.layout(number) for number, name in enumerate(READ)}
    assert layouts["never_filled"].skipped == ("notes", "observations/effort", DEPTH)
    assert layouts["soft_group"].signal("raw/moved/images/cam_high") is None


def test_a_restored_source_is_picked_up(tmp_path):
    project = Project(tmp_path, dataset="cups")
    write_changed(project.data / "cups", [soft("action"), virtual(), external("action")])
    hidden = {part: part.rename(tmp_path / part.name) for part in list(project.data.glob("cups/*.part"))}
    project.build()
    assert len(project.open().rejected()) == 2
    for part, place in hidden.items():
        place.rename(part)
    project.build()
    for number in range(3):
        assert_recorded(project.open(), number, number)


def test_on_s3_a_link_to_another_file_never_gives_another_dataset(tmp_path, s3):
    names = ["soft_group", "blosc", "external_dataset", "soft_through_external", "virtual"]
    write_changed(tmp_path / "data/cups", [READ[name] for name in names])
    project = Project(tmp_path, upload(tmp_path / "data", f"{s3}/data"), "cups")
    project.build()
    data = project.open()
    assert_recorded(data, 0, 0), assert_recorded(data, 1, 1)
    assert [reason.startswith("action is a") and "a disk" in reason for reason in reasons(data).values()] == [True] * 3
    (found,) = inspect(project.data, project.settings())
    assert "--pictures" in found.sample.colours_problem
    (found,) = inspect(project.data, project.settings(), tmp_path)
    assert found.sample.colours.picture.exists()


def test_the_filter_plugins_are_loaded_only_for_a_file_that_needs_one(tmp_path):
    write_changed(tmp_path, [lambda h5: rewrite(h5, IMAGES, compression="gzip"), READ["blosc"]])
    script = """
import sys
from robomind_assets import settings
from robomind_assets.formats.inspection import inspect
for path in sys.argv[1:]:
    print(inspect(path, settings.load())[0].sample.frame_count, "hdf5plugin" in sys.modules)
"""
    command = [sys.executable, "-c", script, *sorted(tmp_path.glob("*.hdf5"))]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "60 False\n60 True\n"


@given(
    stop=st.integers(2, 19),
    chunks=st.tuples(*[st.sampled_from([None, 1, 3, 20])] * 3),
    reached=st.integers(0, 2),
    encoded=st.booleans(),
)
def test_a_recording_that_stopped_early_keeps_its_whole_frames(tmp_path_factory, stop, chunks, reached, encoded):
    """Room was made for 20 frames. The frame after the last reached only some of the streams."""
    path = tmp_path_factory.mktemp("stopped") / "episode_0.hdf5"
    pixels = np.full((20, 8, 8, 3), 99, np.uint8)
    pictures = inputs.fixed([inputs.jpeg(each) for each in pixels]) if encoded else pixels
    with h5py.File(path, "w") as h5:
        for number, (name, values) in enumerate(zip(STREAMS, [np.ones((20, 6))] * 2 + [pictures], strict=True)):
            chunk, rows = chunks[number] and (chunks[number], *values.shape[1:]), slice(stop + (number < reached))
            h5.create_dataset(name, values.shape, values.dtype, chunks=chunk)[rows] = values[rows]
    assert described(path).frame_count == stop


def test_zeros_that_were_recorded_are_kept(tmp_path):
    def still(h5):
        h5["action"][50:] = h5["observations/qpos"][50:] = 0

    write_changed(tmp_path, [still, lambda h5: h5[IMAGES].__setitem__(slice(50, None), 0)])
    assert [described(path).frame_count for path in tmp_path.iterdir()] == [60, 60]


@both_modes
def test_depth_comes_out_in_millimetres(tmp_path, link):
    millimetres = np.random.default_rng(0).integers(200, 4000, (60, 6, 8))
    whole_metres = millimetres // 1000
    near_at_first = np.where(np.arange(60)[:, None, None] < 9, 80, millimetres)
    sky = np.arange(8) < 5

    def png(values):
        return inputs.fixed([cv2.imencode(".png", each)[1].tobytes() for each in values.astype(np.uint16)])

    forms = [
        (np.float32(millimetres / 1000), millimetres),
        ((millimetres / 1000)[:, None], millimetres),
        (np.float32(millimetres), millimetres),
        (np.where(sky, np.nan, millimetres / 1000), np.where(sky, 0, millimetres)),
        (np.where(sky, 1000, millimetres / 1000), np.where(sky, 65535, millimetres)),
        (millimetres.astype(">u2"), millimetres),
        (np.uint8(whole_metres), whole_metres * 1000),
        (png(whole_metres), whole_metres * 1000),
        (png(near_at_first), near_at_first),
    ]
    project = Project(tmp_path, dataset="cups")
    for number, (stored, _) in enumerate(forms):
        inputs.aloha(project.data / f"cups/episode_{number}.hdf5", number, **{DEPTH: stored})
    project.build(link=link)
    for number, (_, expected) in enumerate(forms):
        assert np.array_equal(frames(project.open(), number, "observation.depth.cam_high")[:, 0], expected), number


def test_frankas_gripper_is_there_once(tmp_path):
    def episode(arm):
        widths = {"arm": arm, "end_effector": 1}
        signals = {
            f"{who}/{part}_{side}_position_align/data": np.ones((5, width))
            for who in ("master", "puppet")
            for side in ("left", "right")
            for part, width in widths.items()
        }
        pictures = {"camera_observations/color_images/top": np.ones((5, 8, 8, 3), np.uint8)}
        return described(write(tmp_path / f"{arm}.hdf5", **signals, **pictures)).layout

    franka, other = episode(8), episode(7)
    names = tuple(
        f"{side}_{part}" for side in ("left", "right") for part in (*(f"joint_{n}" for n in range(7)), "gripper")
    )
    assert franka.recipe.state_names == franka.recipe.action_names == names
    assert franka.recipe.action == ("master/arm_left_position_align/data", "master/arm_right_position_align/data")
    assert franka.signal("master/end_effector_left_position_align/data")
    assert (len(other.recipe.action), len(other.recipe.action_names)) == (4, 16)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"state": "observations/qpso"}, "Did you mean observations/qpos"),
        ({"action": "actions"}, "Did you mean action"),
        ({"cameras": "observation/images/*"}, "Set `cameras`"),
        ({"cameras": "observations/*"}, "set `cameras`"),
        ({"timestamps": "/tim"}, "Did you mean time"),
        ({"ignore": "act*"}, "`ignore`"),
        ({"widths": {"action": 7}}, "`widths`"),
    ],
)
def test_a_mistake_in_the_settings_is_not_blamed_on_the_download(tmp_path, keys, message):
    inputs.aloha(path := tmp_path / "episode_0.hdf5", 0, time=np.arange(60) / 30)
    with pytest.raises(BadEpisode, match=message) as error:
        described(path, **keys)
    assert "ownload" not in str(error.value)


def test_a_rate_is_assumed_only_if_neither_file_nor_settings_give_it(tmp_path):
    inputs.aloha(path := tmp_path / "episode_0.hdf5", 0, time=10**15 + np.arange(60) * 40_000_000, slow=np.arange(60))
    found = [described(path), described(path, fps=50), described(path, timestamps="time")]
    assert [(each.fps, each.layout.fps_assumed) for each in found] == [(50, True), (50, False), (25, False)]
    assert described(path, timestamps="slow", fps=1).layout.clock.seconds_per_tick == 1


def test_inspect_and_status_give_the_lines_for_the_rate_and_the_colours(tmp_path):
    project = Project(tmp_path, dataset="cups")
    inputs.aloha(project.data / "cups/episode_0.hdf5", 0, lambda pictures: np.stack(pictures)[..., ::-1])
    rate = "50 Hz is assumed, since the files state none. Put the real one under [datasets.cups] in robomind.toml"
    shown = robomind("inspect", project.data, "--pictures", "look", cwd=tmp_path).stdout
    assert rate in shown
    assert "look/cups.jpg" in shown
    assert rows_are_red(tmp_path / "look/cups.jpg") == [False, True]
    project.build()
    assert rate in robomind("status", cwd=tmp_path).stdout

    correction = next(line for line in shown.splitlines() if "lower row" in line).rpartition(": ")[2]
    project.configure(f"fps = 30\n{correction}")
    assert project.build()["frames"].stored == 0
    assert_recorded(project.open(), 0, 0)
    assert status(str(project.warehouse), "cups").assumed_fps is None


def rows_are_red(path):
    rows = np.split(cv2.imread(str(path))[..., ::-1], 2)
    return [is_red(row[40:, 10:].transpose(2, 0, 1)) for row in rows]


def test_inspect_goes_on_past_bad_datasets(tmp_path):
    inputs.one_bad_info_among_datasets(tmp_path / "data")
    inputs.rdt_instruction(tmp_path / "data/c_misspelt")
    inputs.rdt_instruction(tmp_path / "data/d_jpeg")
    (tmp_path / "robomind.toml").write_text('[datasets.c_misspelt]\nrobot = "aloah"')
    before = set(tmp_path.rglob("*"))
    empty, video, misspelt, jpeg = json.loads(robomind("inspect", "data", "--json", cwd=tmp_path).stdout)
    assert "info.json" in empty["problem"]
    assert "Did you mean 'aloha'" in misspelt["problem"]
    assert (video["episodes"], video["sample"]["frame_count"]) == (3, 40)
    for found, other in ((video, "rgb"), (jpeg, "bgr")):
        assert rows_are_red(found["sample"]["colours"]["picture"]) == [True, False]
        assert found["sample"]["colours"]["other_order"] == other
    assert set(tmp_path.rglob("*")) == before


def test_no_settings_are_offered_for_groups_of_episodes_in_no_known_layout(tmp_path):
    write(tmp_path / "pushes.h5", **{f"traj_{number}/actions": np.ones((4, 2)) for number in range(5)})
    (found,) = inspect(str(tmp_path), settings.load())
    assert (found.sample, found.starter) == (None, None)
    assert "holds 5 episodes" in found.problem
    assert "a format of your own" in found.problem


def test_the_starter_settings_take_each_joint_once(tmp_path):
    arm, gripper = np.random.default_rng(0).normal(size=(2, 5, 3))
    write(tmp_path / "a.h5", qpos=arm, cmd_arm=arm, cmd_gripper=gripper, cmd_all=np.hstack([arm, gripper]))
    (found,) = inspect(str(tmp_path), settings.load())
    assert [keys["action"] for keys in tomllib.loads(found.starter)["datasets"].values()] == [["cmd_all"]]


def test_the_starter_settings_find_a_clock_and_depth_in_metres(tmp_path):
    joints, depth = np.random.default_rng(0).normal(size=(5, 3)), np.ones((5, 4, 4), np.float32)
    path = write(tmp_path / "a.h5", joints=joints, depth=depth, timestep=np.arange(5), timestamp=np.arange(5) * 50_000)
    (found,) = inspect(str(path), settings.load())
    (keys,) = tomllib.loads(found.starter)["datasets"].values()
    episode = described(path, **keys)
    assert (episode.fps, episode.layout.cameras[0].millimetres_per_unit) == (20, 1000)
