"""Numbers, and booleans as 1 and 0."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from netapix import limits
from netapix.backends.types import Array
from netapix.features.decimals import MARK_NAMES, NumberFormat
from netapix.features.findings import Findings, TableFindings
from netapix.features.table.column import Bounds, Column, ColumnOptions, RangedColumn
from netapix.formats.tables import OTHER_MARK

if TYPE_CHECKING:
    from netapix.formats.tables.table import Table


def read_numbers(table: Table, name: str, trained: NumberFormat, findings: Findings) -> Array:
    """A column by its decimal mark. A cell that is a number only with the other mark is read so, with a warning."""
    cells = table[name]
    mark = table.decimals.get(name, trained.decimal) or "."
    other_mark = OTHER_MARK[mark]
    values, invalid = cells.to_numbers(mark)
    is_switched = mark != (trained.decimal or ".")  # this file has proven the other mark
    has_unexpected_mark = not trained.grouped and cells.has_mark(other_mark)

    if is_switched or has_unexpected_mark or invalid.any():
        other_values = cells.to_numbers(other_mark).values
        needs_other_mark = invalid & ~np.isnan(other_values)
        if is_switched:
            findings.warn(name, ~np.isnan(values) & (values != other_values), _foreign_mark(mark))
        elif has_unexpected_mark or needs_other_mark.any():
            _report_ambiguous(table, name, trained, abs(values - other_values) > 0, findings)
        findings.warn(name, needs_other_mark, _foreign_mark(other_mark))
        findings.reject(name, invalid & ~needs_other_mark, "is not a number")
        values = np.where(needs_other_mark, other_values, values)
    findings.reject(name, abs(values) > limits.LARGEST_FLOAT, "is not a finite number")
    return values


def _report_ambiguous(table: Table, name: str, trained: NumberFormat, rows: Array, findings: Findings) -> None:
    """Warns of cells like `1,234`, or rejects them in a text file whose decimal mark nothing has settled."""
    cells = table[name]
    mark = table.decimals.get(name, trained.decimal)
    if mark is None and table.separator and not trained.grouped and cells.has_mark(","):
        has_comma = cells.matches(lambda texts: texts.str.contains(","))
        problem = "has a comma that may mark decimals or thousands; set decimal=point or decimal=comma"
        findings.reject(name, rows & has_comma, problem)
    else:
        findings.warn(name, rows, _either_mark(mark or "."))


def _either_mark(mark: str) -> str:
    return f"a number that may have either decimal mark, and is read with a decimal {MARK_NAMES[mark]}"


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
    findings.reject(name, abs(values) > limits.LARGEST_FLOAT, "is not a finite number")
    return values


@dataclass(frozen=True, kw_only=True)
class Number(RangedColumn):
    kind: ClassVar[str] = "number"
    key: ClassVar[str] = "numbers"

    decimal: str | None = None
    grouped: bool | None = None  # see `NumberFormat`

    @property
    def number_formats(self) -> dict[str, NumberFormat]:
        return {self.name: NumberFormat(self.decimal, self.grouped)}

    def validate(self) -> None:
        if self.decimal not in (None, *MARK_NAMES):
            raise ValueError("its 'decimal' is malformed")

    @classmethod
    def fit(cls, table: Table, name: str, options: ColumnOptions) -> Self:
        number_format = NumberFormat.of(table, [name])
        findings = TableFindings(table)
        values = read_numbers(table, name, number_format, findings)
        measured = cls.measure(np.where(findings.failed, np.nan, values))
        return cls(name=name, decimal=number_format.decimal, grouped=number_format.grouped, **measured)

    def transform(self, table: Table, findings: Findings) -> Array:
        values = read_numbers(table, self.name, self.number_formats[self.name], findings)
        self.warn_of_outliers(values, findings)
        self._warn_of_thousands(table, values, findings)
        return values[:, None]

    def _warn_of_thousands(self, table: Table, values: Array, findings: Findings) -> None:
        """`2.500` is in doubt if it lies within the range of training only as 2500."""
        if not self.bounds:
            return
        least, greatest = self.bounds
        is_outside = (values < least) | (values > greatest)
        would_fit = is_outside & (least / 1000 <= values) & (values <= greatest / 1000)
        if would_fit.any():
            mark = table.decimals.get(self.name, self.decimal) or "."
            other_values = table[self.name].to_numbers(OTHER_MARK[mark]).values
            findings.warn(self.name, would_fit & (abs(other_values - values) > 0), _either_mark(mark))


@dataclass(frozen=True, kw_only=True)
class Boolean(Column):
    kind: ClassVar[str] = "boolean"
    key: ClassVar[str] = "booleans"

    @property
    def plausible_range(self) -> Bounds:
        return 0, 1

    @classmethod
    def fit(cls, table: Table, name: str, options: ColumnOptions) -> Self:
        return cls(name=name, missing_share=float(np.isnan(read_booleans(table, name, TableFindings(table))).mean()))

    def transform(self, table: Table, findings: Findings) -> Array:
        values = read_booleans(table, self.name, findings)
        findings.warn(self.name, abs(values * (1 - values)) > 0, "a number where training had yes or no")
        return values[:, None]
