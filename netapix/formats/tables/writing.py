"""Writes CSV, escaping any text that a spreadsheet would run as a formula."""

import re
from collections.abc import Iterable
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray

MIN_NUMBERS_FOR_POLARS = 64  # in a row, from which Polars formats them faster than Python does
_FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@＝＋－＠]")
_NUMBER = re.compile(r"[-+]?[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?")
_NEEDS_QUOTES = re.compile(r'[",\r\n]')


def write_rows(file: TextIO, rows: Iterable[Iterable[object]]) -> None:
    """Write CSV rows. An array in a row becomes one cell for each of its numbers."""
    for row in rows:
        file.write(",".join(map(_format_cell, row)) + "\n")


def _format_cell(value: object) -> str:
    if isinstance(value, np.ndarray):
        return _format_numbers(value.ravel())
    if not isinstance(value, str):
        return "" if value is None else str(value)
    if _FORMULA.match(value) and not _NUMBER.fullmatch(value):
        value = f"'{value}"  # or a spreadsheet would run it
    if _NEEDS_QUOTES.search(value):
        return '"' + value.replace('"', '""') + '"'
    return value


def _format_numbers(values: NDArray[Any]) -> str:
    """The numbers with commas between them, each with the fewest digits that round-trip."""
    if len(values) < MIN_NUMBERS_FOR_POLARS:
        return ",".join(map(str, values))
    import polars as pl

    return ",".join(pl.Series(values).cast(pl.String).to_list())
