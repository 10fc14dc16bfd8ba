"""The code location that `robomind ui` and the checkout's `definitions.py` serve."""

import dagster as dg

from robomind_assets.defs.factory import definitions

defs = definitions(executor=dg.in_process_executor)
