"""Arrays from a program: inputs with targets or, for a classifier, with class numbers."""

import math
from typing import Any

import numpy as np

from netapix import limits
from netapix.backends.types import Array
from netapix.data.samples import Samples
from netapix.data.source import ReadOptions, Source
from netapix.errors import DataError
from netapix.features.classes import Classes
from netapix.features.task import Task
from netapix.formats.description import Description
from netapix.spec import Spec


class ArraySource(Source):
    name, numbered = "the arrays", True

    def __init__(self, *arrays: Any, reading: ReadOptions) -> None:
        try:
            x, y = (np.asarray(array, np.float32) for array in arrays)
        except (TypeError, ValueError):
            raise DataError("data must be a pair of arrays of numbers, (x, y)") from None
        y = x if reading.autoencoder else y
        if not (x.ndim and y.ndim and x.size and y.size and len(x) == len(y)):
            raise DataError(f"x and y need the same number of samples, but their shapes are {x.shape} and {y.shape}")
        self._x, self._y = (np.ascontiguousarray(array).reshape(len(x), -1) for array in (x, y))
        whole = y.size == len(y) and bool(((abs(y) < 2**24) & (y == y.round())).all())
        self._values: list[int] = np.unique(y).astype(int).tolist() if whole else []
        self._counts_from_0 = whole and 0 <= self._values[0] <= self._values[-1] < limits.CLASSES
        self.known = Description(_sample_shape(x), _sample_shape(y))

    def as_classes(self, binary: bool = False) -> Description:
        if len(self._values) == 2 and (binary or not self._counts_from_0):  # such as 1 and 2, or -1 and 1
            numbers = self._values
        elif self._counts_from_0:
            numbers = list(range(max(2, self._values[-1] + 1)))
        else:
            return self.known
        return self.known.replace(target_shape=(len(numbers),), classes=tuple(map(str, numbers)))

    def load(self, task: Task) -> Samples:
        y, takes, target = self._y, task.input.spec, task.target
        found, fits = [str(value) for value in self._values], True
        if found and isinstance(target, Classes) and set(found) <= set(target.names):
            y = (
                target.numbers_of(found, self.name)[np.searchsorted(self._values, y)]
                if target.given_names
                else y.astype(np.int32)
            )
        elif self._counts_from_0 and self._values[-1] < target.spec.size > 1:
            y = y.astype(np.int32)
        else:
            fits = not Spec.of(*self.known.target_shape or ()).contradicts(target.spec)
        if not fits or Spec.of(*self.known.input_shape or ()).contradicts(takes):
            given = (
                f"class numbers up to {self._values[-1]}"
                if self._values
                else f"targets of shape {self.known.target_shape}"
            )
            order = "; images are (row, column, channel)" if takes.is_image or target.spec.is_image else ""
            raise DataError(
                f"the network takes inputs of shape {takes.shape} and gives outputs of shape {target.spec.shape}, "
                f"but the arrays have inputs of shape {self.known.input_shape} and {given}{order}"
            )
        return Samples.checked(self.name, self._x, y)


def _sample_shape(array: Array) -> tuple[int, ...]:
    shape = array.shape[1:]
    return (*shape, 1) if len(shape) == 2 else shape if len(shape) == 3 else (math.prod(shape),)
