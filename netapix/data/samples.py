"""`Samples`: inputs and targets, row by row, and what one pass over them finds."""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from netapix.backends.types import Array
from netapix.data.crops import Crops
from netapix.errors import DataError
from netapix.features.base import Side, blocks
from netapix.features.classes import as_targets, classes_of
from netapix.features.task import Task
from netapix.formats.mapping import MappedFile
from netapix.formats.raw import as_floats
from netapix.streams import progress, spill


@dataclass
class Samples:
    """`inputs` and `targets` are [sample, value]. Their rows are contiguous, but may lie apart.

    Each keeps its natural type: bytes for pixels, one int32 for a class, and floats for the rest.
    """

    source: str
    inputs: Array
    targets: Array
    labels: Array | None  # each sample's class, if the targets could be classes
    fingerprint: int
    target_range: tuple[float, float]
    file: MappedFile | None = None  # that the rows lie in
    groups: Array | None = None  # those of one group are held out together
    times: Array | None = None  # the latest samples are the ones held out
    lead: float = 0  # how far past its time a sample's targets reach
    target_gaps: bool = False  # some targets are NaN, and count for nothing
    name_of: Callable[[int], str] | None = None  # a sample's file or line

    @staticmethod
    def checked(
        source: str, inputs: Array, targets: Array, names: Sequence[str] | None = None, gaps: bool = False
    ) -> Samples:
        """Refuses values that are not finite, but for `gaps` in the inputs. `names` are the samples' files."""
        if len(inputs) == 0:
            raise DataError(f"{source}: there are no samples")
        labels, could_be_classes, fingerprint, ends = np.empty(len(inputs), np.int32), True, 0, list[float]()
        with progress("Checking samples", len(inputs)) as advance:
            for block in blocks(len(inputs), inputs.shape[1] + targets.shape[1]):
                x, t = np.ascontiguousarray(inputs[block]), np.ascontiguousarray(targets[block])
                finite = (~np.isinf(x) if gaps else np.isfinite(x)).all(axis=1) & np.isfinite(t).all(axis=1)
                if not finite.all():
                    bad = block.start + finite.argmin()
                    place = (
                        f"{source}/{names[bad]}: this sample" if names else f"{source}: sample {bad} (counting from 0)"
                    )
                    raise DataError(f"{place} holds NaN or infinity")
                could_be_classes = could_be_classes and (t.dtype == np.int32 or _is_one_hot(t))
                if could_be_classes:
                    labels[block] = classes_of(t)
                ends += t.min(), t.max()
                fingerprint = zlib.crc32(t.data, zlib.crc32(x.data, fingerprint))
                advance(len(x))
        target_range = (float(min(ends)), float(max(ends))) if targets.dtype.kind == "f" else (0.0, 1.0)
        samples = Samples(source, inputs, targets, labels if could_be_classes else None, fingerprint, target_range)
        samples.name_of = (lambda row: f"{source}/{names[row]}") if names else None
        return samples

    def __len__(self) -> int:
        return len(self.inputs)

    def named(self, names: Sequence[str]) -> Samples:
        self.name_of = names.__getitem__
        return self

    def name(self, row: int) -> str:
        return self.name_of(row) if self.name_of else f"{self.source}:{row}"

    def encoded(self, task: Task) -> Samples:
        """In the network's units."""

        def encode(values: Array, side: Side) -> Array:
            if side.scaling is None and values.dtype != np.float64:
                return values
            if isinstance(values, Crops):
                return dataclasses.replace(values, encode=side.encode)
            return spill((side.encode(as_floats(values[block])) for block in blocks(*values.shape)), side.spec.size)

        return dataclasses.replace(
            self, inputs=encode(self.inputs, task.input), targets=encode(self.targets, task.target)
        )

    def version_1_fingerprint(self, outputs: int) -> int:
        """Version 1 held everything as float32, and a class as a row of targets."""
        fingerprint = 0
        for block in blocks(len(self), self.inputs.shape[1] + outputs):
            t = self.targets[block]
            for values in (
                self.inputs[block],
                as_targets(t[:, 0], outputs) if t.dtype == np.int32 and outputs > 1 else t,
            ):
                fingerprint = zlib.crc32(np.ascontiguousarray(as_floats(values), np.float32).data, fingerprint)
        return fingerprint


def _is_one_hot(targets: Array) -> bool:
    return bool(((targets == 0) | (targets == 1)).all() and (targets.shape[1] == 1 or (targets.sum(axis=1) == 1).all()))
