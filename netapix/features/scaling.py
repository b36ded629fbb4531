"""Standardisation: the network sees (value - mean) / std."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from netapix.backends.types import Array

MAX_OFFSET = 2**13  # deviations between a mean and zero, up to which float32 resolves a thousandth of a deviation


@dataclass(frozen=True)
class Scaling:
    """A mean and a deviation for each value, or one pair for all."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @staticmethod
    def fit(batches: Iterable[Array]) -> "Scaling":
        """By column. One that does not vary keeps its scale."""
        count = 0
        origin = total = squares = np.zeros(1)
        for batch in batches:
            if not count:
                origin = batch[0].astype(np.float64)  # so that a large mean cannot swamp the deviation
            offsets = batch - origin
            count += len(batch)
            total = total + offsets.sum(axis=0)
            squares = squares + np.square(offsets).sum(axis=0)
        std = np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0))
        return Scaling.from_arrays(origin + total / count, np.where(std > 1e-30, std, 1.0))

    @staticmethod
    def from_arrays(mean: Array, std: Array) -> "Scaling":
        return Scaling(tuple(mean.tolist()), tuple(std.tolist()))

    def validate(self) -> None:
        if not 0 < len(self.mean) == len(self.std) or min(self.std) < 1e-39:
            raise ValueError("its scaling is malformed")

    @functools.cached_property
    def arrays(self) -> tuple[Array, Array]:
        return np.array(self.mean), np.array(self.std)

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        """The narrowest type that tells unscaled values apart. float32 holds 1e9 + 1 and 1e9 + 2 as one number."""
        mean, std = self.arrays
        return np.dtype(np.float64 if (abs(mean) > MAX_OFFSET * std).any() else np.float32)

    def transform(self, values: Array) -> Array:
        mean, std = self.arrays
        return ((values - mean) / std).astype(np.float32)

    def inverse_transform(self, values: Array) -> Array:
        mean, std = self.arrays
        return (values * std + mean).astype(self.dtype)

    def head(self, count: int) -> "Scaling":
        """That of the first values."""
        return Scaling(self.mean[:count], self.std[:count])

    def tile(self, times: int) -> "Scaling":
        return Scaling(self.mean * times, self.std * times)

    def to_lists(self) -> list[list[float]]:
        return [list(self.mean), list(self.std)]
