"""A table, of which some columns are the target."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from netapix import notices
from netapix.data.kinds import guess_kind, why_useless
from netapix.data.rows import RowSource, open_table
from netapix.data.samples import Samples
from netapix.data.source import ReadOptions
from netapix.errors import DataError
from netapix.features.base import Input
from netapix.features.columns.base import Column
from netapix.features.columns.number import Number
from netapix.features.columns.text import FreeText
from netapix.features.table import KINDS, TableInput, texts_of
from netapix.features.task import Task
from netapix.spec import Spec


class TableSource(RowSource):
    def __init__(self, data: Any, reading: ReadOptions) -> None:
        table = open_table(data, reading)
        super().__init__(table, reading, reading.settings.task == "labels")
        if reading.task and reading.task.input.columns:
            given: Input = reading.task.input
        else:
            left_out = {*(self.known.target_columns or ()), *table.resolve_list(reading.ignore)}
            given = self._input([name for name in table.names if name not in left_out], reading)
        self.known = self.known.replace(**given.described() | {"input_scaling": None})
        if reading.autoencoder:
            self.known = self.known.replace(target_shape=(given.spec.size,))

    def _input(self, names: list[str], reading: ReadOptions) -> TableInput:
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
                if kind is FreeText and name not in declared and not reading.reads_text:
                    notices.note(
                        f"{self.name}: left out '{name}', which is free text; `netapix init` writes layers for it"
                    )
                    continue
                if name not in declared and not reading.task and (reason := why_useless(table, name, kind)):
                    if kind is not Number:
                        notices.note(f"{self.name}: left out '{name}', which is {reason}")
                        continue
                    if reason == "an id":  # a config that takes it as an input has always done so
                        notices.warn(f"{self.name}: '{name}' looks like an id; add it to ignore= in [config]")
                columns.append(kind.of(table, name, settings.column_options))
                gaps |= kind is not FreeText and bool(np.isnan(columns[-1].read(table)).any())
            except DataError as error:
                problems.append(str(error))
        if problems or not columns:
            raise DataError("\n".join(problems[:30]) or f"{self.name}: no column is left to predict from")
        plain = not (declared or gaps) and all(isinstance(column, Number) for column in columns)
        if gaps and reading.autoencoder:
            raise DataError(f"{self.name}: an auto-encoder needs a table without gaps")
        columns.sort(key=lambda column: list(KINDS).index(column.kind))
        texts = texts_of(columns)
        for place in range(1, len(texts)):  # one table of vectors serves them all
            columns[place - len(texts)] = texts[place] = dataclasses.replace(texts[place], first=texts[place - 1].stop)
        decimal = table.decimal or (next(iter(table.proven_marks)) if len(table.proven_marks) == 1 else None)
        spec = Spec.of(sum(column.width for column in columns))
        kinds = None if plain or reading.autoencoder else tuple(columns)
        return TableInput(spec, None, tuple(column.name for column in columns), kinds=kinds, decimal=decimal)

    def load(self, task: Task) -> Samples:
        inputs, targets = task.table_input.read(self.table, self.known.columns), self.targets(task.target)
        if targets is None and inputs.shape[1] != task.target.spec.size:
            raise DataError(
                f"{self.name}: the network has {task.target.spec.size} outputs, but {inputs.shape[1]} inputs"
            )
        samples = Samples.checked(self.name, inputs, inputs if targets is None else targets, gaps=True)
        lines = self.table.lines
        name = self.name  # the samples must not keep the whole table alive
        samples.name_of = lambda row: f"{name}:{lines[row]}"
        return self.with_split(samples)

    def cells(self, row: int, names: Sequence[str]) -> dict[str, str]:
        return {name: column[row] for name, column in zip(names, self.table.texts(names), strict=True)}
