"""The built-in assets. Each takes its partition, calls one stage and reports on it.

Every module here is loaded, and no list names them. A module offers its `@dataset_asset` functions and, for assets
that exist only under certain settings, a function `assets_for(settings)` that returns them. Builds reuse their job
while the assets compare equal, so that function should cache what it makes.
"""

import importlib
import pkgutil
from functools import cache
from types import ModuleType

from robomind_assets.defs.declaration import DatasetAsset
from robomind_assets.settings import Settings


def built_in(settings: Settings) -> list[DatasetAsset]:
    found = [value for module in _modules() for value in vars(module).values() if isinstance(value, DatasetAsset)]
    found += [asset for module in _modules() if hasattr(module, "assets_for") for asset in module.assets_for(settings)]
    return list(dict.fromkeys(found))


@cache
def _modules() -> list[ModuleType]:
    return [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
