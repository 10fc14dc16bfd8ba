"""How long the report of a built warehouse takes to write, to refresh and to open in Chromium."""

import argparse
import json
import shutil
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from benchmarks.timing import ROBOMIND, print_table, run, size, spread
from tests.factories import OFFLINE

THUMBNAILS_DRAWN = "view => Promise.all([...view.querySelectorAll('img')].map(each => each.decode()))"


def browse(browser: Browser, url: str) -> dict[str, float]:
    """Milliseconds until each thing is on the screen, from a new profile."""
    spent = {}
    with browser.new_context(viewport={"width": 1440, "height": 900}) as context:
        page = context.new_page()
        started = time.perf_counter()

        def lap(name: str, view: str) -> None:
            nonlocal started
            page.locator(view).evaluate(THUMBNAILS_DRAWN)
            page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
            spent[name], started = 1000 * (time.perf_counter() - started), time.perf_counter()

        page.goto(url)
        lap("Open the page", "#worst")
        page.locator("#episodes-tab").click()
        page.locator(".camera[data-frame]").first.wait_for()
        lap("Open the list and its first episode", "#rows")
        page.get_by_label("Order").select_option("newest")
        lap("Sort the list", "#rows")
        page.get_by_label("Search").fill("1")
        lap("Search the list", "#rows")
    return spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("warehouse")
    parser.add_argument("dataset", nargs="*", help="If the warehouse holds several.")
    parser.add_argument("--rounds", type=int, default=5, help="Of browsing. The report is written once.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as driver:
        out = Path(scratch, "report")
        command = (*ROBOMIND, "report", *arguments.dataset, "--warehouse", arguments.warehouse, "--out", out, "--json")
        first, again = (run(*command, ROBOMIND_CACHE=Path(scratch, "cache")) for _ in range(2))
        result = json.loads(again.output)
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        rounds = defaultdict(list)
        for _ in range(arguments.rounds):
            for name, milliseconds in browse(browser, result["url"]).items():
                rounds[name].append(milliseconds)
        print_table(
            (f"{result['episodes']:,} episodes", "Measured"),
            [
                ("Write the report, with an empty cache", f"{first.seconds:.1f} s, {first.peak_megabytes:.0f} MB peak"),
                ("Write it again", f"{again.seconds:.1f} s"),
                (
                    "Size: folder, page",
                    f"{size(out) / 1e6:,.0f} MB, {Path(result['page']).stat().st_size / 1e6:.1f} MB",
                ),
                *((name, f"{spread(values)} ms") for name, values in rounds.items()),
            ],
        )


if __name__ == "__main__":
    main()
