"""Where the cells lie in a text as spreadsheets export it: any usual separator, title rows, blank rows and quotes."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from netapix.errors import DataError
from netapix.formats.cells import GAPS, marks_of

SEPARATORS = {"tab": "\t", "semicolon": ";", "comma": ",", "bar": "|"}
HEAD = 2**16  # characters that the layout is judged by, and as many more as some rows take
CHUNK = 2**22  # characters that are split at a time
# Once their quotes are resolved, cells are joined by the first, and hold the second for each line break.
UNIT, BREAK = "\x1f", "\x1e"


class Chunk(NamedTuple):
    """Whole rows without quotes, one to a line."""

    text: str
    separator: str
    lines: np.ndarray | int  # of each row in the file, or of the first if they follow each other


def _rows(path: Path, text: str, separator: str, literal: bool = False) -> Iterator[tuple[int, list[str]]]:
    """The rows that are neither blank nor comments, with their last lines' numbers."""
    quoting = csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL
    lines = (found[0] for found in re.finditer(r"[^\n]*\n|[^\n]+", text))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, quoting=quoting)  # type: ignore[arg-type,unused-ignore]
    try:
        for row in reader:
            if "".join(row).strip() and not (len(row) == 1 and row[0].startswith(("#", "sep="))):
                yield reader.line_num, [_unquoted(cell) for cell in row] if literal else row
    except csv.Error as error:
        raise DataError(f"{path}, line {reader.line_num}: {error}; is a quote left open above it?") from None


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if len(cell := cell.strip()) > 1 and cell[0] == cell[-1] == '"' else cell


def head_of(text: str) -> str:
    end = 0
    for _ in range(8):
        end = text.find("\n", end) + 1 or len(text)
    return text[: text.find("\n", max(end, HEAD)) + 1 or len(text)]


def separator_of(path: Path, head: str) -> str:
    """The one that gives the most rows of one length. Decimal commas split rows evenly too, but not the header."""

    def agreement(separator: str) -> int:
        lengths = Counter(len(cells) for _, cells in itertools.islice(_rows(path, head[:HEAD], separator), 50))
        return max((count for length, count in lengths.items() if length > 1), default=0)

    best = max(SEPARATORS.values(), key=agreement)
    first = next(_rows(path, head[:HEAD], best), (0, []))[1]
    # A single column of decimal commas would otherwise pass for two under a title.
    column = r"[^\n]*\n+(?:\s*[-+]?\d+(?:,\d+)?[ \t]*(?:\n+|$))+"
    return ";" if best == "," and len(first) == 1 and re.fullmatch(column, head[: 2**10].rpartition("\n")[0]) else best


def quotes_are_letters(text: str, separator: str) -> bool:
    """Whether no quote holds a separator or a line break in: every line has as many cells with its quotes ignored."""
    counts: list[int] = []
    for start, stop in _stretches(text, 0):
        lines = _lines(text[start:stop])
        counts += (
            lines.filter(lines.str.strip_chars() != "")
            .str.count_matches(separator, literal=True)
            .rle()
            .struct.field("value")
            .to_list()
        )
    held = re.compile(
        rf'(?:^|{re.escape(separator)}) *"[^"\n]*{re.escape(separator)}[^"\n]*"(?:$|{re.escape(separator)})',
        re.MULTILINE,
    )
    return len(set(itertools.dropwhile(lambda count: count == 0, counts))) == 1 and not held.search(text, 0, HEAD)


def top_rows(path: Path, head: str, separator: str, literal: bool) -> list[tuple[int, list[str]]]:
    """From where the table starts. Titles fill fewer cells than its rows do, and a header may leave one empty."""
    found = [
        (line, [cell.strip() for cell in cells])
        for line, cells in itertools.islice(_rows(path, head, separator, literal), 200)
    ]
    if not found:
        raise DataError(f"{path}: this table is empty")
    filled = [sum(map(bool, cells)) for _, cells in found]
    usual = max(Counter(filled[len(filled) // 2 :]).items(), key=lambda item: item[::-1])[0]
    start = next(index for index, count in enumerate(filled) if count >= min(usual, max(2, usual - 1)))
    texts = itertools.takewhile(lambda index: not any(map(marks_of, found[index][1])), range(start, len(found)))
    return found[max(texts, key=filled.__getitem__, default=start) :]


def has_header(rows: list[list[str]], expected: Collection[str]) -> bool:
    """Whether the first row holds names. `expected` are some that the user or a model has for the columns."""
    first, below = rows[0], rows[1:]
    columns = [
        [cell for cell in column if cell]
        for column in itertools.islice(itertools.zip_longest(*below, fillvalue=""), len(first))
    ]
    pairs = list(zip(first, columns, strict=False))
    if any(re.fullmatch(r"column[0-9]+", name) for name in expected) and not set(expected) & set(first):
        return False
    if set(expected) & set(first) or not below:
        return bool(set(expected) & set(first)) or not all(map(marks_of, filter(None, first)))
    if any(
        cell and not marks_of(cell) and cell.lower() not in GAPS and _mostly_numbers(column) for cell, column in pairs
    ):
        return True
    if len(first) > 2 and first == [str(number) for number in range(len(first))]:  # pandas numbers unnamed columns
        return True
    # Columns of a few words that recur tell a name, which does not, from one more word.
    few = [(cell, Counter(column)) for cell, column in pairs if len(column) >= 20 and not _mostly_numbers(column)]
    recurs = [
        cell in counts
        for cell, counts in few
        if cell and 5 * len(counts) <= counts.total() and min(counts.values()) > 1
    ]
    return 2 * sum(recurs) <= len(recurs) if recurs else not any(map(marks_of, first))


def _mostly_numbers(cells: list[str]) -> bool:
    return 2 * sum(bool(marks_of(cell)) for cell in cells[:9]) > len(cells[:9])


def _stretches(text: str, start: int) -> Iterator[tuple[int, int]]:
    while start < len(text):
        stop = text.find("\n", start + CHUNK) + 1 or len(text)
        yield start, stop
        start = stop


def _lines(text: str) -> pl.Series:
    return pl.Series([text.removesuffix("\n")]).str.split("\n")[0]


def chunks_of(path: Path, text: str, separator: str, literal: bool, first_line: int, width: int) -> Iterator[Chunk]:
    start = 0
    for _ in range(first_line - 1):
        start = text.find("\n", start) + 1 or len(text)
    if text.find('"', start) < 0:
        for begin, end in _stretches(text, start):
            yield Chunk(text[begin:end], separator, first_line)
            first_line += text.count("\n", begin, end)
        return
    rows, last = itertools.dropwhile(lambda row: row[0] < first_line, _rows(path, text, separator, literal)), None
    while some := list(itertools.islice(rows, max(1, 2**17 // width))):
        joined = [UNIT.join(cells) for _, cells in some]
        for index, row in enumerate(joined):
            if "\n" in row:
                _check_quote(path, *some[index], separator, last or some[index - 1][1])
                joined[index] = row.replace("\n", BREAK)
        last = some[-1][1]
        yield Chunk("\n".join(joined), UNIT, np.array([line for line, _ in some]))


def _check_quote(path: Path, line: int, cells: list[str], separator: str, neighbour: list[str]) -> None:
    """A cell may hold line breaks, but not lines that are rows: with as many cells, and numbers in the same places."""

    def shape(row: list[str]) -> list[bool]:
        return [bool(marks_of(cell)) for cell in row]

    wanted = shape(neighbour)
    for cell in cells:
        inner = [next(csv.reader([text], delimiter=separator), []) for text in cell.split("\n")[1:] if text]
        rows = [row for row in inner if len(row) == len(wanted) > 1]
        like = (
            sum(shape(row) == wanted for row in rows)
            if any(wanted)
            else sum(bool(set(row) & set(neighbour)) for row in rows)
        )
        # A stray quote swallows nothing but rows, save the one that it ends in. Prose has other lines among them.
        if len(rows) >= max(0.95 * len(inner) - 1, (len(inner) + 1) / 2) and (like or len(rows) > 10):
            start = line - sum(own.count("\n") for own in cells) + cell.endswith("\n")
            raise DataError(
                f"{path}, line {start}: a quote opens here and swallows the {len(inner):,} lines after it; "
                "close it, or write it twice"
            )


def split(path: Path, chunk: Chunk, width: int, top: int) -> tuple[pl.Series, np.ndarray]:
    """A chunk's cells row by row, `width` for each, and each row's line."""
    rows, separator = _lines(chunk.text), chunk.separator
    lines = chunk.lines + np.arange(len(rows)) if isinstance(chunk.lines, int) else chunk.lines
    counts = rows.str.count_matches(separator, literal=True).cast(pl.Int64) + 1
    comments = (counts == 1) & (rows.str.starts_with("#") | rows.str.starts_with("sep="))
    kept = (rows.str.strip_chars(f" \t\N{NO-BREAK SPACE}{separator}") != "") & ~comments
    rows, counts, lines = rows.filter(kept), counts.filter(kept), lines[kept.to_numpy()]
    if (counts != width).any():
        rows = (rows + separator * width).str.split(separator)
        if (beyond := rows.list.slice(width).list.join("").str.strip_chars() != "").any():
            row = beyond.arg_true()[0]
            raise DataError(f"{path}, line {lines[row]}: this row has {counts[row]} cells, but line {top} has {width}")
        rows = rows.list.head(width).list.join(separator)
    cells = (
        pl.Series([rows.str.join(separator).item()]).str.split(separator)[0].str.strip_chars() if len(rows) else rows
    )
    return cells.str.replace_all(BREAK, "\n", literal=True) if BREAK in chunk.text else cells, lines
