"""Where the page's lines of settings go, and the command that applies them."""

import json
import shlex
from pathlib import Path
from typing import Any

from robomind_assets.lake.read.release import Release
from robomind_assets.model.records import SettingsRow


def where_to_edit(release: Release) -> dict[str, Any]:
    """A new file replaces the stored settings, so where there is no file they come along as `stored`."""
    row = next(iter(release.database.rows(SettingsRow)), None)
    file = row.file if row and row.file and Path(row.file).is_file() else None
    command = ["robomind", "build", release.dataset, "--warehouse", release.warehouse]
    return {
        "file": file,
        "command": shlex.join(command + (["--config", file] if file else [])),
        "stored": json.loads(row.settings) if row and not file else {},
    }
