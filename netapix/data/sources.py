"""Tells the forms of DATA apart."""

import os
from pathlib import Path
from typing import Any, TypeAlias

from numpy.typing import ArrayLike

from netapix import notices
from netapix.data import layouts
from netapix.data.arrays import ArraySource
from netapix.data.packed import NptSource
from netapix.data.source import Reading, Source
from netapix.errors import DataError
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


def open_source(data: Data, reading: Reading) -> Source:
    if is_frame(data):
        from netapix.data.tables import TableSource

        return TableSource(data, reading)
    if isinstance(data, tuple | list):
        return ArraySource(*data, reading=reading)
    if not isinstance(data, str | os.PathLike):
        raise DataError(f"data must be a path, a DataFrame or a pair of arrays (x, y), not {type(data).__name__}")
    path = Path(data)
    if path.is_dir():
        names = [entry.name for entry in files.visible(path) if files.suffix(entry.name) == ".npt"]
        if names:
            return NptSource(path, sorted(names, key=files.natural), reading)
        from netapix.data.photos import ImageSource

        return ImageSource(path, reading)
    path.stat()
    if is_table(path):
        from netapix.data.tables import TableSource

        return TableSource(path, reading)
    if files.suffix(path.name) != ".npt":
        raise DataError(
            f"{path}: data is an .npt file, a folder of them, a folder of class folders, or a table saved as .csv, "
            ".parquet or .xlsx"
        )
    return NptSource(path, None, reading)
