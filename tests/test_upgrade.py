"""`warehouses/format-1-settings.tar.xz` was built elsewhere by 0.1.1, with the settings in its as-built.toml."""

import tarfile
from pathlib import Path

import robomind_assets as rm
from tests.recordings import FRANKA, episode, franka


def test_the_first_build_needs_no_settings_file(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parent / "warehouses" / "format-1-settings.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)

    def facts(dataset, release):
        source = rm.open("warehouse", dataset, release).source
        rows = [
            (vars(row) | {"layout": row.streams.but(fps_assumed=False, arms=(), camera_slots=())})
            for row in source.rows()
        ]
        return source.record.rules, [
            {k: v for k, v in row.items() if k not in ("findings", "linked_path")} for row in rows
        ]

    Path("data/h5_franka_1rgb/pour").rename("data/h5_franka_1rgb/pour_water")
    built = rm.build("data", "warehouse", workers=1)
    assert [(each.dataset, each.stored) for each in built] == [("cubes", 0), ("cups", 0), (FRANKA, 0), ("rover", 0)]
    for each in built:
        rules, rows = facts(each.dataset, "v1")
        renamed = [row | {"task": row["task"].replace("pour", "pour_water")} for row in rows]
        assert facts(each.dataset, each.release) == (rules, renamed)

    episode(franka("stir", "e9"), 9), episode("data/cups/episode_8.hdf5", 9)
    assert [each.link for each in rm.build("data", "warehouse", ["cups", FRANKA], workers=1)] == [True, False]
    old, new = (rm.open("warehouse", FRANKA).source.rows()[position] for position in (0, -1))
    assert (new.layout, new.renditions) == (old.layout, ["8x8"])
    assert set(rm.open("warehouse", "cups").episodes()["fps"].to_pylist()) == {25}
