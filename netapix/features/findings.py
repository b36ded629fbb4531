"""What reading some samples finds: warnings, which go with their answers, and errors, which leave them without one."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from netapix.backends.types import Array
from netapix.errors import DataError, counted, listing

if TYPE_CHECKING:
    from netapix.formats.tables.table import Table

MAX_ERRORS_SHOWN = 20  # errors in one message


class Problem(NamedTuple):
    column: str | None  # None if it is about a whole sample
    text: str


class Findings:
    """Problems by sample. With `skip_bad`, an error costs only its own sample."""

    def __init__(self, count: int, locate: Callable[[int], str], skip_bad: bool = False, noun: str = "image") -> None:
        """`locate` gives a sample's name, and `noun` is what messages call one."""
        self.noun = noun
        self.locate = locate
        self.skip_bad = skip_bad
        self.is_training = False  # these samples are the ones that the schema comes from
        self.failed = np.zeros(count, bool)
        self._warned = np.zeros(count, bool)
        self._warnings: dict[Problem, Array] = {}  # each with a mask of its samples
        self._errors: dict[Problem, Array] = {}

    def warn(self, column: str | None, rows: Array | int, text: str) -> None:
        """`rows` is a mask, or indices. With a column, `text` is what those rows have, such as "a gap"."""
        self._add(self._warnings, Problem(column, text), rows)
        self._warned[rows] = True

    def warn_unlike_training(self, column: str | None, rows: Array, text: str) -> None:
        if not self.is_training:
            self.warn(column, rows, text)

    def warn_of_empty(self, rows: Array) -> None:
        self.warn(None, rows, "this row has no value in any column that the model uses")

    def reject(self, column: str | None, rows: Array | int, text: str) -> None:
        """With a column, `text` goes on from the cell, as "is not a number" does."""
        self._add(self._errors, Problem(column, text), rows)
        self.failed[rows] = True

    def _add(self, problems: dict[Problem, Array], problem: Problem, rows: Array | int) -> None:
        if self.failed[rows].size:
            problems.setdefault(problem, np.zeros(len(self.failed), bool))[rows] = True

    def keep_warnings(self, rows: Array) -> None:
        """Forget the warnings of all other rows, on which no answer depends."""
        is_kept = np.zeros(len(self.failed), bool)
        is_kept[rows] = True
        self._warnings = {problem: mask & is_kept for problem, mask in self._warnings.items()}

    def warnings_of(self, rows: Array) -> list[str]:
        """Those of the rows that one answer depends on."""
        if not self._warned[rows].any():
            return []
        found = ((problem, rows[mask[rows]]) for problem, mask in self._warnings.items())
        return [self._format_warning(problem, int(affected[-1])) for problem, affected in found if len(affected)]

    def error_of(self, row: int) -> str:
        return next(self._format_error(problem, row) for problem, mask in self._errors.items() if mask[row])

    @property
    def must_stop(self) -> bool:
        return bool(self._errors) and not self.skip_bad

    def check(self, advice: str = "", may_skip_all: bool = False) -> None:
        """Raises for all errors at once, unless they are to be skipped and some sample is left."""
        if self.must_stop or (self._errors and self.failed.all() and not may_skip_all):
            raise DataError("\n".join(filter(None, [*self._list_errors(), advice])))

    def summary(self) -> list[str]:
        """A line for each kind of problem, with a count."""
        lines = []
        for problem, mask in self._warnings.items():
            if len(rows := np.flatnonzero(mask & ~self.failed)):
                lines.append(self._summarise(problem, rows))
        if len(rows := np.flatnonzero(self.failed)):
            names = listing([self.locate(row) for row in rows.tolist()])
            lines.append(f"skipped {counted(len(rows), self.noun)} that cannot be read: {names}")
        return lines

    def _format_warning(self, problem: Problem, row: int) -> str:
        return problem.text

    def _format_error(self, problem: Problem, row: int) -> str:
        return f"{self.locate(row)}: {problem.text}"

    def _summarise(self, problem: Problem, rows: Array) -> str:
        others = f" (and {counted(len(rows) - 1, f'more {self.noun}')})" if len(rows) > 1 else ""
        return f"{self.locate(int(rows[0]))}: {problem.text}{others}"

    def _list_errors(self) -> list[str]:
        rows = np.flatnonzero(self.failed).tolist()
        lines = [self.error_of(row) for row in rows[:MAX_ERRORS_SHOWN]]
        if len(rows) > MAX_ERRORS_SHOWN:
            lines.append(f"and {len(rows) - MAX_ERRORS_SHOWN:,} more")
        if len(rows) < len(self.failed):
            share = f"{len(rows):,} of {counted(len(self.failed), self.noun)}"
            lines.append(f"{share} cannot be read; remove them, or pass --skip-bad")
        return lines


class TableFindings(Findings):
    """Problems by row and column, which are told with their cells."""

    def __init__(self, table: Table, skip_bad: bool = False) -> None:
        super().__init__(len(table), lambda row: f"{table.source}:{table.lines[row]}", skip_bad, noun="row")
        self._table = table

    def _example(self, problem: Problem, row: int) -> str:
        """The cell in quotes, or nothing for an empty one."""
        has_cell = problem.column is not None and self._table[problem.column].cell(row)
        return self._table.quote(problem.column or "", row) if has_cell else ""

    def _format_warning(self, problem: Problem, row: int) -> str:
        if problem.column is None:
            return problem.text
        example = self._example(problem, row)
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
        share = f"{len(rows):,} of {counted(len(table), 'row')} {'has' if len(rows) == 1 else 'have'}"
        example = self._example(problem, first)
        where = f"such as {example} in" if example else "first in"
        return f"{table.source}, column '{problem.column}': {share} {problem.text}, {where} {table.position(first)}"

    def _list_errors(self) -> list[str]:
        self._table.prefetch(problem.column for problem in self._errors if problem.column)
        lines = []
        for problem, mask in list(self._errors.items())[:MAX_ERRORS_SHOWN]:
            rows = np.flatnonzero(mask)
            others = f" (and so for {counted(len(rows) - 1, 'more row')})" if len(rows) > 1 else ""
            lines.append(self._format_error(problem, int(rows[0])) + others)
        return lines
