"""`robomind ui`."""

import os
import socket
import sys
from contextlib import nullcontext, suppress
from typing import Annotated

import typer

from robomind_assets.cli.app import Config, Data, Warehouse, app, load_settings, say
from robomind_assets.model.errors import RobomindError


@app.command()
def ui(
    data: Data = None,
    warehouse: Warehouse = None,
    config: Config = None,
    host: Annotated[str, typer.Option(help="The UI has no login: whoever reaches it can run builds.")] = "127.0.0.1",
    port: int = 3000,
) -> None:
    """Open the Dagster UI on the same data and warehouse."""
    from robomind_assets import formats
    from robomind_assets.defs import instance, partitions, server
    from robomind_assets.lake import paths
    from robomind_assets.settings import find_file

    settings = load_settings(config, data=data, warehouse=warehouse)
    try:
        socket.create_server((host, port)).close()
    except OSError as error:
        raise RobomindError(f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --port.") from error
    names = paths.dataset_names(settings.warehouse)
    with suppress(RobomindError) if names else nullcontext():
        names += formats.dataset_names(settings)
    home = instance.home(settings.warehouse)
    chosen = {
        "DAGSTER_HOME": home,
        "DAGSTER_DISABLE_TELEMETRY": 1,
        "ROBOMIND_DATA": settings.data,
        "ROBOMIND_WAREHOUSE": settings.warehouse,
        # A file in the data folder is found again. Named here, it would count as chosen, and could have code run.
        "ROBOMIND_CONFIG": find_file(config, None),
    }
    with instance.open_instance(settings.warehouse) as opened:
        opened.add_dynamic_partitions(partitions.NAME, sorted(set(names)))
        os.environ.update({name: str(value) for name, value in chosen.items() if value})
        say(f"Starting the Dagster UI at http://{host}:{port}. Press Ctrl+C to stop it.\nIts log is {home / 'ui.log'}")
        # Every run prints its debug log, which the UI shows better.
        with (home / "ui.log").open("wb") as log:
            os.dup2(log.fileno(), sys.stdout.fileno())
            os.dup2(log.fileno(), sys.stderr.fileno())
        server.serve(opened, settings, host, port)
