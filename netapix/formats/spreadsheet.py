"""Writes CSV whose text stays text in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable
from typing import TextIO

_FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@＝＋－＠]")
_NUMBER = re.compile(r"[-+]?[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?")


def cell(value: object) -> str:
    """An apostrophe before what would be taken for a formula. Numbers get the fewest digits that keep them."""
    if not isinstance(value, str):
        return "" if value is None else str(value)
    return f"'{value}" if _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value


def write(file: TextIO, rows: Iterable[Iterable[object]]) -> None:
    line = io.StringIO()
    writer = csv.writer(line)  # with its own line end, for which it quotes both a return and a newline
    for row in rows:
        writer.writerow(map(cell, row))
        file.write(line.getvalue().removesuffix("\r\n") + "\n")
        line.truncate(line.seek(0))
