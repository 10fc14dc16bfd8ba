"""A bad episode is rejected by path and cause, and a harmless difference is not."""

import os

import h5py
import numpy as np
import pytest

import robomind_assets as rm
from robomind_assets.model.records import ReleasedEpisode
from tests import oracle
from tests.factories import AGILEX, FRONT, agilex_episode
from tests.test_building import assert_holds, both_modes

pytestmark = pytest.mark.recorded  # Their odd names and causes go into events.

COLOUR, DEPTH = "observations/rgb_images/camera_front", "observations/depth_images/camera_front"
LEFT = "master/joint_position_left"


def edit(change):
    def apply(path):
        with h5py.File(path, "r+") as file:
            change(file)

    return apply


def rewrite(name, values=None, **options):
    def change(file):
        old = file[name][()]
        dtype = file[name].dtype
        del file[name]
        file.create_dataset(name, **({"data": old, "dtype": dtype} if values is None else {"data": values}) | options)

    return edit(change)


def put(name, index, value):
    return edit(lambda file: file[name].__setitem__(index, value(file[name][index]) if callable(value) else value))


def add(name, values):
    return edit(lambda file: file.__setitem__(name, values))


def broken_link(path):
    path.unlink()
    path.symlink_to("nowhere")


FAULTS = {
    "truncated": (lambda path: os.truncate(path, path.stat().st_size // 2), "cut short"),
    "empty": (lambda path: path.write_bytes(b""), "empty"),
    "not_hdf5": (lambda path: path.write_text("<html>Rate limit</html>"), "not valid HDF5"),
    "lfs": (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
    "broken_link": (broken_link, "cannot be read"),
    "nothing_inside": (lambda path: h5py.File(path, "w").close(), "is missing"),
    "no_action": (edit(lambda file: file.__delitem__(LEFT)), f"{LEFT}, which the action is made from, is missing"),
    "text_action": (rewrite(LEFT, np.array([b"a"] * 12)), "holds no number per frame"),
    "narrow": (rewrite(LEFT, np.zeros((12, 6))), "6 columns instead of 7"),
    "nan": (put(LEFT, (5, 2), np.nan), "NaN at frame 5, component 2"),
    "too_large": (put(LEFT, (3, 0), 1e40), "1e+40 at frame 3"),
    "short_action": (rewrite(LEFT, np.zeros((11, 7))), f"{LEFT} has 11 frames and the others 12"),
    "short_effort": (rewrite("puppet/joint_effort_left", np.zeros((5, 7))), "has 5 frames"),
    "cut_jpeg": (put(COLOUR, 7, lambda data: data[:-50]), f"{COLOUR} frame 7 is cut short"),
    "cut_png": (put(DEPTH, 2, lambda data: data[:-50]), f"{DEPTH} frame 2 is cut short"),
    "no_picture": (put(COLOUR, 0, np.zeros(9, np.uint8)), "frame 0 is not a JPEG"),
    "no_cameras": (edit(lambda file: file.__delitem__("observations")), "no pictures"),
    "two_instructions": (add("language_raw", [b"a", b"b"]), "language_raw should hold one string"),
    "latin_instruction": (add("language_raw", [b"caf\xe9"]), "not UTF-8"),
    "flat_embedding": (add("language_distilbert", np.zeros(7)), "language_distilbert should hold"),
}
HARMLESS = {
    "float32": rewrite(LEFT, dtype="float32"),
    "big_endian": rewrite(LEFT, dtype=">f8"),
    "gzip_signal": rewrite(LEFT, compression="gzip", chunks=(5, 3)),
    "chunked_pictures": rewrite(COLOUR, chunks=(5,)),
    "filtered_pictures": rewrite(COLOUR, compression="gzip"),
    "extra_stream": add("puppet/temperature", np.arange(12, dtype=np.uint16)),
    "extra_table": add("puppet/calibration", np.eye(3)),
    "extra_text": add("notes", "a note"),
    "empty_stream": add("puppet/end_effector_left", np.empty((0, 7))),
    "nan_elsewhere": put("puppet/joint_effort_left", (1, 1), np.nan),
}


@both_modes
def test_each_fault_rejects_its_episode_and_a_repair_is_picked_up(project, link):
    good = [project.add("a"), project.add("d"), project.add("zz")]
    bad = {name: project.add(name) for name in FAULTS}
    for name, (damage, _) in FAULTS.items():
        damage(bad[name])
    project.build(link=link)
    assert_holds(project, good)
    reasons = dict(zip(*project.open().rejected().to_pydict().values(), strict=True))
    assert len(reasons) == len(FAULTS)
    for name, (_, cause) in FAULTS.items():
        assert cause in reasons[project.key(bad[name])], name
    release = project.open().source
    staged = {file.file_name for group in release.groups(release.rows()) for file in group.files}
    assert {path.name for path in project.files("frames/bucket-0/*")} == staged

    before = project.files()
    project.build()
    assert project.files() == before
    repaired = [project.add("cut_jpeg"), project.add("nan")]
    project.build()
    assert_holds(project, [good[0], repaired[0], *good[1:], repaired[1]])


@both_modes
def test_harmless_differences_are_kept(project, link):
    paths = [project.add(name) for name in sorted(HARMLESS)]
    for path, name in zip(paths, sorted(HARMLESS), strict=True):
        HARMLESS[name](path)
    project.build(link=link)
    assert_holds(project, paths)
    data = project.open()
    assert np.array_equal(data.episode_arrays(project.key(paths[4]))["puppet/calibration"], np.eye(3))
    release = data.source
    copied = [row.episode_key for i, row in enumerate(release.rows()) if not release.clip(i, FRONT).linked]
    assert copied == [project.key(path) for path in paths if not link or "filtered_pictures" in str(path)]


def test_a_linked_file_that_turns_bad_leaves_the_next_release_only(project):
    good, spoiled = project.add("a"), project.add("b")
    project.build(link=True)
    spoiled.write_bytes(b"")
    project.build()
    assert project.open().episodes()["episode_key"].to_pylist() == [project.key(good)]
    assert len(project.open("v1").source.table(ReleasedEpisode)) == 2


def test_source_bytes_are_never_taken_for_a_descriptor(project):
    from pypaimon.table.row.blob import BlobDescriptor

    secret = project.root / "secret.txt"
    secret.write_text("private")
    lure = BlobDescriptor(str(secret), 0, 7).serialize()
    path = project.add("a")
    for frame in range(12):
        put(DEPTH, frame, np.frombuffer(lure, np.uint8))(path)
    project.build()
    assert_holds(project, [path])
    assert oracle.payloads(path, DEPTH) == [lure] * 12


def test_symlinked_files_count_and_litter_does_not(project):
    path = project.add("a")
    blob = path.rename(project.root / "0123abcd")
    path.symlink_to(blob)
    path.with_name("._trajectory.hdf5").write_bytes(b"\0\5\26\7")
    agilex_episode(project.data / "__MACOSX" / path.relative_to(project.data))
    project.warehouse = project.data / "warehouse"
    agilex_episode(project.warehouse / "exported" / path.relative_to(project.data))
    (project.data / AGILEX / "loop").symlink_to(project.data)
    project.build(link=True)
    assert_holds(project, [path])
    assert len(project.open().rejected()) == 0


def test_odd_characters_in_paths_are_only_characters(tmp_path):
    from tests.factories import Project

    (tmp_path / "a b%20#?é").mkdir()
    project = Project(tmp_path / "a b%20#?é")
    path = project.add("它 100%#?", task="[x] $(y)")
    project.build(link=True)
    assert_holds(project, [path])


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("readme.txt", r"No episodes under .* Looked for RoboMIND"),
        ("my task.tar.gz.part-aa", r"at the start of .*/my task.tar.gz.part-aa. Download its first parts"),
        ("run_1.h5", "robomind inspect .*run_1.h5"),
    ],
)
def test_nothing_found_says_what_to_do(project, file, message):
    project.data.mkdir()
    (project.data / file).touch()
    with pytest.raises(rm.RobomindError, match=message):
        project.build()
