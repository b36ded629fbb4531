"""Opens a table for training or evaluation, and drops its totals and its rows without a target."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from netapix import notices
from netapix.backends.types import Array
from netapix.data.source import ReadOptions
from netapix.errors import DataError, format_list, pluralize
from netapix.features.numbers import Numbers
from netapix.features.target import Target
from netapix.formats.tables import LayoutHints
from netapix.formats.tables.frames import from_frame
from netapix.formats.tables.reading import read_table
from netapix.formats.tables.table import DataTable
from netapix.formats.tables.totals import drop_totals


def open_table(data: Any, options: ReadOptions) -> DataTable:
    """A `DataTable` from a file, a frame or another `DataTable`. A file's rows of totals are dropped."""
    if not isinstance(data, Path):
        return from_frame(data)
    settings = options.settings
    expected_names = []
    if settings.target and not options.autoencoder:
        expected_names += [name.strip() for name in settings.target.split(",")]
    if options.task:  # a trained model's description of its inputs and target
        expected_names += options.task.table_columns
    hints = LayoutHints(
        separator=settings.separator,
        header=settings.header,
        expected=list(filter(None, expected_names)),
        sheet=settings.sheet,
    )
    return drop_totals(read_table(data, hints))


def drop_unlabelled_rows(table: DataTable, names: tuple[str, ...], kind: type[Target] = Numbers) -> DataTable:
    """A training table without the rows that lack a target."""
    return filter_labelled(table, names, kind.has_value(table, names), notices.note)


def filter_labelled(
    table: DataTable, names: tuple[str, ...], has_value: Array, report: Callable[[str], None]
) -> DataTable:
    """The rows that the mask `has_value` selects. `report` gets a message that counts the skipped rows."""
    if not has_value.any():
        raise DataError(f"{table.source}: no row has a value for {format_list(names)}")
    skipped_count = int((~has_value).sum())
    if skipped_count:
        report(f"{table.source}: skipped {pluralize(skipped_count, 'row')} without a value for {format_list(names)}")
    return table.filter(has_value)
