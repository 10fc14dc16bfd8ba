"""Writing the report: what it holds, what it reuses, and where it may go."""

import base64
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import cv2
import dagster as dg
import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import robomind_assets as rm
from robomind_assets.lake.read.release import Release
from robomind_assets.model.errors import RobomindError
from robomind_assets.pipeline.dataset_report import write_report
from robomind_assets.reports.dataset import folder, overview, sampling
from tests import faults, lerobot_data, oracle
from tests.factories import AGILEX, CAMERAS, Project, robomind
from tests.s3_server import s3  # noqa: F401


def report(project, release=None, **options):
    return write_report(project.settings(), Release(str(project.warehouse), project.dataset, release), **options)


def listed(page):
    text = page.read_text(encoding="utf-8")
    return json.loads(re.search(r'type="application/json">(.*?)</script>', text)[1])["episodes"]


class Recording:
    """An episode's files, read as the page reads them."""

    def __init__(self, page, index):
        self.folder = page.parent / "episodes" / next(row["recording"] for row in listed(page) if row["index"] == index)
        self.data = json.loads((self.folder / "data.js").read_text().removeprefix("deliver(").removesuffix(");\n"))
        self.stops, self.gaps = self.data["stops"], [camera["gaps"] for camera in self.data["cameras"]]

    def picture(self, camera, frame):
        number, row = divmod(self.stops.index(frame), self.data["rowsPerSheet"])
        view, sheet = self.data["cameras"][camera], cv2.imread(str(self.folder / f"{number}.jpg"))[..., ::-1]
        top, left = row * self.data["rowHeight"] + self.data["margin"], view["left"] + self.data["margin"]
        return sheet[top : top + view["height"], left : left + view["width"]]

    def readings(self, key):
        packed = self.data["features"][key]["readings"]
        return np.frombuffer(base64.b64decode(packed), "<f4").reshape(len(self.stops), -1)


def assert_alike(shown, expected):
    """Channels-last RGB, allowing for another size and another round of JPEG."""
    resized = cv2.resize(shown, expected.shape[1::-1], interpolation=cv2.INTER_AREA)
    assert np.abs(resized.astype(int) - expected).mean() < 10


def assert_shows(recording, path):
    for frame in recording.stops:
        for place, camera in enumerate(CAMERAS):
            assert_alike(recording.picture(place, frame), oracle.colour(path, camera, frame).transpose(1, 2, 0))
    np.testing.assert_array_equal(recording.readings("action"), oracle.action(path)[recording.stops])
    np.testing.assert_array_equal(recording.readings("observation.state"), oracle.state(path)[recording.stops])


def test_episodes_are_drawn_once_and_at_full_rate_on_request(project):
    long, short = project.add("a", frames=400, depth=False), project.add("b")
    project.build()
    first = report(project)
    assert (first.recorded, first.page) == (2, project.warehouse / "reports" / AGILEX / "index.html")
    assert len(Recording(first.page, 0).stops) == 150
    assert_shows(Recording(first.page, 0), long)

    added = project.add("c")
    project.configure(f'curation = {{ exclude = ["{project.key(short)}"], trim = {{ "*" = [2, 9] }} }}')
    project.build()
    assert report(project).recorded == 1
    assert_shows(Recording(first.page, 2), added)

    asked = report(project, full_rate=[project.key(long), 2])
    assert (asked.full_rate, asked.url) == ([0, 2], f"{first.page.as_uri()}#episode=0")
    whole = Recording(first.page, 0)
    assert (whole.stops, (whole.folder / "1.jpg").exists()) == (list(range(400)), True)
    assert_shows(whole, long)

    project.add("b", seed=7)
    project.build()
    again = report(project)
    assert (again.recorded, again.full_rate) == (1, [0, 2])
    assert_shows(Recording(first.page, 1), short)
    assert [len(list((first.page.parent / part).iterdir())) for part in ("episodes", "notes")] == [3, 1]
    with pytest.raises(RobomindError, match="v1 has no episode '2'"):
        report(project, "v1", full_rate=["2"])


def test_a_report_gives_the_lag_of_its_own_release(project):
    project.add("a", frames=60, depth=False)
    for fps in (10, 20):
        project.configure(f"fps = {fps}")
        project.build()
    faults.gc(project)
    for release, lag in (("v1", "0.10"), ("v2", "0.05")):
        assert f"follows the action by {lag} s" in report(project, release).page.read_text(encoding="utf-8")


def test_pictures_that_cannot_be_shown_are_marked_and_unreachable_ones_tried_again(project):
    broken, moved = project.add("a"), project.add("b")
    with h5py.File(broken, "r+") as file:
        stream = file[f"observations/rgb_images/{CAMERAS[1]}"]
        stream[5] = np.concatenate([stream[5][:-150], stream[5][-2:]])
    project.build(link=True)
    aside = moved.rename(project.root / "aside")
    first = report(project)
    assert first.unreachable == 1
    assert Recording(first.page, 0).gaps == [{}, {"5": "undecodable"}]
    assert_alike(Recording(first.page, 0).picture(1, 6), oracle.colour(broken, CAMERAS[1], 6).transpose(1, 2, 0))
    assert Recording(first.page, 1).gaps == [{str(frame): "unreachable" for frame in range(12)}] * 2
    aside.rename(moved)
    second = report(project)
    assert (second.recorded, second.unreachable) == (1, 0)
    assert_shows(Recording(second.page, 1), moved)


def test_a_lost_blob_file_does_not_fail_the_page(project):
    project.add("a", depth=False)
    project.build()
    for path in project.files("*.blob"):
        path.unlink()
    reported = report(project)
    assert reported.unreachable == 1
    assert "robomind verify" in Recording(reported.page, 0).data["cameras"][0]["reason"]


def test_only_our_own_folder_is_written_and_writers_take_turns(project, tmp_path):
    project.add("a")
    project.build()
    theirs = tmp_path / "theirs"
    (theirs / "episodes").mkdir(parents=True)
    (theirs / "index.html").write_text("mine")
    for out, cause in ((theirs, "no report"), (theirs / "index.html", "cannot be written"), ("s3://b/r", "machine")):
        with pytest.raises(RobomindError, match=cause):
            report(project, out=out)
    assert sorted(path.name for path in theirs.rglob("*")) == ["episodes", "index.html"]
    assert (theirs / "index.html").read_text() == "mine"
    with ThreadPoolExecutor() as threads:
        assert sorted(threads.map(lambda _: report(project, out=tmp_path / "new").recorded, range(2))) == [0, 1]


def test_the_command_only_reads_and_needs_no_lock(project, tmp_path):
    project.add("a")
    project.build()
    before, out = project.files(), tmp_path / "a #1 report"
    browser = tmp_path / "browser"
    browser.write_text(f'#!/bin/sh\nprintf %s "$1" > {tmp_path}/opened\n')
    browser.chmod(0o755)
    options = ["--warehouse", project.warehouse, "--out", out, "--episode", 0, "--workers", 1, "--open", "--json"]
    with project.run():
        result = json.loads(robomind("report", *options, env={"BROWSER": str(browser)}).stdout)
    assert (result["page"], result["release"], result["full_rate"]) == (str(out / "index.html"), "v1", [0])
    assert (tmp_path / "opened").read_text() == f"{(out / 'index.html').as_uri()}#episode=0"
    assert project.files() == before


def test_the_report_of_a_read_only_warehouse_goes_to_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Permissions do not bind root, but nobody can write to what is not there.
    locked = tmp_path / "locked"
    if os.getuid():
        locked.mkdir(0o555)
    assert folder.default_folder(str(locked), "arm") == tmp_path / "robomind-reports" / "arm"


@pytest.mark.slow
def test_a_warehouse_on_s3(project, s3, monkeypatch):  # noqa: F811
    path = project.add("a")
    project.warehouse = f"{s3}/warehouse"
    project.build()
    monkeypatch.chdir(project.root)
    page = report(project).page
    assert page == project.root / "robomind-reports" / AGILEX / "index.html"
    assert_shows(Recording(page, 0), path)


def test_video(tmp_path):
    import av

    root = lerobot_data.bottle_v21(tmp_path / "data" / "bottle")
    project = Project(tmp_path, dataset="bottle")
    project.build(link=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampling, "FINE", sampling.MINIMAL)
        recording = Recording(report(project).page, 0)
    with av.open(next(root.rglob(f"{recording.data['cameras'][0]['key']}/episode_000000.mp4"))) as video:
        for number, frame in enumerate(video.decode(video=0)):
            if number in recording.stops:
                assert_alike(recording.picture(0, number), frame.to_ndarray(format="rgb24"))
    assert recording.stops[-1] == number


def test_the_asset_points_at_the_page(project):
    project.add("a")
    project.build()
    defs = rm.definitions(warehouse=project.warehouse, config=project.config, workers=2)
    result = dg.materialize(defs.assets, resources=defs.resources, selection="dataset_report", partition_key=AGILEX)
    metadata = result.asset_materializations_for_node("dataset_report")[0].metadata
    page = project.warehouse / "reports" / AGILEX / "index.html"
    assert (metadata["page"].value, metadata["link"].value, len(listed(page))) == (
        str(page),
        f"/reports/{AGILEX}/index.html",
        1,
    )


@pytest.mark.parametrize("most", [10**6, 14 * 300])
def test_action_histograms_cover_what_training_sees(project, monkeypatch, most):
    train = [
        project.add(name, frames=frames, cameras=CAMERAS[:1], depth=False) for name, frames in (("a", 500), ("b", 30))
    ]
    val = project.add("c", split="val", frames=20)
    project.add("failed", outcome="failed_episodes")
    project.add("unwanted")
    project.configure('curation = { exclude = ["*unwanted*"], trim = { "*/a/*" = [40, 450] } }')
    project.build()
    monkeypatch.setattr(overview, "MAX_VALUES_COUNTED", most)
    histograms, sampled = overview.actions(Release(str(project.warehouse), AGILEX))
    kept = np.concatenate([oracle.action(train[0])[40:450], oracle.action(train[1])])
    assert (len(histograms), sampled) == (14, most < 14 * len(kept))
    for component, each in enumerate(histograms):
        for split, values in (("train", kept), ("val", oracle.action(val))):
            expected = np.histogram(values[:, component].astype(float), 32, (each.low, each.high))[0]
            if sampled and split == "train":
                assert np.abs(np.cumsum(each.counts[split]) / 300 - np.cumsum(expected) / len(values)).max() < 0.12
            else:
                assert each.counts[split] == expected.tolist()


@given(st.integers(1, 5000), st.lists(st.tuples(st.floats(0, 1), st.floats(0, 1), st.floats(0, 1)), max_size=50))
def test_the_scrubber_stops_where_findings_lie_and_not_much_more(count, parts):
    spans = [(*sorted(int(end * (count - 1)) for end in ends), severity) for *ends, severity in parts]
    findings = [{"start_frame": start, "end_frame": end, "severity": severity} for start, end, severity in spans]
    stops = sampling.stops(count, findings, sampling.MINIMAL)
    worst = sorted(spans, key=lambda each: -each[2])
    assert {0, count - 1} | {each[0] for each in worst[:32]} | {each[1] for each in worst[:4]} <= set(stops)
    assert stops == sorted(set(stops) & set(range(count)))
    assert len(stops) <= 50


@given(st.integers(1, 3000), st.floats(0, 1))
def test_an_outline_keeps_a_spike_in_its_place(count, place):
    values, frame = np.zeros((count, 2), np.float32), int(place * (count - 1))
    values[frame] = 9, -9
    outline = sampling.outline(values, 128)
    assert len(outline) == min(count, 128)
    assert (outline.max(), outline.min()) == (9, -9)
    assert abs(outline[:, 0].argmax() / len(outline) - frame / count) <= 3 / 128


def test_the_worst_come_first_and_the_excluded_last(project):
    project.add("a")
    project.build()
    (row,) = Release(str(project.warehouse), AGILEX).rows()
    cases = [([], None), ([0.0], None), ([0.5], None), ([0.5, 0.4], None), ([0.7], None), ([1.0], "a rule")]
    episodes = [
        replace(row, episode_index=index, findings=[{"severity": each} for each in severities], excluded=excluded)
        for index, (severities, excluded) in enumerate(cases)
    ]
    assert [each.episode_index for each in sampling.worst_first(episodes)] == [4, 3, 2, 1, 0, 5]
