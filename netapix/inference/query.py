"""`Query`: what a model is asked, from a table, from images or texts, or from arrays."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from netapix.backends.types import Array
from netapix.errors import DataError, listing
from netapix.features.base import Input
from netapix.features.findings import Findings, TableFindings
from netapix.features.image import ImageInput, ImageRows, is_file
from netapix.features.rows import ArrayRows, Origin, Rows
from netapix.features.task import Task
from netapix.features.text import TextInput
from netapix.formats import tables

if TYPE_CHECKING:
    from netapix.formats.tables.table import Table


@dataclass(frozen=True)
class Query:
    """Some samples. `findings` grows while their `inputs` are read."""

    inputs: Mapping[str, Rows]
    findings: Findings
    table: Table | None = None  # that they come from
    stem_of: Callable[[int], str] = str  # a sample's name for output files

    def __len__(self) -> int:
        return len(self.first_input)

    @property
    def first_input(self) -> Rows:
        return next(iter(self.inputs.values()))

    @property
    def images(self) -> ImageRows | None:
        """Its images, if it has nothing else."""
        return self.first_input if len(self.inputs) == 1 and isinstance(self.first_input, ImageRows) else None

    def check(self) -> None:
        """Raises for its errors unless they are to be skipped, even if no sample is left: other queries may follow."""
        self.findings.check(may_skip_all=True)

    def origin(self, sample: int) -> Origin:
        origins = self.first_input.origins
        return origins[sample] if origins else Origin(np.array([sample]), {}, ())

    def failed(self, samples: slice) -> Array:
        origins = self.first_input.origins
        return self.findings.failed[[origin.rows[-1] for origin in origins[samples]] if origins else samples]

    def name(self, sample: int) -> str:
        """Its file, or its table and line."""
        if self.images and isinstance(image := self.images.images[sample], Path):
            return str(image)
        return self.findings.locate(int(self.origin(sample).rows[-1]))


def open_query_table(path: Path, task: Task, sheet: str | None = None) -> Table:
    """A file, whose layout is found with the help of the names that the model expects."""
    from netapix.formats.tables.reading import read_table

    return read_table(path, tables.LayoutHints(expected=task.table_columns, sheet=sheet))


def from_table(table: Table, task: Task, skip_bad: bool = False) -> Query:
    """Every row is answered, even one that looks like a total. Only such a row that cannot be read is left out."""
    from netapix.formats.tables.totals import drop_totals

    if task.takes == "series":  # there a total would become a step
        table = drop_totals(table)
    query = _read_rows(table, task, skip_bad)
    if query.findings.failed.any() and len(kept := drop_totals(table, among=query.findings.failed)) < len(table):
        return _read_rows(kept, task, skip_bad)
    return query


def _read_rows(table: Table, task: Task, skip_bad: bool) -> Query:
    table = task.apply_decimals(table)
    findings = TableFindings(table, skip_bad)
    inputs = task.read_table(table, findings)
    if table.absent:
        _warn_of_absent_keys(table, task.columns, findings)
    if task.takes != "series":
        next_rows = np.searchsorted(table.lines, table.blank_lines).clip(max=len(table) - 1).astype(int)
        findings.warn(None, next_rows, "a row without any value comes before this one, and has no answer")
    return Query(inputs, findings, table)


def _warn_of_absent_keys(table: Table, columns: Sequence[str], findings: Findings) -> None:
    for name in columns:
        lacks_key = table.absent.get(table.resolve(name))
        if lacks_key is not None:
            findings.warn(name, lacks_key, "no key at all, which is taken as a gap")


def from_values(values: Sequence[Any], task: Task, skip_bad: bool = False) -> Query:
    """From images or texts, for a model that takes nothing else."""
    rows, findings = _value_reader(task).read_values(values, skip_bad)
    return Query(dict.fromkeys(task.inputs, rows), findings)


def _value_reader(task: Task) -> Input:
    return task.input if _takes_one_text(task) else task.image_input


def _takes_one_text(task: Task) -> bool:
    return len(task.columns) == 1 and isinstance(task.input, TextInput)


def from_array(values: Array, task: Task, locate: Callable[[int], str] = "sample {}".format) -> Query:
    """From [sample, value], with all inputs side by side."""
    findings = Findings(len(values), locate, noun="sample")
    parts = task.split(values)
    for name, part in parts.items():
        task.inputs[name].check_array(part, findings)
    return Query({name: ArrayRows(part) for name, part in parts.items()}, findings)


def from_python(x: Any, task: Task) -> tuple[Query, bool] | None:
    """The query for what a program passes, and whether that is a single sample. None stands for plain numbers."""
    if isinstance(x, np.ndarray) and x.dtype.kind not in "UOT":
        return None
    if tables.is_frame(x):
        from netapix.formats.tables.frames import from_frame

        is_unnamed_matrix = not task.table_columns and getattr(x, "shape", ())[1:] == (task.input_spec.size,)
        return None if is_unnamed_matrix else (from_table(from_frame(x), task), False)
    if _is_named_row(x, task):
        return _from_named_rows([x], task), True
    if isinstance(x, list | tuple) and x and _is_named_row(x[0], task):
        return _from_named_rows(x, task), False
    if isinstance(x, str | os.PathLike) and _names_a_table(x, task):
        return from_table(open_query_table(Path(x), task), task), False
    is_single = isinstance(x, str | bytes) or not hasattr(x, "__iter__")
    values = [x] if is_single else list(x)
    if not any(map(ImageInput().accepts, values)):  # as it does any string
        return None
    if task.columns and not _takes_one_text(task):
        raise DataError(f"this model takes a frame or dicts with the columns {listing(task.columns, 20)}")
    if wrong := [value for value in values if not _value_reader(task).accepts(value)]:
        raise DataError(f"these inputs are not all of one kind: there is a {type(wrong[0]).__name__} among them")
    return from_values(values, task), is_single


def _is_named_row(x: Any, task: Task) -> bool:
    """True for a pandas Series that has any of the model's columns in its index, as `frame.iloc[0]` does."""
    if not (task.takes == "row" and task.columns and hasattr(x, "iloc")):
        return False
    from netapix.formats.tables.table import name_key

    labels = {name_key(str(label)) for label in x.index}
    return not labels.isdisjoint(map(name_key, task.columns))


def _from_named_rows(rows: Sequence[Any], task: Task) -> Query:
    from netapix.formats.tables.frames import from_frame

    dicts = [row.to_dict() if hasattr(row, "iloc") else row for row in rows]
    return from_table(from_frame(dicts, "the Series"), task)


def _names_a_table(x: str | os.PathLike[str], task: Task) -> bool:
    """For a model of one text, a string is that text unless it is clearly a table's file."""
    has_suffix = tables.table_suffix(Path(x)) in tables.SUFFIXES
    if not task.columns:
        return has_suffix
    if not (isinstance(x, str) and _takes_one_text(task)):
        return True
    exists = is_file(Path(x)) and tables.is_table_file(Path(x))
    return exists or (has_suffix and len(str(x).split()) == 1 and "://" not in str(x))
