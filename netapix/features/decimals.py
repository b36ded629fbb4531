"""Decimal marks. `1,234` and `1.234` can be read both ways, so a column's mark is part of the schema."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from netapix import notices
from netapix.errors import listing
from netapix.formats.tables import OTHER_MARK

if TYPE_CHECKING:
    from netapix.formats.tables.table import Table

MARK_NAMES = {".": "point", ",": "comma"}
# Spreadsheets separate cells with semicolons where the comma is taken for decimals.
_MARK_BY_SEPARATOR = {";": ",", ",": "."}


class NumberFormat(NamedTuple):
    """How training wrote a column's numbers. None stands for what is not known."""

    decimal: str | None = None
    grouped: bool | None = None  # some had the other mark between thousands

    @classmethod
    def of(cls, table: Table, columns: Sequence[str]) -> NumberFormat:
        """From a training table, whose decimal marks are settled."""
        decimal = table.decimals.get(columns[0])
        if decimal is None:
            return cls()
        return cls(decimal, any(table[name].has_mark(OTHER_MARK[decimal]) for name in columns))


def settle_decimals(table: Table, used: Collection[str], stated: str | None = None) -> Table:
    """A training table with a mark for each used column: the one `stated`, its own, or else that of the others.

    A column has none if nothing tells. Its points are then decimal, and a comma that might be is refused.
    """
    if stated:
        return dataclasses.replace(table, decimals=dict.fromkeys(used, stated))
    numeric = [name for name in used if table[name].is_numeric]
    evidence = _proofs(table, numeric) or _outside_evidence(table, numeric)
    decimals = {}
    for name in used:
        cells = table[name]
        proofs = cells.proven_decimals if cells.is_numeric else frozenset()
        if not table.separator and not proofs and (cells.declared_kind or not evidence):
            decimals[name] = "."  # typed numbers are written out with a point
        elif len(proofs or evidence) == 1:
            (decimals[name],) = proofs or evidence
    unproven = [name for name in numeric if decimals.get(name) == "," and not table[name].proven_decimals]
    if grouped := [name for name in unproven if table[name].has_mark(".")]:
        notices.note(
            f"{table.source}: other columns have decimal commas, so the points in {listing(grouped)} are read as "
            "thousands; set decimal=point if they are not"
        )
    return dataclasses.replace(table, decimals=decimals)


def _proofs(table: Table, names: Iterable[str]) -> frozenset[str]:
    return frozenset().union(*(table[name].proven_decimals for name in names))


def _outside_evidence(table: Table, used: Collection[str]) -> frozenset[str]:
    """Where no used column tells, a file that is not separated by commas may still show that it is European."""
    if table.separator in (None, ","):
        return frozenset()
    unused = [name for name, cells in table.cells.items() if name not in used and cells.is_numeric]
    return _proofs(table, unused) or _separator_evidence(table, used)


def _separator_evidence(table: Table, names: Iterable[str]) -> frozenset[str]:
    """The decimal mark that goes with the file's separator, if one of these columns has it."""
    mark = _MARK_BY_SEPARATOR.get(table.separator or "")
    if mark and any(table[name].has_mark(mark) for name in names):
        return frozenset([mark])
    return frozenset()


def apply_decimals(table: Table, schema: Mapping[str, NumberFormat]) -> Table:
    """A later table with each column's mark from the `schema`, unless it is a text file that proves another.

    One program wrote all of a file, so its used columns speak for each other. The rows of a frame or a request may
    come from anywhere, and never do.
    """
    decimals = {name: trained.decimal for name, trained in schema.items() if trained.decimal}
    if not table.separator:
        return dataclasses.replace(table, decimals=decimals)
    for trained_mark in {trained.decimal for trained in schema.values()}:
        names = [name for name, trained in schema.items() if trained.decimal == trained_mark]
        ungrouped = [name for name in names if not schema[name].grouped]
        evidence = _proofs(table, names) or _separator_evidence(table, ungrouped)
        for name in names:
            proofs = table[name].proven_decimals or evidence
            if len(proofs) == 1:
                (decimals[name],) = proofs
    return dataclasses.replace(table, decimals=decimals)
