"""Infers each column's kind from its cells, and finds the columns that are useless as inputs, such as ids."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np

from netapix.backends.types import Array
from netapix.features.table.category import MAX_CATEGORIES, Category
from netapix.features.table.column import Column
from netapix.features.table.date import Date
from netapix.features.table.number import Boolean, Number
from netapix.features.text import TextColumn
from netapix.formats.tables import parsing
from netapix.formats.tables.table import name_key

if TYPE_CHECKING:
    from netapix.formats.ngrams import Texts
    from netapix.formats.tables.table import DataTable

MAX_MIXED_CATEGORIES = 20  # with more distinct values, a word among numbers is a typo, and not a category like "3+"
MIN_PARSED_SHARE = 0.9  # if this share of the cells are numbers or dates, the rest are typos
MIN_ROWS = 10  # fewer say nothing about whether a column is prose or an id
SAMPLE_SIZE = 1000  # cells
MAX_TYPOS = 2.5  # up to two typos are allowed even in a short column of numbers
MIN_PROSE_WORDS = 3  # the mean number of words in a cell
MIN_SENTENCE_WORDS = 5  # likewise
MIN_LINKED_SHARE = 0.2  # if this share of the cells recur, they link rows, as a ticket that a family shares does
MIN_DISTINCT_ID_SHARE = 0.95  # distinct values per row, for a numeric column that is named like an id
MIN_DISTINCT_TEXT_ID_SHARE = 0.9  # distinct values per row, above which a dropped column of words is called an id
MAX_COLUMNS_WITHOUT_ROW_NUMBERS = 4  # in so narrow a table, 1, 2, 3 and so on are an id only under an id's name
MAX_ID_CHARACTERS = 100
MIN_SERIAL_ROWS = 30
MIN_EXPECTED_TIES = 10  # a measurement that should have so many equal values, and has none, is no measurement
_ID_WORDS = "[pu]?id|uuid|key|no|nr|num|number|index|idx|order|row|rownames|serial|#"
_ID_NAME = re.compile(rf"(?i:(?:^|[\W_])(?:{_ID_WORDS})\W*$|^id[\W_])|[a-z](?:Id|ID)$")
_CAMEL_CASE_ID_NAME = re.compile(r"[a-z](?:No|Nr|Num|Number|Key|Index)$")
_LIKE_A_DATE = r"^[0-9]{1,4}[-/. ][0-9A-Za-z]+[-/. ][0-9]|^[0-9]{4}-[0-9]{2}$|^[A-Za-z]{3,9} [0-9]"


def guess_kind(table: DataTable, name: str) -> type[Column]:
    """The kind of a column: the one that its type declares, or else the one that a sample of its cells suggests."""
    cells = table[name]
    if cells.declared_kind in Column.kinds:  # as the dtype of a frame's column does
        return Column.kinds[cells.declared_kind]
    distinct = cells.unique_texts.filter(~parsing.is_missing(cells.unique_texts))
    if not len(distinct):  # several words for "missing", such as NA and None, may be categories
        return Number if len(cells.unique_texts) < 2 else Category
    filled_rows = np.flatnonzero(~cells.matches(parsing.is_missing))
    cell_count = len(filled_rows)
    sample = cells.take(filled_rows[:: max(1, cell_count // SAMPLE_SIZE)])
    if _are_numbers(sample, cell_count, len(distinct)):
        return Number
    if _are_booleans(distinct):
        return Boolean
    if _are_dates(sample):
        return Date
    return TextColumn if _are_prose(sample, cell_count, len(distinct)) else Category


def are_sentences(table: DataTable, name: str) -> bool:
    """True if a column's cells are as long as sentences, however few they are and however often they recur."""
    from netapix.formats import ngrams

    word_counts = ngrams.word_counts(table[name].unique_texts.head(SAMPLE_SIZE))
    return bool(word_counts.mean() >= MIN_SENTENCE_WORDS)


def _are_numbers(sample: Texts, cell_count: int, distinct_count: int) -> bool:
    """True if all cells are numbers, or all but a few typos. The counts are of the whole column."""
    numeric_share = parsing.count_numbers(sample).numbers / len(sample)
    if numeric_share == 1:
        return True
    has_few_typos = numeric_share >= MIN_PARSED_SHARE or (1 - numeric_share) * cell_count < MAX_TYPOS
    is_varied = distinct_count > min(MAX_MIXED_CATEGORIES, cell_count / 4)
    return numeric_share > 0.5 and has_few_typos and is_varied


def _are_booleans(words: Texts) -> bool:
    """True if there is one word for true and one for false. `y` beside `yes` may mean something else."""
    words = words.str.to_lowercase().unique()
    if len(words) > 2:
        return False
    values = parsing.to_booleans(words)
    return values.null_count() == 0 and values.n_unique() == len(words)


def _are_dates(sample: Texts) -> bool:
    if sample.str.contains(_LIKE_A_DATE).sum() < MIN_PARSED_SHARE * len(sample):
        return False
    failures = min(parsing.to_seconds(sample, day_first).null_count() for day_first in (False, True))
    return failures <= (1 - MIN_PARSED_SHARE) * len(sample)


def _are_prose(sample: Texts, cell_count: int, distinct_count: int) -> bool:
    """True if cells have several words, and too many of them differ for categories."""
    from netapix.formats import ngrams

    max_categories = min(cell_count / 2, 2 * MAX_CATEGORIES)  # a category column gives MAX_CATEGORIES of them an index
    is_varied = cell_count >= MIN_ROWS and distinct_count > max_categories
    has_words = sample.str.contains(r"\s|\p{Lo}").sum() > len(sample) / 2  # \p{Lo}: scripts without spaces
    return is_varied and has_words and ngrams.word_counts(sample).mean() >= MIN_PROSE_WORDS


def provisional_numbers(table: DataTable, name: str) -> Array:
    """A column's numbers before the table's decimal marks are inferred, with NaN for any other cell."""
    cells = table[name]
    needs_decimal_comma = cells.proven_decimals == {","}  # some cell is like `1,5`, and none like `1.5`
    return cells.to_numbers("," if needs_decimal_comma else ".").values


def reason_to_drop(table: DataTable, name: str, kind: type[Column]) -> str | None:
    """The reason to leave a column out, such as "constant" or "an id", if there is one."""
    if kind is Number:
        return _reason_to_drop_numbers(table, name)
    distinct_count = len(table[name].unique_texts)
    if distinct_count == 1:
        return "constant"
    is_mostly_distinct = 2 * distinct_count > len(table)
    if kind is not Category or not is_mostly_distinct:
        return None
    texts = table[name].text
    filled = texts.filter(texts != "")
    links_rows = filled.is_duplicated().sum() >= MIN_LINKED_SHARE * len(filled)
    if len(filled) < MIN_ROWS or links_rows:
        return None
    return "an id" if distinct_count > MIN_DISTINCT_TEXT_ID_SHARE * len(texts) else "nearly all different"


def _reason_to_drop_numbers(table: DataTable, name: str) -> str | None:
    """`reason_to_drop` for a numeric column: "empty", "constant", "an id" or None."""
    values = provisional_numbers(table, name)
    is_missing = np.isnan(values)
    if is_missing.any():
        return "empty" if is_missing.all() else None
    if values.min() == values.max():
        return "constant"
    row_count = len(values)
    spans_row_numbers = np.ptp(values) + 1 == row_count and values.min() in (0, 1)
    may_be_row_numbers = spans_row_numbers and len(table.names) > MAX_COLUMNS_WITHOUT_ROW_NUMBERS
    has_id_name = _ID_NAME.search(name) or _CAMEL_CASE_ID_NAME.search(name)
    if row_count < MIN_ROWS or not (may_be_row_numbers or has_id_name) or (values % 1).any():
        return None
    distinct_count = len(np.unique(values))
    is_id = distinct_count == row_count or (has_id_name and distinct_count > MIN_DISTINCT_ID_SHARE * row_count)
    return "an id" if is_id else None


def may_be_serial(table: DataTable, name: str) -> bool:
    """True if a numeric column could be serial numbers, even with the holes that a random split leaves.

    They are whole and all differ, and either rise from row to row, or lie closer together than chance allows.
    """
    values = provisional_numbers(table, name)
    if len(values) < MIN_SERIAL_ROWS or (values % 1 != 0).any():  # which is also true of NaN
        return False
    steps = np.diff(np.sort(values))
    if not steps.all():
        return False
    expected_ties = len(values) / (2 * np.median(steps))  # roughly, if the values were drawn independently
    return bool(expected_ties > MIN_EXPECTED_TIES or (np.diff(values) > 0).all())


def id_columns(table: DataTable, used: Collection[str]) -> list[str]:
    """The columns that identify a table's rows, apart from those that the model has `used`."""
    used_keys = set(map(name_key, used))

    def is_id(name: str) -> bool:
        """True if it is named like an id, or has another short text or whole number in each row."""
        cells = table[name]
        if name_key(name) in used_keys or not cells.has_text:  # a frame's column may hold objects, such as images
            return False
        if _ID_NAME.search(name):
            return True
        if cells.declared_kind != "number":
            return cells.text.n_unique() == len(table) and bool((cells.text.str.len_chars() < MAX_ID_CHARACTERS).all())
        values = np.nan_to_num(provisional_numbers(table, name))
        is_inexact = abs(values).max() > 2**53  # such ids may differ in digits that a float drops
        return not (values % 1).any() and (is_inexact or len(np.unique(values)) == len(table))

    return list(filter(is_id, table.names))
