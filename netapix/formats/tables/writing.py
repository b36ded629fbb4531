"""Writes CSV whose text stays text in a spreadsheet."""

import re
from collections.abc import Iterable
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray

MANY_NUMBERS = 64  # in a row, from which Polars formats them faster than Python does
_FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@＝＋－＠]")
_NUMBER = re.compile(r"[-+]?[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?")
_NEEDS_QUOTES = re.compile(r'[",\r\n]')


def write_rows(file: TextIO, rows: Iterable[Iterable[object]]) -> None:
    """An array in a row stands for a cell for each of its numbers."""
    for row in rows:
        file.write(",".join(map(_format, row)) + "\n")


def _format(value: object) -> str:
    if isinstance(value, np.ndarray):
        return _format_numbers(value.ravel())
    if not isinstance(value, str):
        return "" if value is None else str(value)
    if _FORMULA.match(value) and not _NUMBER.fullmatch(value):
        value = f"'{value}"  # or a spreadsheet would run it
    return '"' + value.replace('"', '""') + '"' if _NEEDS_QUOTES.search(value) else value


def _format_numbers(values: NDArray[Any]) -> str:
    """Each with the fewest digits that keep it."""
    if len(values) < MANY_NUMBERS:
        return ",".join(map(str, values))
    import polars as pl

    return ",".join(pl.Series(values).cast(pl.String).to_list())
