"""A table, of which some columns are the target."""

from pathlib import Path
from typing import Any

import numpy as np

from netapix import limits, notices
from netapix.backends.types import Array
from netapix.data.kinds import FEW, guess_kind, why_useless
from netapix.data.samples import Samples
from netapix.data.source import Reading, Source
from netapix.data.totals import rows_of_totals
from netapix.errors import DataError, counted, listing
from netapix.formats import files, tables
from netapix.formats.description import Description
from netapix.formats.table import Table
from netapix.spec import Spec
from netapix.task.base import Input
from netapix.task.classes import Classes
from netapix.task.columns.base import Column
from netapix.task.columns.date import Date
from netapix.task.columns.number import Number
from netapix.task.table import KINDS, TableInput
from netapix.task.task import Task


def open_table(data: Any, reading: Reading) -> Table:
    """A file or a frame, without any rows of totals."""
    if isinstance(data, Table):
        return data
    settings = reading.settings
    expected = [name.strip() for name in (reading.target or "").split(",") if name.strip() and not reading.autoencoder]
    table = (
        tables.read(data, tables.Layout(settings.separator, settings.header, expected))
        if isinstance(data, Path)
        else tables.from_frame(data)
    )
    table.decimal = {"point": ".", "comma": ",", None: None}[settings.decimal]
    if reading.task:
        table.usual_decimal = table.usual_decimal or reading.task.table_input.decimal
    if table.separator and (totals := rows_of_totals(table)).any():
        notices.note(
            f"{data}: left out {counted(int(totals.sum()), 'row')} of totals, "
            f"on line {listing(table.lines[totals].tolist())}"
        )
        return table.only(~totals)
    return table


def with_targets(table: Table, targets: tuple[str, ...]) -> Table:
    """Without the rows that lack one. Among words, only an empty cell is a gap: a class may be called None."""
    lacking = np.zeros(len(table), bool)
    for name in targets:
        if table.is_numeric(name):
            parsed = table.numbers(name)
            gaps = np.isnan(parsed.values)
            gaps[parsed.wrong] = False
        else:
            gaps = (table.text(name) == "").to_numpy()
        lacking |= gaps
    if lacking.all():
        raise DataError(f"{table.source}: no row has a value for {listing(targets)}")
    if lacking.any():
        notices.note(
            f"{table.source}: skipped {counted(int(lacking.sum()), 'row')} without a value for {listing(targets)}"
        )
        return table.only(~lacking)
    return table


class TableSource(Source):
    def __init__(self, data: Any, reading: Reading) -> None:
        table, self._settings = open_table(data, reading), reading.settings
        self.name = str(table.source)
        if reading.target is None:
            raise DataError(
                f"{self.name}: say which column to predict, with target= in [config]; "
                f"the columns are {listing(table.names, 20)}"
            )
        targets = () if reading.autoencoder else table.resolve_list(reading.target)
        self.table = with_targets(table, targets)
        if reading.task and reading.task.input.columns:
            given: Input = reading.task.input
        else:
            left_out = {*targets, *table.resolve_list(reading.ignore)}
            given = self._input([name for name in table.names if name not in left_out], reading)
        self.known = Description(
            **given.described(), target_shape=(len(targets) or given.spec.size,), target_columns=targets or None
        )
        self.known = self.known.replace(input_scaling=None)
        if len(targets) == 1 and not self.table.is_numeric(targets[0]):
            self.known = self.as_classes()

    def _input(self, names: list[str], reading: Reading) -> TableInput:
        """Every column's kind. Whatever is unclear about any of them is said at once."""
        table, settings = self.table, reading.settings
        declared = {name: kind for kind in KINDS.values() for name in table.resolve_list(getattr(settings, kind.key))}
        columns: list[Column] = []
        problems, gaps = [], False
        for name in names:
            try:
                kind = declared.get(name) or (
                    Number if reading.task or reading.autoencoder else guess_kind(table, name)
                )
                if name not in declared and not reading.task and (reason := why_useless(table, name, kind)):
                    if kind is not Number:
                        notices.note(f"{self.name}: left out '{name}', which is {reason}")
                        continue
                    if reason == "an id":  # a config that takes it as an input has always done so
                        notices.warn(f"{self.name}: '{name}' looks like an id; add it to ignore= in [config]")
                columns.append(kind.of(table, name, settings.day_first))
                gaps |= bool(np.isnan(columns[-1].read(table)).any())
            except DataError as error:
                problems.append(str(error))
        if problems or not columns:
            raise DataError("\n".join(problems[:30]) or f"{self.name}: no column is left to predict from")
        plain = not (declared or gaps) and all(isinstance(column, Number) for column in columns)
        if gaps and reading.autoencoder:
            raise DataError(f"{self.name}: an auto-encoder needs a table without gaps")
        columns.sort(key=lambda column: list(KINDS).index(column.kind))
        decimal = table.decimal or (next(iter(table.proven_marks)) if len(table.proven_marks) == 1 else None)
        spec = Spec.of(sum(column.width for column in columns))
        kinds = None if plain or reading.autoencoder else tuple(columns)
        return TableInput(spec, None, tuple(column.name for column in columns), kinds=kinds, decimal=decimal)

    def as_classes(self, binary: bool = False) -> Description:
        if len(self.known.target_columns or ()) != 1:
            return self.known
        (name,) = self.known.target_columns or ()
        classes = sorted(self.table.labels(name).unique(), key=files.natural)
        if self.table.is_numeric(name):
            if len(wrong := self.table.numbers(name).wrong) == 0:
                classes.sort(key=float)
            elif len(classes) > FEW:
                raise self.table.mistake(name, wrong[0], "is not a number")
        if len(classes) > min(limits.CLASSES, max(50, len(self.table) // 2)):
            raise DataError(
                f"{self.name}: column '{name}' has {len(classes):,} different values, too many for classes; "
                "predicting a number takes a numeric column and the msqe or mae loss"
            )
        return self.known.replace(target_shape=(len(classes),), classes=tuple(classes))

    def load(self, task: Task) -> Samples:
        names, target = self.known.target_columns or (), task.target
        inputs = targets = task.table_input.read(self.table, self.known.columns)
        if len(names) == 1 and (isinstance(target, Classes) or self.known.classes):
            labels = self.table.labels(names[0])
            target = target if isinstance(target, Classes) else Classes(target.spec)
            target = target.replace(given_names=target.given_names or self.as_classes().classes, columns=names)
            found = labels.unique().sort()
            numbers = labels.replace_strict(found, target.numbers_of(found.to_list(), self.name).tolist())
            targets = numbers.to_numpy().astype(np.int32)[:, None]
        elif names:
            targets = np.stack([Number(name).read(self.table) for name in names], axis=1)
        if targets.dtype != np.int32 and targets.shape[1] != target.spec.size:
            raise DataError(
                f"{self.name}: the network has {target.spec.size} outputs, but the target is {targets.shape[1]}: "
                f"{listing(names or self.known.columns or ())}"
            )
        samples = Samples.checked(self.name, inputs, targets, gaps=True)
        samples.split_keys = self._split_keys()
        return samples

    def _split_keys(self) -> Array | None:
        """Each row's group, or its time."""
        table, settings = self.table, self._settings
        if settings.split_group:
            return table.labels(settings.split_group).rank("dense").to_numpy().astype(np.int64)
        if not (name := settings.split_time):
            return None
        column = Number(name) if table.is_numeric(name) else Date.of(table, name, settings.day_first)
        return np.nan_to_num(column.read(table).reshape(len(table), -1)[:, 0], nan=-np.inf)
