"""Making LeRobot's settings load on Python 3.14, in its commands and from its checkpoints."""

from functools import cache
from typing import Any

from robomind_assets.imports import require


@cache
def patch_lerobot() -> None:
    """Call this before LeRobot loads a checkpoint. `robomind train` does so itself.

    LeRobot's parser, draccus 0.11, gives argparse types such as `str | None`, which Python 3.14 refuses.
    """
    field = require("draccus.wrappers.field_wrapper", "lerobot").FieldWrapper
    options_of = field.get_arg_options

    def with_callable_type(self: Any) -> dict[str, Any]:
        options: dict[str, Any] = options_of(self)
        if not callable(annotation := options.get("type", str)):
            # draccus takes every value as text anyway, and shows the type only in the help.
            options |= {"type": str, "metavar": str(annotation).replace(" ", "")}
        return options

    field.get_arg_options = with_callable_type
