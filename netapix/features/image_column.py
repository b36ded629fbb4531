"""A table's column of images: which column that is, and which file or upload each of its cells stands for."""

from __future__ import annotations

import base64
import binascii
import os
import re
import unicodedata
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from netapix.features.diagnostics import Diagnostics
from netapix.features.image_loading import UNNAMED, ImageLike, Upload, is_pillow_image
from netapix.formats import files

if TYPE_CHECKING:
    from netapix.formats.tables.table import DataTable

SAMPLED_CELLS = 200  # to tell whether a column names images
SAMPLED_PATHS = 20  # to tell which folder has them


def guess_image_column(table: DataTable, among: Collection[str], skip_empty: bool = False) -> str | None:
    """The first of the columns `among` whose first cells are mostly the names of image files, or None.

    With `skip_empty`, the distinct texts that are not empty are judged instead.
    """
    for name, cells in table.cells.items():
        is_text = cells.declared_kind in (None, "category")  # and not typed as numbers, dates or objects
        if name not in among or not is_text:
            continue
        texts = cells.unique_texts.filter(cells.unique_texts != "") if skip_empty else cells.text
        if _are_mostly_images([files.suffix(cell) for cell in texts.head(SAMPLED_CELLS)]):
            return name
    return None


def _are_mostly_images(suffixes: list[str]) -> bool:
    half = len(suffixes) / 2
    if sum(suffix[1:].isalpha() for suffix in suffixes) <= half:  # a cheap test first, which spares importing Pillow
        return False
    from netapix.formats.image_files import image_suffixes

    return sum(suffix in image_suffixes() for suffix in suffixes) > half


def images_in(table: DataTable, column: str, diagnostics: Diagnostics) -> list[ImageLike | None]:
    """Each row's image, not yet decoded. A row that has none gets None, and an error in `diagnostics`."""
    cells = list(table[column].objects)
    may_read_paths = table.folder is not None
    if not may_read_paths:
        images = [_decode_upload(cell) for cell in cells]
        problem = "is not an image file in base64; a request brings its images, and no path is read"
    else:
        images = _resolve_paths(table, cells)
        problem = "is no image: neither a path, nor a file's bytes, nor a Pillow image"
    diagnostics.reject(column, np.array([image is None for image in images]), problem)
    return images


def _resolve_paths(table: DataTable, cells: list[object]) -> list[ImageLike | None]:
    """Replace each cell that names a file by its path. Bytes and Pillow images stay, and all else becomes None."""
    names = {row: str(cell).replace("\\", "/") for row, cell in enumerate(cells) if _is_path(cell)}
    folder = _find_image_folder(table, list(names.values()))
    images = [cell if isinstance(cell, bytes) or is_pillow_image(cell) else None for cell in cells]
    for row, name in names.items():
        images[row] = _path_on_disk(folder, name)
    return images


def _is_path(cell: object) -> bool:
    return isinstance(cell, str | os.PathLike) and cell != ""


def _decode_upload(cell: object) -> Upload | None:
    """Decode base64, bare or as a data URI. None if the cell is neither."""
    try:
        content = base64.b64decode(re.sub(r"^data:[^,]*,|\s", "", str(cell or "")), validate=True)
    except (binascii.Error, ValueError):
        return None
    return Upload(UNNAMED, content) if content else None


def _find_image_folder(table: DataTable, names: list[str]) -> Path:
    """The table's folder or, if the `names` lead nowhere from there, a subfolder that has them.

    Of several such subfolders, only one that is named after the table is taken.
    """
    assert table.folder
    sample = names[:: max(1, len(names) // SAMPLED_PATHS)]

    def has_images(folder: Path) -> bool:
        return any(is_file(_path_on_disk(folder, name)) for name in sample)

    if not sample or has_images(table.folder):
        return table.folder
    subfolders = (Path(entry) for entry in files.visible_entries(table.folder) if entry.is_dir())
    candidates = sorted(filter(has_images, subfolders))
    # train/ and test/ may both have a 1.jpg, and then train.csv means the first.
    table_stem = Path(str(table.source)).name.partition(".")[0]
    for folder in candidates:
        if re.search(rf"(?<![a-z]){re.escape(table_stem)}", folder.name):  # test_images, but not latest
            return folder
    return candidates[0] if len(candidates) == 1 else table.folder


def _path_on_disk(folder: Path, name: str) -> Path:
    """`folder / name`, in the form that exists: cells are NFC, macOS stores NFD, and Windows writes backslashes."""
    if (name.isascii() and "\\" not in name) or is_file(folder / name):
        return folder / name
    name = name.replace("\\", "/")
    return folder / (name if is_file(folder / name) else unicodedata.normalize("NFD", name))


def is_file(path: Path) -> bool:
    """Like `Path.is_file`, but it never raises, whatever text the path was made from."""
    return os.path.isfile(path)  # noqa: PTH113
