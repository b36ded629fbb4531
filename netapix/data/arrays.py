"""Arrays from a program: inputs with targets or, for a classifier, with class numbers."""

import math
from typing import Any

import numpy as np

from netapix import limits
from netapix.backends.types import Array
from netapix.data.samples import Samples
from netapix.data.source import ReadOptions, Source
from netapix.errors import DataError
from netapix.features.array import ArrayInput
from netapix.features.classes import Classes
from netapix.features.numbers import Numbers
from netapix.features.task import Task
from netapix.spec import Spec


class ArraySource(Source):
    name = "the arrays"
    numbered = True

    def __init__(self, *arrays: Any, options: ReadOptions) -> None:
        try:
            x, y = (np.asarray(array, np.float32) for array in arrays)
        except (TypeError, ValueError):
            raise DataError("data must be a pair of arrays of numbers, (x, y)") from None
        y = x if options.autoencoder else y
        if not (x.ndim and y.ndim and x.size and y.size and len(x) == len(y)):
            raise DataError(f"x and y need the same number of samples, but their shapes are {x.shape} and {y.shape}")
        self._x, self._y = (np.ascontiguousarray(array).reshape(len(x), -1) for array in (x, y))
        are_whole = y.size == len(y) and bool(((abs(y) < 2**24) & (y == y.round())).all())
        self._values: list[int] = np.unique(y).astype(int).tolist() if are_whole else []
        self._counts_from_0 = are_whole and 0 <= self._values[0] <= self._values[-1] < limits.CLASSES
        self.task = Task.of(
            ArrayInput(spec=Spec.of(*_sample_shape(x))),
            target=Numbers(spec=Spec.of(*_sample_shape(y))),
            autoencoder=options.autoencoder,
        )

    def as_classes(self, binary: bool = False) -> Task:
        if len(self._values) == 2 and (binary or not self._counts_from_0):  # such as 1 and 2, or -1 and 1
            numbers = self._values
        elif self._counts_from_0:
            numbers = list(range(max(2, self._values[-1] + 1)))
        else:
            return self.task
        return self.task.replace(target=Classes.named(list(map(str, numbers))))

    def load(self, task: Task) -> Samples:
        targets = self._targets_for(task)
        takes = task.input_spec
        gives = task.target.spec
        if targets is None or self.task.input_spec.contradicts(takes):
            given = f"targets of shape {self.task.target.spec.shape}"
            if self._values:
                given = f"class numbers up to {self._values[-1]}"
            order = "; images are (row, column, channel)" if takes.is_image or gives.is_image else ""
            raise DataError(
                f"the network takes inputs of shape {takes.shape} and gives outputs of shape {gives.shape}, "
                f"but the arrays have inputs of shape {self.task.input_spec.shape} and {given}{order}"
            )
        return Samples(self.name, task.split(self._x), targets).check()

    def _targets_for(self, task: Task) -> Array | None:
        """None if they do not fit."""
        target = task.target
        found = list(map(str, self._values))
        if found and isinstance(target, Classes) and set(found) <= set(target.names):
            if target.is_generic:
                return self._y.astype(np.int32)
            return target.indices_of(found, self.name)[np.searchsorted(self._values, self._y)]
        if self._counts_from_0 and self._values[-1] < target.spec.size > 1:
            return self._y.astype(np.int32)
        return None if self.task.target.spec.contradicts(target.spec) else self._y


def _sample_shape(array: Array) -> tuple[int, ...]:
    shape = array.shape[1:]
    return (*shape, 1) if len(shape) == 2 else shape if len(shape) == 3 else (math.prod(shape),)
