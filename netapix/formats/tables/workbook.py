"""Reads a sheet of an `.xlsx`, with the types that its cells have."""

import re
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from netapix import notices
from netapix.errors import DataError, format_list, missing_extra, suggestion
from netapix.formats.tables import LayoutHints
from netapix.formats.tables.cells import Cells
from netapix.formats.tables.conversion import to_cells
from netapix.formats.tables.forking import require_polars_threads
from netapix.formats.tables.layout import HEAD_ROWS, guess_layout, max_name_matches
from netapix.formats.tables.quoting import TextRow
from netapix.formats.tables.table import DataTable, columns_to_dict
from netapix.formats.tables.totals import is_summary_label
from netapix.formats.tables.typed_cells import UnreadableCells

try:
    import python_calamine
except ImportError:
    raise missing_extra("Reading .xlsx", "python-calamine", "xlsx") from None

Grid = list[list[Any]]  # rows of cells from A1 on, with "" for an empty one
# A cell's XML with a formula but no value. A formula whose result is an empty text has t="str".
_UNCALCULATED_FORMULA = re.compile(
    rb'<c r="([A-Z]+)([0-9]+)"(?![^>]*t="str")[^>]*><f[^>]*>[^<]*</f>(?:<v ?/>|<v></v>)?</c>'
)


def from_workbook(path: Path, hints: LayoutHints) -> DataTable:
    """Read one sheet of a workbook as a table."""
    require_polars_threads()
    try:
        with path.open("rb") as file:
            sheet = _choose_sheet(path, python_calamine.load_workbook(file), hints)
            grid = _read_grid(sheet)
    except python_calamine.CalamineError as error:
        raise DataError(f"{path}: this is no workbook that can be read ({str(error).splitlines()[0]})") from None

    layout = guess_layout(path, _head_rows(grid), hints)
    first_data_line = layout.first_row.line + 1 if layout.has_header else layout.first_row.line
    lines = [line for line, row in enumerate(grid, 1) if line >= first_data_line and _has_value(row)]
    if not lines:
        raise DataError(f"{path}: this table has a header but no rows")
    columns = list(zip(*(grid[line - 1] for line in lines), strict=True))
    names = layout.names([_has_value(column) for column in columns])

    uncalculated = _uncalculated_columns(path, sheet.name, grid, first_data_line)
    cells: list[tuple[str, Cells]] = []
    for index, name in names.items():
        title = f"{path}: column '{name}'"
        if index in uncalculated:
            message = f"{title} has formulas that were never calculated; open it in a spreadsheet program, and save it"
            cells.append((name, UnreadableCells(message)))
        else:
            cells.append((name, to_cells([_cell_value(cell) for cell in columns[index]], title)))

    blank_lines = tuple(sorted(set(range(first_data_line, lines[-1])) - set(lines)))
    return DataTable(
        source=path,
        cells=columns_to_dict(path, cells),
        lines=np.array(lines),
        folder=path.parent,
        is_csv_or_workbook=True,
        blank_lines=blank_lines,
    )


def _has_value(cells: Iterable[object]) -> bool:
    return any(cell != "" for cell in cells)


def _uncalculated_columns(path: Path, sheet_name: str, grid: Grid, first_data_line: int) -> set[int]:
    """The columns with a formula but no value in a row of data. One in a row of totals does no harm."""
    columns = set()
    for line, column in _uncalculated_cells(path, sheet_name):
        if line < first_data_line or column in columns:
            continue
        row = grid[line - 1] if line <= len(grid) else []  # the grid ends at the last value
        if not any(map(is_summary_label, row)):
            columns.add(column)
    return columns


def _uncalculated_cells(path: Path, sheet_name: str) -> list[tuple[int, int]]:
    """The line and column of each formula without a value, as scripts write them. Calamine reads them as empty."""
    try:
        with zipfile.ZipFile(path) as archive:
            sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
            attributes = next(sheet.attrib for sheet in sheets if sheet.get("name") == sheet_name)
            link_id = next(value for key, value in attributes.items() if key.endswith("}id"))
            links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
            target = next(link.attrib["Target"] for link in links if link.get("Id") == link_id)
            content = archive.read(target[1:] if target.startswith("/") else f"xl/{target}")
    except (KeyError, StopIteration, zipfile.BadZipFile, ElementTree.ParseError):
        return []  # calamine also reads other formats under this suffix
    return [(int(line), _column_index(letters.decode())) for letters, line in _UNCALCULATED_FORMULA.findall(content)]


def _column_index(letters: str) -> int:
    """0 for A, and 26 for AA."""
    number = 0
    for letter in letters:
        number = 26 * number + ord(letter) - ord("A") + 1
    return number - 1


def _cell_value(cell: Any) -> Any:
    """A cell's value as the sheet shows it. A workbook stores integers as floats. An empty cell is None."""
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53:
        return int(cell)
    return None if cell == "" else cell


def _head_rows(grid: Grid) -> list[TextRow]:
    """The first rows that are not blank, as text, from which the layout is guessed."""
    rows = []
    for line, row in enumerate(grid[: 2 * HEAD_ROWS], 1):
        cells = ["" if cell == "" else str(_cell_value(cell)).strip() for cell in row]
        if any(cells):
            rows.append(TextRow(line=line, last_line=line, cells=cells))
    return rows


def _choose_sheet(path: Path, workbook: Any, hints: LayoutHints) -> Any:
    """The sheet that `hints` names, or else the best one.

    A sheet with any expected column is preferred, then a visible one, then the one with the most expected columns.
    """
    names = [sheet.name for sheet in workbook.sheets_metadata if sheet.typ == python_calamine.SheetTypeEnum.WorkSheet]
    if hints.sheet:
        matching = [name for name in names if name.casefold() == hints.sheet.casefold()]
        if not matching:
            raise DataError(f"{path}: there is no sheet '{hints.sheet}'; {suggestion(hints.sheet, names)}")
        return workbook.get_sheet_by_name(matching[0], load_merged_cells=True)
    sheets = [workbook.get_sheet_by_name(name, load_merged_cells=True) for name in names]
    sheets = [sheet for sheet in sheets if sheet.height]
    if not sheets:
        raise DataError(f"{path}: this workbook is empty")

    visible_names = [
        sheet.name for sheet in workbook.sheets_metadata if sheet.visible == python_calamine.SheetVisibleEnum.Visible
    ]

    def preference(sheet: Any) -> tuple[bool, bool, int]:
        matches = max_name_matches(_head_rows(sheet.to_python(nrows=HEAD_ROWS)), hints.expected)
        return matches > 0, sheet.name in visible_names, matches

    chosen = max(sheets, key=preference)
    skipped = [sheet.name for sheet in sheets if sheet is not chosen]
    if skipped:
        notices.note(
            f"{path}: reading the sheet '{chosen.name}', and not {format_list(skipped)}; --sheet names another."
        )
    return chosen


def _read_grid(sheet: Any) -> Grid:
    """A sheet's cells. The value of a vertically merged cell is repeated in each row that it spans."""
    grid: Grid = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in grid[top + 1 : bottom + 1]:
            if left < len(row) and _has_value(row):  # a tall title leaves its rows blank
                row[left] = grid[top][left]
    return grid
