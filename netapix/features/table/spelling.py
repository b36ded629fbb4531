"""Which cells are the same category or class, whichever program wrote them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from netapix.backends.types import Array

if TYPE_CHECKING:
    from netapix.formats.tables.cells import Cells


def _label(text: str, code: str | None) -> str:
    """1, 1.0 and 1,0 are one label. 007 stays as it is written."""
    return text if code is None or re.fullmatch(r"[-+]?0[0-9]+", text) else code


def read_labels(cells: Cells, decimal: str | None) -> tuple[Array, list[str]]:
    """Each row's index into a list of labels, and that list in sorted order. Among words, every cell is as written."""
    distinct = cells.distinct(decimal or ".")
    spelled = list(map(_label, distinct.texts, distinct.codes)) if cells.is_numeric else distinct.texts
    labels = sorted(set(spelled))
    index_of = {label: index for index, label in enumerate(labels)}
    return np.array([index_of[label] for label in spelled])[distinct.indices], labels


def count_labels(cells: Cells, decimal: str | None) -> dict[str, int]:
    indices, labels = read_labels(cells, decimal)
    return dict(zip(labels, np.bincount(indices).tolist(), strict=True))


def _loose_key(label: str, code: str | None) -> str:
    """Spreadsheets drop leading zeros, store 10% as 0.1, write True as TRUE, and give a date its midnight."""
    if code is None or re.search("[$€£¥]", label):
        return _without_idle_time(label.casefold())
    return code


def _without_idle_time(label: str) -> str:
    """One spelling of an ISO date and time: with a space between them, and no zeros or midnight at its end."""
    moment = re.fullmatch(r"(.+[0-9])[ t]([0-9]{2}:[0-9]{2}:[0-9]{2})(\.[0-9]+)?", label)
    if moment is None:
        return label
    date, time, fraction = moment.groups("")
    return f"{date} {time}{fraction.rstrip('0').rstrip('.')}".removesuffix(" 00:00:00")


def _printed_seconds(label: str) -> str | None:
    """The seconds in a duration as Python prints it."""
    duration = re.fullmatch(r"(?:(-?[0-9]{1,9}) days?, )?([0-9]{1,2}):([0-9]{2}):([0-9]{2}(?:\.[0-9]+)?)", label)
    if duration is None:
        return None
    days, hours, minutes, seconds = map(float, duration.groups("0"))
    return f"{((days * 24 + hours) * 60 + minutes) * 60 + seconds:.12g}"


class Matcher:
    """Finds cells among the labels of training. A cell's match depends on that cell alone."""

    def __init__(self, labels: Sequence[str], is_legacy: bool = False) -> None:
        from netapix.formats.tables.parsing import codes_of

        codes = codes_of(labels)
        self._by_label = {label: index for index, label in enumerate(labels)}
        # If training respelled its numbers, `1.500` with decimal commas must not be taken for the label `1.5`.
        self._are_respelled = list(map(_label, labels, codes)) == list(labels)
        keys = list(map(_loose_key, labels, codes))
        if is_legacy:  # version 2 stored a typed duration as its printed form
            keys = [_printed_seconds(label) or key for label, key in zip(labels, keys, strict=True)]
        counts = Counter(keys)  # only a clear match counts
        self._by_key = {key: index for index, key in enumerate(keys) if counts[key] == 1}

    def find(self, cells: Cells, decimal: str | None) -> Array:
        """Each row's index among the labels, or -1."""
        distinct = cells.distinct(decimal or ".")
        found = np.array(list(map(self._find_one, distinct.texts, distinct.codes)))
        if (found < 0).any():
            other_codes = cells.distinct("." if decimal == "," else ",").codes
            for index in np.flatnonzero(found < 0):
                if distinct.codes[index] is None:
                    found[index] = self._find_one(distinct.texts[index], other_codes[index])
        return found[distinct.indices]

    def unmatched(self, labels: Sequence[str]) -> list[str]:
        """Those of another table's labels that are none of these."""
        from netapix.formats.tables.parsing import codes_of

        return [label for label, code in zip(labels, codes_of(labels), strict=True) if self._find_one(label, code) < 0]

    def _find_one(self, text: str, code: str | None) -> int:
        spellings = [_label(text, code), text] if self._are_respelled else [text, _label(text, code)]
        if code and "e+" in (rounded := f"{float(code):.12g}"):  # as version 2 stored long codes from floats
            spellings.append(rounded)
        for spelling in spellings:
            if spelling in self._by_label:
                return self._by_label[spelling]
        return self._by_key.get(code or _loose_key(text, None), -1)
