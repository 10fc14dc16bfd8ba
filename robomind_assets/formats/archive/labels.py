"""Labels from the sidecars that lie inside an archive. Those beside it are read as for any file."""

import json
from collections.abc import Mapping

from robomind_assets.formats.hdf5.paths import RobomindPath
from robomind_assets.formats.hdf5.sidecars import DESCRIPTION, INSTRUCTIONS, read_instructions
from robomind_assets.model.errors import RobomindError


def is_sidecar(path: str) -> bool:
    name = path.rpartition("/")[2]
    return name == DESCRIPTION or bool(INSTRUCTIONS.fullmatch(name))


def decoded(content: bytes, origin: str) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise RobomindError(f"{origin} is not UTF-8: {error}. Unpack the archive, and save the file so.") from error


class PackedLabels:
    def __init__(self, texts: Mapping[str, str]) -> None:
        """`texts` are the sidecars, by the paths that they would be unpacked to."""
        self._texts = texts
        sheets = sorted((path for path in texts if not path.endswith(DESCRIPTION)), key=len)
        self._instructions = [(path.rpartition("/")[0], read_instructions(texts[path], path)) for path in sheets]

    def of(self, path: str) -> str:
        """The fields of `Labels` that the sidecars give one episode, as JSON. The nearest sheet has the last word."""
        if (place := RobomindPath.of(path)) is None:
            return ""
        task_folder = path.removesuffix("/" + "/".join(place.parts[2:]))
        found = {"description": self._texts.get(f"{task_folder}/{DESCRIPTION}", "").strip()}
        for folder, instructions in self._instructions:
            if path.startswith(f"{folder}/") and place.task in instructions:
                found["instruction"] = instructions[place.task]
        return json.dumps({name: text for name, text in found.items() if text})
