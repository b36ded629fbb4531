"""The layer that meets a table."""

from dataclasses import KW_ONLY
from typing import ClassVar

import numpy as np

from netapix.autograd.joins import concatenate
from netapix.autograd.tensor import Tensor
from netapix.backends.types import Array
from netapix.errors import ShapeError
from netapix.nn.keys import Whole, Wholes, key
from netapix.nn.layer import Context, Layer, activation_key, layer
from netapix.nn.weights import Weight
from netapix.spec import Spec

LARGEST = 3  # what smooth clipping lets a number approach


@layer
class Table(Layer):
    """Spreads a table's row out for a network. Each number gives itself, smoothly clipped; whether it is a gap; and how
    far it fills each of some bins at the training part's quantiles. Each category gives a one-hot vector.

    It comes first, and is put there if the table needs it.
    """

    section: ClassVar[str] = "table"
    reads: ClassVar[str] = "table"

    bins: int = key(Whole(0, most=1000), "For each number.", 0)
    activation: str = activation_key()
    _: KW_ONLY
    categories: tuple[int, ...] | None = key(
        Wholes(), "How many values each of the last inputs has. The data supplies this.", None
    )

    def _numbers(self, x: Spec) -> int:
        if (numbers := x.size - len(self.categories or ())) < 0:
            raise ShapeError(f"it has {len(self.categories or ())} categories, but only {x.size} inputs")
        return numbers

    def output_spec(self, *inputs: Spec) -> Spec:
        return Spec.of(self._numbers(inputs[0]) * (2 + self.bins) + sum(self.categories or ()))

    def weights(self, x: Spec) -> dict[str, Weight]:
        if not (numbers := self._numbers(x)):
            return {}
        shapes = {"gaps": (numbers,)} | (dict.fromkeys(("edges", "slopes"), (self.bins, numbers)) if self.bins else {})
        return {role: Weight(shape, trained=False) for role, shape in shapes.items()}

    def measured(self, rows: Array) -> dict[str, Array]:
        """Its statistics. A bin with no width, or a flag that was never raised, stays at zero."""
        numbers = rows[:, : rows.shape[1] - len(self.categories or ())]
        gaps = np.isnan(numbers)
        edges = np.zeros((self.bins + 1, numbers.shape[1]))
        for place, column in enumerate(numbers.T):
            if len(column := column[~np.isnan(column)]):
                own = np.unique(np.quantile(column, np.linspace(0, 1, self.bins + 1), method="nearest"))
                edges[:, place] = np.pad(own, (0, self.bins + 1 - len(own)), "edge")
        widths = np.diff(edges, axis=0)
        slopes = (widths > 1e-12) / np.maximum(widths, 1e-12)
        return {"gaps": np.asarray(gaps.any(axis=0)), "edges": edges[:-1], "slopes": slopes}

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        x = inputs[0].flatten()
        weights = context.weights
        sizes = self.categories or ()
        parts: list[Tensor] = []
        if count := x.shape[1] - len(sizes):
            numbers = x[:, :count]
            present = numbers.binary(numbers, "equal")
            numbers = numbers.binary(present, "mask").clip(-1e15, 1e15)
            parts += numbers / (1 + numbers * numbers * LARGEST**-2).sqrt(), (1 - present) * weights["gaps"]
            if self.bins:
                # Each bin of each number is a column of its own, so that the kernels sweep long rows.
                spread = numbers[:, None, :].broadcast_to(len(x), self.bins, count).flatten()
                edges = weights["edges"].reshape(-1)
                slopes = weights["slopes"].reshape(-1)
                parts.append(
                    ((spread - edges) * slopes - 0.5 * slopes.binary(0, "equal").binary(0, "equal")).clip(-0.5, 0.5)
                )
        if sizes:
            repeated = x.take(np.repeat(count + np.arange(len(sizes)), sizes), 1)
            parts.append(repeated.binary(np.concatenate([np.arange(size) for size in sizes]), "equal"))
        return concatenate(parts, 1)

    def detail(self) -> str:
        return f"{self.bins} bins" if self.bins else ""
