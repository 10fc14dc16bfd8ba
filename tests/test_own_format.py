"""Formats that users write, among them the example in the docs."""

import re
import shutil

import numpy as np
import pytest

import robomind_assets as rm
from robomind_assets import formats, settings
from tests.factories import CHECKOUT, Project
from tests.inputs import codes, motion, picture
from tests.sources import shown_codes

ARCHIVES = """
from pathlib import Path
import numpy as np
import robomind_assets as rm

Path(__file__).with_name("imported").touch()

class Archives(rm.Format):
    version = "{version}"

    def episodes(self, path):
        for file in sorted(Path(path).glob("*.npz")):
            yield rm.Entry(file.stem, task="push", split="val" if file.stem == "b" else None, files=[file.name])

    def read(self, path, name):
        with np.load(f"{{path}}/{{name}}.npz") as data:
            joints, pixels = data["joints"] * {version}, data["pixels"]
        times = {{"q": np.arange(len(joints)) / 20, "top": np.arange(len(pixels)) / 10}}
        streams = {{"signals": {{"q": joints}}, "cameras": {{"top": pixels}}, "times": times}}
        return rm.Recording(**streams, state="q", action="next_state", success=name != "b")
"""


def test_the_example_in_the_docs_reads_a_replay_buffer_and_stores_only_what_is_added(tmp_path):
    zarr = pytest.importorskip("zarr")
    page = (CHECKOUT / "docs/extending.md").read_text(encoding="utf-8").partition("## A format of your own")[2]
    code, table = re.search(r"```python\n(.*?)```\s*```toml\n(.*?)```", page, re.DOTALL).groups()
    assert len(code.splitlines()) < 40
    project = Project(tmp_path, dataset="pusht")
    project.config.write_text(table)
    (tmp_path / "replay_buffer.py").write_text(code)

    def write(count):
        episodes = [codes(number, 5 + number) for number in range(count)]
        root = zarr.open_group(tmp_path / "pusht_cchi_v7_replay.zarr", mode="w", zarr_format=2)
        root["meta/episode_ends"] = np.cumsum(list(map(len, episodes)))
        root["data/img"] = np.float32([picture(code) for shown in episodes for code in shown])
        root["data/state"] = np.concatenate([motion(number, shown) for number, shown in enumerate(episodes)])
        root["data/action"] = root["data/state"][:, :2]
        return root

    write(2)
    assert project.build(data=None)["frames"].stored == 2
    root = write(3)
    assert project.build(data=None)["frames"].stored == 1
    episodes = [project.open().episode(number) for number in range(3)]
    assert np.array_equal(np.concatenate([episode["action"] for episode in episodes]), root["data/action"][:])
    assert np.array_equal(np.concatenate([each["observation.images.img"][:] for each in episodes]), root["data/img"][:])


def test_labels_clocks_errors_versions_and_whose_settings_may_run_code(tmp_path):
    project = Project(tmp_path, dataset="pushes")
    project.configure('path = "takes"\nformat = "archives:Archives"')
    (tmp_path / "archives.py").write_text(ARCHIVES.format(version=1))
    (tmp_path / "takes").mkdir()
    for number, name in enumerate("ab"):
        pixels = np.stack([picture(code) for code in codes(number, 4)])
        np.savez(tmp_path / "takes" / name, joints=motion(number, range(8)), pixels=pixels)
    np.savez(tmp_path / "takes/c", pixels=pixels)
    project.build(data=None)
    data = project.open()
    labels = data.episodes().select(["task", "split", "success", "fps"]).to_pydict()
    assert labels == {"task": ["push"] * 2, "split": ["train", "val"], "success": [True, False], "fps": [10, 10]}
    assert shown_codes(data.episode(1)["observation.images.top"][:]) == codes(1, 4)
    (rejected,) = data.rejected().to_pylist()
    assert (rejected["episode_key"], "archives.py" in rejected["reason"]) == ("takes/c", True)
    (tmp_path / "archives.py").write_text(ARCHIVES.format(version=2))
    assert project.build(data=None)["frames"].stored == 2
    assert project.open().episode(0)["observation.state"][:, -1].tolist() == [0, 4, 8, 12]

    download = shutil.copytree(tmp_path, tmp_path / "download", ignore=shutil.ignore_patterns("imported", "download"))
    with pytest.raises(rm.RobomindError, match="only from settings that you chose"):
        rm.build(download, download / "other")
    with pytest.raises(rm.RobomindError, match="only from settings that you chose"):
        rm.build(warehouse=project.warehouse, datasets="pushes")
    assert not (download / "imported").exists()
    assert len(formats.raw_files(settings.load(download / "robomind.toml"), "pushes")) == 3
    assert (download / "imported").exists()
