"""The code location that `robomind ui` and the checkout's `definitions.py` serve."""

import dagster as dg

from robomind_assets.defs import definitions

# The UI keeps every event. The terminal gets progress and errors, without Dagster's debug log.
console = dg.colored_console_logger.configured({"log_level": "INFO"})
defs = dg.Definitions.merge(definitions(executor=dg.in_process_executor), dg.Definitions(loggers={"console": console}))
