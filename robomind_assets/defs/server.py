"""What `robomind ui` runs: Dagster's web server and daemons in one process, with the reports at the same address."""

import json
from contextlib import ExitStack
from pathlib import Path

import dagster as dg
import uvicorn
from dagster._core.workspace.context import WorkspaceProcessContext
from dagster._core.workspace.load_target import ModuleTarget
from dagster._daemon.controller import DagsterDaemonController, create_daemons_from_instance
from dagster_webserver.app import create_app_from_workspace_process_context
from starlette.requests import Request
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from robomind_assets.defs import dead_runs
from robomind_assets.defs.assets import built_in
from robomind_assets.reports.dataset.folder import default_folder
from robomind_assets.settings import Settings

LOCATION = "robomind_assets.defs.location"


def serve(instance: dg.DagsterInstance, settings: Settings, host: str, port: int) -> None:
    """Until Ctrl+C. The code location, which launches the runs, takes its settings from the environment."""
    dead_runs.cancel(instance)
    target = ModuleTarget(module_name=LOCATION, attribute=None, working_directory=str(Path.cwd()), location_name=None)
    with ExitStack() as stack:
        workspace = stack.enter_context(WorkspaceProcessContext(instance, target))
        daemons = [stack.enter_context(daemon) for daemon in create_daemons_from_instance(instance)]
        stack.enter_context(DagsterDaemonController(workspace, daemons))
        app = create_app_from_workspace_process_context(workspace)
        app.router.routes.insert(0, Mount("/reports", _reports(settings.warehouse)))
        on_request = [[asset.name] for asset in built_in(settings) if asset.on_request]
        uvicorn.run(
            _leaving_out(on_request, app), host=host, port=port, log_level="warning", timeout_graceful_shutdown=2
        )


def _reports(warehouse: str) -> ASGIApp:
    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        # For each request, since the folder depends on whether the warehouse exists yet.
        files = StaticFiles()
        files.all_directories = [default_folder(warehouse, "any").parent]
        await files(scope, receive, send)

    return respond


def _leaving_out(on_request: list[list[str]], app: ASGIApp) -> ASGIApp:
    """For several datasets "Materialize all" starts a backfill, which would count a skipped asset as failed."""

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["query_string"] != b"op=LaunchPartitionBackfill":
            await app(scope, receive, send)
            return
        request = await Request(scope, receive).json()
        parameters = request["variables"]["backfillParams"]
        selected = [key["path"] for key in parameters.get("assetSelection") or ()]
        if all(path in selected for path in (["release"], *on_request)):
            parameters["assetSelection"] = [{"path": path} for path in selected if path not in on_request]
        unread: list[Message] = [{"type": "http.request", "body": json.dumps(request).encode()}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await app(scope, replay, send)

    return respond
