"""`Samples`: inputs and targets, row by row, and what one pass over them finds."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from netapix.backends.types import Array
from netapix.data.streams import progress, spill
from netapix.errors import DataError, listing
from netapix.formats.description import Description, Scaling

BLOCK_VALUES = 2**20


@dataclass
class Samples:
    """`inputs` and `targets` are [sample, value] in float32. Their rows are contiguous, but may lie apart."""

    source: str
    inputs: Array
    targets: Array
    labels: Array | None  # each sample's class, if the targets are classes
    fingerprint: int

    @staticmethod
    def checked(source: str, inputs: Array, targets: Array, names: Sequence[str] | None = None) -> Samples:
        """Refuses values that are not finite. `names` are the samples' files, if they have any."""
        if len(inputs) == 0:
            raise DataError(f"{source}: there are no samples")
        labels, one_hot, fingerprint = np.empty(len(inputs), np.int32), True, 0
        with progress("Checking samples", len(inputs)) as advance:
            for block in blocks(len(inputs), inputs.shape[1] + targets.shape[1]):
                x, t = np.ascontiguousarray(inputs[block]), np.ascontiguousarray(targets[block])
                for bad in np.flatnonzero(~(np.isfinite(x).all(axis=1) & np.isfinite(t).all(axis=1)))[:1] + block.start:
                    place = (
                        f"{source}/{names[bad]}: this sample" if names else f"{source}: sample {bad} (counting from 0)"
                    )
                    raise DataError(f"{place} holds NaN or infinity")
                one_hot = one_hot and bool(
                    ((t == 0) | (t == 1)).all() and (t.shape[1] == 1 or (t.sum(axis=1) == 1).all())
                )
                if one_hot:
                    labels[block] = classes_of(t)
                fingerprint = zlib.crc32(t.data, zlib.crc32(x.data, fingerprint))
                advance(len(x))
        return Samples(source, inputs, targets, labels if one_hot else None, fingerprint)

    def __len__(self) -> int:
        return len(self.inputs)

    def scaled(self, description: Description) -> Samples:
        def scale(values: Array, scaling: Scaling | None) -> Array:
            if scaling is None:
                return values
            return spill((scaling.apply(values[block]) for block in blocks(*values.shape)), values.shape[1])

        inputs, targets = scale(self.inputs, description.input_scaling), scale(self.targets, description.target_scaling)
        return Samples(self.source, inputs, targets, self.labels, self.fingerprint)


def blocks(count: int, width: int) -> Iterator[slice]:
    step = max(1, BLOCK_VALUES // width)
    return (slice(start, start + step) for start in range(0, count, step))


def classes_of(outputs: Array) -> Array:
    """The class that each row of outputs or targets stands for."""
    return outputs.argmax(axis=1) if outputs.shape[1] > 1 else (outputs[:, 0] > 0.5).astype(np.intp)


class Encoder:
    """Turns the data's class numbers into targets for a network whose classes may be more, or in another order."""

    def __init__(self, source: str, found: Sequence[str], wanted: Description) -> None:
        classes, self.size = wanted.classes or tuple(found), wanted.target_size
        places = {name: place for place, name in enumerate(classes)}
        if unknown := [name for name in found if name not in places]:
            raise DataError(
                f"{source}: the network does not know the classes {listing(unknown)}; it has {listing(classes)}"
            )
        if self.size != len(classes) and (self.size, len(classes)) != (1, 2):
            raise DataError(
                f"{source}: "
                f"there are {len(classes)} classes ({listing(classes)}), but the network has {self.size} outputs"
            )
        self._places = np.array([places[name] for name in found])

    def __call__(self, labels: Array | int) -> Array:
        """A target for each label."""
        return (self._places[labels, None] == np.arange(self.size) + (self.size == 1)).astype(np.float32)


def measure(batches: Iterator[Array]) -> Scaling:
    """The mean and deviation of each column. One that does not vary keeps its scale."""
    count, origin, total, squares = 0, np.zeros(1), np.zeros(1), np.zeros(1)
    for batch in batches:
        origin = origin if count else batch[0].astype(np.float64)  # so that a large mean cannot swamp the deviation
        offsets = batch - origin
        count, total, squares = (
            count + len(batch),
            total + offsets.sum(axis=0),
            squares + np.square(offsets).sum(axis=0),
        )
    mean, std = origin + total / count, np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0))
    return Scaling(tuple(mean.tolist()), tuple(np.where(std > 1e-30, std, 1.0).tolist()))
