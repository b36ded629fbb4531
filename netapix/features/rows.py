"""`Rows`: one input's values for many samples, as a [sample, value] array that may be computed lazily."""

import abc
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from netapix.backends.types import Array
from netapix.streams import block_slices, spill_to_disk

if TYPE_CHECKING:
    from netapix.features.series.timelines import Timeline


class Origin(NamedTuple):
    """The source of a sample that is made of several rows of a table, as a forecast's window is."""

    rows: Array  # indices into the table; messages name the last
    ids: Mapping[str, str]  # the cells that identify its series, by column
    steps: Sequence[str]  # the times that its forecast is for
    problem: str = ""  # why it gets no forecast, if that need not stop the others
    timeline: "Timeline | None" = None  # its series
    start: int = 0  # the index of the forecast's first step on that


class Rows(abc.ABC):
    """One input's values, sliced by sample. Heavy ones, such as images and texts, are computed on each access."""

    is_empty: Array | None = None  # for each sample, whether it has no value at all
    column: str | None = None  # the table column that names the samples, such as one of image paths
    origins: Sequence[Origin] | None = None  # None where each sample is one row or file

    def __init__(self, count: int, width: int) -> None:
        self.count = count
        self.width = width

    def __len__(self) -> int:
        return self.count

    @abc.abstractmethod
    def __getitem__(self, samples: slice) -> Array:
        """The values of these `samples`, as [sample, value] in the user's units."""

    def load(self) -> Array:
        """All samples as one array, in a memory-mapped file."""
        return spill_to_disk((self[block] for block in block_slices(self.count, self.width)), self.width)


class ArrayRows(Rows):
    """Values that are in memory already."""

    def __init__(self, values: Array, is_empty: Array | None = None, origins: Sequence[Origin] | None = None) -> None:
        super().__init__(*values.shape)
        self._values = values
        self.is_empty = is_empty
        self.origins = origins

    def __getitem__(self, samples: slice) -> Array:
        return self._values[samples]

    def load(self) -> Array:
        return self._values
