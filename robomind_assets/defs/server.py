"""What `robomind ui` runs: Dagster's web server and daemons in one process, with the reports at the same address."""

import threading
from contextlib import ExitStack
from pathlib import Path

import dagster as dg
import uvicorn
from dagster._core.errors import DagsterUserCodeUnreachableError
from dagster._core.remote_representation.code_location import GrpcServerCodeLocation
from dagster._core.workspace.context import WorkspaceProcessContext
from dagster._core.workspace.load_target import ModuleTarget
from dagster._daemon.controller import DagsterDaemonController, create_daemons_from_instance
from dagster_webserver.app import create_app_from_workspace_process_context
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send

from robomind_assets.defs import dead_runs
from robomind_assets.reports.dataset.folder import default_folder
from robomind_assets.settings import Settings

LOCATION = "robomind_assets.defs.location"
PING_SECONDS = 3


def serve(instance: dg.DagsterInstance, settings: Settings, host: str, port: int) -> None:
    """Until Ctrl+C. The code location, which launches the runs, takes its settings from the environment."""
    dead_runs.cancel(instance)
    target = ModuleTarget(module_name=LOCATION, attribute=None, working_directory=str(Path.cwd()), location_name=None)
    with ExitStack() as stack:
        workspace = stack.enter_context(WorkspaceProcessContext(instance, target))
        daemons = [stack.enter_context(daemon) for daemon in create_daemons_from_instance(instance)]
        stack.enter_context(DagsterDaemonController(workspace, daemons))
        stack.callback((stopping := threading.Event()).set)
        threading.Thread(target=_keep_code_server_up, args=(workspace, stopping), daemon=True).start()
        app = create_app_from_workspace_process_context(workspace)
        app.router.routes.insert(0, Mount("/reports", _reports(settings.warehouse)))
        uvicorn.run(app, host=host, port=port, log_level="warning", timeout_graceful_shutdown=2)


def _keep_code_server_up(workspace: WorkspaceProcessContext, stopping: threading.Event) -> None:
    """It leaves after 45 seconds without a heartbeat, as when a laptop sleeps, and then no run can start."""
    while not stopping.wait(PING_SECONDS):
        for name, entry in workspace.get_current_workspace().code_location_entries.items():
            try:
                if isinstance(entry.code_location, GrpcServerCodeLocation):
                    entry.code_location.client.ping("")
            except DagsterUserCodeUnreachableError:
                if not stopping.is_set():
                    workspace.reload_code_location(name)


def _reports(warehouse: str) -> ASGIApp:
    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        # For each request, since the folder depends on whether the warehouse exists yet.
        files = StaticFiles()
        files.all_directories = [default_folder(warehouse, "any").parent]
        await files(scope, receive, send)

    return respond
