"""Numbers, and booleans as 1 and 0."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from netapix.backends.types import Array
from netapix.features.findings import Findings, TableFindings
from netapix.features.table.column import Column, ColumnOptions, RangedColumn
from netapix.features.table.decimals import MARK_NAMES

if TYPE_CHECKING:
    from netapix.formats.tables.table import Table

LARGEST = 3e38  # that float32 holds
_OTHER_MARK = {".": ",", ",": "."}


def read_numbers(
    table: Table, name: str, trained_mark: str | None, findings: Findings, grouped: bool | None = None
) -> Array:
    """A column by its decimal mark. A cell that is a number only with the other mark is read so, with a warning.

    `grouped` says whether training's numbers had the other mark between thousands, if that is known.
    """
    cells = table[name]
    mark = table.decimals.get(name, trained_mark)
    has_new_mark = not (grouped or findings.is_training) and cells.has_mark(_OTHER_MARK[mark or "."])
    if has_new_mark and mark == "." and table.separator == ";" and "." not in cells.proven_decimals:
        mark = ","  # spreadsheets write semicolons where the comma is taken
    values, invalid = cells.to_numbers(mark or ".")
    if (mark or ".") != (trained_mark or "."):  # this file has proven the other mark
        as_in_training = cells.to_numbers(trained_mark or ".").values
        findings.warn(name, ~np.isnan(values) & (values != as_in_training), _foreign_mark(mark or "."))
    elif has_new_mark or mark is None or invalid.any():
        _report_ambiguous(table, name, mark, findings, is_new=has_new_mark and grouped is False)
    if invalid.any():
        other_mark = _OTHER_MARK[mark or "."]
        other_values = cells.to_numbers(other_mark).values
        is_foreign = invalid & ~np.isnan(other_values)
        findings.warn(name, is_foreign, _foreign_mark(other_mark))
        findings.reject(name, invalid & ~is_foreign, "is not a number")
        values = np.where(is_foreign, other_values, values)
    findings.reject(name, abs(values) > LARGEST, "is not a finite number")
    return values


def _report_ambiguous(table: Table, name: str, mark: str | None, findings: Findings, is_new: bool) -> None:
    """Cells like `1,234` are in doubt if no mark is settled, if the other one `is_new`, or if other cells prove it."""
    cells = table[name]
    values, invalid = cells.to_numbers(mark or ".")
    is_unsettled = mark is None and cells.has_mark(",")
    if not (is_unsettled or is_new or invalid.any()):
        return
    other_values = cells.to_numbers(_OTHER_MARK[mark or "."]).values
    is_ambiguous = abs(values - other_values) > 0
    if is_unsettled and table.separator:
        problem = "has a comma that may mark decimals or thousands; set decimal=point or decimal=comma"
        findings.reject(name, is_ambiguous & cells.matches(lambda texts: texts.str.contains(",")), problem)
    elif is_unsettled or is_new or (invalid & ~np.isnan(other_values)).any():
        problem = f"a number that may have either decimal mark, and is read with a decimal {MARK_NAMES[mark or '.']}"
        findings.warn(name, is_ambiguous, problem)


def _foreign_mark(mark: str) -> str:
    return f"a number that is read with a decimal {MARK_NAMES[mark]}, unlike those of training"


def read_booleans(table: Table, name: str, findings: Findings) -> Array:
    """1 and 0 for words such as yes and no. A number stands for itself."""
    cells = table[name]
    values, invalid = cells.to_numbers("," if cells.proven_decimals == {","} else ".")
    if invalid.any():
        words = cells.to_booleans()
        values = np.where(invalid, words.values, values)
        findings.reject(name, invalid & words.invalid, "is not true or false, or yes or no")
    findings.reject(name, abs(values) > LARGEST, "is not a finite number")
    return values


@dataclass(frozen=True, kw_only=True)
class Number(RangedColumn):
    kind: ClassVar[str] = "number"
    key: ClassVar[str] = "numbers"

    decimal: str | None = None
    grouped: bool | None = None  # training had marks between thousands; None in a model that did not keep this

    @property
    def decimals(self) -> dict[str, str | None]:
        return {self.name: self.decimal}

    def validate(self) -> None:
        if self.decimal not in (None, *MARK_NAMES):
            raise ValueError("its 'decimal' is malformed")

    @classmethod
    def fit(cls, table: Table, name: str, options: ColumnOptions) -> Self:
        decimal = table.decimals.get(name)
        findings = TableFindings(table)
        values = read_numbers(table, name, decimal, findings, grouped=True)
        grouped = table[name].has_mark(_OTHER_MARK[decimal or "."]) if decimal else None
        measured = cls.measure(np.where(findings.failed, np.nan, values))
        return cls(name=name, decimal=decimal, grouped=grouped, **measured)

    def transform(self, table: Table, findings: Findings) -> Array:
        values = read_numbers(table, self.name, self.decimal, findings, self.grouped)
        self.warn_of_outliers(values, findings)
        return values[:, None]


@dataclass(frozen=True, kw_only=True)
class Boolean(Column):
    kind: ClassVar[str] = "boolean"
    key: ClassVar[str] = "booleans"

    @classmethod
    def fit(cls, table: Table, name: str, options: ColumnOptions) -> Self:
        return cls(name=name, missing_share=float(np.isnan(read_booleans(table, name, TableFindings(table))).mean()))

    def transform(self, table: Table, findings: Findings) -> Array:
        values = read_booleans(table, self.name, findings)
        findings.warn(self.name, abs(values * (1 - values)) > 0, "a number where training had yes or no")
        return values[:, None]
