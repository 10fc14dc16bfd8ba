"""Settings that name a stream which no source has. One episode may lack a camera; if all do, the name is wrong."""

from collections.abc import Sequence

from robomind_assets.formats.hdf5.robots import suggestion
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.layout import Layout, key_safe, unqualified
from robomind_assets.model.records import RawFile
from robomind_assets.settings import DatasetSettings


def refuse_unknown_names(dataset: str, files: Sequence[RawFile], settings: DatasetSettings) -> None:
    if not (settings.cameras or settings.depth or settings.instruction):
        return
    described = [raw for raw in files if raw.source_layout]
    if not any(raw.present and not raw.rejection for raw in described):
        return  # Nothing has been read with these settings.
    known: set[str] = set()
    for layout in map(Layout.parse, {raw.source_layout for raw in described}):
        known.update(layout.skipped)
        known.update(name for camera in layout.cameras for name in (camera.name, unqualified(camera.source)))

    def refusal(key: str, name: str, content: str) -> RobomindError:
        return RobomindError(
            f"No episode of {dataset} has {content} at {name}, which `{key}` names.{suggestion(name, known)} "
            "Correct it in robomind.toml, or remove it there. `robomind inspect` shows what a source holds."
        )

    for key, names in (("cameras", settings.cameras), ("depth", settings.depth)):
        for name in names:
            is_pattern = bool(set(name) & set("*?["))
            if not is_pattern and not {name, key_safe(name)} & known:
                raise refusal(key, name, "pictures")
    if settings.instruction and not any(raw.source_instruction for raw in described):
        raise refusal("instruction", settings.instruction, "text")
