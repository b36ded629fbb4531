"""Reads `.txt` files as a table's column, with one text for each file."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from netapix import notices
from netapix.errors import DataError, format_list, pluralize
from netapix.formats.tables.cells import Cells
from netapix.formats.tables.frames import from_frame
from netapix.formats.tables.table import DataTable
from netapix.formats.text import read_text, split_lines

_MAX_ERRORS_SHOWN = 20


class _NameCells(Cells):
    """The names of folders, among which `1.1` and `1.10` differ."""

    is_numeric = False


def read_text_files(
    source: str | Path, paths: Sequence[Path], column: str, labels: Mapping[str, list[str]], skip_bad: bool
) -> DataTable:
    """A table of the files' texts in `column`, and any columns of `labels`. Its rows are named after the `paths`.

    A file that is no text is an error, or is skipped.
    """
    texts = []
    errors = {}
    recoded_paths = []
    for row, path in enumerate(paths):
        with notices.muted(), notices.recorded() as encoding_notes:
            try:
                texts.append("\n".join(split_lines(read_text(path))))
            except DataError as error:
                texts.append("")
                errors[row] = str(error)
        if encoding_notes:
            recoded_paths.append(str(path))

    if errors and (not skip_bad or len(errors) == len(paths)):
        advice = f"{len(errors):,} of {pluralize(len(paths), 'file')} cannot be read; remove them, or pass --skip-bad"
        raise DataError("\n".join([*list(errors.values())[:_MAX_ERRORS_SHOWN], advice]))
    if errors:
        skipped_paths = [str(paths[row]) for row in errors]
        notices.warn(f"skipped {pluralize(len(errors), 'file')} that cannot be read: {format_list(skipped_paths)}")
    if recoded_paths:
        notices.note(
            f"The encoding of {pluralize(len(recoded_paths), 'file')} is not UTF-8, and so is guessed: "
            f"{format_list(recoded_paths)}. If their letters come out wrong, save them as UTF-8."
        )
    table = from_frame({column: texts}, source)
    label_cells = {name: _NameCells(pl.Series(names)) for name, names in labels.items()}
    table = dataclasses.replace(table, cells={**table.cells, **label_cells}, files=list(map(str, paths)))
    return table.filter(~np.isin(table.lines, list(errors)))
