"""Rules change what a release selects, and nothing else."""

import json

import numpy as np
import pytest

import robomind_assets as rm
from robomind_assets import demo
from robomind_assets.lake.read import differences
from tests import oracle


def test_rules_make_a_release_of_exactly_the_selection_and_can_be_undone(project):
    a, b, c, d, e = (project.add(name, frames=20 if name == "e" else 12) for name in "abcde")
    project.build()
    frames, first = project.files("frames/bucket-0/*"), project.open()
    project.configure(f"""
        [datasets.{project.dataset}.curation]
        exclude = ["{project.key(a)}", "no/such/key"]
        exclude_where = "frame_count > 15"
        trim = {{ "{project.key(b)}" = [2, 9] }}
        instruction = {{ "*/c/*" = "say <this>" }}
        split = {{ "*/d/*" = "val" }}""")
    published = project.build()["release"]
    assert published.selection.unmatched_rules == ["exclude 'no/such/key'"]
    assert json.loads(published.release.rules)["exclude_where"] == ["frame_count > 15"]
    assert project.files("frames/bucket-0/*") == frames
    data = project.open()
    assert data.episodes()["default"].to_pylist() == [False, True, True, True, False]
    remaining = [oracle.action(b)[2:9], oracle.action(c)]
    oracle.assert_statistics(data.statistics()["action"], remaining)
    everything = [oracle.action(path) for path in (a, b, c, d, e)]
    oracle.assert_statistics(project.open("v1").statistics()["action"], everything)
    changes = differences.between(first.source, data.source)
    assert (changes.excluded, changes.trimmed, changes.relabelled) == tuple(
        [project.key(path) for path in paths] for paths in ((a, e), (b,), (c, d))
    )

    project.configure("")
    project.build()
    assert project.open().episodes().equals(first.episodes())
    oracle.assert_statistics(project.open().statistics()["action"], everything)

    pytest.importorskip("torch")
    windows = data.windows(offsets={"action": [-1, 0, 1]}, tail="pad")
    batch = windows.batch(range(len(windows)))
    assert np.array_equal(batch["action"][:, 1], np.concatenate(remaining))
    assert batch["action_is_pad"][[0, 6]].tolist() == [[True, False, False], [False, False, True]]
    assert batch["task"] == ["pick"] * 7 + ["say <this>"] * 12
    assert len(data.windows(include_excluded=True)) == 19 + 32


def test_findings_exclude_and_trim_only_when_asked(project):
    random = np.random.default_rng(0)
    waits, jumps = ({side: demo.motion(random, 90, 7) for side in ("left", "right")} for _ in range(2))
    for side in waits.values():
        side[:40] = side[40]
    jumps["left"][50:, 1] += 5
    paths = [project.add(name, frames=90, depth=False) for name in "abc"]
    for name, arms in (("d", waits), ("e", jumps)):
        signals = {f"{arm}/joint_position_{side}": arms[side] for arm in ("master", "puppet") for side in arms}
        paths.append(project.add(name, frames=90, depth=False, signals=signals))
    project.build()
    assert all(project.open().episodes()["default"].to_pylist())

    table = f"[datasets.{project.dataset}.curation]\n"
    project.configure(f'{table}trim_idle = true\nexclude_findings = ["jump"]')
    project.build()
    episodes = project.open().episodes()
    assert episodes["excluded"].to_pylist() == [None] * 4 + ["exclude_findings 'jump'"]
    start = episodes["start_frame"][3].as_py()
    assert 35 <= start <= 41
    kept = [*map(oracle.action, paths[:3]), oracle.action(paths[3])[start:]]
    oracle.assert_statistics(project.open().statistics()["action"], kept)

    project.configure(f'{table}exclude_findings = ["jumps"]')
    with pytest.raises(rm.RobomindError, match="did you mean 'jump'"):
        project.build()


def test_excluding_everything_leaves_a_release_without_statistics(project):
    project.add("a")
    project.build()
    project.configure('curation = { exclude = "*" }')
    project.build()
    assert project.open().statistics() == {}
    with pytest.raises(rm.RobomindError, match="no train episodes"):
        project.open().normalizer()
