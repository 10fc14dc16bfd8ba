"""Reviewing episodes in a real browser: links that can be shared, ticks that last, and the way back to the build."""

import json
import shlex
import shutil
import tomllib
from pathlib import Path

import h5py
import pytest

import robomind_assets as rm
from robomind_assets import settings
from robomind_assets.maintenance.status import status
from robomind_assets.pipeline.dataset_report import write_report
from tests.factories import AGILEX, Project, robomind
from tests.test_report import report

pytest.importorskip("playwright.sync_api")
from tests.test_report_page import IN_A_BROWSER, browser, expect, expect_frame, expect_rows, page  # noqa: F401 (fixtures)

pytestmark = IN_A_BROWSER
# ruff: noqa: F811

STUCK, JUMPY, BY_KEY, BY_PATTERN, WIPING = range(5)
STEP_START = 202


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """The second release has one more episode than the first, and excludes two that jump, of which one failed."""
    project = Project(tmp_path_factory.mktemp("review"))
    small = {"frames": 40, "depth": False, "cameras": ["camera_front"]}
    paths = [project.add(name, **small | {"frames": 400 if name == "a" else 40}) for name in "abc"]
    steps = [{"step_description": "reach", "start_frame": STEP_START, "end_frame": STEP_START + 1}]
    notes = project.data / "language_description_annotation_json" / "steps.json"
    notes.parent.mkdir()
    notes.write_text(json.dumps([{"id": project.key(paths[STUCK].parent), "response": {"steps": steps}}]))
    paths.append(project.add("d", task="pick_2", outcome="failed_episodes", **small))
    with h5py.File(paths[STUCK], "r+") as file:
        file["puppet/joint_position_right"][100:300] = file["puppet/joint_position_right"][100]
    for index in (JUMPY, BY_KEY, BY_PATTERN):
        with h5py.File(paths[index], "r+") as file:
            file["puppet/joint_position_left"][26, index] += 5
    project.build()
    project.older = report(project, out=project.root / "older").url
    project.keys = list(map(project.key, [*paths, project.add("e", task="wipe & dry", **small)]))
    (project.root / "labels.csv").write_text(f"episode,operator\n{WIPING},Ana\n")
    project.configure(f'labels = "labels.csv"\ncuration = {{ exclude = ["{project.keys[BY_KEY]}", "*/d/*"] }}')
    project.build()
    project.url = report(project).url
    return project


def expect_shown(made, page, index):
    expect(page.locator("#episode .key")).to_have_text(made.keys[index])


def tick(page, index):
    return page.locator("#list").get_by_label(f"Tick episode {index}")


def dialog_lines(page):
    page.locator("#show-exclusions").click()
    return page.locator("#exclusion-lines").input_value()


@pytest.mark.parametrize(("link", "index"), [("jump", JUMPY), ("wipe & dry", WIPING)])
def test_the_address_shares_the_episode_and_the_filters(made, page, link, index):
    page.goto(made.url)
    page.locator(".bar, #tasks a").filter(has_text=link).click()
    expect_shown(made, page, index)
    assert f"#episode={index}&" in page.url
    shared = page.context.new_page()
    shared.goto(page.url)
    expect_shown(made, shared, index)
    expect_rows(shared, [index])
    page.go_back()
    expect(page.locator("#overview")).to_be_visible()


def test_filters_outlast_a_click_and_a_reload(made, page):
    page.goto(f"{made.url}#episodes")
    page.get_by_label("Search").fill("pick jump")
    page.get_by_label("Order").select_option("newest")
    page.locator(".row a").nth(1).click()
    expect_shown(made, page, BY_KEY)
    page.reload()
    expect_rows(page, [BY_PATTERN, BY_KEY, JUMPY])
    expect_shown(made, page, BY_KEY)
    expect(page.get_by_label("Search")).to_have_value("pick jump")


@pytest.mark.parametrize("name", ["99", "1x", ""])
def test_an_unknown_episode_opens_no_other(made, page, name):
    page.goto(f"{made.url}#episode={name}&order=sideways")
    expect(page.locator("#episode")).to_contain_text(f"has no episode {name}.")
    page.keyboard.press("x")
    expect(page.locator("#show-exclusions")).to_be_disabled()
    expect(page.locator(".row")).to_have_count(5)


def test_only_a_listed_episode_is_shown_and_ticked(made, page):
    page.goto(f"{made.url}#episode={JUMPY}&text=wipe")
    expect_shown(made, page, JUMPY)
    expect(page.locator(".row")).to_have_count(5)
    page.get_by_label("Search").fill("no such thing")
    expect(page.locator("#episode")).to_be_empty()
    page.locator("#no-match").click()
    page.keyboard.press("x")
    expect(page.locator("#show-exclusions")).to_be_disabled()
    page.get_by_label("Search").fill("wipe")
    expect_shown(made, page, WIPING)


@pytest.mark.slow
def test_ticks_outlast_a_second_tab_stray_clicks_and_an_older_report(made, page):
    other = page.context.new_page()
    for tab in (page, other):
        tab.goto(f"{made.url}#episodes")
    tick(page, WIPING).check()
    tick(other, JUMPY).check()
    expect(tick(page, JUMPY)).to_be_checked()
    for target in (page.get_by_text("5 of 5 episodes"), page.get_by_label("Tick all listed")):
        target.click()
        target.click()
        expect(page.locator("#show-exclusions")).to_have_text("Exclude 2 ticked")
    other.goto(f"{made.older}#episodes")
    tick(other, STUCK).check()
    page.reload()
    expect(page.locator("#show-exclusions")).to_have_text("Exclude 3 ticked")


def test_space_plays_after_a_tick(made, page):
    page.goto(f"{made.url}#episode={WIPING}")
    expect_frame(page, 0)
    page.get_by_text("Exclude", exact=True).click()
    page.keyboard.press(" ")
    expect_frame(page, 39)
    expect(tick(page, WIPING)).to_be_checked()
    page.keyboard.press("Enter")
    expect(tick(page, WIPING)).not_to_be_checked()


def test_an_excluded_episode_shows_the_way_back(made, page):
    page.goto(f"{made.url}#episode={BY_PATTERN}")
    expect(page.locator(".remark")).to_contain_text(f"'*/d/*'. To bring it back, change that rule in {made.config}")
    page.goto(f"{made.url}#episode={BY_KEY}")
    expect(page.locator(".remark")).to_contain_text("untick it")
    tick(page, BY_KEY).uncheck()
    expect(page.locator("#show-exclusions")).to_have_text("Restore 1")
    assert tomllib.loads(dialog_lines(page))["datasets"][AGILEX] == {"curation": {"exclude": ["*/d/*"]}}
    page.get_by_role("button", name="Reset ticks").click()
    expect(tick(page, BY_KEY)).to_be_checked()


def test_the_overview_counts_as_status_does(made, page):
    page.goto(made.url)
    found = status(str(made.warehouse), AGILEX)
    bars = {
        bar.locator("span").first.inner_text(): int(bar.locator("b").inner_text()) for bar in page.locator(".bar").all()
    }
    assert bars == {kind.replace("_", " "): count for kind, count in found.findings.items()}
    assert (bars["jump"], found.failed, found.excluded) == (1, 0, 2)
    expect(page.locator(".figures b")).to_contain_text([f"{found.splits['train']} / 0", "3", "0 / 2"])


def test_a_stuck_signal_is_marked_on_its_plots_and_a_step_opens_at_its_start(made, page):
    page.goto(f"{made.url}#episode={STUCK}")
    names = made.open().component_names["observation.state"][7:]
    expect(page.locator(".plot.suspect:has(.band) .name")).to_have_text(names)
    page.get_by_role("button", name="step 1").click()
    expect_frame(page, STEP_START)


def test_search_finds_findings_and_own_columns(made, page):
    page.goto(f"{made.url}#episodes")
    for text, index in (("stuck signal", STUCK), ("operator=ana", WIPING), ("Stuck_signal", STUCK), ("ana", WIPING)):
        page.get_by_label("Search").fill(text)
        expect_rows(page, [index])
    expect(page.locator("#episode .own")).to_have_text("operator: Ana")


def test_without_a_settings_file_the_lines_keep_the_stored_settings(project, page):
    path = project.add("a", depth=False, cameras=["camera_front"])
    code = "import robomind_assets as rm\n@rm.column(inputs=['action'], version=1)\ndef same(e): return e['action']"
    (project.root / "reviewed_columns.py").write_text(code)
    project.configure('fps = 25\ncolumns = ["reviewed_columns:same"]\ncuration = { trim = { "*" = [1, 9] } }')
    project.build()
    project.config.unlink()
    url = write_report(settings.load(warehouse=project.warehouse, workers=2), project.open().source).url
    page.goto(f"{url}#episodes")
    tick(page, 0).check()
    rules = {"trim": {"*": [1, 9]}, "exclude": [project.key(path)]}
    assert tomllib.loads(dialog_lines(page)) == {"datasets": {AGILEX: {"fps": 25, "curation": rules}}}
    assert '# columns = ["reviewed_columns:same"]' in page.locator("#exclusion-lines").input_value()


@pytest.mark.slow
def test_a_demo_user_can_follow_the_dialog_and_run_the_demo_again(page, demo_folder, tmp_path):
    shutil.copytree(demo_folder / "robomind-demo/data", tmp_path / "robomind-demo/data")
    page.goto(robomind("demo", cwd=tmp_path).stdout.split()[-1] + "#episodes")
    tick(page, 2).check()
    lines = dialog_lines(page)
    with Path(page.locator("dialog .file").inner_text()).open("a") as file:
        file.write(lines)
    robomind(*shlex.split(page.locator("dialog .command").inner_text())[1:], cwd=tmp_path)
    robomind("demo", cwd=tmp_path)
    data = rm.open(tmp_path / "robomind-demo" / "warehouse", AGILEX)
    assert (data.releases(), data.episodes()["excluded"].is_valid().to_pylist().index(True)) == (["v1", "v2"], 2)
