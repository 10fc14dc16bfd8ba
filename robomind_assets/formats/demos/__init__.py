"""Many episodes in one HDF5 file, as `data/demo_<N>`: robomimic, MimicGen, LIBERO and Isaac Lab."""

from functools import partial

from robomind_assets.formats import arrays
from robomind_assets.formats.arrays import check, interpret, labeller
from robomind_assets.formats.demos.demo import open_demo
from robomind_assets.formats.demos.listing import find

__all__ = ["check", "describe", "find", "interpret", "labeller", "read"]

ROW_NUMBERS = ()

describe, read = partial(arrays.describe, open_demo), partial(arrays.read, open_demo)
