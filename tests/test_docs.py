"""The examples in the README and the docs run, in a folder where `robomind demo` has."""

import re
import shlex
import shutil
import sys
import types

import pytest
import typer

from robomind_assets import settings
from robomind_assets.cli import app
from tests.factories import CHECKOUT, robomind

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    return folder, robomind("demo", cwd=folder)


def test_the_demo_builds_quietly_and_says_what_to_try(demo):
    folder, done = demo
    assert done.stderr == ""
    assert "published v1 (11 episodes" in done.stdout
    assert "4 episodes with findings" in done.stdout
    assert "1 episode rejected" in done.stdout
    assert re.search(r"25%  h5_franka_1rgb v1: .* 3 train episodes; 8 action slots, 1 camera", done.stdout)
    assert not list(folder.glob("robomind-demo/data/h5_franka_1rgb/**/*.hdf5"))
    assert (folder / re.findall(r"\S+\.html", done.stdout)[-1].removeprefix("file://")).exists()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples_run(page, demo, tmp_path, monkeypatch):
    program = "\n".join(blocks(page, "python"))
    if re.search(r"windows\(|lerobot", program, re.IGNORECASE):
        pytest.importorskip("torch")
    if re.search(r"^from lerobot", program, re.MULTILINE):
        pytest.importorskip("datasets")
    monkeypatch.chdir(shutil.copytree(demo[0], tmp_path / "copy"))
    monkeypatch.setitem(sys.modules, "example", module := types.ModuleType("example"))
    exec(compile(program, str(page), "exec"), vars(module))


@each_page
def test_settings_commands_and_links_are_real(page, tmp_path):
    for text in blocks(page, "toml"):
        (tmp_path / "robomind.toml").write_text(text, encoding="utf-8")
        settings.load(tmp_path / "robomind.toml")
    for line in re.findall(r"\brobomind ([a-z].*)", "\n".join(blocks(page, "sh")).replace("\\\n", " ")):
        words, command = shlex.split(line.partition(" -- ")[0], comments=True), typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        options = {name for each in command.params for name in (*each.opts, *each.secondary_opts)}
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
