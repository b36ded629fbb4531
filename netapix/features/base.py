"""What inputs and targets have in common, and what every kind of input does."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from netapix.backends.types import Array
from netapix.features.decimals import NumberFormat
from netapix.features.findings import Findings
from netapix.features.registry import TRANSIENT, Registered
from netapix.features.rows import Rows
from netapix.features.scaling import Scaling
from netapix.nn.layer import Layer
from netapix.spec import Spec
from netapix.streams import blocks

if TYPE_CHECKING:
    from netapix.formats.tables.table import Table

UNKNOWN = Spec.of(0)  # the spec of data that leaves its size to the network


@dataclass(frozen=True, kw_only=True)
class Feature(Registered):
    """One end of a network: what its values mean, and how the user's become the network's."""

    spec: Spec = UNKNOWN  # of one sample, as the network sees it
    scaling: Scaling | None = None
    fitted: bool = field(default=False, compare=False, metadata=TRANSIENT)  # it has nothing left to learn

    @property
    def number_formats(self) -> dict[str, NumberFormat]:
        """Its columns of numbers, each with the format that training found."""
        return {}

    @property
    def dtype(self) -> np.dtype[Any]:
        """The float type that its values need in the user's units."""
        return self.scaling.dtype if self.scaling else np.dtype(np.float32)

    @property
    def fills_gaps(self) -> bool:
        """True if `encode` turns NaN into 0."""
        return False

    @property
    def has_own_encoding(self) -> bool:
        """True for a kind whose `encode` does more than scale and fill gaps, which is all that an export can do."""
        return type(self).encode is not Feature.encode

    @property
    def is_identity(self) -> bool:
        """True if `encode` leaves its values as they are."""
        return not (self.scaling or self.fills_gaps or self.has_own_encoding)

    def encode(self, values: Array) -> Array:
        """From [sample, value] in the user's units to the network's."""
        encoded = self.scaling.transform(values) if self.scaling else values
        return np.where(np.isnan(encoded), np.float32(0), encoded) if self.fills_gaps else encoded

    def validate(self) -> None:
        if self.scaling and len(self.scaling.mean) not in (1, self.spec.size):
            raise ValueError("its scaling does not fit its shape")

    def summary(self) -> dict[str, Any]:
        """Its fields in `inspect --json`, in an export's metadata and in a data description."""
        return {}


@dataclass(frozen=True, kw_only=True)
class Input(Feature, abc.ABC):
    """A task holds each of its inputs under its `kind`, by which a config can name it, as in `from=input.text`."""

    kinds: ClassVar[dict[str, type[Input]]] = {}
    takes: ClassVar[str] = "row"  # what a request brings, if this is the only input: row, series, image or values
    layer_hint: ClassVar[str] = "a layer"  # what a message advises if no layer takes it

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the table columns that it reads."""
        return ()

    @property
    def has_schema(self) -> bool:
        """True if the network's weights depend on how its cells were numbered, so that they cannot be settled anew."""
        return False

    @property
    def takes_pixels(self) -> bool:
        """True if an array of bytes stands for pixels from 0 to 255, and not for those numbers."""
        return False

    # Reading

    @abc.abstractmethod
    def read_table(self, table: Table, findings: Findings) -> Rows:
        """Its values for a table's rows. What is wrong or doubtful about a row goes into `findings`."""

    def accepts(self, value: object) -> bool:
        """Whether a Python value is one sample of it, for `read_values`."""
        return False

    def read_values(self, values: Sequence[Any], skip_bad: bool = False) -> tuple[Rows, Findings]:
        raise NotImplementedError

    def check_array(self, values: Array, findings: Findings) -> None:
        """Warns of what is doubtful in [sample, value] that came as bare numbers, and so were never read."""

    def trim(self, values: Array) -> Array:
        """A batch without the padding that none of its samples needs, for layers that take any length."""
        return values

    # Training

    def fit(self, values: Array, rows: Array) -> Self:
        """A copy with what it learns from the training `rows`, such as a scaling."""
        return self

    def check_mixup(self) -> None:
        """Warns, or raises ConfigError, if a blend of two samples means nothing."""

    def reuse_schema(self, earlier: Input) -> Input:
        """Before the network is built: the input to size it by, given starting weights that read the same columns."""
        return earlier

    def warm_start(self, earlier: Input) -> Input:
        """After the network is built: this input with the scaling and order that same-sized starting weights learnt."""
        return earlier.replace(spec=self.spec) if earlier.columns and not self.columns else self

    # In a network

    def parts(self) -> dict[str, Spec]:
        """The stretches of its values that a layer can take by name."""
        return {self.kind: self.spec}

    def configure(self, layer: Layer) -> Layer:
        """A layer that takes it directly, with the sizes that the data gives."""
        return layer

    def adapter(self, layer: Layer) -> Layer | None:
        """What must come between it and a layer that was not made for it."""
        return None

    # For people

    def describe_columns(self, count: int) -> dict[str, str]:
        """What `init` says of each of its columns, for a table of so many rows."""
        return dict.fromkeys(self.columns, self.kind)

    def form_fields(self) -> list[dict[str, Any]]:
        """Its columns as the served page asks for them."""
        return []

    def column_indices(self) -> dict[str, Array]:
        """Where each of its columns lies in a sample."""
        return {}

    def summary(self) -> dict[str, Any]:
        return {"input_scaling": self.scaling and self.scaling.to_lists()}


def is_tabular(inputs: Iterable[Input]) -> bool:
    """Whether any of these is made of a table's cells, as an image that a table merely names is not."""
    return any(feature.columns and feature.takes != "image" for feature in inputs)


def batches_of(values: Array, rows: Array) -> Iterator[Array]:
    """These rows, a few at a time."""
    return (values[rows[block]] for block in blocks(len(rows), values.shape[1]))
