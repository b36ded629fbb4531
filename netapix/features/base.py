"""What every kind of input and of target does. As they stand, these take plain values and leave them alone."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from netapix.autograd.tensor import Tensor
from netapix.backends.types import Array
from netapix.errors import DataError
from netapix.formats.description import Scaling
from netapix.formats.raw import as_floats
from netapix.spec import Spec

BLOCK_VALUES = 2**20


@dataclass(frozen=True)
class Side:
    """The network's side of it has this `spec`, and is scaled by `scaling`."""

    spec: Spec
    scaling: Scaling | None = None
    columns: tuple[str, ...] | None = None  # if it comes from a table
    settled: bool = dataclasses.field(default=False, compare=False)  # there is nothing left to measure

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def measured(self, values: Array, rows: Array) -> Self:
        """With what it learns from the training `rows` of some samples."""
        return self

    def encode(self, values: Array) -> Array:
        """From [sample, value] in the user's units to the network's."""
        return self.scaling.apply(values) if self.scaling else values

    def _shaped(self, figures: tuple[float, ...]) -> Array:
        return np.reshape(figures, self.spec.shape if len(figures) > 1 else ())


class Input(Side):
    def described(self) -> dict[str, Any]:
        """Its fields of a `Description`."""
        return {"input_shape": self.spec.shape, "columns": self.columns, "input_scaling": self.scaling}

    def places(self) -> dict[str, Array]:
        """Where each of a table's columns lies in the input."""
        return {}

    def encode_tensor(self, x: Tensor) -> Tensor:
        """`encode` as ops, for export."""
        return (x - self._shaped(self.scaling.mean)) / self._shaped(self.scaling.std) if self.scaling else x


class Target(Side):
    main = "mae"  # the figure that matters most
    in_order = False  # samples follow each other in time

    def described(self) -> dict[str, Any]:
        return {"target_shape": self.spec.shape, "target_columns": self.columns, "target_scaling": self.scaling}

    @property
    def names(self) -> tuple[str, ...] | None:
        """Of its classes or labels."""
        return None

    def decode(self, outputs: Array) -> Array:
        return self.scaling.undo(outputs) if self.scaling else outputs

    def decode_tensor(self, y: Tensor) -> Tensor:
        return y * self._shaped(self.scaling.std) + self._shaped(self.scaling.mean) if self.scaling else y

    # Judging

    def compare(self, outputs: Array, targets: Array) -> Array:
        """A few numbers for each sample, which is all that the methods below need of the outputs."""
        raise NotImplementedError

    def figures(self, compared: Array, targets: Array) -> dict[str, Any]:
        raise NotImplementedError

    def terms(self, compared: Array) -> Array:
        """[sample, term], from whose means `main_figure` follows."""
        return compared[:, :1]

    def main_figure(self, means: Array) -> float:
        return float(means[0])

    def badness(self, compared: Array) -> Array:
        """Above 0 for each sample that is a mistake, and higher for a worse one."""
        return compared[:, 0]

    def mistake(self, compared: Array) -> dict[str, Any]:
        """What there is to say about one sample."""
        raise NotImplementedError

    def trivial(self, targets: Array) -> tuple[str, Array]:
        """The best output that ignores the input, and its name."""
        sums = [as_floats(targets[block]).sum(0, np.float64) for block in blocks(*targets.shape)]
        return "the mean", np.sum(sums, axis=0) / len(targets)

    # Answering

    def answer(self, output: Array) -> dict[str, Any]:
        """What `run --json` says besides the output itself."""
        return {}

    def cells(self, output: Array) -> dict[str, Any]:
        """What `run --csv` says."""
        raise DataError("this model's answers are images, which no table can hold; use --png in place of --csv")

    def rows(self, output: Array) -> list[dict[str, Any]]:
        return [self.cells(output)]

    def in_words(self, output: Array, file: object) -> str:
        raise NotImplementedError


def blocks(count: int, width: int) -> Iterator[slice]:
    step = max(1, BLOCK_VALUES // width)
    return (slice(start, start + step) for start in range(0, count, step))


def rows_of(values: Array, rows: Array) -> Iterator[Array]:
    return (values[rows[block]] for block in blocks(len(rows), values.shape[1]))


def measure(batches: Iterator[Array]) -> Scaling:
    """The mean and deviation of each column. One that does not vary keeps its scale."""
    count, origin, total, squares = 0, np.zeros(1), np.zeros(1), np.zeros(1)
    for batch in batches:
        origin = origin if count else batch[0].astype(np.float64)  # so that a large mean cannot swamp the deviation
        offsets = batch - origin
        count = count + len(batch)
        total = total + offsets.sum(axis=0)
        squares = squares + np.square(offsets).sum(axis=0)
    mean, std = origin + total / count, np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0))
    return Scaling(tuple(mean.tolist()), tuple(np.where(std > 1e-30, std, 1.0).tolist()))
