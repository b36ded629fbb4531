"""A table's column of images: finding it, and reporting the images that are missing."""

from collections.abc import Callable
from typing import Any

import numpy as np

from netapix.backends.types import Array
from netapix.data.source import ReadOptions
from netapix.errors import DataError, format_list, pluralize
from netapix.features.diagnostics import MAX_ERRORS_SHOWN
from netapix.features.image import ImageInput
from netapix.features.image_column import guess_image_column
from netapix.formats.tables.table import DataTable


def find_image_column(table: DataTable, options: ReadOptions) -> str | None:
    """The column of images: a trained model's, the one that `images=` names, or else a guess."""
    if options.task:  # a trained model's description of its inputs and target
        image_input = options.task.inputs.get(ImageInput.kind)
        return image_input.column_in(table) if isinstance(image_input, ImageInput) else None
    settings = options.settings
    if settings.images:
        return table.resolve(settings.images)
    # If the config asks for images, and a row has too few cells to be their pixels, some column must name them.
    has_too_few_cells = settings.width * settings.height > len(table.names)
    return guess_image_column(table, table.names) if has_too_few_cells else None


def report_missing_images(
    table: DataTable, images: list[Any], is_missing: Array, skip_bad: bool, warn: Callable[[str], None]
) -> None:
    """Raise an error that lists the rows without an image. With `skip_bad` it only warns, unless all lack one."""
    rows = np.flatnonzero(is_missing).tolist()
    are_all_missing = is_missing.all()
    summary = f"{len(rows):,} of {pluralize(len(images), 'image')} are missing"
    if skip_bad and not are_all_missing:
        names = [images[row] or table.position(row) for row in rows]
        warn(f"{table.source}: {summary}, and are skipped: {format_list(names)}")
        return

    if are_all_missing:
        rows = rows[:MAX_ERRORS_SHOWN]
        advice = "paths start from the table's folder"
    else:
        advice = "correct the table, or pass --skip-bad"
    lines = []
    for row in rows:
        problem = f"there is no file {images[row]}" if images[row] else "it names no image"
        lines.append(f"{table.source}, {table.position(row)}: {problem}")
    raise DataError("\n".join([*lines, f"{summary}; {advice}"]))
