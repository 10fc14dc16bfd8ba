"""All that a new built-in column takes: a `Derivation`, its stage and its asset."""

from dataclasses import dataclass

import numpy as np
from pypaimon import CatalogFactory

import robomind_assets as rm
from robomind_assets.defs.assets.derived import derived_asset
from robomind_assets.lake import columns
from robomind_assets.model.layout import Signal
from robomind_assets.pipeline.derived.derivation import Derivation, Output
from robomind_assets.pipeline.derived.results import Result, stored_values
from robomind_assets.pipeline.derived.stage import derive

SECONDS_LEFT = Signal(name="seconds_left", dtype="float32", shape=(), derived="1")


@dataclass(frozen=True)
class SecondsLeft(Derivation):
    def version(self, episode):
        return f"1 at {episode.row.fps} Hz"

    def outputs(self, layout, vectors):
        return {columns.signal(SECONDS_LEFT, vectors): []}

    def compute(self, episode, workspace):
        values = np.arange(episode.frame_count)[::-1] / episode.row.fps
        return Output(stored_values(SECONDS_LEFT, values, episode.frame_count), Result(signal=SECONDS_LEFT).text)


def stage(build):
    return derive(build, [SecondsLeft("seconds_left", light=True)])


def test_a_derivation_backfills_the_frames(project):
    project.add("a", frames=6, depth=False)
    asset = derived_asset("seconds_left", "The time to the episode's end.", stage, before="release")
    rm.build(project.data, project.warehouse, assets=[asset], workers=2)
    table = CatalogFactory.create({"warehouse": str(project.warehouse)}).get_table(f"{project.dataset}.frames")
    read = table.new_read_builder().with_projection(["frame_index", "seconds_left"])
    rows = read.new_read().to_arrow(read.new_scan().plan().splits()).sort_by("frame_index")
    np.testing.assert_allclose(rows["seconds_left"], np.array([5, 4, 3, 2, 1, 0]) / 30, rtol=1e-6)
