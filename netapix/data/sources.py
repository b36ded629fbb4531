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
from netapix.features.image import ImageInput
from netapix.features.mask import Mask
from netapix.features.series import SeriesInput
from netapix.formats import files
from netapix.formats.frames import is_frame

Data: TypeAlias = str | os.PathLike[str] | tuple[ArrayLike, ArrayLike] | Any  # or a frame

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".parquet", ".pq", ".xlsx")


def is_table(path: Path) -> bool:
    return files.suffix(path.name) in (*TABLE_SUFFIXES, ".txt") and path.is_file()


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
    assert chosen
    notices.note(f"Evaluating on the {'test' if parts.test else 'validation'} part, {chosen}.")
    return chosen


def _open_table(data: Any, reading: ReadOptions) -> Source:
    from netapix.data import listed, rows, tables

    table, settings, task = rows.open_table(data, reading), reading.settings, reading.task
    if isinstance(task.input, SeriesInput) if task else settings.time:
        from netapix.data.series import SeriesSource

        return SeriesSource(table, reading)
    column = task.image_input.column if task else settings.images
    pixels = task.input.spec.size if task and isinstance(task.input, ImageInput) else settings.width * settings.height
    if not column and pixels > len(table.names):  # so its cells cannot be the pixels
        column = listed.image_column(table, table.names)
    return listed.ListedSource(table, column, reading) if column else tables.TableSource(table, reading)


def _open_folder(path: Path, reading: ReadOptions) -> Source:
    if names := [entry.name for entry in files.visible(path) if files.suffix(entry.name) == ".npt"]:
        return NptSource(path, sorted(names, key=files.natural), reading)
    root, kind = layouts.unwrapped(path, reading.classes), reading.settings.task
    if task := reading.task:
        kind = "masks" if isinstance(task.target, Mask) else "images" if task.target.spec.is_image else "classes"
    elif kind is None and reading.convolutional and pairing.suggests_images(root):
        kind = "images"
    if pairs := pairing.find_pairs(root, reading.target, kind):
        from netapix.data.pairs import PairSource

        return PairSource(path, pairs, reading)
    from netapix.data.photos import ImageSource

    return ImageSource(path, reading)


def open_source(data: Data, reading: ReadOptions) -> Source:
    if is_frame(data):
        return _open_table(data, reading)
    if isinstance(data, tuple | list):
        return ArraySource(*data, reading=reading)
    if not isinstance(data, str | os.PathLike):
        raise DataError(f"data must be a path, a DataFrame or a pair of arrays (x, y), not {type(data).__name__}")
    path = Path(data)
    if path.is_dir():
        return _open_folder(path, reading)
    path.stat()
    if is_table(path):
        return _open_table(path, reading)
    if files.suffix(path.name) != ".npt":
        raise DataError(
            f"{path}: data is an .npt file, a folder of them, a folder of images, or a table saved as .csv, "
            ".parquet or .xlsx"
        )
    return NptSource(path, None, reading)
