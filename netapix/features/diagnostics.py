"""Warnings and errors about single samples. A warning goes with the prediction; an error prevents it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from netapix.backends.types import Array
from netapix.errors import DataError, format_list, pluralize

if TYPE_CHECKING:
    from netapix.formats.tables.table import DataTable

MAX_ERRORS_SHOWN = 20  # in one message


class Problem(NamedTuple):
    column: str | None  # None if it is about a whole sample
    text: str


class Diagnostics:
    """Collects the warnings and errors of `count` samples. With `skip_bad`, an error skips only its sample."""

    def __init__(self, count: int, locate: Callable[[int], str], skip_bad: bool = False, noun: str = "image") -> None:
        """`locate` gives a sample's name from its index, and `noun` is what messages call a sample."""
        self.noun = noun
        self.locate = locate
        self.skip_bad = skip_bad
        self.is_training = False  # True for the samples that the schema was fitted on
        self.failed = np.zeros(count, bool)
        self._warned = np.zeros(count, bool)
        self._warnings: dict[Problem, Array] = {}  # each with a mask of its samples
        self._errors: dict[Problem, Array] = {}

    def warn(self, column: str | None, rows: Array | int, text: str) -> None:
        """Add a warning for some `rows`, which are a mask or indices.

        With a `column`, the message is "column 'x' has {text}", so `text` is a noun phrase.
        """
        self._add(self._warnings, Problem(column, text), rows)
        self._warned[rows] = True

    def warn_unlike_training(self, column: str | None, rows: Array, text: str) -> None:
        """Warn of a difference from the training data, unless this is the training data."""
        if not self.is_training:
            self.warn(column, rows, text)

    def warn_of_empty(self, rows: Array) -> None:
        self.warn(None, rows, "this row has no value in any column that the model uses")

    def reject(self, column: str | None, rows: Array | int, text: str) -> None:
        """Add an error for some `rows`. With a `column`, the message is the quoted cell and then `text`."""
        self._add(self._errors, Problem(column, text), rows)
        self.failed[rows] = True

    def _add(self, problems: dict[Problem, Array], problem: Problem, rows: Array | int) -> None:
        selects_nothing = self.failed[rows].size == 0
        if selects_nothing:
            return
        mask = problems.setdefault(problem, np.zeros(len(self.failed), bool))
        mask[rows] = True

    def restrict_warnings_to(self, rows: Array) -> None:
        """Drop the warnings of all but these rows, for when no prediction depends on the others."""
        is_kept = np.zeros(len(self.failed), bool)
        is_kept[rows] = True
        self._warnings = {problem: mask & is_kept for problem, mask in self._warnings.items()}

    def warnings_of(self, rows: Array) -> list[str]:
        """The warnings for one prediction, which depends on these `rows`."""
        if not self._warned[rows].any():
            return []
        messages = []
        for problem, mask in self._warnings.items():
            affected_rows = rows[mask[rows]]
            if len(affected_rows):
                messages.append(self._format_warning(problem, int(affected_rows[-1])))
        return messages

    def error_of(self, row: int) -> str:
        """The first error of a row that has failed."""
        return next(self._format_error(problem, row) for problem, mask in self._errors.items() if mask[row])

    @property
    def must_stop(self) -> bool:
        return bool(self._errors) and not self.skip_bad

    def raise_if_errors(self, advice: str = "", may_skip_all: bool = False) -> None:
        """Raise one DataError that lists all errors, unless they are to be skipped and some sample is left."""
        has_none_left = self._errors and self.failed.all() and not may_skip_all
        if self.must_stop or has_none_left:
            lines = self._list_errors()
            if advice:
                lines.append(advice)
            raise DataError("\n".join(lines))

    def summary(self) -> list[str]:
        """A line for each kind of warning, and one for the skipped samples, with their counts."""
        lines = []
        for problem, mask in self._warnings.items():
            rows = np.flatnonzero(mask & ~self.failed)
            if len(rows):
                lines.append(self._summarise(problem, rows))
        skipped_rows = np.flatnonzero(self.failed).tolist()
        if skipped_rows:
            names = format_list([self.locate(row) for row in skipped_rows])
            lines.append(f"skipped {pluralize(len(skipped_rows), self.noun)} that cannot be read: {names}")
        return lines

    def _format_warning(self, problem: Problem, row: int) -> str:
        return problem.text

    def _format_error(self, problem: Problem, row: int) -> str:
        return f"{self.locate(row)}: {problem.text}"

    def _summarise(self, problem: Problem, rows: Array) -> str:
        suffix = f" (and {pluralize(len(rows) - 1, f'more {self.noun}')})" if len(rows) > 1 else ""
        return f"{self.locate(int(rows[0]))}: {problem.text}{suffix}"

    def _list_errors(self) -> list[str]:
        rows = np.flatnonzero(self.failed).tolist()
        lines = [self.error_of(row) for row in rows[:MAX_ERRORS_SHOWN]]
        if len(rows) > MAX_ERRORS_SHOWN:
            lines.append(f"and {len(rows) - MAX_ERRORS_SHOWN:,} more")
        if len(rows) < len(self.failed):
            share = f"{len(rows):,} of {pluralize(len(self.failed), self.noun)}"
            lines.append(f"{share} cannot be read; remove them, or pass --skip-bad")
        return lines


class TableDiagnostics(Diagnostics):
    """Warnings and errors about a table's rows. Messages give the line and the column, and quote the cell."""

    def __init__(self, table: DataTable, skip_bad: bool = False) -> None:
        super().__init__(len(table), table.row_namer(), skip_bad, noun="row")
        self._table = table

    def _quote_cell(self, problem: Problem, row: int) -> str:
        """The offending cell in quotes, or "" if it is empty or the problem has no column."""
        if problem.column is None or not self._table[problem.column].cell(row):
            return ""
        return self._table.quote(problem.column, row)

    def _format_warning(self, problem: Problem, row: int) -> str:
        if problem.column is None:
            return problem.text
        example = self._quote_cell(problem, row)
        return f"column '{problem.column}' has {problem.text}" + (f": {example}" if example else "")

    def _format_error(self, problem: Problem, row: int) -> str:
        if problem.column is None:
            return f"{self._table.source}, {self._table.position(row)}: {problem.text}"
        return str(self._table.error(problem.column, row, problem.text))

    def _summarise(self, problem: Problem, rows: Array) -> str:
        if problem.column is None:
            return super()._summarise(problem, rows)
        table = self._table
        first = int(rows[0])
        verb = "has" if len(rows) == 1 else "have"
        share = f"{len(rows):,} of {pluralize(len(table), 'row')} {verb}"
        example = self._quote_cell(problem, first)
        location = f"such as {example} in" if example else "first in"
        return f"{table.source}, column '{problem.column}': {share} {problem.text}, {location} {table.position(first)}"

    def _list_errors(self) -> list[str]:
        self._table.prefetch(problem.column for problem in self._errors if problem.column)
        lines = []
        for problem, mask in list(self._errors.items())[:MAX_ERRORS_SHOWN]:
            rows = np.flatnonzero(mask)
            suffix = f" (and so for {pluralize(len(rows) - 1, 'more row')})" if len(rows) > 1 else ""
            lines.append(self._format_error(problem, int(rows[0])) + suffix)
        return lines
