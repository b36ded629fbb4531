"""One input's values for many samples. Heavy ones, such as images and texts, are made a slice at a time."""

import abc
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from netapix.backends.types import Array
from netapix.streams import blocks, spill


class Origin(NamedTuple):
    """Where a sample comes from that is made of several rows of a table, as a forecast's window is."""

    rows: Array  # the last one names it
    ids: Mapping[str, str]  # the cells that tell it from the others
    steps: Sequence[str]  # the times that its answer is for


class Rows(abc.ABC):
    is_empty: Array | None = None  # for each sample, whether it has no value at all
    column: str | None = None  # of a table, whose cells name the samples, as the paths of images do
    origins: Sequence[Origin] | None = None  # None where each sample is one row or file

    def __init__(self, count: int, width: int) -> None:
        self.count = count
        self.width = width

    def __len__(self) -> int:
        return self.count

    @abc.abstractmethod
    def __getitem__(self, samples: slice) -> Array:
        """[sample, value] in the user's units."""

    def load(self) -> Array:
        """All of them, in a mapped file."""
        return spill((self[block] for block in blocks(self.count, self.width)), self.width)


class ArrayRows(Rows):
    def __init__(self, values: Array, is_empty: Array | None = None, origins: Sequence[Origin] | None = None) -> None:
        super().__init__(*values.shape)
        self._values = values
        self.is_empty = is_empty
        self.origins = origins

    def __getitem__(self, samples: slice) -> Array:
        return self._values[samples]

    def load(self) -> Array:
        return self._values
