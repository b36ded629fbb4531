"""Cuts texts of any script into words and n-grams. Polars does the work, some thousands of texts at a time."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_LETTERS = rf"[\w--[{_UNSPACED}]]+"
# In a script without spaces, each character counts as a word. So does each sign or emoji.
WORD = rf"[{_UNSPACED}]|{_LETTERS}(?:'{_LETTERS})*|[^\w\s]"
LETTER_MARK, SHORTEST = "\t", 2  # before an n-gram of letters, which has at least so many
CHUNK = 2_000_000  # characters


class Found(NamedTuple):
    """Some texts' n-grams that a vocabulary has: an entry for each, in the order of the texts."""

    rows: NDArray[Any]
    places: NDArray[Any]  # in the vocabulary
    counts: NDArray[Any]


def word_counts(texts: pl.Series) -> NDArray[Any]:
    return texts.str.count_matches(rf"[{_UNSPACED}]|{_LETTERS}").to_numpy()


def _chunks(texts: pl.Series) -> Iterator[pl.DataFrame]:
    """Each word, beside the number of its text."""
    step = max(1, CHUNK * len(texts) // max(1, int(texts.str.len_bytes().sum())))
    for start in range(0, len(texts), step):
        plain = texts.slice(start, step).str.normalize("NFKC").str.to_lowercase().str.replace_all("’", "'")
        frame = plain.str.extract_all(WORD).to_frame("gram").with_row_index("row", start)
        yield frame.filter(pl.col("gram").list.len() > 0).explode("gram")


def _grams(words: pl.DataFrame, most_words: int, most_letters: int) -> pl.DataFrame:
    row = pl.col("row")
    gram = pl.col("gram")
    parts = [words]
    for count in range(2, most_words + 1):
        joined = pl.concat_str([gram.shift(-place) for place in range(count)], separator=" ")
        parts.append(words.with_columns(joined.alias("gram")).filter(row == row.shift(1 - count)))
    if most_letters:
        # A word's letters lie between spaces, so that its start and its end show.
        different = words.select(gram.unique()).with_columns(spaced=" " + gram.str.head(40) + " ")
        starts = different.with_columns(start=pl.int_ranges(pl.col("spaced").str.len_chars())).explode("start")
        pieces = pl.concat(
            starts.select(gram, piece=pl.col("spaced").str.slice("start", count)).filter(
                pl.col("piece").str.len_chars() == count
            )
            for count in range(SHORTEST, most_letters + 1)
        )
        parts.append(words.join(pieces, on="gram").select(row, gram=LETTER_MARK + pl.col("piece")))
    return pl.concat(parts)


def vocabulary(
    texts: pl.Series, most_words: int, most_letters: int, size: int, rarest: int
) -> tuple[list[str], list[int]]:
    """The n-grams that the most texts have, and how many have each."""
    total = pl.DataFrame(schema={"gram": pl.String, "len": pl.UInt32})
    for words in _chunks(texts):
        own = _grams(words, most_words, most_letters).unique().group_by("gram").len()
        total = pl.concat([total, own]).group_by("gram").sum()
        if len(total) > 40 * size:  # memory stays bounded, and what is dropped could hardly have caught up
            total = total.sort(["len", "gram"], descending=[True, False]).head(20 * size)
    kept = total.filter(pl.col("len") >= rarest).sort(["len", "gram"], descending=[True, False]).head(size)
    return kept["gram"].to_list(), kept["len"].to_list()


def index_of(known: Sequence[str]) -> pl.DataFrame:
    return pl.DataFrame({"gram": known}, {"gram": pl.String}).with_row_index("place")


def bags(texts: pl.Series, index: pl.DataFrame, most_words: int, most_letters: int) -> Iterator[Found]:
    for words in _chunks(texts):
        counts = _grams(words, most_words, most_letters).join(index, on="gram").group_by("row", "place").len()
        yield Found(*(column.to_numpy().astype(np.int64) for column in counts.sort("row", "place")))


def sequences(texts: pl.Series, index: pl.DataFrame) -> Iterator[Found]:
    """Every word in its order. One that the vocabulary lacks has the place -1."""
    for words in _chunks(texts):
        places = words["gram"].replace_strict(index["gram"], index["place"], default=-1, return_dtype=pl.Int64)
        yield Found(words["row"].to_numpy().astype(np.int64), places.to_numpy(), np.ones(len(words)))
