"""Any history of adding, changing, removing, pruning, building and collecting agrees with a simple model.

LIFECYCLE_STEPS=40 tells a longer story, with manifests merged as seldom as they really are.
"""

import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from robomind_assets.lake import paimon
from tests import faults, oracle
from tests.factories import Project

STEPS = int(os.environ.get("LIFECYCLE_STEPS", "9"))
NAMES = st.sampled_from("abcde")
EDITS = st.dictionaries(NAMES, st.sampled_from(["write", "remove", "write", "touch"]), min_size=1, max_size=3)
DROPS = st.lists(st.integers(0, 9), max_size=2)


class Lifecycle(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.project = Project(Path(self.folder.name))
        self.paths, self.on_disk, self.stored, self.indexes, self.releases = {}, {}, {}, {}, {}
        self.published = self.written = 0

    def teardown(self):
        self.folder.cleanup()

    @initialize()
    def start(self):
        self.write("0")  # It stays, so the data folder is never empty.

    def write(self, name):
        self.written += 1
        path = self.paths[name] = faults.add(self.project, name, seed=self.written, frames=4 + self.written % 2)
        self.on_disk[name] = faults.jpegs(path), oracle.action(path).tolist()

    # One rule, since Hypothesis switches rules off at random, and a history without builds shows nothing.
    @rule(edits=EDITS, build=st.sampled_from(["build", "prune", "build", None]), drop=st.none() | DROPS)
    def work(self, edits, build, drop):
        self.edit(edits)
        if build:
            self.build(prune=build == "prune")
        if drop is not None and self.releases:
            self.collect(drop)

    def edit(self, edits):
        for name, edit in edits.items():
            if edit == "write":
                self.write(name)
            elif name in self.on_disk and edit == "touch":
                self.paths[name].touch()
            elif self.on_disk.pop(name, None):
                self.paths[name].unlink()

    def build(self, prune):
        changed = [name for name, episode in self.on_disk.items() if self.stored.get(name) != episode]
        before, self.stored = self.stored, ({} if prune else self.stored) | self.on_disk
        for name in sorted(self.on_disk):
            self.indexes.setdefault(name, len(self.indexes))
        new = self.stored != before or f"v{self.published}" not in self.releases
        self.published += new
        self.releases[f"v{self.published}"] = self.stored

        results = self.project.build(prune=prune)
        assert (results["frames"].stored, results["release"].new) == (len(changed), new)
        self.check(f"v{self.published}", self.stored)

    def collect(self, drop):
        names = {list(self.releases)[each % len(self.releases)] for each in drop}
        faults.gc(self.project, *names)
        self.releases = {name: held for name, held in self.releases.items() if name not in names}
        faults.assert_no_orphans(self.project)
        for name, held in [*self.releases.items(), (None, self.stored)]:
            self.check(name, held)

    def check(self, release, held):
        assert faults.releases(self.project) == list(self.releases)
        names, frames = sorted(held, key=self.indexes.get), faults.read(self.project, "frames", release)
        assert frames["episode_index"].to_pylist() == [self.indexes[name] for name in names for _ in held[name][0]]
        assert frames[faults.PICTURE].to_pylist() == [each for name in names for each in held[name][0]]
        assert frames["action"].to_pylist() == [each for name in names for each in held[name][1]]
        if release:
            statistics = self.project.open(release).statistics()["action"]
            oracle.assert_statistics(statistics, [np.array(held[name][1]) for name in names])


@pytest.mark.slow
def test_the_warehouse_agrees_with_the_model(monkeypatch):
    # Manifests merge every few commits instead of every 16, so that a short history crosses many merges.
    monkeypatch.setattr(paimon.commits, "MOST_MANIFESTS", 4 if STEPS < 30 else paimon.commits.MOST_MANIFESTS)
    merged, read_all = [], paimon.commits._MergingManifests.read_all

    def counting(manager, snapshot):
        manifests = read_all(manager, snapshot)
        if len(manifests) < len(paimon.commits.ManifestListManager.read_all(manager, snapshot)):
            merged.append(manager.table.identifier.get_table_name())
        return manifests

    monkeypatch.setattr(paimon.commits._MergingManifests, "read_all", counting)
    run_state_machine_as_test(Lifecycle, settings=settings(max_examples=4, stateful_step_count=STEPS))
    assert {"frames", "frame_ledger"} <= set(merged)
