"""Reading a dataset's `labels` sheet: which episodes each row names, and the typed values that it gives them."""

import difflib
import hashlib
import math
import re
import unicodedata
from collections import Counter
from functools import lru_cache
from typing import Any

from robomind_assets.dataset.own_columns import RESERVED_NAMES
from robomind_assets.formats.hdf5.paths import SPLITS
from robomind_assets.formats.sheets import Sheet, read_sheet
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.layout import Frozen

NAMING = ("episode", "episode_key", "episode_index")
CORRECTED = ("success", "failure_reason", "instruction", "split")
OTHER_INSTRUCTION = re.compile(r"instruction_?\d+")
# As people type them, and as Excel writes its own in English, German, French and Spanish.
BOOLEANS = dict.fromkeys(("true", "yes", "wahr", "vrai", "verdadero"), True)
BOOLEANS |= dict.fromkeys(("false", "no", "falsch", "faux", "falso"), False)
OUTCOMES = BOOLEANS | dict.fromkeys(("1", "1.0", "y", "t", "success", "succeeded"), True)
OUTCOMES |= dict.fromkeys(("0", "0.0", "n", "f", "fail", "failed", "failure"), False)
NO_VALUE = {"", "-", "\u2013", "\u2014", "n/a", "#n/a", "na", "nan", "null", "none", "\\n"}
SPREADSHEET_ERROR = re.compile(r"#(REF!|VALUE!|DIV/0!|NAME\?|NUM!|NULL!|SPILL!)")
# A leading zero, or more digits than 64 bits hold, marks a code and not a number.
NUMBER = re.compile(r"[+-]?((0|[1-9]\d{0,17})([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")
GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
# Thousands that cannot be taken for decimals: 1,250.5 or 1.250,5 or 1,250,000 or 1 250.
CLEARLY_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(?:([ '])|([.,])(?=\d{3}[.,]))\d{3}((\1|\2)\d{3})*((?!\2)[.,]\d+)?")
TEXT_SUFFIXES = ("_id", "_text")
INDEX = re.compile(r"(\d{1,18})(\.0*)?")


class LabelRow(Frozen):
    """`names` are keys or patterns as text, and indexes as numbers. `values` leaves out the blank cells."""

    line: int
    names: tuple[int | str, ...]
    values: dict[str, bool | int | float | str]


class LabelSheet(Frozen):
    """`written` is the digest of the file that `robomind copy` wrote from these rows."""

    path: str = ""
    columns: tuple[str, ...] = ()
    rows: tuple[LabelRow, ...] = ()
    written: str = ""

    @property
    def own_columns(self) -> list[str]:
        return [name for name in self.columns if name not in CORRECTED and not OTHER_INSTRUCTION.fullmatch(name)]


def file_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


@lru_cache(maxsize=1)
def parse_labels(data: bytes, path: str) -> LabelSheet:
    """Every stage that uses labels asks for them, so the last sheet is kept."""
    sheet = read_sheet(data, path, lambda names: any(name in NAMING for name in names))
    if sheet is None:
        raise RobomindError(
            f"{path} has no header with a column named episode, episode_key or episode_index. "
            "Add one that says which episodes each row is about."
        )
    _check_header(sheet.header, path)
    columns = {name: _Column(sheet, name, path).values() for name in sheet.header if name}
    rows = []
    for number, (line, _) in enumerate(sheet.rows):
        given = {name: values[number] for name, values in columns.items() if values[number] is not None}
        names = tuple(given.pop(name) for name in NAMING if name in given)
        rows += [LabelRow(line=line, names=names, values=given)] if names or given else []
    return LabelSheet(path=path, columns=tuple(name for name in columns if name not in NAMING), rows=tuple(rows))


def _check_header(header: list[str], path: str) -> None:
    for name, times in Counter(filter(None, header)).items():
        if times > 1:
            numbered = " Number further instructions: instruction_2, instruction_3." * (name == "instruction")
            raise RobomindError(f"{path} has {times} columns named {name}. Rename or remove one.{numbered}")
        if name in (*NAMING, *CORRECTED) or OTHER_INSTRUCTION.fullmatch(name):
            continue
        if name in RESERVED_NAMES:
            raise RobomindError(
                f"{path}: episodes already have a column {name}, which a sheet cannot change. Rename or remove it. "
                f"A sheet corrects {', '.join(CORRECTED)}."
            )
        # A misspelt correction would pass for a column of the user's own, and correct nothing.
        for near in difflib.get_close_matches(name, set(CORRECTED).difference(header), n=1, cutoff=0.8):
            if not name.startswith(f"{near}_"):
                raise RobomindError(f"{path}: is the column {name} meant to be {near}? Name it so, or less like it.")


def _plain_number(cell: str) -> str:
    text = unicodedata.normalize("NFKC", cell).replace("\u2212", "-")
    grouped = CLEARLY_GROUPED.fullmatch(text)
    return text.replace(grouped[1] or grouped[2], "") if grouped else text


class _Column:
    """One column's cells as values of one type, with None for no value."""

    def __init__(self, sheet: Sheet, name: str, path: str) -> None:
        self._sheet, self._name, self._path = sheet, name, path
        position = sheet.header.index(name)
        self._cells = {line: cells[position] for line, cells in sheet.rows}
        self._filled = {line: cell for line, cell in self._cells.items() if cell.lower() not in NO_VALUE}

    def values(self) -> list[Any]:
        for line, cell in self._filled.items():
            if SPREADSHEET_ERROR.fullmatch(cell):
                raise self._error(line, "Correct its formula.")
        typed = self._typed()
        return [typed.get(line) for line in self._cells]

    def _typed(self) -> dict[int, Any]:
        name, filled = self._name, self._filled
        if name in NAMING:
            return {line: self._episode(line, cell) for line, cell in filled.items()}
        if name == "success":
            return self._looked_up(OUTCOMES, "Write true or false, or leave it blank.")
        if name == "split":
            return self._looked_up(SPLITS, "Write train or val, or leave it blank.")
        if name in CORRECTED or OTHER_INSTRUCTION.fullmatch(name):
            return {line: " ".join(cell.replace("\0", "").split()) for line, cell in filled.items()}
        if name.endswith(TEXT_SUFFIXES):
            return dict(filled)
        if all(cell.lower() in BOOLEANS for cell in filled.values()):
            return {line: BOOLEANS[cell.lower()] for line, cell in filled.items()}
        numbers = {line: number for line, cell in filled.items() if NUMBER.fullmatch(number := _plain_number(cell))}
        if 2 * len(numbers) > len(filled):
            for line in sorted(filled.keys() - numbers.keys()):
                raise self._error(line, f"The others are numbers. Correct it, or name the column {name}_text.")
            return self._numbers(numbers)
        # Among words, "none" is a word too.
        return filled | {line: cell for line, cell in self._cells.items() if cell.lower() == "none"}

    def _episode(self, line: int, cell: str) -> int | str:
        if self._name != "episode_key" and (index := INDEX.fullmatch(cell)):
            return int(index[1])
        if self._name == "episode_index":
            raise self._error(line, "Write a whole number, or name the column episode to use keys and patterns.")
        return cell

    def _looked_up(self, known: dict[str, Any], remedy: str) -> dict[int, Any]:
        for line, cell in self._filled.items():
            if cell.lower() not in known:
                raise self._error(line, remedy)
        return {line: known[cell.lower()] for line, cell in self._filled.items()}

    def _numbers(self, cells: dict[int, str]) -> dict[int, Any]:
        if all(re.fullmatch(r"[+-]?\d+", cell) for cell in cells.values()):
            return {line: int(cell) for line, cell in cells.items()}
        # A comma may group thousands, and so may a point where semicolons show that the decimal mark is a comma.
        marks = {mark for cell in cells.values() for mark in ".," if mark in cell}
        decimal = {mark for cell in cells.values() for mark in marks if mark in cell and not GROUPED.fullmatch(cell)}
        if marks == {"."} and self._sheet.delimiter != ";":
            decimal = marks
        for line, cell in cells.items():
            if GROUPED.fullmatch(cell) and cell[-4] not in decimal:
                raise self._error(line, "It may be thousands or a decimal. Drop the grouping, or save as .xlsx.")
            if not math.isfinite(float(cell.replace(",", "."))):
                raise self._error(line, "It is too large for a number. Correct it.")
        return {line: float(cell.replace(",", ".")) for line, cell in cells.items()}

    def _error(self, line: int, remedy: str) -> RobomindError:
        return RobomindError(f"{self._path}, line {line}: {self._name} is {self._cells[line]!r}. {remedy}")
