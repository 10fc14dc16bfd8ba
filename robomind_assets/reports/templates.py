"""How every page is rendered: users' text is escaped, and a name that is missing is an error."""

from pathlib import Path

import jinja2


def environment(folder: Path) -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["thousands"] = "{:,.0f}".format
    return templates
