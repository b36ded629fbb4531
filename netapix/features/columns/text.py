"""Free text: as a bag of n-grams with their TF-IDF weights, or as its words in order."""

import dataclasses
import functools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from netapix.backends.types import Array
from netapix.features.columns.base import Column, Options

if TYPE_CHECKING:
    from netapix.formats.table import Table

RAREST = 2  # texts that an n-gram must occur in
MOST_GRAMS, MOST_VALUES = 2048, 2**26  # of a text, and of all the texts together; its heaviest n-grams are kept
MOST_SAMPLED = 2000  # texts, to tell how long the long ones are


@dataclass(frozen=True)
class FreeText(Column):
    """A bag is `length` pairs of a token and its weight. Words in order are tokens, with 1 for an unknown word.

    Token 0 is padding. The vocabulary's tokens count from `first`, so that several columns can share one table.
    """

    kind: ClassVar[str] = "text"
    key: ClassVar[str] = "texts"

    grams: tuple[str, ...] = field(default=(), repr=False)
    counts: tuple[int, ...] = field(default=(), repr=False)  # how many of the `texts` had each
    texts: int = 1
    word_grams: int = 1
    letter_grams: int = 0
    length: int = 1
    ordered: bool = False
    first: int = 2

    def __post_init__(self) -> None:
        numbers = (*self.counts, self.texts, self.word_grams, self.length, self.first)
        if not (
            all(type(number) is int and number > 0 for number in numbers)
            and all(isinstance(gram, str) for gram in self.grams)
            and len(set(self.grams)) == len(self.grams) == len(self.counts)
            and self.word_grams <= 5
            and self.letter_grams in (0, *range(2, 9))
        ):
            raise ValueError("its vocabulary is malformed")
        object.__setattr__(self, "grams", tuple(self.grams))
        object.__setattr__(self, "counts", tuple(self.counts))

    @classmethod
    def of(cls, table: "Table", name: str, options: Options) -> Column:
        from netapix.formats import ngrams

        texts, ordered = table.text(name), options.text_length > 0
        sizes = (1, 0) if ordered else (options.word_grams, options.letter_grams and max(2, options.letter_grams))
        known, counts = ngrams.vocabulary(texts, *sizes, options.vocabulary, RAREST if len(texts) > 20 else 1)
        column = cls(name, tuple(known), tuple(counts), len(texts), *sizes, options.text_length or 1, ordered)
        if ordered:
            return column
        some = texts.gather_every(max(1, len(texts) // MOST_SAMPLED))
        lengths = np.bincount(
            np.concatenate([found.rows for found in ngrams.bags(some, column.index, *sizes)]), minlength=1
        )
        return dataclasses.replace(
            column,
            length=int(
                np.clip(1.1 * np.quantile(lengths, 0.98), 8, min(MOST_GRAMS, max(64, MOST_VALUES // 2 // len(texts))))
            ),
        )

    @property
    def width(self) -> int:
        return self.length if self.ordered else 2 * self.length

    @property
    def stop(self) -> int:
        """One past its last token."""
        return self.first + len(self.grams)

    @functools.cached_property
    def index(self) -> Any:
        from netapix.formats import ngrams

        return ngrams.index_of(self.grams)

    @functools.cached_property
    def _rarity(self) -> Array:
        return 1 + np.log((1 + self.texts) / (1 + np.array(self.counts)))

    def read(self, table: "Table") -> Array:
        from netapix.formats import ngrams

        texts, values = table.text(self.name), np.zeros((len(table), self.length, 1 if self.ordered else 2), np.float32)
        found = (
            ngrams.sequences(texts, self.index)
            if self.ordered
            else ngrams.bags(texts, self.index, self.word_grams, self.letter_grams)
        )
        for rows, places, counts in found:
            cells = [np.where(places < 0, 1, places + self.first)]
            turns = np.arange(len(rows)) - np.searchsorted(rows, rows)
            if not self.ordered:
                weights = (1 + np.log(counts)) * self._rarity[places]
                cells.append(weights / np.sqrt(np.bincount(rows, weights**2))[rows])
                long = np.flatnonzero(np.bincount(rows)[rows] > self.length)
                order = long[np.lexsort((-weights[long], rows[long]))]
                turns[order] = turns[long]
            kept = turns < self.length
            values[rows[kept], turns[kept]] = np.stack(cells, axis=1)[kept]
        return values.reshape(len(table), -1)
