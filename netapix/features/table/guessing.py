"""Tells what kind of column some cells make, and which columns are no use as inputs."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import numpy as np

from netapix.backends.types import Array
from netapix.features.table.category import MAX_VALUES, Category
from netapix.features.table.column import Column
from netapix.features.table.date import Date
from netapix.features.table.number import Boolean, Number
from netapix.features.text import Text
from netapix.formats.tables import parsing
from netapix.formats.tables.table import name_key

if TYPE_CHECKING:
    from netapix.formats.tables.table import Table

FEW = 20  # different values, up to which numbers with a word among them are categories, as in 0, 1, 2 and 3+
MOSTLY = 0.9  # of the cells: if so many are numbers or dates, the rest are mistakes
SAMPLE_SIZE = 1000
_ID_WORDS = "[pu]?id|uuid|key|no|nr|num|number|index|idx|order|row|rownames|serial|#"
_ID_NAME = re.compile(rf"(?i:(?:^|[\W_])(?:{_ID_WORDS})\W*$|^id[\W_])|[a-z](?:Id|ID)$")
_LIKE_A_DATE = r"^[0-9]{1,4}[-/. ][0-9A-Za-z]+[-/. ][0-9]|^[0-9]{4}-[0-9]{2}$|^[A-Za-z]{3,9} [0-9]"


def guess_kind(table: Table, name: str) -> type[Column]:
    cells = table[name]
    if cells.declared_kind in Column.kinds:
        return Column.kinds[cells.declared_kind]
    words = cells.unique.filter(~parsing.is_missing(cells.unique))
    if not len(words):
        return Number if len(cells.unique) < 2 else Category
    filled_rows = np.flatnonzero(~cells.matches(parsing.is_missing))
    count = len(filled_rows)
    sample = cells.take(filled_rows[:: max(1, count // SAMPLE_SIZE)])
    if _are_numbers(sample, count, len(words)):
        return Number
    if _are_booleans(words):
        return Boolean
    if _are_dates(sample):
        return Date
    return Text if _are_prose(sample, count, len(words)) else Category


def _are_numbers(sample: Any, count: int, different: int) -> bool:
    """The `sample` is of `count` cells, of which so many are `different`."""
    share = parsing.count_numbers(sample).numbers / len(sample)
    has_few_mistakes = share >= MOSTLY or (1 - share) * count < 2.5
    return share == 1 or (share > 0.5 and has_few_mistakes and different > min(FEW, count / 4))


def _are_booleans(words: Any) -> bool:
    """One word for true and one for false. `y` beside `yes` may mean something else."""
    words = words.str.to_lowercase().unique()
    if len(words) > 2:
        return False
    values = parsing.to_booleans(words)
    return values.null_count() == 0 and values.n_unique() == len(words)


def _are_dates(sample: Any) -> bool:
    if sample.str.contains(_LIKE_A_DATE).sum() < MOSTLY * len(sample):
        return False
    failures = min(parsing.to_seconds(sample, day_first).null_count() for day_first in (False, True))
    return failures <= (1 - MOSTLY) * len(sample)


def _are_prose(sample: Any, count: int, different: int) -> bool:
    """Several words to a cell, and too many different cells for categories."""
    from netapix.formats import ngrams

    is_varied = count >= 10 and different > min(count / 2, 2 * MAX_VALUES)
    has_words = sample.str.contains(r"\s|\p{Lo}").sum() > len(sample) / 2
    return is_varied and has_words and ngrams.word_counts(sample).mean() >= 3


def rough_numbers(table: Table, name: str) -> Array:
    """A column's numbers before its decimal mark is settled, with NaN for anything else."""
    cells = table[name]
    return cells.to_numbers("," if cells.proven_decimals == {","} else ".").values


def why_useless(table: Table, name: str, kind: type[Column]) -> str | None:
    """The reason to leave a column out, if there is one."""
    if kind is Number:
        return _why_numbers_are_useless(table, name)
    different = len(table[name].unique)
    if different == 1:
        return "constant"
    if kind is not Category or 2 * different <= len(table):
        return None
    text = table[name].text
    filled = text.filter(text != "")
    ties_rows = filled.is_duplicated().sum() >= 0.2 * len(filled)  # as a family's ticket does
    if len(filled) < 10 or ties_rows:
        return None
    return "an id" if different > 0.9 * len(text) else "nearly all different"


def _why_numbers_are_useless(table: Table, name: str) -> str | None:
    values = rough_numbers(table, name)
    gaps = np.isnan(values)
    if gaps.any():
        return "empty" if gaps.all() else None
    if values.min() == values.max():
        return "constant"
    may_count_rows = np.ptp(values) + 1 == len(values) and values.min() in (0, 1) and len(table.names) > 4
    has_id_name = _ID_NAME.search(name)
    if len(values) < 10 or not (may_count_rows or has_id_name) or (values % 1).any():
        return None
    different = len(np.unique(values))
    return "an id" if different == len(values) or (has_id_name and different > 0.95 * len(values)) else None


def id_columns(table: Table, used: Collection[str]) -> list[str]:
    """Of the columns that a model has no use for, those that name the rows."""
    used_keys = set(map(name_key, used))

    def is_id(name: str) -> bool:
        cells = table[name]
        if name_key(name) in used_keys or not cells.has_text:
            return False
        if _ID_NAME.search(name):
            return True
        if cells.declared_kind != "number":
            return cells.text.n_unique() == len(table) and bool((cells.text.str.len_chars() < 100).all())
        values = np.nan_to_num(rough_numbers(table, name))
        is_inexact = abs(values).max() > 2**53  # such codes may differ in digits that a float drops
        return not (values % 1).any() and (is_inexact or len(np.unique(values)) == len(table))

    return list(filter(is_id, table.names))
