"""Tables that people keep in CSV or Excel files, as rows of text. What the columns mean is up to the caller."""

import csv
import datetime
import io
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from robomind_assets.model.errors import RobomindError

MOST_TITLE_LINES = 50
DELIMITERS = ",;\t|"
WORKBOOKS = (".xlsx", ".xlsm")
OTHER_WORKBOOKS = (".xls", ".xlsb", ".ods", ".numbers")

# Takes a row's cells as column names.
type IsHeader = Callable[[list[str]], bool]


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class Sheet:
    """Each row has a stripped cell for each name in `header`. Blank rows and repeats of the header are left out."""

    header: list[str]
    rows: list[Row]
    delimiter: str | None = None


def column_name(text: str) -> str:
    """ "Grasp quality (1-5)" becomes grasp_quality_1_5, which SQL takes without quotes."""
    return re.sub(r"[\W_]+", "_", text.lower()).strip("_")


def read_sheet(data: bytes, path: str, is_header: IsHeader) -> Sheet | None:
    """None if no row near the top is the header."""
    if path.lower().endswith(OTHER_WORKBOOKS):
        raise RobomindError(f"{path} is in a format that is not read. Save it as .xlsx, or as CSV UTF-8.")
    if path.lower().endswith(WORKBOOKS):
        return _read_workbook(data, path, is_header)
    try:
        return read_csv(data.decode("utf-8-sig"), path, is_header)
    except UnicodeDecodeError as error:
        raise RobomindError(f"{path} is not UTF-8 text: {error}. Save it as CSV UTF-8, or as .xlsx.") from error


def read_csv(text: str, path: str, is_header: IsHeader) -> Sheet | None:
    lines = io.StringIO(text, newline="").readlines()
    try:
        for number, line in enumerate(lines[:MOST_TITLE_LINES]):
            forms: list[dict[str, Any]] = [{"delimiter": mark, "skipinitialspace": True} for mark in DELIMITERS]
            # A header may hold another delimiter within a name, so the one that gives the most columns is tried first.
            for form in sorted(forms, key=lambda form: -line.count(form["delimiter"])):
                if is_header(list(map(column_name, next(csv.reader([line], **form), [])))):
                    return _sheet(_csv_rows(lines, number, form, path), path, form["delimiter"])
    except csv.Error as error:
        raise RobomindError(f"{path} is not valid CSV: {error}. Correct it, or save it again.") from error
    return None


def _csv_rows(lines: list[str], skipped: int, form: dict[str, Any], path: str) -> Iterator[Row]:
    # Strictly, or a quote left open would swallow the rows after it.
    reader, line = csv.reader(lines[skipped:], strict=True, **form), skipped + 1
    try:
        for cells in reader:
            yield Row(line, cells)
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise RobomindError(f"{path}, line {line}: not valid CSV: {error}. Correct its quotes.") from error


def _sheet(rows: Iterable[Row], path: str, delimiter: str | None = None) -> Sheet:
    """The first row is the header."""
    first, *others = rows
    header, kept = list(map(column_name, first.cells)), []
    width = max(number for number, name in enumerate(header, 1) if name)
    for line, cells in others:
        cells = [cell.strip() for cell in cells] + [""] * (len(header) - len(cells))
        if not any(cells) or list(map(column_name, cells[:width])) == header[:width]:
            continue
        # An unquoted delimiter spills text into the next cell. A bare number under no name is only a row index.
        spilt = any(cells[len(header) :]) or any(cell and not cell.isdigit() for cell in cells[width : len(header)])
        if spilt and delimiter:
            raise RobomindError(
                f"{path}, line {line}: more cells than columns. Put quotes around text that holds {delimiter!r}, "
                "and give every column a name."
            )
        kept.append(Row(line, cells[: len(header)]))
    return Sheet(header, kept, delimiter)


def _read_workbook(data: bytes, path: str, is_header: IsHeader) -> Sheet | None:
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # It warns of styles and extensions that it would not save.
            values, formulas = (openpyxl.load_workbook(io.BytesIO(data), data_only=only) for only in (True, False))
    except Exception as error:  # A damaged workbook fails in any way that its zip and XML parsers can.
        raise RobomindError(f"{path} is not an Excel workbook ({error}). Save it again, without a password.") from error
    headers = {
        page.title: number
        for page in values.worksheets
        if page.sheet_state == "visible" and (number := _header_line(page, is_header))
    }
    if len(headers) > 1:
        raise RobomindError(f"{path} has a table on several sheets: {', '.join(headers)}. Keep one, or hide the rest.")
    for title, number in headers.items():
        return _sheet(_workbook_rows(values[title], formulas[title], number, path), path)
    return None


def _header_line(page: Any, is_header: IsHeader) -> int | None:
    rows = enumerate(page.iter_rows(max_row=MOST_TITLE_LINES, values_only=True), 1)
    return next((number for number, row in rows if is_header([column_name(_text(value)) for value in row])), None)


def _workbook_rows(page: Any, formulas: Any, first: int, path: str) -> Iterator[Row]:
    # Cells merged down a column give their value to each row.
    merged = {
        (row, block.min_col): page.cell(block.min_row, block.min_col)
        for block in page.merged_cells.ranges
        for row in range(block.min_row, block.max_row + 1)
    }
    for line, row in enumerate(page.iter_rows(min_row=first), first):
        for cell in row:
            if cell.value is None and cell.data_type == "n" and formulas[cell.coordinate].data_type == "f":
                raise RobomindError(
                    f"{path}, line {line}: the formula in {cell.coordinate} has no saved result. "
                    "Open the workbook in a spreadsheet program, and save it."
                )
        yield Row(line, [_text(merged.get((line, cell.column), cell).value) for cell in row])


def _text(value: object) -> str:
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else str(value)
