"""Standardisation: the network sees (value - mean) / std."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from netapix.backends.types import Array

MIN_STD = 1e-30  # a column with a smaller standard deviation counts as constant
_MIN_STORED_STD = 1e-39  # below float32's smallest normal number
MAX_OFFSET = 2**13  # the largest |mean| / std at which float32 still resolves a thousandth of a std


@dataclass(frozen=True)
class Scaling:
    """A mean and a standard deviation for each value of a sample, or one pair for all."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @staticmethod
    def fit(batches: Iterable[Array]) -> "Scaling":
        """Fit each column of some [sample, value] batches. A constant column gets a std of 1."""
        count = 0
        origin = total = sum_of_squares = np.zeros(1)
        for batch in batches:
            if not count:
                origin = batch[0].astype(np.float64)  # so that a large mean cannot swamp the variance
            offsets = batch - origin
            count += len(batch)
            total = total + offsets.sum(axis=0)
            sum_of_squares = sum_of_squares + np.square(offsets).sum(axis=0)
        mean_offset = total / count
        variance = np.maximum(sum_of_squares / count - mean_offset**2, 0)
        std = np.sqrt(variance)
        return Scaling.from_arrays(origin + mean_offset, np.where(std > MIN_STD, std, 1.0))

    @staticmethod
    def from_arrays(mean: Array, std: Array) -> "Scaling":
        return Scaling(tuple(mean.tolist()), tuple(std.tolist()))

    def validate(self) -> None:
        if not 0 < len(self.mean) == len(self.std) or min(self.std) < _MIN_STORED_STD:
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
        """The scaling of the first `count` values."""
        return Scaling(self.mean[:count], self.std[:count])

    def tile(self, times: int) -> "Scaling":
        """The scaling of several copies of a sample, side by side."""
        return Scaling(self.mean * times, self.std * times)

    def to_lists(self) -> list[list[float]]:
        return [list(self.mean), list(self.std)]


@dataclass(frozen=True)
class SampleScaling:
    """Standardisation by a centre and a scale that each sample holds itself, as a series holds its own level.

    The value at `indices[i]` becomes (value - sample[centres[i]]) / sample[scales[i]].
    """

    indices: tuple[int, ...]
    centres: tuple[int, ...]
    scales: tuple[int, ...]

    def gather(self, samples: Array) -> tuple[Array, Array]:
        """The centres and the scales of a batch, each as [sample, value]."""
        return samples[:, list(self.centres)], samples[:, list(self.scales)]

    def transform(self, samples: Array) -> Array:
        centres, scales = self.gather(samples)
        scaled = samples.astype(np.result_type(samples, np.float32))
        with np.errstate(divide="ignore", invalid="ignore"):  # a sample that is skipped is all zeros
            scaled[:, list(self.indices)] = (samples[:, list(self.indices)] - centres) / scales
        return scaled
