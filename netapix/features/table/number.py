"""Columns of numbers, and of booleans as 1 and 0.

A *mark* is a decimal point or comma. `table.decimals` has the marks that were inferred for the table at hand, and a
`NumberFormat` says how training wrote a column: its mark, and whether digits were `grouped` by the other mark.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from netapix import limits
from netapix.backends.types import Array
from netapix.features.decimals import MARK_NAMES, NumberFormat, validate_mark
from netapix.features.diagnostics import Diagnostics, TableDiagnostics
from netapix.features.table.column import Bounds, Column, ColumnOptions, RangedColumn
from netapix.formats.tables import OTHER_MARK

if TYPE_CHECKING:
    from netapix.formats.tables.table import DataTable


def read_numbers(table: DataTable, name: str, training_format: NumberFormat, diagnostics: Diagnostics) -> Array:
    """Read a column as floats, by its decimal mark. Cells that are no finite number are rejected in `diagnostics`.

    A cell that parses only with the other mark is read that way, with a warning. A cell like `1,234`, whose value
    depends on the mark, is reported if the mark is in doubt: this file's differs from the training data's, or the other
    mark appears although training saw no thousands separators, or some cell parses only with the other mark.
    """
    cells = table[name]
    mark = table.decimals.get(name, training_format.decimal) or "."
    other_mark = OTHER_MARK[mark]
    values, invalid = cells.to_numbers(mark)
    is_switched = mark != (training_format.decimal or ".")  # this file's mark differs from the training data's
    has_unexpected_mark = not training_format.grouped and cells.has_mark(other_mark)

    if is_switched or has_unexpected_mark or invalid.any():
        other_values = cells.to_numbers(other_mark).values
        needs_other_mark = invalid & ~np.isnan(other_values)
        if is_switched:
            differs_from_training = ~np.isnan(values) & (values != other_values)
            diagnostics.warn(name, differs_from_training, _other_mark_warning(mark))
        elif has_unexpected_mark or needs_other_mark.any():
            is_ambiguous = (values < other_values) | (values > other_values)  # False where either is NaN
            _report_ambiguous(table, name, training_format, is_ambiguous, diagnostics)
        diagnostics.warn(name, needs_other_mark, _other_mark_warning(other_mark))
        diagnostics.reject(name, invalid & ~needs_other_mark, "is not a number")
        values = np.where(needs_other_mark, other_values, values)
    diagnostics.reject(name, abs(values) > limits.LARGEST_FLOAT, "is not a finite number")
    return values


def _report_ambiguous(
    table: DataTable, name: str, training_format: NumberFormat, rows: Array, diagnostics: Diagnostics
) -> None:
    """Warn of cells like `1,234`, or reject them in a text file whose decimal mark is unknown."""
    cells = table[name]
    known_mark = table.decimals.get(name, training_format.decimal)
    is_text_file = bool(table.separator)
    if known_mark is None and is_text_file and not training_format.grouped and cells.has_mark(","):
        has_comma = cells.matches(lambda texts: texts.str.contains(","))
        remedy = "set decimal=point or decimal=comma" if diagnostics.is_training else "write it like 1234 or 1.234"
        problem = f"has a comma that may mark decimals or thousands; {remedy}"
        diagnostics.reject(name, rows & has_comma, problem)
    else:
        diagnostics.warn(name, rows, _ambiguous_mark_warning(known_mark or "."))


def _ambiguous_mark_warning(mark: str) -> str:
    return f"a number that may have either decimal mark, and is read with a decimal {MARK_NAMES[mark]}"


def _other_mark_warning(mark: str) -> str:
    return f"a number that is read with a decimal {MARK_NAMES[mark]}, unlike those of training"


def _count_distinct(values: Array) -> int:
    return len(np.unique(values[~np.isnan(values)]))


def read_booleans(table: DataTable, name: str, diagnostics: Diagnostics) -> Array:
    """Read words such as yes and no as 1 and 0. A number stands for itself."""
    cells = table[name]
    needs_comma = cells.proven_decimals == {","}  # some cell parses only with a comma, and none only with a point
    values, invalid = cells.to_numbers("," if needs_comma else ".")
    if invalid.any():
        words = cells.to_booleans()
        values = np.where(invalid, words.values, values)
        diagnostics.reject(name, invalid & words.invalid, "is not true or false, or yes or no")
    diagnostics.reject(name, abs(values) > limits.LARGEST_FLOAT, "is not a finite number")
    return values


@dataclass(frozen=True, kw_only=True)
class Number(RangedColumn):
    """A numeric column, with the decimal mark and the range that it had in training."""

    kind: ClassVar[str] = "number"
    key: ClassVar[str] = "numbers"  # the key of [config] that lists such columns

    decimal: str | None = None  # the decimal mark, "." or ","
    grouped: bool | None = None  # True if some training cells had a thousands separator
    percent: bool | None = None  # True if some had a percent sign

    @property
    def number_formats(self) -> dict[str, NumberFormat]:
        return {self.name: NumberFormat(self.decimal, self.grouped)}

    def validate(self) -> None:
        validate_mark(self.decimal)

    @classmethod
    def fit(cls, table: DataTable, name: str, options: ColumnOptions) -> Self:
        number_format = NumberFormat.from_table(table, [name])
        diagnostics = TableDiagnostics(table)
        values = read_numbers(table, name, number_format, diagnostics)
        values = np.where(diagnostics.failed, np.nan, values)
        statistics = cls.fit_statistics(values)
        statistics["distinct_count"] = _count_distinct(values)
        percent = table[name].has_mark("%")
        return cls(name=name, percent=percent, **number_format._asdict(), **statistics)

    def transform(self, table: DataTable, diagnostics: Diagnostics) -> Array:
        values = read_numbers(table, self.name, self.number_formats[self.name], diagnostics)
        self.warn_of_outliers(values, diagnostics)
        self._warn_of_thousands(table, values, diagnostics)
        self._warn_of_percent_signs(table, diagnostics)
        return values[:, None]

    def merge(self, other: Column) -> Self:
        has_percent = isinstance(other, Number) and other.percent
        return super().merge(other).replace(percent=has_percent or self.percent)

    def form_field(self) -> dict[str, Any]:
        """The field, whose `hint` is the training range, written as the training cells were."""
        if not self.bounds:
            return super().form_field()
        ends = (f"{100 * end:.10g}%" if self.percent else f"{end:.10g}" for end in self.bounds)
        return super().form_field() | {"hint": " to ".join(ends).replace(".", self.decimal or ".")}

    def _warn_of_percent_signs(self, table: DataTable, diagnostics: Diagnostics) -> None:
        """Warn of a cell like `4.2%`, which is read as 0.042, if training had bare numbers like 4.2."""
        were_bare_percentages = self.percent is False and self.bounds and max(map(abs, self.bounds)) > 1
        cells = table[self.name]
        if were_bare_percentages and cells.has_mark("%"):
            has_sign = cells.matches(lambda texts: texts.str.contains("%"))
            problem = "a percent sign, unlike the numbers of training, and so counts in hundredths"
            diagnostics.warn_unlike_training(self.name, has_sign, problem)

    def _warn_of_thousands(self, table: DataTable, values: Array, diagnostics: Diagnostics) -> None:
        """Warn of a cell like `2.500` that lies within the training range only if it means 2500."""
        if not self.bounds:
            return
        low, high = self.bounds  # the training range
        is_outside = (values < low) | (values > high)
        fits_as_thousands = is_outside & (low / 1000 <= values) & (values <= high / 1000)
        if fits_as_thousands.any():
            mark = table.decimals.get(self.name, self.decimal) or "."
            other_values = table[self.name].to_numbers(OTHER_MARK[mark]).values
            is_ambiguous = abs(other_values - values) > 0
            diagnostics.warn(self.name, fits_as_thousands & is_ambiguous, _ambiguous_mark_warning(mark))


@dataclass(frozen=True, kw_only=True)
class Boolean(Column):
    """A column of yes and no, as 1 and 0. Any other number is kept, with a warning."""

    kind: ClassVar[str] = "boolean"
    key: ClassVar[str] = "booleans"

    @property
    def plausible_range(self) -> Bounds:
        return 0, 1

    @classmethod
    def fit(cls, table: DataTable, name: str, options: ColumnOptions) -> Self:
        values = read_booleans(table, name, TableDiagnostics(table))
        return cls(name=name, missing_share=float(np.isnan(values).mean()), distinct_count=_count_distinct(values))

    def transform(self, table: DataTable, diagnostics: Diagnostics) -> Array:
        values = read_booleans(table, self.name, diagnostics)
        is_other_number = ~np.isnan(values) & (values != 0) & (values != 1)
        diagnostics.warn(self.name, is_other_number, "a number where training had yes or no")
        return values[:, None]

    def form_field(self) -> dict[str, Any]:
        return super().form_field() | {"values": ("yes", "no"), "hint": "yes or no"}
