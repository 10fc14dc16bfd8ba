"""The examples in the README and the docs run, in a folder where `robomind demo` has."""

import io
import os
import re
import shlex
import shutil
import subprocess
import sys
import types
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pytest
import typer

import robomind_assets as rm
from robomind_assets import settings
from robomind_assets.cli import app
from tests.factories import CHECKOUT, robomind

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]
TUTORIAL, RECIPES = CHECKOUT / "docs/tutorial.md", CHECKOUT / "docs/recipes.md"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_demo_builds_quietly_and_says_what_to_try(demo_folder):
    printed = (demo_folder / "stdout").read_text(encoding="utf-8")
    assert (demo_folder / "stderr").read_bytes() == b""
    assert "published v1 (11 episodes" in printed
    assert "4 episodes with findings" in printed
    assert "1 episode rejected" in printed
    assert re.search(r"25%  h5_franka_1rgb v1: .* 3 train episodes; 8 action slots, 1 camera", printed)
    assert not list(demo_folder.glob("robomind-demo/data/h5_franka_1rgb/**/*.hdf5"))
    assert (demo_folder / re.findall(r"\S+\.html", printed)[-1].removeprefix("file://")).exists()


def test_a_command_without_a_name_offers_the_datasets_and_the_mixture(demo_folder):
    with pytest.raises(rm.RobomindError, match=r"h5_franka_1rgb.* these mixtures: pretrain\.$"):
        rm.open(demo_folder / "robomind-demo/warehouse")


def test_inspect_counts_an_archive_as_one(demo_folder):
    shown = robomind("inspect", "robomind-demo/data/h5_franka_1rgb", cwd=demo_folder).stdout
    assert shown.startswith("h5_franka_1rgb: 1 archive, ")


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "python") and page not in (TUTORIAL, RECIPES)],
    ids=lambda page: page.name,
)
def test_python_examples_run(page, demo_folder, tmp_path, monkeypatch):
    program = "\n".join(blocks(page, "python"))
    if re.search(r"windows\(|lerobot", program, re.IGNORECASE):
        pytest.importorskip("torch")
    if re.search(r"^from lerobot", program, re.MULTILINE):
        pytest.importorskip("datasets")
    monkeypatch.chdir(shutil.copytree(demo_folder, tmp_path / "copy"))
    monkeypatch.setitem(sys.modules, "example", module := types.ModuleType("example"))
    exec(compile(program, str(page), "exec"), vars(module))


def follow(page, skip=0):
    """Do what the page says, from the current folder. Returns the Python variables, and all that was printed.

    Settings are added to robomind.toml. Each line of a `text` block must be in what the block before it printed.
    """
    variables, printed = {}, []
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)[skip:]:
        if language == "sh":
            script = f'robomind() {{ {shlex.quote(sys.executable)} -m robomind_assets "$@"; }}\n{text}pwd'
            done = subprocess.run(["bash", "-ec", script], capture_output=True, text=True, timeout=600)
            assert done.returncode == 0, text + done.stdout + done.stderr
            os.chdir(done.stdout.splitlines()[-1])
            printed.append(done.stdout + done.stderr)
        elif language == "toml":
            with Path("robomind.toml").open("a", encoding="utf-8") as file:
                file.write(text)
        elif language == "python":
            with redirect_stdout(io.StringIO()) as output:
                exec(compile(text, f"a block of {page.name}", "exec"), variables)
            printed.append(output.getvalue())
        else:
            assert set(text.splitlines()) <= set(printed[-1].splitlines()), printed[-1]
    return types.SimpleNamespace(**variables), "".join(printed)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning", "ignore::ResourceWarning")
def test_the_tutorial_ends_in_commands_for_the_robot(demo_folder, tmp_path, monkeypatch):
    pytest.importorskip("accelerate")
    pytest.importorskip("datasets")
    assert blocks(TUTORIAL, "sh")[0] == "uv pip install '.[lerobot]'\nrobomind demo\n"
    shutil.copytree(demo_folder / "robomind-demo/data", tmp_path / "robomind-demo/data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    end, printed = follow(TUTORIAL, skip=1)

    mixed = rm.open("warehouse", "pretrain").windows(tail="pad")
    assert f"dataset.num_frames={len(mixed)} " in printed
    assert len(re.findall(r"eval_loss=[\d.]+", printed)) == 1
    assert "in its own way" not in printed
    assert "leaked" not in printed
    assert [rm.ActionSpace.load(end.checkpoint, number) for number in range(3)] == mixed.action_spaces
    # The robot's observation is the sample that the policy was trained on, and LeRobot changes none of its numbers.
    trained = next(sample for sample in map(mixed.__getitem__, mixed.episode_bounds) if sample["dataset_index"] == 1)
    np.testing.assert_allclose(
        end.preprocess(end.observation)["observation.state"][0], trained["observation.state"], atol=1e-6
    )
    np.testing.assert_allclose(end.preprocess(trained)["action"], trained["action"], atol=1e-6)
    for camera in ("base", "left_wrist", "right_wrist"):
        key = f"observation.images.{camera}"
        assert (end.observation[key] - trained[key] / 255).abs().mean() < 0.02
    assert np.isfinite(end.commands).all()
    recorded = end.recorded["action"][:16]
    np.testing.assert_allclose(end.space.restore(trained["action"], end.state), recorded, atol=1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_the_recipes_run(demo_folder, tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.chdir(shutil.copytree(demo_folder / "robomind-demo", tmp_path / "robomind-demo"))
    follow(RECIPES)
    assert Path("exports/franka/meta/norm_stats.json").exists()


@each_page
def test_settings_commands_and_links_are_real(page, tmp_path):
    for text in blocks(page, "toml"):
        table = "[datasets.any]\n" if page == RECIPES else ""
        (tmp_path / "robomind.toml").write_text(table + text, encoding="utf-8")
        settings.load(tmp_path / "robomind.toml")
    for line in re.findall(r"\brobomind ([a-z].*)", "\n".join(blocks(page, "sh")).replace("\\\n", " ")):
        words, command = shlex.split(line.partition(" -- ")[0], comments=True), typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        options = {name for option in command.params for name in (*option.opts, *option.secondary_opts)}
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= options | {"--help"}, line
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        assert (target := page.parent / (file or page.name)).exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_pages_that_the_code_and_the_changelog_name_exist():
    files = [CHECKOUT / "CHANGELOG.md", *(CHECKOUT / "robomind_assets").rglob("*.py")]
    named = {name for file in files for name in re.findall(r"docs/[\w-]+\.md", file.read_text(encoding="utf-8"))}
    assert [name for name in named if not (CHECKOUT / name).exists()] == []


def test_every_setting_is_documented():
    text = (CHECKOUT / "docs" / "configuration.md").read_text(encoding="utf-8")
    keys = {*settings.Settings.model_fields, *settings.DatasetSettings.model_fields} - {"datasets"}
    assert [key for key in keys if f"`{key}`" not in text] == []
