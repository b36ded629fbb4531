"""The forms that DATA takes. A source first tells what it knows, so that a network can be sized; then it is loaded."""

from __future__ import annotations

import abc
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from netapix import limits
from netapix.backends.types import Array
from netapix.data.samples import Encoder, Samples, blocks, classes_of
from netapix.data.streams import progress, spill
from netapix.errors import DataError, listing
from netapix.formats import files, raw, table
from netapix.formats.description import RESIZE_RULE, Description, read_sidecar, sidecar
from netapix.nn.graph import shape_text

Data: TypeAlias = str | os.PathLike[str] | tuple[ArrayLike, ArrayLike]


@dataclass(frozen=True)
class Reading:
    """How to take the data."""

    target: str | None = None  # as in [config]
    ignore: str | None = None
    classify: bool = False  # numbers in a target column are classes
    skip_bad: bool = False

    @property
    def autoencoder(self) -> bool:
        return self.target == "input"


class Source(abc.ABC):
    name: str
    known: Description

    @abc.abstractmethod
    def load(self, wanted: Description) -> Samples:
        """The samples in a network's shapes, classes and columns, not yet scaled."""

    def _split(self, rows: Array, wanted: Description, names: list[str] | None = None) -> Samples:
        """Rows hold an input and then a target, or the input alone if that is the target."""
        inputs = rows[:, : wanted.input_size]
        return Samples.checked(
            self.name, inputs, rows[:, wanted.input_size :] if rows.shape[1] > wanted.input_size else inputs, names
        )


def open_source(data: Data, reading: Reading) -> Source:
    if isinstance(data, tuple | list):
        return ArraySource(*data, reading=reading)
    if not isinstance(data, str | os.PathLike):
        raise DataError(f"data must be a path or a pair of arrays (x, y), not {type(data).__name__}")
    path = Path(data)
    if path.is_dir():
        names = sorted(
            (entry.name for entry in files.visible(path) if files.suffix(entry.name) == ".npt"), key=files.natural
        )
        return NptSource(path, names, reading) if names else ImageSource(path, reading)
    path.stat()
    if files.suffix(path.name) in (*table.SUFFIXES, ".txt"):
        return TableSource(path, reading)
    if files.suffix(path.name) != ".npt":
        raise DataError(
            f"{path}: data is an .npt file, a folder of them, a folder of class folders, or a table saved as .csv"
        )
    return NptSource(path, None, reading)


class NptSource(Source):
    """A packed file, or a folder of one-sample files, which are packed as they are read."""

    def __init__(self, path: Path, names: list[str] | None, reading: Reading) -> None:
        self.name, self._path, self._names, self._autoencoder = str(path), path, names, reading.autoencoder
        self.known = self._stored = read_sidecar(path)
        if self._autoencoder:
            self.known = self.known.replace(target_shape=self.known.input_shape, classes=None, target_columns=None)

    def load(self, wanted: Description) -> Samples:
        stored, inputs = self._stored, wanted.input_size
        regroup = (
            stored.classes
            and wanted.classes
            and (stored.classes, stored.target_size) != (wanted.classes, wanted.target_size)
        )
        targets = (
            self._unused_targets(inputs) if self._autoencoder else stored.target_size if regroup else wanted.target_size
        )
        sizes_differ = (stored.input_size or inputs, stored.target_size or targets) != (inputs, targets)
        shapes = {
            shape
            for shape in (stored.input_shape, wanted.input_shape)
            if shape and len(shape) == 3 and shape.count(1) < 2
        }
        if sizes_differ or len(shapes) > 1:
            found, needed = (
                f"{shape_text(side.input_shape or (inputs,))} inputs and {side.target_size} targets"
                for side in (stored, wanted)
            )
            raise DataError(
                f"{self.name}: the network expects {needed} ({inputs + targets} values), but "
                f"{sidecar(self._path).name} says that samples have {found} ({stored.input_size + stored.target_size} "
                "values)"
            )
        rows = self._rows(inputs + targets, f" ({inputs} inputs and {targets} targets)")
        if stored.columns and wanted.columns and stored.columns != wanted.columns:
            if missing := [name for name in wanted.columns if name not in stored.columns]:
                raise DataError(f"{self.name}: the network needs the columns {listing(missing)}")
            order = [*map(stored.columns.index, wanted.columns), *range(inputs, rows.shape[1])]
            rows = spill((rows[block][:, order] for block in blocks(*rows.shape)), len(order))
        samples = self._split(rows[:, :inputs] if self._autoencoder else rows, wanted, self._names)
        if regroup and stored.classes and not self._autoencoder:
            encode = Encoder(self.name, stored.classes, wanted)
            recoded = (encode(classes_of(samples.targets[block])) for block in blocks(len(samples), encode.size))
            return Samples.checked(self.name, samples.inputs, spill(recoded, encode.size))
        return samples

    def _rows(self, width: int, why: str) -> Array:
        if self._names is None:
            return raw.map_packed(self._path, width, why)
        with progress("Reading samples", len(self._names)) as advance:

            def read(name: str) -> Array:
                advance(1)
                return raw.read(self._path / name, width, why)

            return spill(map(read, self._names), width)

    def _unused_targets(self, inputs: int) -> int:
        """An auto-encoder's data may hold other targets, the input twice, or the input alone."""
        if self._stored.input_shape:
            return self._stored.target_size
        if self._names:
            return max(0, raw.count_values(self._path / self._names[0]) - inputs)
        first = np.fromfile(self._path, "<f4", 2 * inputs)
        twice = raw.count_values(self._path) % (2 * inputs) == 0 and np.array_equal(first[:inputs], first[inputs:])
        return inputs * twice


class ImageSource(Source):
    """A folder of class folders or, for an auto-encoder, of any images."""

    def __init__(self, path: Path, reading: Reading) -> None:
        from netapix.data import pictures
        from netapix.formats import images

        self.name, self._skip_bad = str(path), reading.skip_bad
        self.files = files.find(path, images.suffixes(), ".npt files or images")
        classes, self._labels = (None, []) if reading.autoencoder else pictures.class_folders(self.files)
        self.outlines = pictures.outlines(self.files, most=200)
        sizes, channels = {outline[:2] for outline in self.outlines}, max(outline.channels for outline in self.outlines)
        shape = (*sizes.pop(), channels) if len(sizes) == 1 else None
        self.known = Description(shape, (len(classes),) if classes else shape, classes, RESIZE_RULE)

    def load(self, wanted: Description) -> Samples:
        from netapix.data import pictures

        assert wanted.input_shape
        shape, (root, names) = wanted.input_shape, self.files
        encode = Encoder(self.name, self.known.classes, wanted) if self.known.classes else None

        def row(index: int) -> Array:
            pixels = pictures.for_network(root / names[index], shape).ravel()
            return np.concatenate([pixels, encode(self._labels[index])]) if encode else pixels

        rows = (values for _, values in pictures.each_image(row, len(names), "Reading images", self._skip_bad))
        return self._split(spill(rows, wanted.input_size + (encode.size if encode else 0)), wanted)


class TableSource(Source):
    def __init__(self, path: Path, reading: Reading) -> None:
        self.name, self.table = str(path), table.read(path)
        if reading.target is None:
            raise DataError(
                f"{path}: say which column to predict, with target= in [config]; "
                f"the columns are {listing(self.table.names, 20)}"
            )
        targets = () if reading.autoencoder else self._resolve(reading.target)
        left_out = {*targets, *self._resolve(reading.ignore or "")}
        columns = tuple(name for name in self.table.names if name not in left_out)
        if not columns:
            raise DataError(f"{path}: no column is left to predict from")
        classes = None
        if len(targets) == 1 and (reading.classify or not self.table.is_numeric(targets[0])):
            classes = tuple(
                sorted(
                    set(self.table.labels(targets[0])),
                    key=float if self.table.is_numeric(targets[0]) else files.natural,
                )
            )
            if len(classes) > min(limits.CLASSES, max(50, len(self.table.lines) // 2)):
                raise DataError(
                    f"{path}: column '{targets[0]}' has {len(classes):,} different values, too many for classes; "
                    "predicting a number takes a numeric column and the msqe or mae loss"
                )
        self.known = Description(
            (len(columns),), (len(classes or targets or columns),), classes, None, columns, targets or None
        )

    def _resolve(self, names: str) -> tuple[str, ...]:
        written = [names] if names in self.table.names else [name.strip() for name in names.split(",") if name.strip()]
        return tuple(dict.fromkeys(map(self.table.resolve, written)))

    def load(self, wanted: Description) -> Samples:
        known, columns = self.known, wanted.columns or self.known.columns or ()
        if len(columns) != wanted.input_size:
            raise DataError(
                f"{self.name}: the network takes {wanted.input_size} inputs, but there are {len(columns)} columns: "
                f"{listing(columns)}"
            )
        inputs = targets = self.table.numbers(columns).astype(np.float32)
        if known.classes and known.target_columns:
            places = {name: place for place, name in enumerate(known.classes)}
            labels = np.array([places[label] for label in self.table.labels(known.target_columns[0])])
            targets = Encoder(self.name, known.classes, wanted)(labels)
        elif known.target_columns:
            targets = self.table.numbers(known.target_columns).astype(np.float32)
        if targets.shape[1] != wanted.target_size:
            raise DataError(
                f"{self.name}: the network has {wanted.target_size} outputs, but the target is {targets.shape[1]}: "
                f"{listing(known.target_columns or columns)}"
            )
        return Samples.checked(self.name, inputs, targets)


class ArraySource(Source):
    """Inputs with targets or, for a classifier, with class numbers."""

    name = "the arrays"

    def __init__(self, *arrays: Any, reading: Reading) -> None:
        try:
            x, y = (np.asarray(array, np.float32) for array in arrays)
        except (TypeError, ValueError):
            raise DataError("data must be a pair of arrays of numbers, (x, y)") from None
        y = x if reading.autoencoder else y
        if not (x.ndim and y.ndim and x.size and y.size and len(x) == len(y)):
            raise DataError(f"x and y need the same number of samples, but their shapes are {x.shape} and {y.shape}")
        self._x, self._y = (np.ascontiguousarray(array).reshape(len(x), -1) for array in (x, y))
        self._numbered = y.size == len(y) and bool(((y >= 0) & (y < limits.CLASSES) & (y == y.round())).all())
        self.known = Description(_sample_shape(x), _sample_shape(y))
        if self._numbered and reading.classify:
            count = max(2, int(y.max()) + 1)
            self.known = self.known.replace(target_shape=(count,), classes=tuple(map(str, range(count))))

    def load(self, wanted: Description) -> Samples:
        y = self._y
        if self._numbered and y.max() < wanted.target_size > 1:
            y = (y == np.arange(wanted.target_size)).astype(np.float32)
        shapes = {
            shape
            for shape in (self.known.input_shape, wanted.input_shape)
            if shape and len(shape) == 3 and shape.count(1) < 2
        }
        if (self._x.shape[1], y.shape[1]) != (wanted.input_size, wanted.target_size) or len(shapes) > 1:
            found = f"class numbers up to {int(y.max())}" if self._numbered else f"{y.shape[1]} targets"
            raise DataError(
                f"the network takes inputs of shape {wanted.input_shape} and gives {wanted.target_size} outputs, "
                f"but the arrays have inputs of shape {self.known.input_shape} and {found}"
            )
        return Samples.checked(self.name, self._x, y)


def _sample_shape(array: Array) -> tuple[int, ...]:
    shape = array.shape[1:]
    return (*shape, 1) if len(shape) == 2 else shape if len(shape) == 3 else (math.prod(shape),)
