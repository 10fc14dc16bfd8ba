"""Labels from an episode's path and from the files that RoboMIND ships beside its episodes."""

import json
import re
from functools import cache

from pydantic import BaseModel, TypeAdapter, ValidationError, field_validator

from robomind_assets import storage
from robomind_assets.formats.base import Labels
from robomind_assets.formats.hdf5 import robotwin
from robomind_assets.formats.hdf5.paths import RobomindPath, task_and_split
from robomind_assets.formats.sheets import read_csv
from robomind_assets.model.errors import RobomindError, first_problem
from robomind_assets.model.records import RawFile, Step
from robomind_assets.storage.outages import AccessDenied

INSTRUCTIONS = re.compile(r"RoboMIND_v[\d_]+instr\.csv", re.IGNORECASE)
ANNOTATIONS = "language_description_annotation_json"
DESCRIPTION = "zh_description.txt"
NO_STEP = "[none]"


class Labeller:
    """Labels episodes, reading each folder and sidecar once."""

    def __init__(self, options: storage.Options) -> None:
        self._options = options
        self._beside = cache(self._read_beside)
        self._description = cache(self._read_description)

    def __call__(self, raw: RawFile) -> Labels:
        place = RobomindPath.of(raw.path)
        if place is None and robotwin.is_episode(raw):
            return robotwin.labels(raw.path, self._read_description)
        if place is None:
            return Labels(*task_and_split(raw.path))
        embodiment = raw.path.removesuffix("/" + "/".join(place.parts[1:]))
        instructions, steps = self._beside(embodiment, place.embodiment)
        description = self._description(f"{embodiment}/{place.task}/{DESCRIPTION}")
        return Labels(
            task=place.task,
            split=place.split,
            success=place.success,
            failure_reason=place.failure_reason,
            instruction=instructions.get(place.task),
            description=description,
            steps=steps.get("/".join(place.parts[:-1]), []),
        )

    def _read_beside(self, folder: str, embodiment: str) -> tuple[dict[str, str], dict[str, list[Step]]]:
        """The sidecars at and above a folder. The nearest has the last word."""
        parent = folder.rpartition("/")[0]
        instructions, steps = ({}, {}) if not parent or parent.endswith("/") else self._beside(parent, embodiment)
        try:
            names = storage.children(folder, self._options)
        except OSError, AccessDenied:
            names = []  # Folders above the data may be closed to us.
        for name in names:
            path = f"{folder}/{name}"
            if INSTRUCTIONS.fullmatch(name):
                instructions = instructions | read_instructions(self._text(path), path)
            elif name.lower() == ANNOTATIONS:
                for file in sorted(storage.list_files(path, self._options)):
                    text = self._text(file) if file.lower().endswith(".json") else ""
                    # Most files are about other robots, and parsing them is the slowest part of a build with no work.
                    if embodiment in text or json.dumps(embodiment)[1:-1] in text:
                        steps = steps | read_steps(text, file)
        return instructions, steps

    def _read_description(self, path: str) -> str | None:
        return self._text(path).strip() or None if storage.exists(path, self._options) else None

    def _text(self, path: str) -> str:
        try:
            return storage.read_bytes(path, self._options).decode("utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise RobomindError(f"{path} cannot be read: {error}. Save it as UTF-8, or remove it.") from error


def read_instructions(text: str, path: str) -> dict[str, str]:
    """Instruction by task. Task names keep their case, since RoboMIND has two that differ only in it."""
    sheet = read_csv(text, path, lambda names: "task" in names and "instruction" in names)
    if sheet is None:
        raise RobomindError(
            f"{path} has no header with the columns task and instruction. Add one, or download it again."
        )
    instructions: dict[str, str] = {}
    for line, cells in sheet.rows:
        task, instruction = cells[sheet.header.index("task")], cells[sheet.header.index("instruction")]
        if task and instruction and instructions.setdefault(task, instruction) != instruction:
            raise RobomindError(f"{path}, line {line}: task {task} has two different instructions. Keep one.")
    return instructions


class _Step(BaseModel):
    step_description: str
    start_frame: int
    end_frame: int

    @field_validator("start_frame", "end_frame", mode="before")
    @classmethod
    def _frame_number(cls, value: object) -> object:
        """Frames are written as camera_top_0064.jpg."""
        match = re.search(r"(?<!\d)(\d{1,9})\.[a-zA-Z]+\s*$", value) if isinstance(value, str) else None
        return match[1] if match else value


class _Response(BaseModel):
    steps: list[_Step]

    @field_validator("steps", mode="before")
    @classmethod
    def _without_placeholders(cls, steps: object) -> object:
        if not isinstance(steps, list):
            return [] if steps in (None, NO_STEP) else steps
        return [step for step in steps if NO_STEP not in (step.values() if isinstance(step, dict) else [step])]


class _Annotation(BaseModel):
    id: str
    response: _Response


def read_steps(text: str, path: str) -> dict[str, list[Step]]:
    """Steps by the path of an episode's `data` folder, from the embodiment folder down."""
    try:
        records = TypeAdapter(list[_Annotation]).validate_json(text)
    except ValidationError as error:
        raise RobomindError(f"{path}: {first_problem(error)}. Correct it, or download it again.") from None
    return {
        record.id.strip().replace("\\", "/").strip("/"): [
            Step(description=step.step_description.strip(), start_frame=step.start_frame, end_frame=step.end_frame)
            for step in record.response.steps
        ]
        for record in records
    }
