"""The layer that encodes table columns: piecewise-linear bins for numbers, and one-hot vectors for categories."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import ClassVar

import numpy as np

from netapix.autograd.joins import concatenate
from netapix.autograd.tensor import Tensor
from netapix.backends.types import Array
from netapix.errors import ShapeError
from netapix.nn.keys import Choice, Flag, Integer, IntegerList, key
from netapix.nn.layer import Context, Layer, activation_key, layer
from netapix.nn.weights import Weight
from netapix.spec import Spec

SMOOTH_CLIP_LIMIT = 3  # x / √(1 + (x / limit)²) approaches ±limit
_MAX_MAGNITUDE = 1e15  # its square still fits a float32
_MIN_BIN_WIDTH = 1e-12  # a bin that is no wider counts as empty


@layer
class Table(Layer):
    """Encodes a table's row. Each number becomes its smoothly clipped value, a flag for whether it is missing, and how
    far it fills each of some bins at the training part's quantiles. Each category becomes a one-hot vector.

    It must be the first layer, and is added if the table needs it.
    """

    section: ClassVar[str] = "table"
    reads: ClassVar[str] = "table"

    bins: int = key(Integer(0, maximum=1000), "Quantile bins for each numeric column. 0 is off.", 0)
    activation: str = activation_key()
    _: KW_ONLY
    edges: str = key(
        Choice("quantiles", "capped"),
        "With `capped`, a value that many rows share counts for one bin at most, so that the others keep their bins.",
        "quantiles",
    )
    categories: tuple[int, ...] | None = key(
        IntegerList(), "The number of values of each category; these follow the numbers. The data supplies this.", None
    )

    rare: bool = key(Flag(), "A category's index beyond that number counts as 0. The data supplies this.", False)

    bin_counts: tuple[int, ...] | None = key(
        IntegerList(), "Each number's bins, where some need fewer. With `capped`, the data supplies this.", None
    )

    @property
    def _cardinalities(self) -> tuple[int, ...]:
        """The number of values of each categorical input. These come after the numeric inputs."""
        return () if self.categories is None else self.categories

    def _numeric_count(self, x: Spec) -> int:
        categorical_count = len(self._cardinalities)
        if categorical_count > x.size:
            raise ShapeError(f"it has {categorical_count} categories, but only {x.size} inputs")
        numeric_count = x.size - categorical_count
        if self.bin_counts and (len(self.bin_counts) != numeric_count or max(self.bin_counts) > self.bins):
            raise ShapeError(f"its bin_counts do not fit {numeric_count} numbers with bins={self.bins}")
        return numeric_count

    def _bin_mask(self, numeric_count: int) -> Array:
        """Which bins exist, as [bin, number]. The output has them in this order."""
        return np.arange(self.bins)[:, None] < np.array(self.bin_counts or [self.bins] * numeric_count, int)

    def output_spec(self, *inputs: Spec) -> Spec:
        numeric_count = self._numeric_count(inputs[0])
        bin_count = sum(self.bin_counts) if self.bin_counts else self.bins * numeric_count
        return Spec.of(2 * numeric_count + bin_count + sum(self._cardinalities))  # 2: the clipped value, and a flag

    def weights(self, x: Spec) -> dict[str, Weight]:
        numeric_count = self._numeric_count(x)
        if numeric_count == 0:
            return {}
        # `fit_statistics` says what these are, and computes them. Their roles are names in saved files.
        weights = {"gaps": Weight((numeric_count,), trained=False)}
        if self.bins:
            shape = (sum(self.bin_counts),) if self.bin_counts else (self.bins, numeric_count)
            weights["edges"] = Weight(shape, trained=False)
            weights["slopes"] = Weight(shape, trained=False)
        return weights

    def fit_statistics(self, rows: Array) -> dict[str, Array]:
        """The layer's statistics on the training rows, by role.

        `gaps` says which numeric columns have missing values, `edges` are the bins' lower edges, and `slopes` the
        reciprocals of their widths. An empty bin, and the indicator of a column that was never missing, always give 0.
        """
        numbers = rows[:, : rows.shape[1] - len(self._cardinalities)]
        has_missing = np.asarray(np.isnan(numbers).any(axis=0))

        edge_count = self.bins + 1
        edges = np.zeros((edge_count, numbers.shape[1]))
        for index, column in enumerate(numbers.T):
            values = column[~np.isnan(column)]
            if len(values):
                bins = self.bin_counts[index] if self.bin_counts else self.bins
                quantiles = (_capped_quantiles if self.edges == "capped" else _quantiles)(values, bins)
                edges[:, index] = np.pad(quantiles, (0, edge_count - len(quantiles)), "edge")

        widths = np.diff(edges, axis=0)
        slopes = (widths > _MIN_BIN_WIDTH) / np.maximum(widths, _MIN_BIN_WIDTH)
        existing = self._bin_mask(numbers.shape[1]) if self.bin_counts else slice(None)
        return {"gaps": has_missing, "edges": edges[:-1][existing], "slopes": slopes[existing]}

    def rank_matrix(self, x: Spec) -> Array:
        """A matrix that sums each number's bins, as [numeric output, number]. Without bins, it picks the number."""
        identity = np.eye(self._numeric_count(x), dtype=np.float32)
        _, bin_owners = np.nonzero(self._bin_mask(len(identity)))
        return np.vstack([identity * (self.bins == 0), identity * 0, identity[bin_owners]])

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        x = inputs[0].flatten()
        numeric_count = x.shape[1] - len(self._cardinalities)
        encodings = []
        if numeric_count:
            encodings += self._encode_numbers(x[:, :numeric_count], context.weights)
        if self._cardinalities:
            encodings.append(self._encode_categories(x, numeric_count))
        return concatenate(encodings, axis=1)

    def _encode_numbers(self, numbers: Tensor, statistics: Mapping[str, Tensor]) -> list[Tensor]:
        is_present = numbers.eq(numbers)  # NaN is not equal to itself
        numbers = numbers.apply_mask(is_present).clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
        smoothly_clipped = numbers / (1 + numbers * numbers * SMOOTH_CLIP_LIMIT**-2).sqrt()
        missing_indicators = (1 - is_present) * statistics["gaps"]
        if not self.bins:
            return [smoothly_clipped, missing_indicators]
        return [smoothly_clipped, missing_indicators, self._encode_bins(numbers, statistics)]

    def _encode_bins(self, numbers: Tensor, statistics: Mapping[str, Tensor]) -> Tensor:
        """How far each number fills each of its bins, from -0.5 to 0.5, as [sample, bin·number]."""
        # Each bin of each number is a column of its own, so that the kernels sweep long rows.
        batch_size, numeric_count = numbers.shape
        if self.bin_counts:
            repeated = numbers.take(np.nonzero(self._bin_mask(numeric_count))[1], axis=1)
        else:
            repeated = numbers[:, None, :].broadcast_to(batch_size, self.bins, numeric_count).flatten()
        edges = statistics["edges"].reshape(-1)
        slopes = statistics["slopes"].reshape(-1)
        # Centre each bin's fill on 0. An empty bin has a slope of 0, and is not shifted.
        return ((repeated - edges) * slopes - 0.5 * (slopes != 0)).clip(-0.5, 0.5)

    def _encode_categories(self, x: Tensor, first_column: int) -> Tensor:
        """One-hot vectors: each column is repeated for each of its values, and compared with them."""
        cardinalities = self._cardinalities
        columns = first_column + np.arange(len(cardinalities))
        if self.rare:
            x = x[:, first_column:]
            x = x * x.lt(np.array(cardinalities))
            columns -= first_column
        repeated = x.take(np.repeat(columns, cardinalities), axis=1)
        return repeated.eq(np.concatenate([np.arange(cardinality) for cardinality in cardinalities]))

    def detail(self) -> str:
        return f"{self.bins} bins" if self.bins else ""


def _quantiles(values: Array, bins: int) -> Array:
    """The distinct edges of up to so many bins, with equally many values in each."""
    return np.unique(np.quantile(values, np.linspace(0, 1, bins + 1), method="nearest"))


def _capped_quantiles(values: Array, bins: int) -> Array:
    """As `_quantiles`, with each value's count capped at one bin's share of the capped counts."""
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) <= bins + 1 or not bins:
        return distinct[: bins + 1]
    # If the n commonest values fill a bin each, the others share the remaining bins. The cap is the least such share.
    commonest = np.sort(counts)[::-1][: bins - 1]
    remaining_counts = len(values) - np.cumsum([0, *commonest])
    cap = (remaining_counts / np.arange(bins, 0, -1)).min()
    cumulative = np.cumsum(np.minimum(counts, cap))
    return distinct[np.unique(np.searchsorted(cumulative, np.linspace(0, cumulative[-1], bins + 1)))]
