"""`.npt` samples: a packed file, or a folder of one-sample files, which are packed as they are read."""

from pathlib import Path

import numpy as np

from netapix.backends.types import Array
from netapix.data.samples import Samples
from netapix.data.source import ReadOptions, Source
from netapix.errors import DataError, listing
from netapix.features.base import blocks
from netapix.features.classes import Classes, classes_of
from netapix.features.task import Task
from netapix.formats import raw
from netapix.formats.description import read_sidecar, sidecar
from netapix.formats.mapping import MappedFile, explaining_bus_errors
from netapix.spec import Spec
from netapix.streams import progress, spill


class NptSource(Source):
    def __init__(self, path: Path, names: list[str] | None, reading: ReadOptions) -> None:
        self.name, self._path, self._names, self._autoencoder = str(path), path, names, reading.autoencoder
        self.known = self._stored = read_sidecar(path)
        if self._autoencoder:
            self.known = self.known.replace(target_shape=self.known.input_shape, classes=None, target_columns=None)

    def load(self, task: Task) -> Samples:
        mapped = [] if self._names else [MappedFile(self._path)]
        with explaining_bus_errors(mapped):
            samples = self._load(task)
        samples.file = next(iter(mapped), None)
        return samples

    def _load(self, task: Task) -> Samples:
        stored, target, inputs = self._stored, task.target, task.input.spec.size
        numbers = None  # of the task's classes, where the stored ones differ
        if (
            isinstance(target, Classes) and target.given_names and self.known.classes
            and (stored.classes, stored.target_size) != (target.names, target.spec.size)
        ):  # fmt: skip
            numbers = target.numbers_of(self.known.classes, self.name)
        if self._autoencoder:
            targets = Spec.of(self._unused_targets(inputs))
        else:
            targets = target.spec if numbers is None else Spec.of(stored.target_size)
        self._check_shapes(task, targets)
        rows = self._rows(inputs + targets.size, f" ({inputs} inputs and {targets.size} targets)")
        x, t = self._in_order(rows[:, :inputs], task.input.columns), rows[:, inputs:]
        samples = Samples.checked(self.name, x, x if self._autoencoder else t, self._names)
        if numbers is None:
            return samples
        labels = np.concatenate([classes_of(t[block]) for block in blocks(*t.shape)])
        return Samples.checked(self.name, x, numbers[labels, None])

    def _check_shapes(self, task: Task, targets: Spec) -> None:
        stored, inputs = self._stored, task.input.spec
        found = Spec.of(*stored.input_shape or inputs.shape), Spec.of(*stored.target_shape or targets.shape)
        if found[0].contradicts(inputs) or found[1].contradicts(targets):
            raise DataError(
                f"{self.name}: the network expects {inputs} inputs and {task.target.spec} targets "
                f"({inputs.size + targets.size} values), but {sidecar(self._path).name} says that samples have "
                f"{found[0]} inputs and {found[1]} targets ({found[0].size + found[1].size} values)"
            )

    def _in_order(self, inputs: Array, wanted: tuple[str, ...] | None) -> Array:
        stored = self._stored.columns
        if not stored or not wanted or stored == wanted:
            return inputs
        if missing := [name for name in wanted if name not in stored]:
            raise DataError(f"{self.name}: the network needs the columns {listing(missing)}")
        order = [stored.index(name) for name in wanted]
        return spill((inputs[block][:, order] for block in blocks(*inputs.shape)), len(order))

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
        return inputs if twice else 0
