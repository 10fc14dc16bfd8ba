"""The report in a real browser, opened from its files."""

import csv
import json
import shlex
import shutil
import tomllib
from dataclasses import replace

import cv2
import h5py
import numpy as np
import pytest

from robomind_assets.lake.read.release import Release
from robomind_assets.reports.dataset.page import write_page
from tests import inputs, oracle
from tests.factories import AGILEX, CAMERAS, OFFLINE, Project, is_red, robomind
from tests.test_report import assert_alike, listed, report

playwright = pytest.importorskip("playwright.sync_api")
pytestmark = IN_A_BROWSER = [
    pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium"),
    # Playwright keeps an event loop running, and Dagster then cannot shut down its own after a build.
    pytest.mark.filterwarnings("ignore:coroutine 'BaseEventLoop.shutdown_:RuntimeWarning"),
]
expect = playwright.expect

INSTRUCTION = """</script><script>document.title = "ran"</script><img src=x> <!-- "it's" {{ 1 + 1 }} &amp;"""
TASK = """<script>alert("task's")<\\script> & 杯"""
NAME = """"<b>' \\u0041 * #\x7f\t\n\u2028]"""
JUMPY, ODD, DARK, OLD, LONG = range(5)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A second release, with a fault, a step, a trim, an exclusion, a rejection and awkward text in it."""
    project = Project(tmp_path_factory.mktemp("report"))
    paths = project.paths = {}

    def add(index, name, **options):
        paths[index] = project.add(name, **{"frames": 40, "depth": False} | options)
        project.build()

    project.data.mkdir()
    with (project.data / "RoboMIND_v1_2_instr.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("task", "instruction"), (TASK, INSTRUCTION), ("pick", "pick it up")])
    steps = [{"step_description": INSTRUCTION, "start_frame": 10, "end_frame": 19}]
    notes = project.data / "language_description_annotation_json" / "steps.json"
    notes.parent.mkdir()
    notes.write_text(json.dumps([{"id": f"{AGILEX}/pick/success_episodes/train/a/data", "response": {"steps": steps}}]))
    paths[JUMPY] = project.add("a", frames=40, depth=False)
    with h5py.File(paths[JUMPY], "r+") as file:
        file["puppet/joint_position_left"][26, 2] += 5  # Its finding starts a frame before.
    project.build()
    add(ODD, NAME, task=TASK, split="val")
    paths[DARK] = project.add("b", frames=40, depth=False)
    with h5py.File(paths[DARK], "r+") as file:
        stream = file[f"observations/rgb_images/{CAMERAS[0]}"]
        stream[1] = np.concatenate([stream[1][:-150], stream[1][-2:]])
    paths[OLD] = project.add("c", frames=30, depth=False)
    project.build()
    project.add(f"{NAME} empty", task=TASK).write_bytes(b"")
    project.configure('curation = { exclude = ["*/c/*"], trim = { "*/a/*" = [4, 36] } }')
    add(LONG, "d", frames=200)
    project.page = report(project).page
    return project


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)


@pytest.fixture
def page(browser):
    """A tab that must raise no error and ask for nothing but files."""
    with browser.new_context(
        viewport={"width": 1300, "height": 900}, permissions=["clipboard-read", "clipboard-write"]
    ) as context:
        page, errors = context.new_page(), []
        page.requested = []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        page.on("request", lambda request: page.requested.append(request.url))
        expect.set_options(timeout=30_000)
        yield page
    assert errors == []
    assert all(url.startswith("file://") for url in page.requested)


def pixels(locator):
    return cv2.imdecode(np.frombuffer(locator.screenshot(), np.uint8), cv2.IMREAD_COLOR)[..., ::-1]


def expect_rows(page, indices):
    expect(page.locator(".row")).to_have_count(len(indices))
    links = page.locator(".row a").evaluate_all("links => links.map(link => link.hash)")
    assert links == [f"#episode={index}" for index in indices]


def expect_frame(page, frame):
    expect(page.locator(".camera").first).to_have_attribute("data-frame", str(frame))
    expect(page.get_by_role("slider")).to_have_value(str(frame))


def clipboard(page):
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    return page.evaluate("navigator.clipboard.readText()")


def test_cameras_and_plots_follow_the_scrubber_in_true_colour(made, page):
    page.goto(f"{made.page.as_uri()}#episode={JUMPY}")
    path, plot = made.paths[JUMPY], page.locator(".plot").first
    expect_frame(page, 25)
    expect(page.locator(".plot.suspect .name")).to_have_text(["left_joint_2"])
    page.add_style_tag(content=".camera figcaption { display: none }")
    track = page.locator(".scrubber .strip").bounding_box()
    for frame in (12, 39):
        page.mouse.click(track["x"] + track["width"] * (frame + 0.5) / 40, track["y"] + 5)
        expect_frame(page, frame)
        for camera, canvas in zip(CAMERAS, page.locator("canvas").all(), strict=True):
            assert_alike(pixels(canvas), oracle.colour(path, camera, frame).transpose(1, 2, 0))
            assert is_red(pixels(canvas)[20:, 20:].transpose(2, 0, 1))
        readings = [float(text) for text in plot.locator(".reading").all_inner_texts()]
        assert readings == pytest.approx([oracle.state(path)[frame, 2], oracle.action(path)[frame, 2]], rel=1e-3)
        strip, cursor = (plot.locator(part).bounding_box() for part in (".strip", ".cursor"))
        assert (cursor["x"] - strip["x"]) / strip["width"] == pytest.approx((frame + 0.5) / 40, abs=0.005)
        expect(page.locator(".lane.now:has(.step)")).to_have_count(int(frame == 12))
    assert is_red(pixels(page.locator(".row .thumbnail").first)[8:, 8:].transpose(2, 0, 1))

    def frames(locator):
        box = locator.bounding_box()
        return [round(40 * (x - track["x"]) / track["width"]) for x in (box["x"], box["x"] + box["width"])]

    assert [frames(each) for each in page.locator(".scrubber .trimmed").all()] == [[0, 4], [36, 40]]
    assert frames(page.locator(".mark.step")) == [10, 20]
    assert frames(page.locator(".mark").first)[0] == 25
    expect(page.get_by_text("by RoboMIND's annotators")).to_be_visible()


@pytest.mark.parametrize("pictures", ["jpeg", "raw", "video"])
def test_a_frame_is_shown_both_ways_and_the_line_swaps_them(tmp_path, page, pictures):
    project = Project(tmp_path, dataset="cups")
    project.config.write_text("")
    if pictures == "video":
        inputs.lerobot(project.data / "cups", [inputs.episode(0)])
    else:
        store = {"jpeg": lambda frames: inputs.fixed([inputs.jpeg(frame) for frame in frames]), "raw": np.stack}
        inputs.aloha(project.data / "cups" / "episode_0.hdf5", 0, store[pictures])
    for right_first in (True, False):
        project.build(link=True)
        page.goto(report(project).url)
        tops = [pixels(image)[12:, 40:] for image in page.locator("#colours img").all()]
        true, swapped = tops if right_first else tops[::-1]
        assert is_red(true.transpose(2, 0, 1))
        assert is_red(swapped[..., ::-1].transpose(2, 0, 1))
        project.config.write_text(page.locator("#colours pre").inner_text())


def test_an_assumed_rate_is_marked_until_the_line_states_it(tmp_path, page):
    project = Project(tmp_path, dataset="杯子")
    project.config.write_text("")
    inputs.aloha(project.data / "杯子" / "episode_0.hdf5", 0)
    project.build(link=True)
    page.goto(report(project).url)
    expect(page.locator("#rate h2")).to_have_text("The rate of 50 fps is assumed")
    project.config.write_text(page.locator("#rate pre").inner_text().replace("50", "25"), encoding="utf-8")
    page.locator(".card").click()
    expect(page.locator("#episode .heading")).to_contain_text("1.2 s at 50 fps (assumed)")

    project.build(link=True)
    page.goto(report(project).url)
    expect(page.locator("#rate")).to_have_count(0)
    page.locator(".card").click()
    expect(page.locator("#episode .heading")).to_contain_text("2.4 s at 25 fps")
    expect(page.locator("#episode .heading")).not_to_contain_text("assumed")


def test_the_lag_is_given_once(made, page):
    page.goto(made.page.as_uri())
    expect(page.get_by_text("follows the action")).to_contain_text(["by 0.03 s"])


def test_users_text_stays_text(made, page):
    page.goto(made.page.as_uri())
    expect(page.locator("#rejected dt")).to_contain_text(f"{TASK}/success_episodes/train/\"<b>'")
    page.get_by_role("link", name=TASK, exact=True).click()
    expect_rows(page, [ODD])
    expect(page.locator("#episode h2")).to_have_text(INSTRUCTION)
    assert page.locator("#episode .key").text_content() == made.key(made.paths[ODD])
    page.goto(f"{made.page.as_uri()}#episode={JUMPY}")
    expect(page.locator(".lane:has(.step) .caption")).to_contain_text(INSTRUCTION)
    assert page.title() == f"{AGILEX} v4"
    assert page.locator("script:not([src^=static]), img:not(.thumbnail)").count() == 1


def test_ticked_episodes_become_settings_that_exclude_them(made, page, tmp_path):
    page.goto(f"{made.page.as_uri()}#episode={JUMPY}")
    page.locator("#list").get_by_label(f"Tick episode {ODD}").check()
    page.locator("#list").get_by_label(f"Tick episode {LONG}").check()
    page.keyboard.press("x")
    page.locator("#list").get_by_label(f"Tick episode {LONG}").uncheck()
    page.reload()
    page.get_by_role("button", name="Exclude 2 ticked").click()
    page.get_by_role("button", name="Copy", exact=True).click()
    lines = clipboard(page)
    keys = [made.key(made.paths[index]) for index in (JUMPY, ODD)]
    assert tomllib.loads(lines) == {"datasets": {AGILEX: {"curation": {"exclude": ["*/c/*", *keys]}}}}
    curated = Project(tmp_path, made.data)
    curated.config.write_text(lines, encoding="utf-8")
    excluded = [each.episode_key for each in curated.build()["release"].selection.episodes if each.excluded]
    assert sorted(excluded) == sorted([*keys, made.key(made.paths[OLD])])


def test_the_list_sorts_and_filters(made, page):
    page.goto(made.page.as_uri())
    expect(page.locator("#changes .change")).to_contain_text(["1 added", "1 excluded", "1 trimmed", "1 rejected"])
    page.get_by_role("link", name="1 added").click()
    expect_rows(page, [LONG])
    page.go_back()
    page.locator(".bar", has_text="jump").click()
    expect_rows(page, [JUMPY])
    page.get_by_label("Finding", exact=True).select_option("")
    page.get_by_label("Status").select_option("")
    rows = made.open().episodes().to_pylist()
    severity = {row["episode_index"]: max((each["severity"] for each in row["findings"]), default=0) for row in rows}
    expect_rows(page, sorted(severity, key=lambda index: (index == OLD, -severity[index], index)))
    page.get_by_label("Order").select_option("newest")
    expect_rows(page, [LONG, OLD, DARK, ODD, JUMPY])
    for label, value, expected in (("Split", "val", [ODD]), ("Status", "excluded", [OLD])):
        page.get_by_label(label).select_option(value)
        expect_rows(page, expected)
        page.get_by_label(label).select_option("")
    for text, expected in (("<IMG 杯", [ODD]), ("#2", [DARK]), ("nothing", []), ("it up /a/", [JUMPY])):
        page.get_by_label("Search").fill(text)
        expect_rows(page, expected)
    page.get_by_label("Tick all listed").check()
    expect(page.get_by_role("button", name="Exclude 1 ticked")).to_be_enabled()


def test_the_keyboard(made, page):
    page.goto(f"{made.page.as_uri()}#episodes")
    page.get_by_label("Order").select_option("index")
    page.locator("#episode h2").click()
    page.keyboard.press("/")
    page.keyboard.type("pick it")
    page.keyboard.press("Enter")
    expect_frame(page, 25)
    for key, frame in (("ArrowRight", 26), ("Shift+ArrowLeft", 16), ("f", 25), (" ", 39)):
        page.keyboard.press(key)
        expect_frame(page, frame)
    page.keyboard.press("ArrowDown")
    expect(page.locator("#episode .key")).to_have_text(made.key(made.paths[DARK]))
    page.keyboard.press("Shift+ArrowLeft")
    page.keyboard.press("ArrowRight")
    expect(page.locator(".gap")).to_have_text(["Does not decode", ""])
    page.keyboard.press("ArrowRight")
    expect(page.locator(".gap")).to_have_text(["", ""])


def test_the_page_gives_the_command_for_every_frame(made, page, tmp_path):
    copy = shutil.copytree(made.page.parent, tmp_path / "it's a copy") / "index.html"
    page.goto(f"{copy.as_uri()}#episode={LONG}")
    page.get_by_role("button", name="Copy the command").click()
    robomind(*shlex.split(clipboard(page))[1:], "--workers", 1)
    page.reload()
    expect_frame(page, 0)
    for frame in range(1, 5):
        page.keyboard.press("ArrowRight")
        expect_frame(page, frame)
    expect(page.locator(".hint")).to_have_count(0)


def test_a_narrow_window_shows_the_list_or_the_episode(made, page):
    page.set_viewport_size({"width": 380, "height": 700})
    page.goto(made.page.as_uri())
    overflowing = (
        "() => [...document.querySelectorAll('html, main, #episode')].some(e => e.scrollWidth > e.clientWidth)"
    )
    assert not page.evaluate(overflowing)
    page.get_by_role("link", name="Episodes 5").click()
    page.locator(f'.row a[href="#episode={ODD}"]').click()
    expect(page.locator("canvas").first).to_be_visible()
    expect(page.locator("#list")).to_be_hidden()
    assert not page.evaluate(overflowing)
    page.get_by_role("link", name="All episodes").click()
    expect(page.locator(".row")).to_have_count(5)


def test_ten_thousand_episodes_load_only_what_is_in_sight(made, page, tmp_path):
    folder = shutil.copytree(made.page.parent, tmp_path / "large")
    release = Release(str(made.warehouse), AGILEX)
    recording = next(row["recording"] for row in listed(made.page) if row["index"] == JUMPY)
    row = release.rows()[JUMPY]
    episodes = [replace(row, episode_key=f"{row.episode_key}{index}", episode_index=index) for index in range(10_000)]
    large = write_page(release, episodes, [recording] * len(episodes), folder)
    assert large.stat().st_size < 4_000_000
    page.goto(f"{large.as_uri()}#episode=9999")
    expect_frame(page, 25)
    expect(page.locator('.row[aria-current="true"]')).to_be_in_viewport()
    assert page.locator(".row").count() < 25
    assert sum("/notes/" in url for url in page.requested) == 1


def test_a_dataset_without_cameras(project, page):
    path = project.add("a", cameras=())
    project.configure("cameras = []")
    project.build()
    page.goto(report(project).url)
    page.locator(".card", has_text="no camera").click()
    page.locator(".plot").first.wait_for()
    page.keyboard.press("ArrowRight")
    assert float(page.locator(".reading.action").first.inner_text()) == pytest.approx(oracle.action(path)[1, 0], 1e-3)
