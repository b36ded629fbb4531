"""Answers as the rows of a table, and as pictures."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from netapix.errors import DataError
from netapix.features.target import Target
from netapix.features.task import Task
from netapix.formats.files import AtomicDirectory
from netapix.inference.predictor import Answer
from netapix.inference.query import Query


def write_png(answer: Answer, target: Target, directory: AtomicDirectory, inputs: Collection[Path]) -> None:
    """`inputs` are resolved paths, which must not be overwritten."""
    assert answer.output is not None
    name = f"{answer.stem}.png"
    if (directory.folder / name).resolve() in inputs:
        raise DataError(f"{directory.folder / name}: this input would be overwritten; choose another folder")
    directory.write(name, target.to_png(answer.output))


class CsvRows:
    """A header, and then a row for each answer or, of a forecast, for each step. The first query decides the ids."""

    def __init__(self, task: Task, with_errors: bool) -> None:
        self._task = task
        self._with_errors = with_errors
        self._answer_header = task.target.csv_header()
        self._id_names: list[str] | None = None

    def __call__(self, query: Query, answers: Iterable[Answer]) -> Iterator[list[object]]:
        id_cells = self._id_cells(query)
        for sample, answer in enumerate(answers):
            ids = answer.ids or {name: cells[sample] for name, cells in id_cells.items()}
            if self._id_names is None:
                self._id_names = list(ids)
                yield self._header(self._id_names)
            start = [answer.name, *(ids.get(name) for name in self._id_names)]
            if answer.output is None:
                yield [*start, *[None] * len(self._answer_header), answer.error]
                continue
            for step, cells in enumerate(self._task.target.csv_rows(answer.output)):
                yield [*start, *answer.times[step : step + 1], *cells, *([None] if self._with_errors else [])]

    def _header(self, id_names: list[str]) -> list[object]:
        ours = [*self._answer_header, *(["error"] if self._with_errors else [])]
        taken = {"input", *ours}
        return ["input", *(f"{name}_given" if name in taken else name for name in id_names), *ours]

    def _id_cells(self, query: Query) -> dict[str, list[str]]:
        """The columns that name a table's rows: that of the images, and unused ones that look like ids."""
        table = query.table
        if table is None or query.first_input.origins:
            return {}
        from netapix.features.table.guessing import id_columns

        names = [rows.column for rows in query.inputs.values() if rows.column]
        used = self._task.table_columns or names or table.names
        names += id_columns(table, [*used, *self._task.target.columns])
        names = [name for name in names if table[name].has_text]
        table.prefetch(names)
        return {name: table[name].text.to_list() for name in names}
