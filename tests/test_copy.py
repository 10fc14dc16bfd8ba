"""`robomind copy`: a release, or part of it, that needs neither the original nor its sources."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pytest

import robomind_assets as rm
from robomind_assets import settings
from robomind_assets.dataset.parts import choose_part
from robomind_assets.execution.stored_settings import stored_row
from robomind_assets.lake.write import ledger
from robomind_assets.maintenance.copy import command, records
from robomind_assets.maintenance.verify.command import verify
from tests import inputs, oracle
from tests.equality import assert_same_dataset
from tests.factories import AGILEX, CHECKOUT, FRONT, Project, robomind

ONE_CAMERA = {"cameras": ["camera_front"]}
COLUMNS = """
import robomind_assets as rm

@rm.column(inputs=["action"], version="1")
def twice(episode):
    return 2 * episode["action"]

@rm.column(inputs=["action"], version="1", per="episode")
def reach(episode):
    return episode["action"].max()
"""
COLOUR = f"""
import robomind_assets as rm

@rm.column(inputs=["{FRONT}"], version="1")
def colour(episode):
    return [picture.mean(axis=(0, 1)) for picture in episode["{FRONT}"]]
"""
SHEET = """episode,instruction,instruction_2,score,batch,grade
0,lift,raise,1,A1,good
1,,,,A2,
2,rub,scrub,0.5,12,
"""


def copy(project, to, release=None, **options):
    return command.copy_release(project.settings(), project.open(release).source, to, **options)


def assert_verifies(warehouse, dataset=AGILEX):
    verified = verify(settings.load(warehouse=warehouse, workers=2), dataset)
    assert (verified.problems, verified.pictures > 0) == ([], True)


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """The second release has labels, a trim, an exclusion, a rendition and columns from functions."""
    project = Project(tmp_path_factory.mktemp("copy"))
    project.paths = [project.add(name, "wipe" if name in "cd" else "pick", **ONE_CAMERA) for name in "abcd"]
    project.add("empty").write_bytes(b"")
    project.build()
    (project.root / "cups.csv").write_text(SHEET)
    where = ["batch = 'A3'", "grade LIKE 'bad%'"]
    rules = f'{{ exclude = ["*/d/*"], exclude_where = {json.dumps(where)}, trim = {{ "*/c/*" = [2, 9] }} }}'
    (project.root / "copied_columns.py").write_text(COLUMNS)
    functions = 'columns = ["copied_columns:twice", "copied_columns:reach"]'
    project.configure(f'labels = "cups.csv"\nrenditions = ["16x24", "16x16-pad"]\n{functions}\ncuration = {rules}')
    project.build()
    return project


def test_a_whole_copy_equals_its_release(made, tmp_path):
    copy(made, tmp_path / "copy")
    assert_same_dataset(made.warehouse, tmp_path / "copy", AGILEX)
    assert_verifies(tmp_path / "copy")
    with pytest.raises(rm.RobomindError, match="already holds"):
        copy(made, tmp_path / "copy")
    copy(made, tmp_path / "older", "v1")
    assert rm.open(tmp_path / "older").episodes().equals(made.open("v1").episodes())


def test_a_part_has_its_own_statistics_and_keeps_its_labels_when_moved_and_built(made, tmp_path):
    assert copy(made, tmp_path / "part", where="task = 'wipe'").episodes == 1
    moved = (tmp_path / "part").rename(tmp_path / "moved")
    data = rm.open(moved)
    assert data.episodes().to_pylist() == made.open().episodes()[2:3].to_pylist()
    assert data.statistics()["action"]["mean"] == pytest.approx(
        oracle.action(made.paths[2])[2:9].mean(axis=0), abs=1e-6
    )
    assert np.array_equal(data.episode(2)["twice"], 2 * oracle.action(made.paths[2])[2:9])
    joined = data.sql(
        "SELECT max(twice[1]) AS top, max(reach) AS reach FROM frames JOIN episodes USING (episode_index)"
    )
    assert joined.to_pylist() == [
        {"top": data.episode(2)["twice"][:, 0].max(), "reach": oracle.action(made.paths[2]).max()}
    ]
    (built,) = rm.build(warehouse=moved, workers=2)
    assert (built.stored, built.new, built.release) == (0, False, "v1")


def test_a_build_of_a_part_changes_nothing_until_its_sheet_is_edited(made, tmp_path):
    """The part's only `batch` looks like a number, it has no `grade`, and rules compare both with text."""
    copy(made, tmp_path, where="task = 'wipe'")
    before = stored_row(rm.open(tmp_path).source.database).settings
    assert json.loads(before)["renditions"] == [[16, 24], [16, 16, "pad"]]
    (built,) = rm.build(warehouse=tmp_path, workers=2)
    assert (built.new, rm.open(tmp_path).episodes()["batch"].to_pylist()) == (False, ["12"])
    sheet = tmp_path / f"{AGILEX}.labels.csv"
    sheet.write_text(sheet.read_text().replace(",12,", ",B12,"))
    rm.build(warehouse=tmp_path, workers=2)
    assert rm.open(tmp_path).episodes()["batch"].to_pylist() == ["B12"]


def test_a_copy_of_an_older_release_keeps_that_releases_settings(project, tmp_path_factory):
    path, to = project.add("a", **ONE_CAMERA), tmp_path_factory.mktemp("older")
    project.configure("fps = 15")
    project.build()
    project.configure('fps = 50\naction = "next_state"')
    project.build()
    copy(project, to, "v1")
    (built,) = rm.build(warehouse=to, workers=2)
    assert (built.new, rm.open(to).episodes()["fps"].to_pylist()) == (False, [15])
    assert np.array_equal(rm.open(to).episode(0)["action"], oracle.action(path))


def test_a_compact_build_of_an_archive_gets_columns_and_is_copied_with_all_else_deleted(project, tmp_path_factory):
    path = project.add("a", frames=10, **ONE_CAMERA)
    recorded = np.array([oracle.colour(path, "camera_front", frame) for frame in range(10)]).transpose(0, 2, 3, 1)
    shutil.make_archive(project.root / "downloads" / "all", "gztar", project.data)
    shutil.rmtree(project.data)
    project.build(data=project.root / "downloads", compact=True)
    shutil.rmtree(project.root / "downloads")
    (project.root / "picture_columns.py").write_text(COLOUR)
    project.configure('columns = "picture_columns:colour"\nrenditions = "16x24"\ncuration.trim = { "*" = [3, 10] }')
    project.build(data=None)
    copy(project, to := tmp_path_factory.mktemp("alone"))
    shutil.rmtree(project.root)

    assert_verifies(to)
    episode = rm.open(to).episode(0)
    assert (episode.info["renditions"], episode.info["compact_psnr"] > 20) == (["16x24"], True)
    assert np.abs(episode[FRONT][:].astype(int) - recorded[3:]).mean(axis=(1, 2, 3)).max() < 10
    np.testing.assert_allclose(episode["colour"], recorded[3:].mean(axis=(1, 2)), atol=3)


def test_an_interrupted_copy_publishes_nothing_and_is_taken_up(made, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(records, "copy_records", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            copy(made, tmp_path)
    with pytest.raises(rm.RobomindError):
        rm.open(tmp_path)
    pictures = set(tmp_path.rglob("*.blob"))
    copy(made, tmp_path, where="task = 'pick'")
    assert set(tmp_path.rglob("*.blob")) == pictures != set()
    assert len(ledger.read(rm.open(tmp_path).source.database)) == 2
    assert_verifies(tmp_path)


def test_a_copy_to_s3_and_back(made, s3, tmp_path):
    copy(made, f"{s3}/shared")
    command.copy_release(made.settings(), rm.open(f"{s3}/shared").source, tmp_path)
    assert_same_dataset(made.warehouse, tmp_path, AGILEX)


def test_a_tenth_of_a_linked_dataset_is_a_tenth_of_its_size_and_trains_alone(project, tmp_path_factory):
    paths = [project.add(f"{number:02}", size=(96, 128), frames=30, **ONE_CAMERA) for number in range(20)]
    project.build(link=True)
    whole, tenth = (tmp_path_factory.mktemp(name) for name in ("whole", "tenth"))
    copy(project, whole)
    done = robomind("copy", "--to", tenth, "--fraction", 0.1, "--warehouse", project.warehouse, "--json")
    assert json.loads(done.stdout)["episodes"] == 2
    assert size(tenth) / size(whole) == pytest.approx(0.1, abs=0.015)
    chosen = [paths[index] for index in rm.open(tenth).episodes()["episode_index"].to_pylist()]
    actions = np.concatenate(list(map(oracle.action, chosen)))
    picture = oracle.colour(chosen[1], "camera_front", 29)
    chosen[0].write_bytes(chosen[0].read_bytes()[:1000])
    with pytest.raises(rm.RobomindError, match="has changed since it was stored"):
        copy(project, project.root / "damaged", fraction=0.1)
    shutil.rmtree(project.root)

    assert_verifies(tenth)
    torch = pytest.importorskip("torch")
    batches = list(rm.open(tenth).windows().loader(16))
    assert np.array_equal(torch.cat([batch["action"] for batch in batches]), actions)
    assert np.array_equal(batches[-1][FRONT][-1], picture)


@pytest.mark.parametrize("pictures", ["video", "raw"])
def test_linked_video_and_raw_pixels_are_copied(tmp_path, pictures):
    project = Project(tmp_path, dataset="cups")
    if pictures == "video":
        inputs.lerobot(project.data / "cups", [inputs.episode(0), inputs.episode(1)])
    else:
        for number in range(2):
            inputs.aloha(project.data / "cups" / f"episode_{number}.hdf5", number)
    project.build(link=True)
    expected = {key: np.asarray(values) for key, values in project.open().episode(1).items()}
    assert any(values.ndim == 4 and values.any() for values in expected.values())
    copy(project, tmp_path / "copy", where="episode_index = 1")
    shutil.rmtree(project.data)
    assert_verifies(tmp_path / "copy", "cups")
    np.testing.assert_equal({k: np.asarray(v) for k, v in rm.open(tmp_path / "copy").episode(1).items()}, expected)


def test_a_warehouse_of_version_0_1_is_copied(tmp_path):
    shutil.unpack_archive(CHECKOUT / "tests" / "warehouses" / "format-1.tar.xz", tmp_path / "old", filter="data")
    warehouse = next((tmp_path / "old").rglob("*.db")).parent
    for name in rm.datasets(warehouse):
        data = rm.open(warehouse, name)
        if data.episodes()["linked_path"].null_count == len(data.episodes()):
            command.copy_release(settings.load(warehouse=warehouse, workers=2), data.source, tmp_path / "copy")
            assert rm.open(tmp_path / "copy", name).episodes().equals(data.episodes())
    assert_verifies(tmp_path / "copy", rm.datasets(tmp_path / "copy")[0])


def test_samples_nest_and_take_their_share_of_each_split():
    numbers = np.arange(230)
    episodes = pa.table(
        {
            "episode_key": list(map(str, numbers)),
            "split": np.where(numbers < 30, "val", "train"),
            "default": numbers < 130,
            "excluded": pa.array(["rule"] * 230, mask=numbers < 180),
        }
    )
    tenth, half = (choose_part(episodes, None, fraction) for fraction in (0.1, 0.5))
    assert [part.sum() for part in np.split(tenth, [30, 130, 180])] == [3, 10, 5, 0]
    assert half[tenth].all()
    assert choose_part(episodes, None, 1e-6).sum() == 2
    for where, fraction, cause in ((None, 10, "such as 0.1"), (None, 0, "above 0"), ("split = 'x'", 1, "No episode")):
        with pytest.raises(rm.RobomindError, match=cause):
            choose_part(episodes, where, fraction)
