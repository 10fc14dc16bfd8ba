"""`robomind demo`."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from robomind_assets.cli.app import Warehouse, app, say
from robomind_assets.cli.build import build_and_report


@app.command()
def demo(
    folder: Annotated[Path, typer.Argument(help="Where the sample and its warehouse go.")] = Path("robomind-demo"),
    warehouse: Warehouse = None,
) -> None:
    """Generate a small sample, build it, and write its report."""
    from robomind_assets import demo, storage
    from robomind_assets.lake import paths
    from robomind_assets.settings import FILE_NAME, Settings, heading, load

    data, warehouse = folder / "data", warehouse or str(folder / "warehouse")
    if not (data / demo.DATASET).exists():
        say(f"Writing twelve sample episodes, a few of them faulty, to {data}")
        demo.write_sample(data)
    # The user's own robomind.toml and environment are about other data.
    settings = Settings(data=storage.absolute(data), warehouse=storage.absolute(warehouse))
    # Once it is built, the dataset has its settings with it, and they may hold the user's exclusions.
    if demo.DATASET not in paths.dataset_names(settings.warehouse):
        if not (config := folder / FILE_NAME).exists():
            config.write_text(f'data = "data"\n\n{heading(demo.DATASET)}\n', encoding="utf-8")
        settings = load(config, data=data, warehouse=warehouse)
    build_and_report(settings, [demo.DATASET], json=False)
    # Only now: the build starts its workers before Dagster is imported.
    from robomind_assets.cli.progress import Bars
    from robomind_assets.defs.in_process import materialize_reader

    reported = materialize_reader(settings, demo.DATASET, "dataset_report", Bars(demo.DATASET))
    where = f"--warehouse {shlex.quote(warehouse)}"
    activate = "" if shutil.which("robomind") else f"\n  source {shlex.quote(f'{sys.prefix}/bin/activate')}"
    say(f"""
Try next:{activate}
  robomind status {where}
  robomind ui --data {shlex.quote(str(data))} {where}
  robomind build --data YOUR_FOLDER

In Python:
  import robomind_assets as rm
  data = rm.open({warehouse!r}, {demo.DATASET!r})
  windows = data.windows(offsets={{"action": range(32)}})  # needs the torch extra

See the episodes, and the faults that were found, in a browser:
  {reported.url}""")
