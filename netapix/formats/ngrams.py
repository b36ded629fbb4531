"""Tokenizes texts of any script into words and n-grams. Polars does the work, on thousands of texts at a time."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import polars as pl
from numpy.typing import NDArray

Texts: TypeAlias = pl.Series  # of strings

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_LETTERS = rf"[\w--[{_UNSPACED}]]+"
# In a script without spaces, each character counts as a word. So does each punctuation mark or emoji.
WORD = rf"[{_UNSPACED}]|{_LETTERS}(?:'{_LETTERS})*|[^\w\s]"
CHAR_NGRAM_PREFIX = "\t"  # tells a character n-gram from a word
MIN_CHARS = 2  # in a character n-gram
MAX_WORD_LENGTH = 40  # characters of a word that its character n-grams are taken from
CHUNK_BYTES = 2_000_000  # of text, tokenized at a time
# To bound memory, a vocabulary in the making is pruned from this many times its final size to the second factor. The
# counts are then approximate, but what is dropped could hardly have caught up.
PRUNE_AT_FACTOR = 40
PRUNE_TO_FACTOR = 20


class NgramCounts(NamedTuple):
    """A sparse matrix of [text, vocabulary entry] in coordinate form, in the order of the texts."""

    rows: NDArray[Any]
    indices: NDArray[Any]  # in the vocabulary
    counts: NDArray[Any]


def word_counts(texts: Texts) -> NDArray[Any]:
    """The number of words in each text, not counting punctuation."""
    return texts.str.count_matches(rf"[{_UNSPACED}]|{_LETTERS}").to_numpy()


def _tokenize_in_chunks(texts: Texts) -> Iterator[pl.DataFrame]:
    """Frames with a row for each word: the index of its text (`row`), and the word (`ngram`)."""
    total_size = max(1, int(texts.str.len_bytes().sum()))
    texts_per_chunk = max(1, CHUNK_BYTES * len(texts) // total_size)
    for start in range(0, len(texts), texts_per_chunk):
        chunk = texts.slice(start, texts_per_chunk)
        normalized = chunk.str.normalize("NFKC").str.to_lowercase().str.replace_all("’", "'")
        frame = normalized.str.extract_all(WORD).to_frame("ngram").with_row_index("row", start)
        yield frame.filter(pl.col("ngram").list.len() > 0).explode("ngram")


def _ngrams(words: pl.DataFrame, max_words: int, max_chars: int) -> pl.DataFrame:
    """Every word n-gram and character n-gram of some tokenized texts, in the same two columns."""
    row = pl.col("row")
    word = pl.col("ngram")
    frames = [words]
    for n in range(2, max_words + 1):
        joined = pl.concat_str([word.shift(-offset) for offset in range(n)], separator=" ")
        is_within_one_text = row == row.shift(1 - n)
        frames.append(words.with_columns(joined.alias("ngram")).filter(is_within_one_text))
    if max_chars:
        frames.append(_char_ngrams(words, max_chars))
    return pl.concat(frames)


def _char_ngrams(words: pl.DataFrame, max_chars: int) -> pl.DataFrame:
    """The character n-grams within each word. A word is padded with spaces, so that its start and its end show."""
    word = pl.col("ngram")
    padded = pl.col("padded")
    piece = pl.col("piece")
    unique_words = words.select(word.unique()).with_columns(padded=" " + word.str.head(MAX_WORD_LENGTH) + " ")
    starts = unique_words.with_columns(start=pl.int_ranges(padded.str.len_chars())).explode("start")
    pieces = pl.concat(
        starts.select(word, piece=padded.str.slice("start", n)).filter(piece.str.len_chars() == n)
        for n in range(MIN_CHARS, max_chars + 1)
    )
    return words.join(pieces, on="ngram").select(pl.col("row"), ngram=CHAR_NGRAM_PREFIX + piece)


def vocabulary(
    texts: Texts, max_words: int, max_chars: int, max_size: int, min_documents: int
) -> tuple[list[str], list[int]]:
    """The n-grams that occur in the most texts, and their document frequencies."""
    frequencies = pl.DataFrame(schema={"ngram": pl.String, "len": pl.UInt32})
    for words in _tokenize_in_chunks(texts):
        chunk_frequencies = _ngrams(words, max_words, max_chars).unique().group_by("ngram").len()
        frequencies = pl.concat([frequencies, chunk_frequencies]).group_by("ngram").sum()
        if len(frequencies) > PRUNE_AT_FACTOR * max_size:
            frequencies = _most_frequent(frequencies, PRUNE_TO_FACTOR * max_size)
    frequencies = _most_frequent(frequencies.filter(pl.col("len") >= min_documents), max_size)
    return frequencies["ngram"].to_list(), frequencies["len"].to_list()


def _most_frequent(frequencies: pl.DataFrame, count: int) -> pl.DataFrame:
    return frequencies.sort(["len", "ngram"], descending=[True, False]).head(count)


def build_lookup(ngrams: Sequence[str]) -> pl.DataFrame:
    """A vocabulary as a lookup table from each `ngram` to its `index`."""
    return pl.DataFrame({"ngram": ngrams}, {"ngram": pl.String}).with_row_index("index")


def bags(texts: Texts, lookup: pl.DataFrame, max_words: int, max_chars: int) -> Iterator[NgramCounts]:
    """How often each text has each n-gram of a vocabulary, a chunk of texts at a time."""
    for words in _tokenize_in_chunks(texts):
        counts = _ngrams(words, max_words, max_chars).join(lookup, on="ngram").group_by("row", "index").len()
        counts = counts.sort("row", "index")
        yield NgramCounts(
            rows=counts["row"].to_numpy().astype(np.int64),
            indices=counts["index"].to_numpy().astype(np.int64),
            counts=counts["len"].to_numpy().astype(np.int64),
        )


def sequences(texts: Texts, lookup: pl.DataFrame) -> Iterator[NgramCounts]:
    """Each text's words in order, a chunk of texts at a time. A word outside the vocabulary has the index -1."""
    for words in _tokenize_in_chunks(texts):
        indices = words["ngram"].replace_strict(lookup["ngram"], lookup["index"], default=-1, return_dtype=pl.Int64)
        yield NgramCounts(words["row"].to_numpy().astype(np.int64), indices.to_numpy(), np.ones(len(words)))
