"""Free text: as a bag of n-grams with their TF-IDF weights, or as its words in order."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from netapix.backends.types import Array
from netapix.errors import ConfigError, pluralize
from netapix.features.base import InputFeature
from netapix.features.diagnostics import Diagnostics
from netapix.features.rows import Rows
from netapix.features.table.column import Column, ColumnOptions, column_slices
from netapix.nn.layer import Layer
from netapix.nn.layers.sequences import Bag, Embedding
from netapix.spec import Spec

if TYPE_CHECKING:
    from netapix.formats.ngrams import Texts
    from netapix.formats.tables.table import DataTable

MIN_DOCUMENTS = 2  # an n-gram in fewer texts is left out, as by scikit-learn's `min_df`
MAX_NGRAMS = 2048  # in one text's bag; those with the highest weights are kept
MAX_VALUES = 2**26  # in the bags of all training texts together
MAX_TEXTS_WITHOUT_MIN_DOCUMENTS = 20  # with so few texts, every n-gram is kept
MAX_WORD_NGRAM = 5
MAX_CHAR_NGRAM = 8

# A bag's length is this quantile of a sample's lengths, with some headroom.
SAMPLE_SIZE = 2000
LENGTH_QUANTILE = 0.98
LENGTH_HEADROOM = 1.1
MIN_BAG_LENGTH = 8
MIN_MEMORY_CAP = 64  # `MAX_VALUES` never cuts a bag below this length

# Reserved tokens
PADDING = 0
UNKNOWN_WORD = 1


@dataclass(frozen=True, kw_only=True)
class TextColumn(Column):
    """A column of free text, with its vocabulary. Each cell becomes a row of fixed width, padded with zeros.

    That row is a bag of `length` (token, TF-IDF weight) pairs or, if `ordered`, the tokens of the first `length` words.
    """

    kind: ClassVar[str] = "text"
    key: ClassVar[str] = "texts"  # the key of [config] that lists such columns

    # These names are the keys in stored files.
    grams: tuple[str, ...] = field(default=(), repr=False)  # the vocabulary of n-grams
    counts: tuple[int, ...] = field(default=(), repr=False)  # each one's document frequency
    texts: int = 1  # the number of training texts
    word_grams: int = 1  # the most words in an n-gram
    letter_grams: int = 0  # the most characters in a character n-gram, which has at least 2; 0 for none
    length: int = 1  # the pairs in a bag or, if `ordered`, the words
    ordered: bool = False
    first: int = (
        UNKNOWN_WORD + 1
    )  # the vocabulary's first token, so that several columns can share one table of vectors

    def validate(self) -> None:
        are_positive = min((*self.counts, self.texts, self.word_grams, self.length, self.first)) > 0
        has_one_count_per_ngram = len(set(self.grams)) == len(self.grams) == len(self.counts)
        has_valid_sizes = self.word_grams <= MAX_WORD_NGRAM and self.letter_grams in (0, *range(2, MAX_CHAR_NGRAM + 1))
        if not (are_positive and has_one_count_per_ngram and has_valid_sizes):
            raise ValueError("its vocabulary is malformed")

    @classmethod
    def fit(cls, table: DataTable, name: str, options: ColumnOptions) -> Self:
        """Learn the column's vocabulary. A `text_length` in the options asks for words in order, and not a bag."""
        from netapix.formats import ngrams

        texts = table[name].text
        ordered = options.text_length > 0
        word_grams = 1 if ordered else options.word_grams
        letter_grams = 0 if ordered or not options.letter_grams else max(2, options.letter_grams)
        min_documents = MIN_DOCUMENTS if len(texts) > MAX_TEXTS_WITHOUT_MIN_DOCUMENTS else 1
        vocabulary, counts = ngrams.vocabulary(texts, word_grams, letter_grams, options.vocabulary, min_documents)
        column = cls(
            name=name,
            missing_share=float((texts == "").sum()) / len(texts),
            grams=tuple(vocabulary),
            counts=tuple(counts),
            texts=len(texts),
            word_grams=word_grams,
            letter_grams=letter_grams,
            length=options.text_length or 1,
            ordered=ordered,
        )
        return column if ordered else column.replace(length=column._bag_length(texts))

    def _bag_length(self, texts: Texts) -> int:
        """The number of pairs in a bag: enough for nearly every text, as far as memory allows."""
        from netapix.formats import ngrams

        sample = texts.gather_every(max(1, len(texts) // SAMPLE_SIZE))
        bags = ngrams.bags(sample, self._lookup, self.word_grams, self.letter_grams)
        lengths = np.bincount(np.concatenate([bag.rows for bag in bags]), minlength=1)
        wanted_length = LENGTH_HEADROOM * np.quantile(lengths, LENGTH_QUANTILE)
        max_pairs = MAX_VALUES // 2
        memory_cap = max(MIN_MEMORY_CAP, max_pairs // len(texts))
        max_length = min(MAX_NGRAMS, memory_cap)
        return int(np.clip(wanted_length, MIN_BAG_LENGTH, max_length))

    @property
    def width(self) -> int:
        return self.length if self.ordered else 2 * self.length

    @property
    def token_stop(self) -> int:
        """One past its last token."""
        return self.first + len(self.grams)

    def describe(self, row_count: int) -> str:
        return f"text, with {pluralize(len(self.grams), 'n-gram')} that recur"

    @functools.cached_property
    def _lookup(self) -> Any:
        """The vocabulary as a Polars table from each n-gram to its index."""
        from netapix.formats import ngrams

        return ngrams.build_lookup(self.grams)

    @functools.cached_property
    def _idf(self) -> Array:
        """The smoothed inverse document frequency of each n-gram, as in scikit-learn."""
        return 1 + np.log((1 + self.texts) / (1 + np.array(self.counts)))

    def is_missing(self, table: DataTable, values: Array | None = None) -> Array:
        return (table[self.name].text == "").to_numpy()

    def transform(self, table: DataTable, diagnostics: Diagnostics, rows: slice = slice(None)) -> Array:
        """These `rows` of the column as [row, width]. Warns of each text that has no known token."""
        texts = table[self.name].text[rows]
        values = self._to_sequences(texts) if self.ordered else self._to_bags(texts)
        # Known tokens are above `UNKNOWN_WORD`. A bag's weights, which are at most 1, are not.
        is_unknown = (values.max(axis=1) <= UNKNOWN_WORD) & (texts != "").to_numpy()
        first_row, _, _ = rows.indices(len(table))
        unknown_rows = first_row + np.flatnonzero(is_unknown)
        diagnostics.warn_unlike_training(self.name, unknown_rows, "a text of which the model knows no word")
        return values

    def _to_sequences(self, texts: Texts) -> Array:
        """The tokens of each text's first words, as [text, position]."""
        from netapix.formats import ngrams

        sequences = np.full((len(texts), self.length), PADDING, np.float32)
        for rows, indices, _ in ngrams.sequences(texts, self._lookup):
            tokens = np.where(indices < 0, UNKNOWN_WORD, indices + self.first)
            positions = _positions_within_rows(rows)
            fits = positions < self.length
            sequences[rows[fits], positions[fits]] = tokens[fits]
        return sequences

    def _to_bags(self, texts: Texts) -> Array:
        """Each text's (token, weight) pairs, flattened: sublinear TF-IDF, with an L2 norm of 1 before any are cut."""
        from netapix.formats import ngrams

        bags = np.full((len(texts), self.length, 2), PADDING, np.float32)
        for rows, indices, counts in ngrams.bags(texts, self._lookup, self.word_grams, self.letter_grams):
            weights = (1 + np.log(counts)) * self._idf[indices]
            norms = np.sqrt(np.bincount(rows, weights**2))
            pairs = np.stack([indices + self.first, weights / norms[rows]], axis=1)

            # A text with too many n-grams has them sorted by weight, so that the lightest are the ones cut off.
            positions = _positions_within_rows(rows)
            in_long_text = np.flatnonzero(np.bincount(rows)[rows] > self.length)
            heaviest_first = in_long_text[np.lexsort((-weights[in_long_text], rows[in_long_text]))]
            positions[heaviest_first] = positions[in_long_text]  # 0, 1, 2... in each text, from the heaviest down
            fits = positions < self.length
            bags[rows[fits], positions[fits]] = pairs[fits]
        return bags.reshape(len(texts), -1)


def _positions_within_rows(rows: Array) -> Array:
    """Count from 0 within each run of sorted row indices: [3, 3, 3, 5, 5] gives [0, 1, 2, 0, 1]."""
    return np.arange(len(rows)) - np.searchsorted(rows, rows)


@dataclass(frozen=True, kw_only=True)
class TextInput(InputFeature):
    """One or more columns of text, side by side."""

    kind: ClassVar[str] = "text"
    layer_hint: ClassVar[str] = "a [bag]"  # what a message advises if no layer takes this input
    is_text: ClassVar[bool] = True

    schema: tuple[TextColumn, ...]

    @staticmethod
    def from_columns(columns: Sequence[TextColumn]) -> TextInput:
        """Join columns into one input. Their tokens are numbered in turn, since they share one embedding."""
        schema = [columns[0]]
        for column in columns[1:]:
            schema.append(column.replace(first=schema[-1].token_stop))
        return TextInput(spec=Spec.of(sum(column.width for column in schema)), schema=tuple(schema))

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.schema)

    @property
    def has_schema(self) -> bool:
        """True, since trained weights depend on how its vocabulary numbers the tokens."""
        return True

    def validate(self) -> None:
        if sum(column.width for column in self.schema) != self.spec.size or self.scaling:
            raise ValueError("its texts do not fit its shapes")

    def summary(self) -> dict[str, Any]:
        """Its entries in `inspect --json` and in an export's metadata. Tokens are never scaled."""
        means = [0.0] * self.spec.size
        stds = [1.0] * self.spec.size
        return {"kinds": [column.summary() for column in self.schema], "input_scaling": [means, stds]}

    def describe_columns(self, count: int) -> dict[str, str]:
        return {column.name: column.describe(count) for column in self.schema}

    def form_fields(self) -> list[dict[str, Any]]:
        return [column.form_field() for column in self.schema]

    def column_indices(self) -> dict[str, Array]:
        return {column.name: np.arange(self.spec.size)[span] for column, span in column_slices(self.schema)}

    def read_table(self, table: DataTable, diagnostics: Diagnostics) -> Rows:
        return _TextRows(self, table, diagnostics)

    def trim(self, values: Array) -> Array:
        """Drop the pairs that are padding in every sample, which is safe since a bag's order does not matter.

        It is called only if `[bag]` layers take this input. A shortened length is a power of two, so that few batch
        shapes occur: each needs its own recorded forward pass.
        """
        pairs = values.reshape(len(values), -1, 2)
        is_used = pairs[..., 0].any(axis=0)
        next_power_of_two = 1 << int(is_used.sum() - 1).bit_length()
        length = max(MIN_BAG_LENGTH, next_power_of_two)
        used_first = np.argsort(~is_used, kind="stable")
        return pairs[:, used_first[:length]].reshape(len(values), -1)

    def check_mixup(self) -> None:
        raise ConfigError("texts cannot be blended: remove mixup")

    def warm_start(self, previous: InputFeature) -> InputFeature:
        """The warm-start model's input, whose vocabulary its weights need, if it has these columns; else this one."""
        return previous if previous.columns == self.columns and isinstance(previous, TextInput) else self

    def configure(self, layer: Layer) -> Layer:
        """Give a `[bag]` or an `[embedding]` the vocabulary's size, and have an `[embedding]` mask the padding.

        Raises if it is the wrong one of the two for these texts.
        """
        if not isinstance(layer, Bag | Embedding):
            return layer
        if isinstance(layer, Embedding) != self.schema[0].ordered:
            raise ConfigError(
                "[embedding] takes words in order, which text_length=N in [config] asks for; "
                "[bag] takes a text without it"
            )
        layer = dataclasses.replace(layer, tokens=self.schema[-1].token_stop)
        return dataclasses.replace(layer, masking=True) if isinstance(layer, Embedding) else layer

    def adapter(self, layer: Layer) -> Layer | None:
        """Called for a layer that is not made for text. Raises, since no layer can be inserted to adapt it."""
        raise ConfigError(
            f"[{layer.section}] cannot take a text; put [bag] before it, or [embedding] with text_length="
        )


class _TextRows(Rows):
    """A table's texts, which are tokenized on access."""

    def __init__(self, source: TextInput, table: DataTable, diagnostics: Diagnostics) -> None:
        super().__init__(len(table), source.spec.size)
        self._schema = source.schema
        self._table = table
        self._diagnostics = diagnostics
        missing = [column.is_missing(table) for column in source.schema]
        for column, is_missing in zip(source.schema, missing, strict=True):
            column.warn_of_missing(is_missing, diagnostics)
        self.is_empty: Array = np.all(missing, axis=0)

    def __getitem__(self, samples: slice) -> Array:
        return np.hstack([column.transform(self._table, self._diagnostics, samples) for column in self._schema])
