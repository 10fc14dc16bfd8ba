"""Telling cheaply when a dataset needs a build: each folder is walked once, and nothing is downloaded."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from robomind_assets import formats, storage, user_code
from robomind_assets.execution import stored_settings
from robomind_assets.execution.context import warehouse_errors
from robomind_assets.formats.base import Found
from robomind_assets.formats.hdf5.sidecar_files import sidecar_files
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.layout import digest
from robomind_assets.settings import DatasetSettings, Settings


@dataclass
class Inputs:
    """What a build of one dataset would be made from. `fault` says why its folders cannot be listed."""

    settings: DatasetSettings
    found: list[Found] = field(default_factory=list)
    fault: str = ""
    code_folder: str | None = None

    def version(self) -> str:
        """It changes with the settings, and with the size or time of any source, sidecar, labels sheet or module."""
        try:
            stamps = sorted(self._stamps())
        except (RobomindError, OSError) as error:
            stamps = [str(error)]  # The run will fail with this, where the user sees it.
        return digest(self.settings.model_dump_json(), self.fault, "\n".join(stamps))

    def _stamps(self) -> Iterator[str]:
        options = self.settings.storage_options
        watched = [self.settings.labels] if self.settings.labels else []
        if self.code_folder:
            for reference in self.settings.functions.values():
                watched += user_code.source_files(reference, self.code_folder)
        for found in self.found:
            if found.watched is not None:
                watched += found.watched
                continue
            sources = list(found.raw_files())
            yield from (f"{raw.path} {raw.fingerprint}" for raw in sources)
            watched += sidecar_files((raw.path for raw in sources if raw.format == "hdf5"), options)
        for path, file in zip(watched, storage.infos(watched, options), strict=True):
            yield f"{path} {storage.fingerprint(file)}"


def dataset_inputs(settings: Settings) -> dict[str, Inputs]:
    """Of every dataset under the data folder, in the settings or in the warehouse, by name."""
    with warehouse_errors(settings.warehouse):
        built = stored_settings.of_every_dataset(settings)
        in_force = settings.with_datasets({name: stored.dataset for name, stored in built.items()})
        chosen = stored_settings.for_discovery(settings) if settings.data else in_force
    finder = formats.Finder(chosen)
    inputs = {name: Inputs(stored.dataset) for name, stored in built.items()}
    for found in finder.under(settings.data) if settings.data else ():
        if not settings.dataset(found.dataset).path:
            inputs.setdefault(found.dataset, Inputs(chosen.dataset(found.dataset))).found.append(found)
    for name in dict.fromkeys([*(name for name, dataset in chosen.datasets.items() if dataset.path), *built]):
        own = inputs.setdefault(name, Inputs(chosen.dataset(name)))
        try:
            for folder in chosen.dataset(name).path:
                own.found += finder.placed(folder, name)
            # With no folder given, a dataset is built from those that it was last built from.
            for folder in () if settings.data or own.settings.path else built[name].row.folders:
                own.found += (found for found in finder.under(folder) if found.dataset == name)
        except RobomindError as error:
            own.fault = str(error)
    for name, own in inputs.items():
        own.code_folder = settings.code_folder(name)
    return dict(sorted(inputs.items()))
