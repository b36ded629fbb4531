"""`Samples`: a loaded data set, with its named inputs and its targets.

A *task* describes a model's inputs and target, each as a *feature* that knows its own preprocessing.
"""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from netapix.backends.types import Array, Loss
from netapix.data.crops import Crops
from netapix.errors import DataError
from netapix.features.base import Feature
from netapix.features.classes import to_one_hot
from netapix.features.scores import class_indices
from netapix.features.task import Task
from netapix.formats.mapping import MappedFile
from netapix.formats.raw import as_floats
from netapix.streams import block_slices, progress, spill_to_disk

if TYPE_CHECKING:
    from netapix.features.series.backtest import Backtest
    from netapix.formats.tables.table import DataTable


@dataclass
class Samples:
    """A loaded data set. Each input and the targets are [sample, value], and contiguous along the last axis.

    Each keeps its natural dtype: uint8 for pixels, one int32 for a class, and floats for the rest.
    """

    source: str  # the data's name in messages
    inputs: dict[str, Array]
    targets: Array
    name_of: Callable[[int], str] | None = None  # gives a sample's file or line, for messages
    checksum_dtype: DTypeLike | None = None  # if set, the inputs are cast to this for their checksums
    file: MappedFile | None = None  # the memory-mapped file that holds the rows
    table: DataTable | None = None  # with a row for each sample; kept only for evaluation
    weights: Array | None = None  # how much each sample counts, as float32 with a mean of 1
    groups: Array | None = None  # each sample's group, which is held out as a whole
    times: Array | None = None  # each sample's time; the latest are the ones held out
    backtest: Backtest | None = None  # for forecasts, where in their series they lie
    target_lead: float = 0  # how far past its time a sample's targets reach
    warnings: list[str] = field(default_factory=list)

    # Set by `validate_and_fingerprint`:
    labels: Array | None = None  # each sample's class, if the targets could be classes
    fingerprint: int = 0  # a CRC-32 of all the inputs and targets
    target_range: tuple[float, float] = (0.0, 1.0)

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def first_input(self) -> Array:
        return next(iter(self.inputs.values()))

    @property
    def width(self) -> int:
        """The number of values in a sample's inputs together."""
        return sum(values.shape[1] for values in self.inputs.values())

    def name(self, row: int) -> str:
        return self.name_of(row) if self.name_of else f"{self.source}:{row}"

    def batch(self, rows: slice | Array) -> dict[str, Array]:
        return {name: values[rows] for name, values in self.inputs.items()}

    def concatenated_inputs(self, rows: slice) -> Array:
        """These rows' inputs, side by side. Stored checksums depend on this layout, so it must never change."""
        parts = list(self.batch(rows).values())
        return np.ascontiguousarray(np.hstack(parts) if len(parts) > 1 else parts[0], self.checksum_dtype)

    def validate_and_fingerprint(
        self,
        file_names: Sequence[str] | None = None,
        allow_missing_inputs: bool = False,
        allow_missing_targets: bool = False,
    ) -> Samples:
        """Validate the samples, and set `labels`, `fingerprint` and `target_range`, in one pass. Returns self.

        Values must be finite, except for NaN where missing values are allowed. Only float targets get a range, in
        which a missing one counts as 0.
        """
        if len(self) == 0:
            raise DataError(f"{self.source}: there are no samples")
        labels = np.empty(len(self), np.int32)
        could_be_labels = True
        extremes: list[float] = []
        self.fingerprint = 0

        with progress("Checking samples", len(self)) as advance:
            for block in block_slices(len(self), self.width + self.targets.shape[1]):
                inputs = self.concatenated_inputs(block)
                targets = np.ascontiguousarray(self.targets[block])
                if allow_missing_targets:
                    targets = np.nan_to_num(targets)

                is_valid = (~np.isinf(inputs) if allow_missing_inputs else np.isfinite(inputs)).all(axis=1)
                is_valid &= np.isfinite(targets).all(axis=1)
                if not is_valid.all():
                    row = block.start + is_valid.argmin()
                    location = f"/{file_names[row]}: this sample" if file_names else f": sample {row} (counting from 0)"
                    raise DataError(f"{self.source}{location} holds NaN or infinity")

                could_be_labels = could_be_labels and (targets.dtype == np.int32 or _is_one_hot(targets))
                if could_be_labels:
                    labels[block] = class_indices(targets)
                extremes += [targets.min(), targets.max()]
                self.fingerprint = zlib.crc32(inputs.data, self.fingerprint)
                self.fingerprint = zlib.crc32(targets.data, self.fingerprint)
                advance(len(inputs))

        if self.weights is not None:
            self.fingerprint = zlib.crc32(self.weights.data, self.fingerprint)
        self.labels = labels if could_be_labels else None
        if self.targets.dtype.kind == "f":
            self.target_range = (float(min(extremes)), float(max(extremes)))
        return self

    def are_classes(self, task: Task, loss: Loss) -> bool:
        """True if a target of no declared kind proves to be classes, by being class indices or one-hot.

        A single output of zeros and ones counts only with a binary loss.
        """
        spec = task.target.spec
        could_be_classes = task.target.is_shape_only and not task.autoencoder and spec.is_vector
        return could_be_classes and self.labels is not None and (spec.size > 1 or loss.kind == "binary")

    def encoded(self, task: Task) -> Samples:
        """The samples in the network's units, with each feature's scaling or encoding applied."""
        inputs = {name: _encode(values, task.inputs[name]) for name, values in self.inputs.items()}
        if task.target.decodes_by_sample:
            targets = task.target.encode_batch(self.targets, self.inputs)
        else:
            targets = _encode(self.targets, task.target)
        return dataclasses.replace(self, inputs=inputs, targets=targets)

    def version_1_fingerprint(self, output_size: int) -> int:
        """The fingerprint as format version 1 computed it: over float32 values, with one-hot classes."""
        fingerprint = 0
        for block in block_slices(len(self), self.width + output_size):
            targets = self.targets[block]
            if targets.dtype == np.int32 and output_size > 1:
                targets = to_one_hot(targets[:, 0], output_size)
            for values in (self.concatenated_inputs(block), targets):
                fingerprint = zlib.crc32(np.ascontiguousarray(as_floats(values), np.float32).data, fingerprint)
        return fingerprint


def _encode(values: Array, feature: Feature) -> Array:
    """The values after the feature's encoding. Those that change are written to a memory-mapped array."""
    if feature.is_identity and values.dtype != np.float64:  # float64 still has to become the network's float32
        return values
    if isinstance(values, Crops):  # windows that are cut from images on demand, and encoded then
        return dataclasses.replace(values, encode=feature.encode)
    return spill_to_disk(
        (feature.encode(as_floats(values[block])) for block in block_slices(*values.shape)), feature.spec.size
    )


def _is_one_hot(targets: Array) -> bool:
    """True if the rows are one-hot, or a single column of zeros and ones."""
    is_binary = ((targets == 0) | (targets == 1)).all()
    return bool(is_binary and (targets.shape[1] == 1 or (targets.sum(axis=1) == 1).all()))
