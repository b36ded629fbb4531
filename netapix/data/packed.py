"""`.npt` samples: a packed file, or a folder of one-sample files, which are packed as they are read."""

from pathlib import Path

import numpy as np

from netapix.backends.types import Array
from netapix.data.samples import Samples
from netapix.data.source import ReadOptions, Source
from netapix.errors import DataError, listing
from netapix.features import legacy
from netapix.features.classes import Classes, class_indices
from netapix.features.numbers import Numbers
from netapix.features.task import Task
from netapix.formats import raw
from netapix.formats.mapping import MappedFile, explaining_bus_errors
from netapix.spec import Spec
from netapix.streams import blocks, progress, spill


class NptSource(Source):
    def __init__(self, path: Path, names: list[str] | None, options: ReadOptions) -> None:
        self.name = str(path)
        self._path = path
        self._names = names
        self.task = self._stored = legacy.read_description(path)
        if options.autoencoder:
            self.task = self.task.replace(target=Numbers(spec=self.task.input_spec), autoencoder=True)

    def load(self, task: Task) -> Samples:
        mapped = [] if self._names else [MappedFile(self._path)]
        with explaining_bus_errors(mapped):
            samples = self._load(task)
        samples.file = next(iter(mapped), None)
        return samples

    def _load(self, task: Task) -> Samples:
        target = task.target
        stored = self._stored.target
        input_size = task.input_spec.size
        indices = None  # of the task's classes, where the stored ones differ
        if task.classes and self.task.classes and not target.is_generic:
            is_renumbered = (stored.names, stored.spec.size) != (target.names, target.spec.size)
            indices = Classes.of(target).indices_of(self.task.classes, self.name) if is_renumbered else None
        if self.task.autoencoder:
            target_spec = Spec.of(self._unused_targets(input_size))
        else:
            target_spec = target.spec if indices is None else stored.spec
        self._check_shapes(task, target_spec)
        rows = self._rows(input_size + target_spec.size, f" ({input_size} inputs and {target_spec.size} targets)")
        inputs = self._in_order(rows[:, :input_size], task.columns)
        named_inputs = task.split(inputs)
        targets = next(iter(named_inputs.values())) if self.task.autoencoder else rows[:, input_size:]
        samples = Samples(self.name, named_inputs, targets)
        if names := self._names:
            source = self.name
            samples.name_of = lambda row: f"{source}/{names[row]}"
        samples.check(self._names)
        if indices is not None:
            labels = np.concatenate([class_indices(targets[block]) for block in blocks(*targets.shape)])
            samples.targets = indices[labels, None]
            samples.check()
        return samples

    def _check_shapes(self, task: Task, targets: Spec) -> None:
        inputs = task.input_spec
        stored_inputs = self._stored.input_spec if self._stored.input_spec.size else inputs
        stored_targets = self._stored.target.spec if self._stored.target.spec.size else targets
        if stored_inputs.contradicts(inputs) or stored_targets.contradicts(targets):
            raise DataError(
                f"{self.name}: the network expects {inputs} inputs and {task.target.spec} targets "
                f"({inputs.size + targets.size} values), but {legacy.description_path(self._path).name} says that "
                f"samples have {stored_inputs} inputs and {stored_targets} targets "
                f"({stored_inputs.size + stored_targets.size} values)"
            )

    def _in_order(self, inputs: Array, wanted: tuple[str, ...]) -> Array:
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
        if self._stored.input_spec.size:
            return self._stored.target.spec.size
        if self._names:
            return max(0, raw.count_values(self._path / self._names[0]) - inputs)
        first = np.fromfile(self._path, "<f4", 2 * inputs)
        twice = raw.count_values(self._path) % (2 * inputs) == 0 and np.array_equal(first[:inputs], first[inputs:])
        return inputs if twice else 0
