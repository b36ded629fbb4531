"""Free text as a pretrained encoder reads it: the ids that its own tokenizer gives."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.errors import ConfigError, DataError
from netapix.features.base import InputFeature
from netapix.features.diagnostics import Diagnostics
from netapix.features.rows import Rows
from netapix.features.table.column import NEWLY_MISSING_WARNING
from netapix.nn.layer import Layer
from netapix.nn.padding import INFERENCE_BITS, round_lengths, unpadded_lengths

if TYPE_CHECKING:
    from netapix.formats.tables.table import DataTable
    from netapix.formats.tokenizer import Tokenizer

COLUMN_SEPARATOR = "\n"
MAX_UNKNOWN_SHARE = 0.5  # of a text's tokens, without a warning


def join_columns(columns: Iterable[Iterable[str]]) -> list[str]:
    """Each row's texts as one, without the empty ones."""
    return [COLUMN_SEPARATOR.join(filter(None, cells)) for cells in zip(*columns, strict=True)]


@dataclass(frozen=True, kw_only=True)
class TokenInput(InputFeature):
    """A row's texts, joined and tokenized. Its size is the most tokens, and a shorter text is padded with zeros."""

    kind: ClassVar[str] = "tokens"
    layer_hint: ClassVar[str] = "a [pretrained] text encoder"
    is_text: ClassVar[bool] = True

    encoder: str  # the `model` of the [pretrained] that takes it
    definition: str = field(repr=False)  # the text of its `tokenizer.json`
    prefix: str = ""  # goes before every text
    names: tuple[str, ...] = ("text",)  # of its columns
    complete_names: tuple[str, ...] = ("text",)  # of those that had a text in every training row

    def for_columns(self, table: DataTable, names: Sequence[str]) -> Self:
        """Return a copy that reads these columns of a training table."""
        complete_names = tuple(name for name in names if (table[name].text != "").all())
        return self.replace(names=tuple(names), complete_names=complete_names)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        from netapix.formats.tokenizer import Tokenizer

        try:
            return Tokenizer(self.definition, self.spec.size, self.prefix)
        except ValueError as error:
            raise DataError(f"{self.encoder}: {error}") from None

    def __getstate__(self) -> dict[str, Any]:
        """The state to copy or pickle, which leaves out the parsed tokenizer."""
        return {name: value for name, value in vars(self).items() if name != "tokenizer"}

    @property
    def columns(self) -> tuple[str, ...]:
        return self.names

    @property
    def has_schema(self) -> bool:
        return True

    def validate(self) -> None:
        if not (self.names and self.spec.is_vector) or self.scaling:
            raise ValueError("its tokens do not fit its shapes")

    def summary(self) -> dict[str, Any]:
        """Its entries in `inspect --json` and in an export's metadata. Tokens are never scaled."""
        tokens = {
            "encoder": self.encoder,
            "columns": list(self.names),
            "separator": COLUMN_SEPARATOR,
            "prefix": self.prefix,
            "max_tokens": self.spec.size,
        }
        return {"tokens": tokens, "input_scaling": [[0.0] * self.spec.size, [1.0] * self.spec.size]}

    def describe_columns(self, row_count: int) -> dict[str, str]:
        return dict.fromkeys(self.names, "text")

    def form_fields(self) -> list[dict[str, Any]]:
        return [{"name": name, "kind": "text"} for name in self.names]

    def read_table(self, table: DataTable, diagnostics: Diagnostics) -> Rows:
        return _TokenRows(self, table, diagnostics)

    def lengths(self, values: Array) -> Array:
        """The length at which each sample can be fed."""
        return round_lengths(unpadded_lengths(values), INFERENCE_BITS, self.spec.size)

    def trim(self, values: Array) -> Array:
        return values[:, : self.lengths(values).max()]

    def check_mixup(self) -> None:
        raise ConfigError("texts cannot be blended: remove mixup")

    def reuse_schema(self, previous: InputFeature) -> InputFeature:
        """This input, with the order of columns that the warm-start model has learnt. Raises if its tokens differ."""
        assert isinstance(previous, TokenInput)
        if previous.tokenizer.vocabulary != self.tokenizer.vocabulary:
            raise ConfigError(f"the starting weights are for the tokens of {previous.encoder}, not of {self.encoder}")
        if previous.encoder != self.encoder:
            notices.warn(f"the starting weights hold {previous.encoder}, whose weights replace those of {self.encoder}")
        if previous.prefix != self.prefix:
            notices.warn(f"the starting weights read texts after '{previous.prefix}', and now after '{self.prefix}'")
        return self.replace(names=previous.names)

    def warm_start(self, previous: InputFeature) -> InputFeature:
        return self

    def configure(self, layer: Layer) -> Layer:
        if layer.reads != self.kind:
            raise _wrong_layer_error(layer)
        return layer

    def adapter(self, layer: Layer) -> Layer | None:
        """Called for a layer that is not made for tokens. Raises, since no layer can be inserted to adapt it."""
        raise _wrong_layer_error(layer)


def _wrong_layer_error(layer: Layer) -> ConfigError:
    return ConfigError(f"[{layer.section}] cannot take a text's tokens; put it after [pretrained], or after a [bag]")


class _TokenRows(Rows):
    """A table's texts, which are tokenized on access."""

    def __init__(self, source: TokenInput, table: DataTable, diagnostics: Diagnostics) -> None:
        super().__init__(len(table), source.spec.size)
        self._source = source
        self._columns = [table[name].text for name in source.names]
        self._diagnostics = diagnostics
        missing = [(texts == "").to_numpy() for texts in self._columns]
        for name, is_missing in zip(source.names, missing, strict=True):
            if name in source.complete_names:
                diagnostics.warn_unlike_training(name, is_missing, NEWLY_MISSING_WARNING)
        self.is_empty: Array = np.all(missing, axis=0)

    def __getitem__(self, samples: slice) -> Array:
        texts = join_columns(column[samples].to_list() for column in self._columns)
        tokenized = self._source.tokenizer.encode(texts)
        indices = np.arange(*samples.indices(self.count))
        truncation = f"a text of over {self.width} tokens, whose end the encoder does not read"
        self._warn(indices[tokenized.is_truncated], truncation)
        self._warn(indices[tokenized.unknown_share > MAX_UNKNOWN_SHARE], "a text that the encoder mostly cannot read")
        return tokenized.ids

    def _warn(self, rows: Array, problem: str) -> None:
        names = self._source.names
        if len(names) == 1:
            self._diagnostics.warn(names[0], rows, problem)
        else:
            self._diagnostics.warn(None, rows, f"the columns {', '.join(names)} together are {problem}")
