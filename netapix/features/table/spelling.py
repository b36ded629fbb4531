"""Matches cells to the labels of categories or classes, however another program has respelled them.

A cell's *canonical number* is "1" for both `1.0` and `1,0`, and None if the cell is not a number.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from netapix.backends.types import Array

if TYPE_CHECKING:
    from netapix.formats.tables.cells import Cells


def _canonical_label(text: str, canonical_number: str | None) -> str:
    """The canonical label of a cell: its canonical number if any, except that `007` keeps its leading zeros."""
    return text if canonical_number is None or re.fullmatch(r"[-+]?0[0-9]+", text) else canonical_number


def read_labels(cells: Cells, decimal: str | None) -> tuple[Array, list[str]]:
    """Factorize a column: each row's index into a sorted list of labels, and that list.

    Numbers are respelled only if the column is numeric, which means that most of its first cells are numbers.
    """
    distinct = cells.distinct(decimal or ".")
    distinct_labels = (
        list(map(_canonical_label, distinct.texts, distinct.canonical_numbers)) if cells.is_numeric else distinct.texts
    )
    labels = sorted(set(distinct_labels))
    index_of = {label: index for index, label in enumerate(labels)}
    return np.array([index_of[label] for label in distinct_labels])[distinct.indices], labels


def count_labels(cells: Cells, decimal: str | None) -> dict[str, int]:
    """The number of rows that have each label."""
    indices, labels = read_labels(cells, decimal)
    return dict(zip(labels, np.bincount(indices).tolist(), strict=True))


def _loose_key(label: str, canonical_number: str | None) -> str:
    """A key under which a label survives a trip through a spreadsheet.

    Spreadsheets drop leading zeros, store 10% as 0.1, write True as TRUE, and give a date its midnight.
    A label with a currency sign is keyed by its text, and not by its number.
    """
    if canonical_number is None or re.search("[$€£¥]", label):
        return _normalize_timestamp(label.casefold())
    return canonical_number


def _normalize_timestamp(label: str) -> str:
    """Respell an ISO timestamp with a space before its time, and no trailing zeros or midnight."""
    moment = re.fullmatch(r"(.+[0-9])[ t]([0-9]{2}:[0-9]{2}:[0-9]{2})(\.[0-9]+)?", label)
    if moment is None:
        return label
    date, time, fraction = moment.groups("")
    return f"{date} {time}{fraction.rstrip('0').rstrip('.')}".removesuffix(" 00:00:00")


def _duration_to_seconds(label: str) -> str | None:
    """The seconds, as text, in a label like `str(timedelta)`; None for any other label."""
    duration = re.fullmatch(r"(?:(-?[0-9]{1,9}) days?, )?([0-9]{1,2}):([0-9]{2}):([0-9]{2}(?:\.[0-9]+)?)", label)
    if duration is None:
        return None
    days, hours, minutes, seconds = map(float, duration.groups("0"))
    return f"{((days * 24 + hours) * 60 + minutes) * 60 + seconds:.12g}"


class LabelMatcher:
    """Looks cells up among the labels of training. A cell's match depends on that cell alone."""

    def __init__(self, labels: Sequence[str], is_legacy: bool = False) -> None:
        from netapix.formats.tables.parsing import canonical_numbers_of

        canonical_numbers = canonical_numbers_of(labels)
        self._by_label = {label: index for index, label in enumerate(labels)}
        # If training respelled its numbers, `1.500` with decimal commas must not be taken for the label `1.5`.
        self._labels_are_canonical = list(map(_canonical_label, labels, canonical_numbers)) == list(labels)
        keys = list(map(_loose_key, labels, canonical_numbers))
        if is_legacy:  # format version 2 stored a typed duration as its printed form
            keys = [_duration_to_seconds(label) or key for label, key in zip(labels, keys, strict=True)]
        counts = Counter(keys)  # a key that two labels share matches neither
        self._by_key = {key: index for index, key in enumerate(keys) if counts[key] == 1}

    def find(self, cells: Cells, decimal: str | None) -> Array:
        """Each row's index among the labels, or -1."""
        distinct = cells.distinct(decimal or ".")
        indices = np.array(list(map(self._find_one, distinct.texts, distinct.canonical_numbers)))
        if (indices < 0).any():  # a cell that is no number with this decimal mark may be one with the other
            other_numbers = cells.distinct("." if decimal == "," else ",").canonical_numbers
            for index in np.flatnonzero(indices < 0):
                if distinct.canonical_numbers[index] is None:
                    indices[index] = self._find_one(distinct.texts[index], other_numbers[index])
        return indices[distinct.indices]

    def unmatched(self, labels: Sequence[str]) -> list[str]:
        """The `labels`, which come from another table, that match no training label."""
        from netapix.formats.tables.parsing import canonical_numbers_of

        return [
            label
            for label, canonical_number in zip(labels, canonical_numbers_of(labels), strict=True)
            if self._find_one(label, canonical_number) < 0
        ]

    def _find_one(self, text: str, canonical_number: str | None) -> int:
        """One cell's index among the labels, or -1. Exact spellings are tried first, and then the loose key."""
        canonical = _canonical_label(text, canonical_number)
        spellings = [canonical, text] if self._labels_are_canonical else [text, canonical]
        if canonical_number:
            rounded = f"{float(canonical_number):.12g}"
            if "e+" in rounded:  # the form in which format version 2 stored long codes from floats
                spellings.append(rounded)
        for spelling in spellings:
            if spelling in self._by_label:
                return self._by_label[spelling]
        return self._by_key.get(canonical_number or _loose_key(text, None), -1)
