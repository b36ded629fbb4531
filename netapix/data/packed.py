"""`NptSource`: samples of raw floats, from one packed `.npt` file or from a folder of one-sample files.

A *task* is a schema of inputs and a target. Three are in play here:

- `_file_task` comes from the *description*, a file beside the data. Its sizes are 0 if there is none.
- `self.task` is what the source proposes: the same, but for an auto-encoder with the input as its target.
- `model_task` is the network's, for which the samples are loaded.
"""

from pathlib import Path

import numpy as np

from netapix.backends.types import Array
from netapix.data.samples import Samples
from netapix.data.source import ReadOptions, Source
from netapix.errors import DataError, format_list
from netapix.features import legacy
from netapix.features.classes import Classes
from netapix.features.numbers import Numbers
from netapix.features.scores import class_indices
from netapix.features.task import Task
from netapix.formats import raw
from netapix.formats.mapping import MappedFile, explaining_bus_errors
from netapix.spec import Spec
from netapix.streams import block_slices, progress, spill_to_disk


class NptSource(Source):
    """Rows of inputs and then targets. A packed file is memory-mapped; a folder is packed as it is read."""

    def __init__(self, path: Path, file_names: list[str] | None, options: ReadOptions) -> None:
        """`file_names` are the samples in a folder, or None for a packed file."""
        self.name = str(path)
        self._path = path
        self._file_names = file_names
        self._file_task = legacy.read_description(path)
        self.task = self._file_task
        if options.autoencoder:
            self.task = self.task.replace(target=Numbers(spec=self.task.input_spec), autoencoder=True)

    def load(self, task: Task) -> Samples:
        mapped_file = None if self._file_names else MappedFile(self._path)
        with explaining_bus_errors([mapped_file] if mapped_file else []):  # as reading a truncated file raises SIGBUS
            samples = self._load(task)
        samples.file = mapped_file
        return samples

    def _load(self, model_task: Task) -> Samples:
        """Read the rows, split them into inputs and targets, and renumber the classes if the model's differ."""
        input_size = model_task.input_spec.size
        class_mapping = self._class_mapping(model_task)
        file_target_spec = self._file_target_spec(model_task, has_other_classes=class_mapping is not None)
        self._check_shapes(model_task, file_target_spec)

        target_size = file_target_spec.size
        rows = self._read_rows(input_size + target_size, f" ({input_size} inputs and {target_size} targets)")
        input_columns = self._select_columns(rows[:, :input_size], model_task.columns)
        inputs = model_task.split_inputs(input_columns)
        first_input = next(iter(inputs.values()))
        targets = first_input if self.task.autoencoder else rows[:, input_size:]
        samples = Samples(self.name, inputs, targets)
        file_names = self._file_names
        if file_names:
            source = self.name  # so that the samples hold no reference to this object
            samples.name_of = lambda row: f"{source}/{file_names[row]}"
        samples.validate_and_fingerprint(file_names)

        if class_mapping is not None:
            file_labels = np.concatenate([class_indices(targets[block]) for block in block_slices(*targets.shape)])
            samples.targets = class_mapping[file_labels, None]
            samples.validate_and_fingerprint()  # again, for the labels and the fingerprint of the renumbered targets
        return samples

    def _file_target_spec(self, model_task: Task, has_other_classes: bool) -> Spec:
        """The shape of what follows each input in the file."""
        if self.task.autoencoder:
            return Spec.of(self._unused_target_size(model_task.input_spec.size))
        return self._file_task.target.spec if has_other_classes else model_task.target.spec

    def _class_mapping(self, model_task: Task) -> Array | None:
        """The task's index for each stored class, or None if the stored targets can be used as they are."""
        target = model_task.target
        model_has_names = bool(model_task.classes) and not target.is_shape_only
        if not (model_has_names and self.task.classes):
            return None
        stored_target = self._file_task.target
        if stored_target.names == target.names and stored_target.spec.size == target.spec.size:
            return None
        return Classes.from_target(target).indices_of(self.task.classes, self.name)

    def _check_shapes(self, model_task: Task, file_target_spec: Spec) -> None:
        """Raise if the stored schema contradicts the network's shapes. A stored size of 0 is unknown, and fits any."""
        input_spec = model_task.input_spec
        stored_inputs = self._file_task.input_spec if self._file_task.input_spec.size else input_spec
        stored_targets = self._file_task.target.spec if self._file_task.target.spec.size else file_target_spec
        if stored_inputs.contradicts(input_spec) or stored_targets.contradicts(file_target_spec):
            raise DataError(
                f"{self.name}: the network expects {input_spec} inputs and {model_task.target.spec} targets "
                f"({input_spec.size + file_target_spec.size} values), "
                f"but {legacy.description_path(self._path).name} says that "
                f"samples have {stored_inputs} inputs and {stored_targets} targets "
                f"({stored_inputs.size + stored_targets.size} values)"
            )

    def _select_columns(self, inputs: Array, columns: tuple[str, ...]) -> Array:
        """The inputs with these columns in this order, if both they and the stored ones have names."""
        stored_columns = self._file_task.columns
        if not stored_columns or not columns or stored_columns == columns:
            return inputs
        missing = [name for name in columns if name not in stored_columns]
        if missing:
            raise DataError(f"{self.name}: the network needs the columns {format_list(missing)}")
        order = [stored_columns.index(name) for name in columns]
        return spill_to_disk((inputs[block][:, order] for block in block_slices(*inputs.shape)), len(order))

    def _read_rows(self, width: int, layout_hint: str) -> Array:
        """All rows as [sample, width]. `layout_hint` is added to the error if a file's size does not fit."""
        if self._file_names is None:
            return raw.map_packed(self._path, width, layout_hint)
        with progress("Reading samples", len(self._file_names)) as advance:

            def read(name: str) -> Array:
                advance(1)
                return raw.read(self._path / name, width, layout_hint)

            return spill_to_disk(map(read, self._file_names), width)

    def _unused_target_size(self, input_size: int) -> int:
        """How many values follow each input in an auto-encoder's data: other targets, the input again, or none."""
        if self._file_task.input_spec.size:
            return self._file_task.target.spec.size
        if self._file_names:
            return max(0, raw.count_values(self._path / self._file_names[0]) - input_size)
        # With no schema, guess that each input is stored twice if the first one repeats itself.
        leading_values = np.fromfile(self._path, "<f4", 2 * input_size)
        fits_twice = raw.count_values(self._path) % (2 * input_size) == 0
        repeats_input = fits_twice and np.array_equal(leading_values[:input_size], leading_values[input_size:])
        return input_size if repeats_input else 0
