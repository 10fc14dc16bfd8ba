"""`robomind demo`."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from robomind_assets.cli.app import Warehouse, app, say
from robomind_assets.cli.build import build_and_report
from robomind_assets.cli.status import mixture_lines


@app.command()
def demo(
    folder: Annotated[Path, typer.Argument(help="Where the sample and its warehouse go.")] = Path("robomind-demo"),
    warehouse: Warehouse = None,
) -> None:
    """Generate recordings of three robots, build them, mix them, and write a report."""
    from robomind_assets import demo
    from robomind_assets.settings import FILE_NAME, load

    data, config = folder / "data", folder / FILE_NAME
    say(f"Sample recordings are in {data}: three robots, one of them in an archive, with a few faults.")
    demo.write_sample(data)
    if not config.exists():
        config.write_text(demo.SETTINGS, encoding="utf-8")
    # All three are named, since the user's own robomind.toml and environment are about other data.
    settings = load(config, data=data, warehouse=warehouse or folder / "warehouse")
    build_and_report(settings, [], json=False)
    # Only now: the build starts its workers before Dagster is imported.
    from robomind_assets.cli.progress import Bars
    from robomind_assets.dataset.mixture_release import MixtureRelease
    from robomind_assets.defs.in_process import materialize_reader

    for name in settings.mixtures:
        say("\n".join(mixture_lines(MixtureRelease(settings.warehouse, name).summary().to_pylist())))
    reported = materialize_reader(settings, demo.AGILEX, "dataset_report", Bars(demo.AGILEX))
    where = f" --warehouse {shlex.quote(settings.warehouse)}" if warehouse else ""
    activate = "" if shutil.which("robomind") else f"\n  source {shlex.quote(f'{sys.prefix}/bin/activate')}"
    say(f"""
Try next, or follow docs/tutorial.md:{activate}
  cd {shlex.quote(str(folder))}
  robomind status{where}
  robomind ui{where}
  robomind train {demo.MIXTURE}{where} -- --steps=100   # needs the lerobot extra

See the episodes, and the faults that were found, in a browser:
  {reported.url}""")
