"""Decimal marks. `1,234` and `1.234` can be read both ways, so a column's mark is part of the schema."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING

from netapix import notices
from netapix.errors import listing

if TYPE_CHECKING:
    from netapix.formats.tables.table import Table

MARK_NAMES = {".": "point", ",": "comma"}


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
    is_european = table.separator == ";" and any(table[name].has_mark(",") for name in names)
    return frozenset("," if is_european else "")


def apply_decimals(table: Table, schema: Mapping[str, str | None]) -> Table:
    """A later table with each column's mark from the `schema`, unless it is a text file that proves another.

    One program wrote all of a file, so its used columns speak for each other. The rows of a frame or a request may
    come from anywhere, and never do.
    """
    decimals = {name: mark for name, mark in schema.items() if mark}
    for trained_mark in set(schema.values()) if table.separator else ():
        names = [name for name, mark in schema.items() if mark == trained_mark]
        evidence = _proofs(table, names) or (frozenset() if trained_mark else _separator_evidence(table, names))
        for name in names:
            proofs = table[name].proven_decimals or evidence
            if len(proofs) == 1:
                (decimals[name],) = proofs
    return dataclasses.replace(table, decimals=decimals)
