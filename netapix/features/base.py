"""The base classes: `Feature`, for either end of a network, and `InputFeature`."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from netapix.backends.types import Array
from netapix.features.decimals import NumberFormat
from netapix.features.diagnostics import Diagnostics
from netapix.features.registry import TRANSIENT, Registered
from netapix.features.rows import Rows
from netapix.features.scaling import SampleScaling, Scaling
from netapix.nn.layer import Layer
from netapix.spec import Spec
from netapix.streams import block_slices

if TYPE_CHECKING:
    from netapix.formats.tables.table import DataTable

UNKNOWN_SPEC = Spec.of(0)  # the spec of data that leaves its size to the network


@dataclass(frozen=True, kw_only=True)
class Feature(Registered):
    """An input or a target: the meaning of its values, and the transform from the user's units to the network's."""

    spec: Spec = UNKNOWN_SPEC  # of one sample, as the network sees it
    scaling: Scaling | None = None
    fitted: bool = field(default=False, compare=False, metadata=TRANSIENT)  # if so, training skips `fit`

    @property
    def number_formats(self) -> dict[str, NumberFormat]:
        """The format that training found in each of its numeric columns, by name."""
        return {}

    @property
    def dtype(self) -> np.dtype[Any]:
        """The float type that its values need in the user's units."""
        return self.scaling.dtype if self.scaling else np.dtype(np.float32)

    @property
    def imputes_missing(self) -> bool:
        """True if `encode` replaces NaN by 0, which is the centre of a scaled column."""
        return False

    @property
    def has_custom_encoding(self) -> bool:
        """True if a subclass overrides `encode`. An export can only scale and impute."""
        return type(self).encode is not Feature.encode

    @property
    def is_identity(self) -> bool:
        """True if `encode` leaves its values as they are."""
        return not (self.scaling or self.imputes_missing or self.has_custom_encoding)

    def get_sample_scaling(self) -> SampleScaling | None:
        """The scaling by each sample's own statistics that `encode` starts with, if there is one."""
        return None

    def encode(self, values: Array) -> Array:
        """Transform [sample, value] from the user's units to the network's."""
        sample_scaling = self.get_sample_scaling()
        if sample_scaling:
            values = sample_scaling.transform(values)
        encoded = self.scaling.transform(values) if self.scaling else values
        return np.where(np.isnan(encoded), np.float32(0), encoded) if self.imputes_missing else encoded

    def validate(self) -> None:
        if self.scaling and len(self.scaling.mean) not in (1, self.spec.size):
            raise ValueError("its scaling does not fit its shape")

    def summary(self) -> dict[str, Any]:
        """The entries that it adds to `inspect --json`, to an export's metadata and to a data description."""
        return {}


@dataclass(frozen=True, kw_only=True)
class InputFeature(Feature, abc.ABC):
    """The base of all kinds of input. It reads samples, fits its preprocessing and configures the layer after it.

    A task holds each input under its `kind`, by which a config can name it, as in `from=input.text`.
    """

    kinds: ClassVar[dict[str, type[InputFeature]]] = {}  # the registry of subclasses, by `kind`
    # The form of a prediction request, if this is the only input: row, series, image or values.
    query_form: ClassVar[str] = "row"
    layer_hint: ClassVar[str] = "a layer"  # what a message advises if no layer takes it
    is_text: ClassVar[bool] = False  # its columns are free text

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the table columns that it reads."""
        return ()

    @property
    def has_schema(self) -> bool:
        """True if a vocabulary maps its categories or tokens to indices. Trained weights depend on that mapping."""
        return False

    @property
    def takes_pixels(self) -> bool:
        """True if an array of bytes stands for pixels from 0 to 255, and not for those numbers."""
        return False

    # Reading

    @abc.abstractmethod
    def read_table(self, table: DataTable, diagnostics: Diagnostics) -> Rows:
        """Read its values from a table's rows. Warnings and errors about a row go into `diagnostics`."""

    def check_array(self, values: Array, diagnostics: Diagnostics) -> None:
        """Warn of implausible values in [sample, value] that came as an array, bypassing `read_table`."""

    def trim(self, values: Array) -> Array:
        """Drop the padding that no sample of a batch needs, for layers that take any length."""
        return values

    # Training

    def fit(self, values: Array, rows: Array) -> Self:
        """Return a copy with statistics, such as a scaling, fitted on the training `rows` of `values`."""
        return self

    def check_mixup(self) -> None:
        """Warn, or raise ConfigError, if a blend of two samples means nothing."""

    def reuse_schema(self, previous: InputFeature) -> InputFeature:
        """The first step of a warm start: return the input to build the network with.

        `previous` is the warm-start model's input, with the same columns. Its vocabulary is kept, for its weights.
        """
        return previous

    def warm_start(self, previous: InputFeature) -> InputFeature:
        """The second step, after the network is built: return this input, adapted to the warm-start model's.

        `previous` has the same size. By default it is adopted only if it has column names and this input has none, so
        that a model that was trained on a table keeps its columns when it continues on a bare array.
        """
        return previous.replace(spec=self.spec) if previous.columns and not self.columns else self

    # In a network

    def parts(self) -> dict[str, Spec]:
        """The consecutive slices of its values that a layer can take by name, as in `from=input.calendar`."""
        return {self.kind: self.spec}

    def configure(self, layer: Layer) -> Layer:
        """Return `layer`, which takes this input directly, with the sizes that follow from the data."""
        return layer

    def adapter(self, layer: Layer) -> Layer | None:
        """The layer to insert between this input and a `layer` that cannot take it directly, if any."""
        return None

    # Display

    def describe_columns(self, row_count: int) -> dict[str, str]:
        """A description of each column for `init` to print, given the table's row count."""
        return dict.fromkeys(self.columns, self.kind)

    def form_fields(self) -> list[dict[str, Any]]:
        """The fields of the served page's form, one for each column."""
        return []

    def column_indices(self) -> dict[str, Array]:
        """The indices of each column's values within a sample."""
        return {}

    def summary(self) -> dict[str, Any]:
        return {"input_scaling": self.scaling and self.scaling.to_lists()}


def is_tabular(inputs: Iterable[InputFeature]) -> bool:
    """True if any input's values are a table's cells. An image that a table only names does not count."""
    return any(feature.columns and feature.query_form != "image" for feature in inputs)


def iter_blocks(values: Array, rows: Array) -> Iterator[Array]:
    """Yield `values[rows]` in blocks, so that a mapped file is never loaded whole."""
    return (values[rows[block]] for block in block_slices(len(rows), values.shape[1]))
