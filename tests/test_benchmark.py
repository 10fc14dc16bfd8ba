"""Both back ends deliver the same bits, and `compare` refuses any difference."""

import base64
import json
import os
import shutil
import sys
from contextlib import nullcontext
from dataclasses import replace
from itertools import cycle, islice
from types import SimpleNamespace
from xml.etree import ElementTree

import cv2
import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

pytest.importorskip("lerobot")

import dagster as dg

import robomind_assets as rm
from robomind_assets import cli
from robomind_assets.benchmark import environment, hdf5, isolated_runner, page, report
from robomind_assets.benchmark.act import Trainer
from robomind_assets.benchmark.compare import GATES, METRICS, compare
from robomind_assets.benchmark.experiment import BACKENDS, Result
from robomind_assets.benchmark.measure import fingerprint, measure, open_split
from robomind_assets.benchmark.prepare import prepare
from robomind_assets.defs.resources import Robomind
from robomind_assets.lake.read.release import Release
from robomind_assets.model.records import RawFile
from robomind_assets.settings.benchmark import Benchmark
from tests import oracle
from tests.factories import FRONT, Project, is_red

pytestmark = pytest.mark.filterwarnings(
    "ignore:This process .* is multi-threaded:DeprecationWarning", "ignore:This DataLoader will create:UserWarning"
)

TINY = Benchmark(horizon=4, batch_size=2, batches=8, steps=2, model_width=16, workers=1)
TRIM = (3, 10)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("benchmark"))
    for name, split in (("a", "train"), ("b", "train"), ("trimmed", "train"), ("d", "val")):
        project.add(name, split=split, cameras=["camera_front"], depth=False)
    project.add("failed", outcome="failed_episodes", cameras=["camera_front"], depth=False)
    project.configure(f'curation.trim."*/trimmed/*" = {list(TRIM)}\nbenchmark.model_width = 16')
    project.build()
    return project


def prepared(project, config=TINY):
    return prepare(str(project.warehouse), project.dataset, None, config)


@pytest.fixture(scope="module")
def experiment(built):
    return prepared(built)


@pytest.fixture(scope="module")
def pair(experiment):
    return [measure(experiment, backend) for backend in BACKENDS]


def delivered(experiment, backend):
    return fingerprint(open_split(experiment, backend, "train").loader(experiment.config.batch_size))


def rounds(pair, backends="HPPHHP", rates=(100, 120, 260, 200, 50, 55)):
    """Copies of the real results, one after another, with these fetch rates."""
    results = []
    for number, (letter, rate) in enumerate(zip(backends, rates, strict=False)):
        result = pair["HP".index(letter)]
        measurements = result.measurements.but(fetch_per_cpu_second=rate, step_seconds=1 / rate)
        results.append(result.but(started=number, ended=number + 0.5, measurements=measurements))
    return results


def command(*arguments):
    return CliRunner().invoke(cli.app, ["benchmark", *map(str, arguments)], catch_exceptions=False).stdout


def test_tensors_and_losses_are_bit_identical(pair, tmp_path):
    files, tables = pair
    assert len(files.tensors) == 18
    assert set(next(iter(files.tensors.values()))) == {FRONT, "observation.state", "action", "action_is_pad"}
    assert files.tensors == tables.tensors
    assert files.losses == tables.losses
    assert files.validation_loss == tables.validation_loss > 0
    assert all(value > 0 for each in pair for _, value in each.measurements)
    tables.save(tmp_path / "result.json")
    assert compare([files, Result.load(tmp_path / "result.json")]).differences == {}


@settings(max_examples=10)
@given(seed=st.integers(0, 99), horizon=st.integers(1, 9), batch_size=st.integers(1, 6))
def test_both_back_ends_match_the_files_and_keep_to_the_trims(built, seed, horizon, batch_size):
    experiment = prepared(built, Benchmark(seed=seed, horizon=horizon, batch_size=batch_size, batches=2))
    episodes, normalizer = experiment.sources.episodes, experiment.normalizer
    for backend in BACKENDS:
        batch = open_split(experiment, backend, "train").batch(range(2 * batch_size))
        for sample, (_, index, frame) in enumerate(experiment.windows["train"]):
            path = episodes[index].path
            assert "success_episodes/train" in path
            assert "trimmed" not in path or TRIM[0] <= frame <= TRIM[1] - horizon
            with h5py.File(path, locking=False) as file:
                exact = np.column_stack([file[name][frame : frame + horizon] for name in oracle.AGILEX_ACTION])
                pixels = cv2.imdecode(file["observations/rgb_images/camera_front"][frame], cv2.IMREAD_COLOR)
            assert (exact.astype(np.float32) != exact).any()
            assert np.array_equal(batch["action"][sample], normalizer.normalize("action", exact.astype(np.float32)))
            assert np.array_equal(batch[FRONT][sample], pixels.transpose(2, 0, 1))


def test_both_back_ends_hold_a_next_state_action_at_a_trim(project):
    project.add("a", cameras=["camera_front"], depth=False)
    project.configure('action = "next_state"\ncuration.trim."*" = [0, 4]')
    project.build()
    experiment = prepared(project, Benchmark(horizon=4, batch_size=1, batches=1))
    first, second = (open_split(experiment, backend, "train").batch([0])["action"][0] for backend in BACKENDS)
    assert first.tolist() == second.tolist()
    assert first[3].tolist() == first[2].tolist() != first[1].tolist()


def test_the_sequence_is_shuffled_across_episodes_by_its_seed(built, experiment):
    windows = experiment.windows["train"]
    assert len(set(windows)) == len(windows) == 16
    assert len({each.episode_index for each in windows}) == 3
    assert windows != sorted(windows)
    assert prepared(built) == experiment
    assert prepared(built, TINY.overridden(["seed=1"])).windows["train"] != windows


def test_few_handles_give_the_same_tensors(experiment, pair, monkeypatch):
    monkeypatch.setattr(hdf5, "MAX_OPEN_FILES", 1)
    assert delivered(experiment, "hdf5")[1].items() <= pair[1].tensors.items()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "dataset"),
    [
        ("embodiments", "h5_franka_3rgb"),
        ("embodiments", "h5_sim_franka_3rgb"),
        ("others", "aloha_jpeg"),
        ("others", "aloha_raw"),
    ],
)
def test_other_robots_have_parity(corpus, tmp_path, kind, dataset):
    project = Project(tmp_path, corpus(kind), dataset)
    project.build(link=kind == "embodiments")
    experiment = prepared(project, Benchmark(horizon=3, batch_size=4, batches=10))
    assert delivered(experiment, "hdf5") == delivered(experiment, "paimon")
    batch = open_split(experiment, "hdf5", "train").batch(range(8))
    assert all(is_red(picture) for key in experiment.sources.cameras for picture in batch[key])


@pytest.mark.slow
def test_the_loss_falls_in_a_longer_run(experiment):
    batches, trainer = list(open_split(experiment, "paimon", "train").loader(8)), Trainer(experiment)
    before = trainer.validate(batches)
    losses = [trainer.step(batch) for batch in islice(cycle(batches), 24)]
    assert max(losses[-4:]) < min(losses[:4])
    assert trainer.validate(batches) < before


def change_a_pixel(file, frame, by):
    """A PNG holds the decoded pixels exactly, so that no other changes."""
    pictures = file["observations/rgb_images/camera_front"]
    pixels = cv2.imdecode(pictures[frame], cv2.IMREAD_COLOR)
    pixels[20, 30, 1] ^= by
    pictures[frame] = cv2.imencode(".png", pixels)[1].ravel()


def change_an_action(file, frame, by):
    file["master/joint_position_left"][frame, 2] += by * 1e-6


@pytest.mark.parametrize("by", [0, 1])
@pytest.mark.parametrize(("change", "key"), [(change_a_pixel, FRONT), (change_an_action, "action")])
def test_one_changed_value_in_a_file_is_refused(experiment, pair, tmp_path, change, key, by):
    (_, index, frame), episodes = experiment.windows["train"][0], experiment.sources.episodes
    with h5py.File(copy := shutil.copy(episodes[index].path, tmp_path), "r+") as file:
        change(file, frame, by)
    sources = experiment.sources.but(episodes=episodes | {index: episodes[index].but(path=copy)})
    _, tensors = delivered(experiment.but(sources=sources), "hdf5")
    differences = compare(rounds([pair[0].but(tensors=pair[0].tensors | tensors), pair[1]])).differences
    assert list(differences) == ["tensors"] * by
    assert not by or f"episode {index}, frame {frame} / {key} is" in differences["tensors"]


def nudged(normalizer):
    first, *rest = normalizer.scale["action"]
    return replace(normalizer, scale=normalizer.scale | {"action": [float(np.nextafter(first, 9)), *rest]})


def swapped(windows):
    return windows | {"train": [windows["train"][1], windows["train"][0], *windows["train"][2:]]}


@pytest.mark.parametrize(
    ("gate", "named", "field", "change"),
    [
        ("experiment", "seed is 7", "experiment", lambda old: old.but(config=old.config.overridden(["seed=7"]))),
        ("experiment", "release is v2", "experiment", lambda old: old.but(release="v2")),
        ("source", "trajectory.hdf5 is 1:2", "fingerprints", lambda old: old | {min(old): "1:2"}),
        ("snapshot", "frames is 99", "snapshots", lambda old: old | {"frames": 99}),
        ("normalisation", "scale / action / 0", "normalizer", nudged),
        ("window sequence", "train / 0", "windows", swapped),
        ("environment", "torch is 1.0", "environment", lambda old: old | {"torch": "1.0"}),
        ("tensors", "is absent", "tensors", lambda old: dict(list(old.items())[1:])),
        ("losses", "step / 1", "losses", lambda old: [old[0], float(np.nextafter(old[1], 0))]),
        ("losses", "validation is 0.5", "validation_loss", lambda old: 0.5),
    ],
)
def test_each_difference_is_refused_by_name(pair, gate, named, field, change):
    *results, last = rounds(pair)
    comparison = compare([*results, last.but(**{field: change(getattr(last, field))})])
    assert (list(comparison.differences), comparison.ratios) == ([gate], [])
    assert named in comparison.refusal
    assert "run 6 (paimon)" in comparison.refusal


def test_runs_that_agree_with_each_other_must_also_follow_the_experiment(pair):
    assert list(compare([each.but(windows=swapped(each.windows)) for each in pair]).differences) == ["window sequence"]


def test_ratios_are_taken_round_by_round(pair):
    ratios = {each["metric"]: each for each in compare(rounds(pair)[::-1]).ratios}
    assert ratios.keys() == METRICS.keys()
    for name in ("fetch_per_cpu_second", "step_seconds"):
        assert [ratios[name][key] for key in ("lowest", "median", "highest")] == pytest.approx([1.1, 1.2, 1.3])


def test_ratios_need_three_alternating_rounds_one_run_at_a_time(pair):
    overlapping = [each.but(ended=9) for each in rounds(pair)]
    for results in (rounds(pair, "HPHP"), rounds(pair, "HHHPPP"), rounds(pair, "HP") * 3, overlapping):
        assert vars(compare(results)) == {"differences": {}, "ratios": []}
    with pytest.raises(rm.RobomindError, match="no paimon result"):
        compare(rounds(pair, "HH"))


def test_prepare_refuses_files_that_are_not_the_release(project):
    path = project.add("a")
    project.build()
    assert "val" not in prepared(project).windows
    status = path.stat()
    with h5py.File(path, "r+") as file:
        file["master/joint_position_left"][5, 0] += 1e-3
    with pytest.raises(rm.RobomindError, match=r"trajectory\.hdf5 has changed"):
        prepared(project)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(rm.RobomindError, match=r"mean of action .* is not that of its HDF5 files"):
        prepared(project)


def test_a_dataset_without_hdf5_files_says_so(built, monkeypatch):
    table = Release.table

    def as_lerobot(release, record):
        rows = table(release, record)
        return rows.set_column(1, "format", [["lerobot"] * len(rows)]) if record is RawFile else rows

    monkeypatch.setattr(Release, "table", as_lerobot)
    with pytest.raises(rm.RobomindError, match="has no HDF5 source"):
        prepared(built)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("horizon=13", "has 12 frames.*--set horizon=6"),
        ("horizon=12", "2 train windows, too few"),
        ("step=3", "did you mean 'steps'"),
        ("rounds=2", "greater than or equal to 3"),
        ("steps", "write KEY=VALUE"),
    ],
)
def test_bad_settings_are_refused(built, tmp_path, setting, message):
    with pytest.raises(rm.RobomindError, match=message):
        command("prepare", "--warehouse", built.warehouse, "--folder", tmp_path, "--set", setting)


def test_prepare_run_and_compare(built, experiment, pair, tmp_path, monkeypatch):
    results = iter(rounds(pair))
    replay = SimpleNamespace(
        run=lambda *asked: next(each for each in results if (each.experiment, each.backend) == asked)
    )
    monkeypatch.setattr(isolated_runner, "open_runner", lambda: nullcontext(replay))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(rm.RobomindError, match="prepare` first"):
        command("run", "hdf5")
    tiny = [f"--set={key}={value}" for key, value in TINY.model_dump(exclude_defaults=True).items()]
    command("prepare", "--warehouse", built.warehouse, *tiny)
    command("run", "hdf5"), command("run", "paimon")
    assert "need at least 3 rounds" in command("compare")
    for backend in ("paimon", "hdf5", "hdf5", "paimon"):
        command("run", backend)
    assert "1.20x    1.10 to 1.30" in command("compare", "--html", "page.html")
    assert "1.20\u00d7" in (tmp_path / "page.html").read_text()
    with pytest.raises(rm.RobomindError, match="earlier experiment's results"):
        command("prepare", "--warehouse", built.warehouse)
    with pytest.raises(rm.RobomindError, match=r"experiment\.json is no benchmark result"):
        command("compare", "robomind-benchmark/experiment.json")
    pair[1].but(losses=[0, 0]).save(tmp_path / "robomind-benchmark" / "result-odd.json")
    with pytest.raises(rm.RobomindError, match="losses: step / 0"):
        command("compare")


@pytest.mark.slow
def test_the_report_runs_real_rounds_and_appends_a_row(built, pair):
    before = built.db.rows(report.BenchmarkRow)
    tiny = [f"--set={key}={getattr(TINY, key)}" for key in ("horizon", "batch_size", "batches", "steps", "workers")]
    printed = json.loads(command("report", "--warehouse", built.warehouse, "--config", built.config, "--json", *tiny))
    *earlier, row = built.db.rows(report.BenchmarkRow)
    assert earlier == before
    assert (row.parity, row.release, row.losses) == (True, "v1", pair[0].losses)
    assert [(len(each["hdf5"]), len(each["paimon"])) for each in row.ratios] == [(3, 3)] * len(METRICS)
    assert printed["page"] == f"{built.warehouse}/reports/{built.dataset}.benchmark.html"
    assert not built.build()["release"].new


def materialize(project):
    resources = {"robomind": Robomind(warehouse=str(project.warehouse)), "io_manager": dg.mem_io_manager}
    return dg.materialize(
        rm.definitions().assets, resources=resources, partition_key=project.dataset, selection="benchmark_report"
    )


@pytest.mark.parametrize("agree", [True, False])
def test_the_asset_checks_parity_and_charts_only_with_it(built, pair, monkeypatch, agree):
    results = rounds([pair[0], pair[1] if agree else pair[1].but(losses=[1, 2])])
    monkeypatch.setattr(
        "robomind_assets.defs.assets.benchmark_report.benchmark_release",
        lambda run, config: report.record(run, results),
    )
    done = materialize(built)
    (check,), (materialization,) = (
        done.get_asset_check_evaluations(),
        done.asset_materializations_for_node("benchmark_report"),
    )
    assert (
        check.passed == built.db.rows(report.BenchmarkRow)[-1].parity == ("chart" in materialization.metadata) == agree
    )
    if agree:
        chart = ElementTree.fromstring(
            base64.b64decode(materialization.metadata["chart"].value.rpartition(",")[2][:-1])
        )
        assert "1.20\u00d7" in chart.itertext()


def test_the_asset_is_in_no_build_and_names_its_extra(built, monkeypatch):
    assert (
        dg.AssetKey("benchmark_report")
        not in rm.definitions().resolve_job_def("build_release").asset_layer.selected_asset_keys
    )
    monkeypatch.setitem(sys.modules, "lerobot", None)
    with pytest.raises(dg.Failure, match=r"pip install '\.\[lerobot\]'"):
        materialize(built)


def test_the_page_stands_alone_and_keeps_text_as_text(pair):
    *results, last = rounds(pair)
    results.append(last.but(environment=last.environment | {"cpu": "<script>alert(1)</script>"}))
    html = page.html(results, compare(results))
    assert "&lt;script&gt;" in html
    assert not any(each in html for each in ("<script", "src=", "href=", "url(", "advantage"))
    assert html.count("same</td>") == len(GATES) - 1
    assert all(each in html for each in page.NOT_MEASURED)


def test_the_revision_is_unknown_outside_a_checkout(tmp_path):
    assert environment.revision(tmp_path) == "UNKNOWN"
