"""`ArraySource`: a pair of arrays (x, y) from a program. For a classifier, y may hold integer class labels.

A *task* describes a model's inputs and target, and a `Spec` is one sample's shape. Two specs *contradict* each other if
their sizes differ, or if both are images of different shapes.
"""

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

MAX_EXACT_INTEGER = 2**24  # a float32 holds every integer up to this exactly


class ArraySource(Source):
    """Samples from the arrays x and y. A y of one integer for each sample can also be read as class labels."""

    name = "the arrays"
    has_numbered_classes = True  # so a network may have more classes than occur in y

    def __init__(self, *arrays: Any, options: ReadOptions) -> None:
        try:
            x, y = arrays
            x = np.asarray(x, np.float32)
            y = np.asarray(y, np.float32)
        except (TypeError, ValueError):
            raise DataError("data must be a pair of arrays of numbers, (x, y)") from None
        if options.autoencoder:
            y = x
        if not (x.ndim and y.ndim and x.size and y.size and len(x) == len(y)):
            raise DataError(f"x and y need the same number of samples, but their shapes are {x.shape} and {y.shape}")
        self._x = np.ascontiguousarray(x).reshape(len(x), -1)
        self._y = np.ascontiguousarray(y).reshape(len(y), -1)
        are_integers = y.size == len(y) and bool(((abs(y) < MAX_EXACT_INTEGER) & (y == y.round())).all())
        self._unique_labels: list[int] = np.unique(y).astype(int).tolist() if are_integers else []
        self._are_class_indices = (
            are_integers and 0 <= self._unique_labels[0] <= self._unique_labels[-1] < limits.CLASSES
        )
        self.task = Task.from_features(
            ArrayInput(spec=Spec.of(*_sample_shape(x))),
            target=Numbers(spec=Spec.of(*_sample_shape(y))),
            autoencoder=options.autoencoder,
        )

    def as_classes(self, binary: bool = False) -> Task:
        """The task with y as classes if it holds class indices or two distinct integers, and else unchanged.

        Indices imply every class from 0 to the highest. With `binary`, two distinct ones are the only two classes.
        """
        if len(self._unique_labels) == 2 and (binary or not self._are_class_indices):  # such as 1 and 2, or -1 and 1
            labels = self._unique_labels
        elif self._are_class_indices:
            labels = list(range(max(2, self._unique_labels[-1] + 1)))
        else:
            return self.task
        return self.task.replace(target=Classes.from_names(list(map(str, labels))))

    def load(self, task: Task) -> Samples:
        """The arrays as samples. Raises if their shapes or labels do not fit the task."""
        targets = self._targets_for(task)
        input_spec = task.input_spec
        output_spec = task.target.spec
        if targets is None or self.task.input_spec.contradicts(input_spec):
            actual_targets = f"targets of shape {self.task.target.spec.shape}"
            if self._unique_labels:
                actual_targets = f"class numbers up to {self._unique_labels[-1]}"
            layout_hint = "; images are (row, column, channel)" if input_spec.is_image or output_spec.is_image else ""
            raise DataError(
                f"the network takes inputs of shape {input_spec.shape} and gives outputs of shape {output_spec.shape}, "
                f"but the arrays have inputs of shape {self.task.input_spec.shape} and {actual_targets}{layout_hint}"
            )
        return Samples(self.name, task.split_inputs(self._x), targets).validate_and_fingerprint()

    def _targets_for(self, task: Task) -> Array | None:
        """y as the task's targets: class indices or floats. None if it fits neither."""
        target = task.target
        label_names = list(map(str, self._unique_labels))
        if label_names and isinstance(target, Classes) and set(label_names) <= set(target.names):
            if target.is_shape_only:  # its classes have no names but their indices
                return self._y.astype(np.int32)
            class_indices = target.indices_of(label_names, self.name)
            return class_indices[np.searchsorted(self._unique_labels, self._y)]

        # Integers for a network with several outputs can only be class indices, whatever the kind of its target.
        output_size = target.spec.size
        if self._are_class_indices and output_size > 1 and self._unique_labels[-1] < output_size:
            return self._y.astype(np.int32)
        return None if self.task.target.spec.contradicts(target.spec) else self._y


def _sample_shape(array: Array) -> tuple[int, ...]:
    """One sample's shape: with two axes it is a grey image, with three an image, and otherwise a vector."""
    shape = array.shape[1:]
    if len(shape) == 2:
        return (*shape, 1)
    if len(shape) == 3:
        return shape
    return (math.prod(shape),)
