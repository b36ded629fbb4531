"""Reads `.txt` files as a table's column, with one text for each file."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from netapix import notices
from netapix.errors import DataError, format_list, pluralize
from netapix.formats.tables.frames import from_frame
from netapix.formats.tables.table import DataTable
from netapix.formats.text import read_text, split_lines

SUFFIX = ".txt"
_MAX_ERRORS_SHOWN = 20


def read_text_files(
    source: str | Path, paths: Sequence[Path], column: str, other_columns: Mapping[str, Any], skip_bad: bool
) -> DataTable:
    """A table whose rows are named after the `paths`. A file that is no text is an error, or is skipped."""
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
    table = dataclasses.replace(from_frame({column: texts, **other_columns}, source), files=list(map(str, paths)))
    return table.filter(~np.isin(table.lines, list(errors)))
