"""A table with a column of image paths, whose other columns are the target."""

import itertools
import os
import unicodedata
from collections.abc import Collection
from pathlib import Path

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.data.decoding import MOST_LISTED
from netapix.data.photos import Photos
from netapix.data.rows import RowSource, label_separator
from netapix.data.samples import Samples
from netapix.data.source import ReadOptions
from netapix.errors import DataError, counted, listing
from netapix.features.task import Task
from netapix.formats import files
from netapix.formats.files import Listing
from netapix.formats.table import Table


def image_column(table: Table, among: Collection[str]) -> str | None:
    """The first of these columns whose cells are mostly the names of images."""
    for name in table.names:
        if name in among and not table.is_plain(name):
            suffixes = [files.suffix(cell) for cell in table.text(name).head(200)]
            if 2 * sum(suffix[1:].isalpha() for suffix in suffixes) > len(suffixes):
                from netapix.formats import images

                if 2 * sum(suffix in images.suffixes() for suffix in suffixes) > len(suffixes):
                    return name
    return None


def images_of(table: Table, column: str) -> Listing:
    """The paths start from the table's folder or, if they lead nowhere from there, from the subfolder that has them."""
    home = table.source.parent if isinstance(table.source, Path) else Path()
    names = [cell.replace("\\", "/") for cell in table.text(column)]
    some = [name for name in names[:: max(1, len(names) // 20)] if name]

    def found_in(folder: Path) -> int:
        return sum(os.path.isfile(folder / name) for name in some)  # noqa: PTH113 (it never raises)

    if not found_in(home):
        folders = [Path(entry) for entry in files.visible(home) if entry.is_dir()]
        # train/ and test/ may both have a 1.jpg, and then train.csv means the first.
        fitting = sorted(
            (path for path in folders if found_in(path)), key=lambda path: Path(str(table.source)).stem not in path.name
        )
        if len(fitting) == 1 or (fitting and Path(str(table.source)).stem in fitting[0].name):
            home = fitting[0]
    return Listing(home, [_as_stored(home, name) for name in names])


def _as_stored(home: Path, name: str) -> str:
    """Cells come with their accents composed, and macOS stores them apart."""
    return name if name.isascii() or os.path.isfile(home / name) else unicodedata.normalize("NFD", name)  # noqa: PTH113


def missing_rows(found: Listing) -> Array:
    return np.array([not os.path.isfile(found.root / name) for name in found.names])  # noqa: PTH113


class ListedSource(RowSource):
    def __init__(self, table: Table, column: str, reading: ReadOptions) -> None:
        names = () if reading.autoencoder else table.resolve_list(reading.target)
        labelled = reading.settings.task == "labels" or (
            reading.binary
            and not reading.settings.task
            and (len(names) > 1 or bool(names and label_separator(table, names[0])))
        )
        super().__init__(table, reading, labelled)
        column = table.resolve(column)
        found = images_of(self.table, column)
        if (missing := missing_rows(found)).any():
            self._report(found, missing, reading.skip_bad)
            self.table = self.table.only(~missing)
            found = found._replace(names=list(itertools.compress(found.names, ~missing)))
        self.photos = Photos(found, self.name, reading.skip_bad)
        self.known = self.known.replace(input_shape=self.photos.shape, resize="crop", image_column=column)

    def _report(self, found: Listing, missing: Array, skip_bad: bool) -> None:
        lines = [
            f"{self.name}, line {self.table.lines[row]}: "
            + (f"there is no file {found.root / found.names[row]}" if found.names[row] else "it names no image")
            for row in np.flatnonzero(missing)
        ]
        finding = f"{len(lines):,} of {counted(len(missing), 'image')} are missing"
        if not skip_bad or missing.all():
            shown = lines[:MOST_LISTED] if missing.all() else lines
            advice = "paths start from the table's folder" if missing.all() else "correct the table, or pass --skip-bad"
            raise DataError("\n".join([*shown, f"{finding}; {advice}"]))
        notices.warn(
            f"{self.name}: {finding}, and are skipped: {listing(list(itertools.compress(found.names, missing)))}"
        )

    def load(self, task: Task) -> Samples:
        return self.with_split(*self.photos.samples(self, task, self.targets(task.target)))
