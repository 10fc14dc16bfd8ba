"""`robomind ui` in a real browser."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from robomind_assets.defs.instance import open_instance
from tests.factories import OFFLINE, Project
from tests.test_building import assert_holds

playwright = pytest.importorskip("playwright.sync_api")
psutil = pytest.importorskip("psutil")
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")


def wait_until(condition, pause=time.sleep, seconds=300, state=str):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, state()
        pause(0.5)


def progress(instance):
    backfills = [(backfill.status, backfill.error) for backfill in instance.get_backfills()]
    log = Path(instance.root_directory, "ui.log").read_text()
    return f"Backfills: {backfills}\nRuns: {[run.status for run in instance.get_runs()]}\n{log[-3000:]}"


def listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def address(project):
    project.paths = [project.add("a", size=(96, 128)), project.add("b", size=(96, 128))]
    other = Project(project.root, dataset="h5_other")
    other.add("a")
    other.add("cut").write_bytes(b"")
    project.add("cut").write_bytes(b"")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    options = ["--data", project.data, "--warehouse", project.warehouse, "--port", str(port)]
    command = [sys.executable, "-m", "robomind_assets", "ui", *options]
    with subprocess.Popen(command, cwd=project.root, start_new_session=True) as server:
        try:
            wait_until(lambda: listening(port) or server.poll() is not None)
            # The server that holds our definitions may go at any time, and must come back.
            (code_server,) = (child for child in psutil.Process(server.pid).children() if "grpc" in child.cmdline())
            code_server.kill()
            yield f"http://127.0.0.1:{port}"
        finally:
            server.send_signal(signal.SIGINT)
            try:
                server.wait(30)
            except subprocess.TimeoutExpired:
                os.killpg(server.pid, signal.SIGKILL)


@pytest.mark.slow
def test_a_release_is_materialized_from_the_browser(project, address):
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        page = browser.new_page(viewport={"width": 1500, "height": 900})
        page.set_default_timeout(90_000)
        page.route(lambda url: not url.startswith(address), lambda route: route.abort())
        page.goto(f"{address}/asset-groups")
        page.get_by_role("button", name="Materialize all").click()
        page.get_by_role("button", name="All", exact=True).click()
        page.get_by_role("button", name="Launch").click()
        with open_instance(str(project.warehouse)) as instance:
            wait_until(
                lambda: sum(run.is_finished for run in instance.get_runs()) == 2,
                lambda seconds: page.wait_for_timeout(1000 * seconds),
                state=lambda: progress(instance),
            )
            # A backfill fails unless each of its assets is materialized.
            (backfill,) = instance.get_backfills()
            assert all(len(instance.get_materialized_partitions(key)) == 2 for key in backfill.asset_selection)
            assert [run.is_success for run in instance.get_runs()] == [True, True]
        assert not (project.warehouse / "lerobot_export").exists()
        page.goto(f"{address}/assets/frames?view=partitions&partition={project.dataset}")
        page.get_by_text("Show Markdown").first.click()
        preview = page.locator("img[src^='data:image/jpeg']").first
        preview.wait_for()
        assert preview.evaluate("picture => picture.naturalHeight") == 160
        page.goto(f"{address}/assets/episodes?view=checks")
        page.get_by_text("Rejected episodes: 1").first.wait_for()
        page.goto(f"{address}/assets/dataset_report?view=partitions&partition={project.dataset}")
        with page.expect_popup() as opened:
            page.locator("a[href^='/reports/']").first.click()
        opened.value.get_by_text(project.dataset).first.wait_for()
        assert opened.value.url.startswith(f"{address}/reports/")
        assert page.request.get(f"{address}/reports/..%2f..%2frobomind.toml").status == 404
        browser.close()
    assert_holds(project, project.paths)
