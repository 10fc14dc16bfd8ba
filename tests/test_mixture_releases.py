"""`[mixtures.NAME]`: publishing, opening and pinning."""

import json
import shutil

import dagster as dg
import numpy as np
import pytest

import robomind_assets as rm
from robomind_assets import settings
from robomind_assets.dataset.spaces import reader
from robomind_assets.defs.in_process import materialize
from tests import faults
from tests.factories import robomind
from tests.robots import ALOHA, MIXTURE_OPTIONS, SETTINGS, UR, Robots, grey_error, read

MIXTURE = f"""
[mixtures.pretrain]
datasets = {{ {UR} = 3, {ALOHA} = 1 }}
{MIXTURE_OPTIONS}"""


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    project = Robots(tmp_path_factory.mktemp("mixture"), frames=8)
    project.config.write_text(SETTINGS + MIXTURE)
    project.built = rm.build(project.data, project.warehouse, ["pretrain"], config=project.config, workers=2)
    return project


@pytest.fixture
def copy(published, tmp_path):
    project = Robots.__new__(Robots)
    vars(project).update(vars(published), warehouse=tmp_path / "warehouse", config=tmp_path / "robomind.toml")
    shutil.copytree(published.warehouse, project.warehouse)
    shutil.copy(published.config, project.config)
    return project


def publish(project, name="pretrain"):
    return materialize(project.settings(), name, ["mixture"]).results["mixture"]


def test_a_build_makes_the_members_with_their_renditions_and_then_the_mixture(published):
    assert [(built.dataset, built.release) for built in published.built] == [
        (UR, "v1"),
        (ALOHA, "v1"),
        ("pretrain", "v1"),
    ]
    assert published["pretrain"].members == published.built[-1].members == {UR: "v1", ALOHA: "v1"}
    assert published[UR].episodes()["renditions"].to_pylist() == [["32x32-pad"]] * 4
    assert not publish(published).new


def test_the_summary_and_status_need_no_torch(published):
    rows = published["pretrain"].summary().to_pylist()
    assert [(row["dataset"], row["share"], row["episodes"]) for row in rows] == [
        (UR, 0.75, 3),
        (ALOHA, 0.25, len(published.files_of(ALOHA))),
    ]
    assert [len(row["action_slots"]) for row in rows] == [7, 14]
    assert rows[0]["samples"] == sum(len(read(path, "puppet/joint_position")) - 3 for path in published.files_of(UR))
    shown = robomind("status", "pretrain", cwd=published.root).stdout.splitlines()
    assert shown[0] == "pretrain: a mixture, at v1"
    assert shown[1].startswith(f"   75%  {UR} v1: {rows[0]['samples']} samples of 3 train episodes")


def test_it_opens_as_the_same_mix_without_measuring_again(published, monkeypatch, tmp_path):
    pytest.importorskip("torch")
    options = {"fps": 30, "actions": "relative", "normalize": "quantile", "image_size": (32, 32), "fit": "pad"}
    by_hand = rm.mix(
        [published[name].windows(offsets={"action": range(4)}, **options) for name in (UR, ALOHA)], [3, 1], width=32
    )
    monkeypatch.setenv("ROBOMIND_CACHE", str(tmp_path))
    monkeypatch.delattr(reader, "measure_chunks")
    opened = published["pretrain"]
    mixed = opened.windows()
    assert opened.action_spaces == mixed.action_spaces == by_hand.action_spaces == opened.windows("val").action_spaces
    assert [len(windows) for windows in mixed.datasets] == [member["samples"] for member in opened.record.members]
    expected, actual = (samples.batch(range(len(by_hand))) for samples in (by_hand, mixed))
    assert expected.keys() == actual.keys()
    assert all(np.array_equal(values, actual[key]) for key, values in expected.items())
    for sample, name, camera, file in ((0, UR, "camera_top", 0), (-1, ALOHA, "cam_high", -1)):
        picture, frame = actual["observation.images.base"][sample].numpy(), int(actual["frame_index"][sample])
        assert grey_error(picture, published.files_of(name)[file], camera, frame) < 4


def test_the_usual_mistakes_with_a_mixture_are_named(published):
    pytest.importorskip("torch")
    with pytest.raises(rm.RobomindError, match="offsets by column"):
        published["pretrain"].windows(offsets=range(4))
    with pytest.raises(rm.RobomindError, match="list of windows"):
        rm.mix([published[UR], published[ALOHA]])


def test_its_members_are_pinned_until_its_release_is_dropped(copy):
    copy.dataset = UR
    copy.config.write_text(SETTINGS + MIXTURE.replace("horizon = 4", "horizon = 3"))
    assert publish(copy).release.name == "v2"
    assert rm.open(copy.warehouse, "pretrain", "v1").settings.horizon == 4

    def gc(*arguments):
        return robomind("gc", *arguments, "--warehouse", copy.warehouse, check=False)

    with pytest.raises(rm.RobomindError, match="pinned by 'mixture pretrain v1', 'mixture pretrain v2'") as raised:
        faults.gc(copy, "v1")
    assert "`robomind gc pretrain --drop-release v1` and `robomind gc pretrain --drop-release v2`" in str(raised.value)
    assert gc(UR, "--pin", "v1", "--holder", "the paper").returncode == 0
    assert gc("pretrain", "--drop-release", "v1", "--drop-release", "v2").returncode == 0
    with pytest.raises(rm.RobomindError, match="no release of the mixture"):
        copy["pretrain"]
    with pytest.raises(rm.RobomindError, match=rf"by 'the paper'\. First run .* {UR} --unpin v1 --holder 'the paper'"):
        faults.gc(copy, "v1")
    assert gc(UR, "--unpin", "v1", "--holder", "the paper", "--drop-release", "v1").returncode == 0
    with pytest.raises(rm.RobomindError, match="no release"):
        copy[UR]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("fps = 30\n", "", r"at 30 Hz, and cups at 50 Hz. Set `fps` under \[mixtures.other\]"),
        ("horizon = 4", "width = 12", "Give a width of 16"),
        ("horizon = 4", 'space = "pose"\nhorizon = 4', "No end-effector pose"),
        ("horizon = 4", "horizon = 16", f"^{UR} has no sample for a chunk of 16.*has 14 steps. Lower.*`horizon`"),
        ("32x32", "64x64", f"{UR} v1 lacks the rendition 64x64-pad.*\n{ALOHA} v1 lacks"),
        (f"{ALOHA} = 1", "cup = 1", "Did you mean 'cups'"),
    ],
)
def test_what_cannot_be_mixed_is_refused_and_leaves_nothing(copy, old, new, message):
    table = MIXTURE.replace("pretrain", "other").replace(old, new)
    copy.config.write_text(SETTINGS + (table if "horizon" in table else table + "horizon = 4"))
    with pytest.raises(rm.RobomindError, match=message):
        publish(copy, "other")
    assert not (copy.warehouse / "other.db").exists()


def test_gc_repairs_a_torn_mixture_as_the_error_says(copy):
    copy.config.write_text((SETTINGS + MIXTURE).replace(f"{UR} = 3", f"{UR} = 2"))
    assert publish(copy).release.name == "v2"
    (copy.warehouse / "pretrain.db/mixture_releases/snapshot/snapshot-2").write_text('{"version": 3, "id')
    with pytest.raises(rm.RobomindError, match=r"mixture_releases/snapshot is torn.*robomind gc"):
        rm.open(copy.warehouse, "pretrain")
    assert "snapshot-2 was torn" in robomind("gc", cwd=copy.config.parent).stderr
    assert rm.open(copy.warehouse, "pretrain").releases() == ["v1"]
    assert publish(copy).new


def test_the_command_publishes_no_mixture_of_a_dataset_that_failed(copy):
    copy.config.write_text((SETTINGS + MIXTURE).replace("fps = 50", 'fps = 50\nrobot = "alhoa"'))
    done = robomind("build", "pretrain", "--json", "--data", copy.data, cwd=copy.config.parent, check=False)
    assert done.returncode == 1
    assert "since the build of cups failed" in json.loads(done.stdout)[-1]["error"]


def test_dagster_shows_the_mixture_with_a_partition_of_its_own(published):
    definitions = rm.definitions(data=published.data, warehouse=published.warehouse, config=published.config)
    dg.Definitions.validate_loadable(definitions)
    with (
        dg.instance_for_test() as instance,
        dg.build_sensor_context(instance, definitions=definitions, resources=definitions.resources) as context,
    ):
        added = definitions.resolve_sensor_def("register_datasets").evaluate_tick(context).dynamic_partitions_requests
    partitions = definitions.resolve_assets_def("mixture").partitions_def
    assert {request.partitions_def_name: request.partition_keys for request in added}[partitions.name] == ["pretrain"]


def test_weights_and_a_power_exclude_each_other(tmp_path):
    (tmp_path / "robomind.toml").write_text(MIXTURE + "power = 0.5")
    with pytest.raises(rm.RobomindError, match="`power` weighs a list"):
        settings.load(tmp_path / "robomind.toml")
