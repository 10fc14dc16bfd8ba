"""What users do between builds never loses, doubles or un-curates an episode."""

import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import robomind_assets as rm
from robomind_assets.lake.database import Database
from robomind_assets.model.records import RawFile, SettingsRow
from tests import inputs
from tests.factories import robomind
from tests.recordings import FRANKA, build, cups, episode, first_numbers, franka, named, served, settings


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def warehouse_files():
    return {path: path.stat().st_mtime_ns for path in Path("wh").rglob("*") if path.is_file() and path.name != ".lock"}


def assert_refused(message, *arguments, **options):
    before = warehouse_files()
    with pytest.raises(rm.RobomindError, match=message):
        build(*arguments, **options)
    assert warehouse_files() == before


def identities():
    return {first: (row.episode_key, row.episode_index, row.split) for first, row in first_numbers().items()}


# Settings belong to the dataset


def test_settings_outlive_the_folder_and_the_file_that_they_were_found_in():
    for seed, task in enumerate(["pour", "pour", "wipe"]):
        episode(franka(task, f"e{seed}"), seed)
    rules = 'curation = { exclude = ["*/e0/*"], split = { "*/wipe/*" = "val" } }'
    table = f'[datasets.{FRANKA}]\ncolour_order = "rgb"\nstorage_options = {{ secret_key = "hunter2" }}\n'
    settings(f"{table}{rules}\n", "data")
    first = build("data")
    assert (first.excluded, first.settings_file) == (1, str(Path("data/robomind.toml").absolute()))
    for again in (build(f"data/{FRANKA}/pour"), build(datasets=FRANKA), build()):
        assert (again.release, again.missing, again.settings_recalled) == (first.release, 0, True)
    assert "hunter2" not in str(Database(str(Path("wh").absolute()), FRANKA).rows(SettingsRow))

    settings(f'{table}curation = {{ exclude = ["*/e1/*", "*/e2/*"] }}\n', "data")
    said = robomind("build", FRANKA, "--warehouse", "wh", "--workers", 1).stdout
    assert f"from {first.settings_file}" in said
    assert 'curation.exclude: ["*/e0/*"] -> ["*/e1/*", "*/e2/*"]' in said
    Path("data/robomind.toml").unlink()
    assert (build("data").new, build("data").excluded) == (False, 2)
    settings("", "data")
    assert build("data").excluded == 0


@pytest.mark.parametrize("name", ["cusp", "Cups", "cup"])
def test_a_table_that_nearly_names_a_dataset_is_an_error(name):
    cups(2)
    settings(f'[datasets.{name}]\ncolour_order = "bgr"\n')
    assert_refused(f"{name}.*did you mean 'cups'", "data")


def test_the_mode_is_remembered_though_nothing_was_stored():
    cups(1), build("data"), build("data", link=True), cups(2)
    assert build("data").link
    assert [row.linked_path is not None for row in first_numbers().values()] == [False, True]


def test_labels_and_the_validation_fraction_reach_episodes_whose_source_is_gone():
    for seed in range(8):
        episode(franka("pour", f"e{seed}").replace("/train/", "/all/"), seed)
    sheet = Path("data/RoboMIND_v1_2_instr.csv")
    sheet.write_text("task,instruction\npour,Pour it\n")
    build("data"), shutil.rmtree(f"data/{FRANKA}"), sheet.write_text("task,instruction\npour,Pour slowly\n")
    settings(f"[datasets.{FRANKA}]\nvalidation_fraction = 0.5\n")
    assert build(datasets=FRANKA).missing == 8
    shutil.rmtree("data"), build(datasets=FRANKA)
    rows = first_numbers().values()
    assert ({row.split for row in rows}, {row.instruction for row in rows}) == ({"train", "val"}, {"Pour slowly"})


# An episode is a recording


def test_a_renamed_task_keeps_its_exclusions_and_reads_no_picture(monkeypatch):
    states = [episode(franka("pour", f"e{seed}"), seed) for seed in range(3)]
    episode(franka("wipe", "e3"), 3)
    settings(f'[datasets.{FRANKA}.curation]\nexclude = ["*/pour/*/e0/*", "*/wipe/*"]\n')
    build("data"), Path(f"data/{FRANKA}/pour").rename(f"data/{FRANKA}/pour_water")
    # A file that is opened now is rejected, since it is no longer HDF5.
    unmoved = Path(franka("wipe", "e3"))
    status = unmoved.stat()
    unmoved.write_bytes(bytes(status.st_size)), os.utime(unmoved, ns=(status.st_atime_ns, status.st_mtime_ns))
    built = build("data")
    assert (built.moved, built.stored, built.rejected) == (3, 0, {})
    assert served() == named(states[1:])
    assert [row.task for row in first_numbers().values()] == ["pour_water"] * 3 + ["wipe"]
    assert not any(raw.content_digest for raw in Database(str(Path("wh").absolute()), FRANKA).rows(RawFile))


def test_a_renamed_folder_keeps_its_split():
    cups(12, "monday")
    settings('[datasets.cups]\npath = "monday"\nvalidation_fraction = 0.4\n')
    build()
    before = identities()
    Path("monday").rename("week_1")
    settings('[datasets.cups]\npath = "week_1"\nvalidation_fraction = 0.4\n')
    build(prune=True)
    assert identities() == before
    assert served("val")


@pytest.mark.parametrize("move", [shutil.move, lambda old, new: shutil.copytree(old, new, copy_function=shutil.copy)])
def test_a_robot_taken_out_of_its_release_folder_is_not_stored_twice(move):
    states = [episode(franka("pour", f"e{seed}", "RoboMIND/benchmark1_0_release"), seed) for seed in range(3)]
    build("RoboMIND", link=True)
    Path("disk").mkdir(), move(f"RoboMIND/benchmark1_0_release/{FRANKA}", f"disk/{FRANKA}"), shutil.rmtree("RoboMIND")
    assert build("disk").stored == 0
    assert served() == named(states)


def test_links_and_second_downloads_are_stored_once():
    states = [episode(franka("pour", f"e{seed}"), seed) for seed in range(2)]
    Path(f"data/{FRANKA}/latest").symlink_to("pour")
    shutil.copytree(f"data/{FRANKA}/pour", f"data/{FRANKA}/pour (1)", copy_function=shutil.copy)
    alias = Path(franka("best", "e0"))
    alias.parent.mkdir(parents=True), alias.symlink_to(Path(franka("pour", "e0")).absolute())
    built = build("data")
    assert (built.stored, len(built.duplicates), served()) == (2, 3, named(states))
    assert {row.task for row in first_numbers().values()} <= {"pour", "pour (1)"}
    before, files = identities(), warehouse_files()
    assert not build("data").new
    assert warehouse_files() == files
    for task in {row.task for row in first_numbers().values()}:
        shutil.rmtree(f"data/{FRANKA}/{task}")
    assert (build("data", prune=True).stored, identities()) == (0, before)


def test_the_same_motion_with_other_pictures_is_another_recording():
    def render(path, shade):
        episode(path, 0)
        with h5py.File(path, "r+") as file:
            file["observations/images/cam_high"][3] = np.frombuffer(
                inputs.jpeg(np.full((32, 32, 3), shade, "u1")), "u1"
            )

    render("data/cups/episode_0.hdf5", 0), render("data/cups/episode_1.hdf5", 80)
    assert build("data").episodes == 2
    shutil.rmtree("data"), render("data/cups/episode_2.hdf5", 160)
    assert (build("data").episodes, build("data").missing) == (3, 2)


def test_another_recording_with_the_same_key_replaces_nothing():
    states = [*cups(3, "cups/data"), *cups(2, "towels/data", 10)]
    build("cups"), build("towels")
    assert served(name="data") == named(states)
    assert [row.episode_key for row in first_numbers().values()][2:4] == [
        "data/episode_2.hdf5",
        "data/episode_0.hdf5~2",
    ]


@pytest.mark.parametrize("built_while_recording", [False, True])
def test_a_recorder_that_starts_again_in_an_emptied_folder_replaces_nothing(built_while_recording):
    states = cups(3)
    build("data")
    for path in Path("data/cups").iterdir():
        path.unlink()
    assert build(datasets="cups").missing == 3
    if built_while_recording:
        Path("data/cups/episode_0.hdf5").write_bytes(b"")
        assert list(build("data").rejected) == ["cups/episode_0.hdf5~2"]
    states += cups(2, first_seed=10)
    built = build("data")
    assert (built.missing, built.rejected, served()) == (3, {}, named(states))


def test_a_file_that_is_downloaded_again_after_it_was_gone_is_the_same_episode():
    states, source = cups(2), Path("data/cups/episode_0.hdf5")
    content = source.read_bytes()
    build("data"), source.unlink(), build("data")
    source.write_bytes(content[:900]), build("data")
    source.write_bytes(content)
    built = build("data")
    assert (built.stored, built.missing, built.rejected, served()) == (0, 0, {}, named(states))


def test_a_file_that_changed_while_its_folder_moved_replaces_its_episode():
    states = cups(3)
    build("data"), Path("data").rename("disk")
    states[1] = episode("disk/cups/episode_1.hdf5", 7)
    assert (build("disk").missing, served()) == (0, named(states))


def shown(name=None):
    """The numbers that the release's LeRobot episodes were recorded with, by key, but for those excluded."""
    release = rm.open("wh", name).source
    codes = release.canonical("observation.state")[release.starts[:-1], -1]
    rows = zip(release.rows(), codes, strict=True)
    return {row.episode_key: int(code) // inputs.STEP for row, code in rows if row.excluded is None}


@pytest.mark.parametrize(("link", "folder"), [(False, "cubes"), (True, "cubes"), (False, "edited")])
def test_an_exclusion_survives_lerobot_renumbering(link, folder):
    table = '[datasets.cubes]\npath = "{}"\ncuration.exclude = ["*/episode_000002"]\n'
    inputs.episode_deleted_upstream(Path("cubes"), 1), settings(table.format("cubes")), build(link=link)
    shutil.rmtree("cubes"), inputs.episode_deleted_upstream(Path(folder), 2), settings(table.format(folder))
    built = build()
    kept = {f"cubes/episode_{number:06d}": number for number in (0, 1, 3)}
    assert shown() == {key: number for key, number in kept.items() if number != 1 or not link}
    assert list(built.rejected) == ["cubes/episode_000001"] * link
    build(prune="*")
    assert sorted(shown().values()) == [0, 3]


def test_lerobot_episodes_that_are_only_renumbered_are_not_stored_again():
    def write(numbers):
        shutil.rmtree("data", ignore_errors=True)
        motions = {old: inputs.motion(old, inputs.codes(old, 40)) for old in numbers}
        episodes = [
            inputs.episode(old, number=new, state=motions[old], action=motions[old]) for new, old in enumerate(numbers)
        ]
        inputs.lerobot(Path("data/cubes"), episodes, "v2.1")

    write([0, 1, 2]), build("data"), write([0, 2, 5])
    assert build("data", prune=True).stored == 1
    assert shown() == {"cubes/episode_000000": 0, "cubes/episode_000002": 2, "cubes/episode_000002~2": 5}


def test_pruning_stays_within_the_folder_and_the_pattern():
    states = [episode(franka(task, f"e{seed}"), seed) for seed, task in enumerate(["pour", "wipe", "stir", "stir"])]
    build("data"), Path("data").rename("moved"), build(f"moved/{FRANKA}/pour", prune=True)
    assert served() == named(states)
    build("moved"), shutil.rmtree(f"moved/{FRANKA}/stir"), shutil.rmtree(f"moved/{FRANKA}/wipe")
    said = robomind("build", "--data", "moved", "--warehouse", "wh", "--workers", 1, "--prune", "*/e2/*").stdout
    assert "--prune" not in said
    assert served() == named(states[:2] + states[3:])


# A good stored copy stays, and a refused build changes nothing


def test_copy_copies_or_fails():
    states = cups(3)
    build("data", link=True), Path("data/cups/episode_1.hdf5").rename("away")
    assert_refused("1 of the linked episodes cannot be copied.*episode_1", datasets="cups", link=False)
    Path("away").rename("data/cups/episode_1.hdf5"), build(datasets="cups", link=False), shutil.rmtree("data")
    assert served() == named(states)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:1000])


def with_a_broken_picture(path):
    episode(path, 9, frames=25)
    with h5py.File(path, "r+") as file:
        file["observations/images/cam_high"][7] = file["observations/images/cam_high"][7][:100]


def of_another_robot(path):
    episode(other := Path(franka("pour", "e0", "other")), 9), other.replace(path)


@pytest.mark.parametrize("spoil", [cut_short, with_a_broken_picture, of_another_robot])
def test_a_source_that_turns_bad_is_reported_and_removes_nothing(spoil):
    states, source, key = cups(3), Path("data/cups/episode_1.hdf5"), "cups/episode_1.hdf5"
    build("data"), spoil(source)
    built = build("data", prune=True)
    assert (built.new, built.kept, list(built.rejected)) == (False, [key], [key])
    files = warehouse_files()
    assert build("data").kept == [key]
    assert warehouse_files() == files
    source.unlink(), build("data")
    assert served() == named(states)
    states.append(episode(source, 11, frames=7))
    assert (build("data").rejected, served()) == ({}, named(states))


def test_a_trial_setting_removes_nothing():
    states = cups(2)
    with h5py.File("data/cups/episode_0.hdf5", "r+") as file:
        file["observations/images/cam_low"] = file["observations/images/cam_high"][()]
    build("data")
    for trial in ('cameras = "nowhere/*"', 'state = "nothing"', 'curation.exclude_where = "colour = 3"'):
        settings(f"[datasets.cups]\n{trial}\n")
        assert_refused("None of the 2 episodes|Unknown episode column", "data")
    settings('[datasets.cups]\ncameras = "observations/images/cam_low"\n')
    assert build("data").kept == ["cups/episode_1.hdf5"]
    settings("")
    assert (build("data").stored, sorted(first_numbers())) == (1, named(states))


def test_a_folder_of_placeholders_changes_nothing():
    states = cups(3)
    build("data"), shutil.rmtree("data"), Path("clone/cups").mkdir(parents=True)
    for number in range(3):
        Path(f"clone/cups/episode_{number}.hdf5").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert_refused("Git LFS pointer", "clone")
    states.append(episode("data/cups/episode_3.hdf5", 3))
    build("data")
    assert served() == named(states)


def test_a_dangling_link_is_a_source_that_is_gone():
    root = inputs.lerobot(Path("data/cubes"), inputs.three(), "v2.1")
    source = root / "data/chunk-000/episode_000001.parquet"
    source.rename("blob"), source.symlink_to(Path("blob").absolute()), build("data"), Path("blob").unlink()
    assert build("data").episodes == 3


def test_an_open_release_never_reads_another_warehouse():
    old = cups(1)
    build("data")
    data = rm.open("wh")
    Path("wh").rename("backup"), cups(1, first_seed=1), build("data")
    with pytest.raises(rm.RobomindError, match="moved, dropped or replaced"):
        data.source.canonical("observation.state")
    assert served(warehouse="backup") == named(old)


def test_the_last_trim_wins():
    episode("data/cups/episode_0.hdf5", 0, 40), episode("data/cups/episode_1.hdf5", 1, 8)
    settings('[datasets.cups.curation.trim]\n"*" = [10, 400]\n"cups/episode_1.hdf5" = [1, 8]\n')
    assert build("data").excluded == 0
    assert [(row.start_frame, row.stop_frame) for row in first_numbers().values()] == [(10, 40), (1, 8)]
