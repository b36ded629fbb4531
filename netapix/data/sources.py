"""Tells the forms of DATA apart."""

import os
from pathlib import Path
from typing import Any, TypeAlias

from numpy.typing import ArrayLike

from netapix import notices
from netapix.data import layouts, pairing
from netapix.data.arrays import ArraySource
from netapix.data.packed import NptSource
from netapix.data.source import ReadOptions, Source
from netapix.errors import DataError
from netapix.formats import files, tables

Data: TypeAlias = str | os.PathLike[str] | tuple[ArrayLike, ArrayLike] | Any  # or a frame


def training_parts(data: Data) -> tuple[Data, Path | None]:
    """What to train on and, if a folder of parts has one, what to validate on."""
    if not isinstance(data, str | os.PathLike) or not (parts := layouts.parts_of(Path(data))):
        return data, None
    if parts.train is None:
        raise DataError(f"{data}: this folder of parts has none for training")
    validating = f" and validating on {parts.validation}" if parts.validation else ""
    left = f"; {parts.test} is left for `netapix evaluate`" if parts.test else ""
    notices.note(f"Training on {parts.train}{validating}{left}.")
    return parts.train, parts.validation


def evaluation_part(data: Path, classes: tuple[str, ...] = ()) -> Path:
    if not (parts := layouts.parts_of(data, classes)):
        return data
    chosen = parts.test or parts.validation
    if chosen is None:
        raise DataError(f"{data}: this folder has no part for testing or validation; to use {parts.train}, name it")
    notices.note(f"Evaluating on the {'test' if parts.test else 'validation'} part, {chosen}.")
    return chosen


def _open_table(data: Any, options: ReadOptions) -> Source:
    from netapix.data.series import SeriesSource
    from netapix.data.tables import TableSource, open_table

    is_series = options.task.takes == "series" if options.task else options.settings.time
    return (SeriesSource if is_series else TableSource)(open_table(data, options), options)


def _open_folder(path: Path, options: ReadOptions) -> Source:
    if names := [entry.name for entry in files.visible(path) if files.suffix(entry.name) == ".npt"]:
        return NptSource(path, sorted(names, key=files.natural), options)
    root = layouts.unwrapped(path, options.classes)
    kind = options.settings.task
    if task := options.task:
        kind = task.target.kind if task.target.spec.is_image else "classes"
    elif kind is None and options.convolutional and pairing.suggests_images(root):
        kind = "images"
    if pairs := pairing.find_pairs(root, options.settings.target, kind):
        from netapix.data.pairs import PairSource

        return PairSource(path, pairs, options)
    from netapix.data.photos import ImageSource

    return ImageSource(path, options)


def open_source(data: Data, options: ReadOptions) -> Source:
    if tables.is_frame(data):
        return _open_table(data, options)
    if isinstance(data, tuple | list):
        return ArraySource(*data, options=options)
    if not isinstance(data, str | os.PathLike):
        raise DataError(f"data must be a path, a DataFrame or a pair of arrays (x, y), not {type(data).__name__}")
    path = Path(data)
    if path.is_dir():
        return _open_folder(path, options)
    path.stat()
    if tables.is_table_file(path):
        return _open_table(path, options)
    if files.suffix(path.name) != ".npt":
        raise DataError(
            f"{path}: data is an .npt file, a folder of them, a folder of images, or a table saved as .csv, "
            ".parquet, .xlsx or .jsonl"
        )
    return NptSource(path, None, options)
