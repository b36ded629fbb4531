"""Tells what kind of column some cells make, and which columns are no use as inputs."""

import re
from collections.abc import Collection
from typing import Any

import numpy as np

from netapix.features.columns.base import Column
from netapix.features.columns.category import MOST_VALUES, Category
from netapix.features.columns.date import Date
from netapix.features.columns.number import Boolean, Number
from netapix.features.columns.text import FreeText
from netapix.formats import cells
from netapix.formats.table import Table

FEW = 20  # different values, up to which numbers with a word among them are categories, as in 0, 1, 2 and 3+
MOSTLY = 0.9  # of the cells: if so many are numbers or dates, the rest are mistakes
_ID_NAME = re.compile(
    r"(?i:(?:^|[\W_])(?:[pu]?id|uuid|key|no|nr|num|number|index|idx|order|row|rownames|serial|#)\W*$|^id[\W_])|[a-z](?:Id|ID)$"
)


def guess_kind(table: Table, name: str) -> type[Column]:
    if table.is_plain(name):
        return Number
    column = table.text(name)
    filled = column.filter(~cells.is_gap(column))
    some = filled.gather_every(max(1, len(filled) // 1000))
    if len(some) == 0:
        return Number if column.n_unique() < 2 else Category
    numeric = cells.census(some).numbers / len(some)
    if numeric == 1:
        return Number
    if (
        numeric > 0.5
        and filled.n_unique() > min(FEW, len(filled) / 4)
        and (numeric >= MOSTLY or (1 - numeric) * len(filled) < 2.5)
    ):
        return Number
    if (
        cells.booleans(filled.unique()).null_count() == 0
        and len(set(cells.booleans(filled.unique()))) == filled.str.to_lowercase().n_unique()
    ):
        return Boolean
    dated = some.str.contains(
        r"^[0-9]{1,4}[-/. ][0-9A-Za-z]+[-/. ][0-9]|^[0-9]{4}-[0-9]{2}$|^[A-Za-z]{3,9} [0-9]"
    ).sum()
    if dated >= MOSTLY * len(some) and min(cells.seconds(some, order).null_count() for order in (False, True)) <= (
        1 - MOSTLY
    ) * len(some):
        return Date
    return FreeText if _is_prose(filled) else Category


def _is_prose(filled: Any) -> bool:
    """Several words to a cell, and too many different cells for categories."""
    from netapix.formats import ngrams

    some = filled.gather_every(max(1, len(filled) // 1000))
    varied = len(filled) >= 10 and filled.n_unique() > min(len(filled) / 2, 2 * MOST_VALUES)
    return varied and ngrams.word_counts(some).mean() >= 3 and (some.str.contains(r"\s|\p{Lo}").sum() > len(some) / 2)


def why_useless(table: Table, name: str, kind: type[Column]) -> str | None:
    """The reason to leave a column out, if there is one."""
    if kind is Number:
        values = table.numbers(name).values
        gaps = np.isnan(values)
        if gaps.all() or (not gaps.any() and values.min() == values.max()):
            return "empty" if gaps.all() else "constant"
        if len(table) < 10 or gaps.any() or (values % 1).any():
            return None
        different = len(np.unique(values))
        counts_rows = different == len(values) == np.ptp(values) + 1 and values.min() in (0, 1) and len(table.names) > 4
        return "an id" if counts_rows or (_ID_NAME.search(name) and different > 0.95 * len(values)) else None
    column = table.text(name)
    if (different := column.n_unique()) == 1:
        return "constant"
    filled = column.filter(column != "")
    if kind is Category and len(filled) >= 10 and different > 0.5 * len(column):
        ties_rows = filled.is_duplicated().sum() >= 0.2 * len(filled)  # as a family's ticket does
        return None if ties_rows else "an id" if different > 0.9 * len(column) else "nearly all different"
    return None


def id_columns(table: Table, used: Collection[str]) -> list[str]:
    """Of the columns that a model has no use for, those that name the rows."""
    known = {"".join(name.casefold().split()) for name in used}

    def names_rows(name: str) -> bool:
        column = table.text(name)
        is_measure = table.is_plain(name) and (np.nan_to_num(table.numbers(name).values) % 1).any()
        return column.n_unique() == len(column) and not is_measure and (column.str.len_chars() < 100).all()

    others = [name for name in table.names if "".join(name.casefold().split()) not in known]
    return [name for name in others if _ID_NAME.search(name) or names_rows(name)]
