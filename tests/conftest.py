"""Fixtures for every test, and the settings that keep tests on this machine."""

import ctypes
import gc
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

from robomind_assets.defs import history
from robomind_assets.execution.engines import local
from tests.factories import SHARED, Project, robomind
from tests.s3_proxy import Proxy
from tests.s3_server import s3, server  # noqa: F401 (a fixture)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
PR_CAPBSET_DROP, CAP_SYS_NICE = 24, 23


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the slow tests, and record every build in Dagster")
    parser.addoption(
        "--skipped-and",
        metavar="FILES",
        help="run the tests that the last run skipped for want of an extra, and those of these comma-separated files",
    )
    parser.addoption(
        "--real-data", metavar="PATH", help="a RoboMIND folder or archive for tests/test_real_data.py to hold to h5py"
    )


def pytest_terminal_summary(terminalreporter, config):
    if not config.getoption("--skipped-and") and hasattr(config, "cache"):
        config.cache.set("robomind/skipped", [each.nodeid for each in terminalreporter.stats.get("skipped", [])])


def pytest_collection_modifyitems(config, items):
    if files := config.getoption("--skipped-and"):
        wanted = {*config.cache.get("robomind/skipped", []), *files.split(",")}
        items[:] = [each for each in items if {each.nodeid, each.nodeid.partition("::")[0]} & wanted]


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("needs --slow")


def pytest_configure(config):
    if sys.platform == "linux":
        # Under root, SVT-AV1 would give a test worker that writes video real-time priority, and starve the others.
        ctypes.CDLL(None).prctl(PR_CAPBSET_DROP, CAP_SYS_NICE, 0, 0, 0)
    cache_folder = tempfile.TemporaryDirectory(prefix="robomind-cache-", ignore_cleanup_errors=True)
    config.add_cleanup(cache_folder.cleanup)
    for name in [name for name in os.environ if name.startswith(("ROBOMIND_", "AWS_", "DAGSTER_", "HF_"))]:
        del os.environ[name]
    os.environ.update(
        ROBOMIND_CACHE=cache_folder.name,
        AWS_EC2_METADATA_DISABLED="true",
        HF_HOME=f"{cache_folder.name}/huggingface",
        HF_HUB_OFFLINE="1",
        DAGSTER_DISABLE_TELEMETRY="1",
        RAY_USAGE_STATS_ENABLED="0",
        OMP_WAIT_POLICY="passive",  # Torch's idle threads would spin on the cores that other tests are using.
    )
    local.IDLE_SECONDS = 3600  # Each new worker spends seconds on imports.


def pytest_runtest_teardown():
    gc.unfreeze()  # A command that ran in this process froze its objects, and Hypothesis could no longer find its own.


@pytest.fixture(scope="module", autouse=True)
def dagster_history(request):
    """Storing a run's events is a third of a tiny build, and no decision rests on them. Commands always store them."""
    with pytest.MonkeyPatch.context() as patch:
        if not (request.node.get_closest_marker("recorded") or request.config.getoption("--slow")):
            patch.setattr(history._Events, "store_event", lambda storage, event: None)
        yield


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def proxy(s3, monkeypatch):  # noqa: F811 (the fixture above)
    with closing(Proxy(server().port)) as started:
        monkeypatch.setenv("AWS_ENDPOINT_URL", started.endpoint)
        yield started


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """`made_once(name, fill)` is a folder that `fill` has written, once for all workers. Treat it as read-only."""
    base = tmp_path_factory.getbasetemp()
    root = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def make(name, fill) -> Path:
        folder, done = root / name, root / f"{name}.done"
        with FileLock(root / f"{name}.lock"):
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)  # What a failed attempt left.
                folder.mkdir()
                fill(folder)
                done.touch()
        return folder

    return make


@pytest.fixture(scope="session")
def corpus(made_once):
    """`corpus(kind, *options)` is a folder written by the independent generator."""

    def make(kind, *options) -> Path:
        if not (SHARED / "make_corpus.py").exists():
            pytest.skip("needs the shared corpus generator")
        command = [sys.executable, SHARED / "make_corpus.py", kind]
        return made_once(kind + "".join(options), lambda out: subprocess.run([*command, out, *options], check=True))

    return make


@pytest.fixture(scope="session")
def demo_folder(made_once):
    """Where `robomind demo` has run. What it printed is in the files `stdout` and `stderr`."""

    def run(folder):
        done = robomind("demo", cwd=folder)
        (folder / "stdout").write_text(done.stdout, encoding="utf-8")
        (folder / "stderr").write_text(done.stderr, encoding="utf-8")

    return made_once("demo", run)
