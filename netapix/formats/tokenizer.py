"""A pretrained encoder's tokenizer, by the `tokenizers` library. Its *definition* is the text of a `tokenizer.json`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import normalizers
from tokenizers.implementations.bert_wordpiece import BertWordPieceTokenizer

MAX_CHARACTERS_PER_TOKEN = 100  # a text is cut to so many before it is tokenized, so that a huge one costs no more
_UNKNOWN_TOKENS = ("[UNK]", "<unk>")


class Tokenized(NamedTuple):
    ids: NDArray[np.float32]  # [text, position], with zeros after each text's end
    is_truncated: NDArray[np.bool_]
    unknown_share: NDArray[np.float64]  # of each text's own tokens


class Tokenizer:
    """Turns texts into rows of at most `max_tokens` ids, each after a `prefix` and between the special tokens."""

    def __init__(self, definition: str, max_tokens: int, prefix: str) -> None:
        """Raises ValueError if the definition is malformed, or leaves no room for a text."""
        self._tokenizer = _parse(definition)
        self._max_tokens = max_tokens
        self._prefix = prefix
        frame = self._tokenizer.encode(prefix.rstrip()).ids
        self._frame_length = len(frame)
        if not frame or frame[-1] == 0:  # zeros at the end are padding
            raise ValueError("its tokenizer does not end a text with a special token")
        if max_tokens <= len(frame):
            raise ValueError(f"{max_tokens} tokens leave no room for a text")
        self._tokenizer.enable_truncation(max_tokens)
        unknown_ids = map(self._tokenizer.token_to_id, _UNKNOWN_TOKENS)
        self._unknown_id = next((index for index in unknown_ids if index is not None), -1)

    @property
    def vocabulary(self) -> dict[str, int]:
        """Each token's id."""
        return self._tokenizer.get_vocab()

    def encode(self, texts: Sequence[str]) -> Tokenized:
        max_characters = MAX_CHARACTERS_PER_TOKEN * self._max_tokens
        encodings = self._tokenizer.encode_batch_fast([self._prefix + text[:max_characters] for text in texts])
        ids = np.zeros((len(texts), self._max_tokens), np.float32)
        lengths = np.zeros(len(texts), int)
        is_truncated = np.zeros(len(texts), bool)
        for row, (text, encoding) in enumerate(zip(texts, encodings, strict=True)):
            lengths[row] = len(encoding)
            ids[row, : len(encoding)] = encoding.ids
            is_truncated[row] = bool(encoding.overflowing) or len(text) > max_characters
        is_unknown = (ids == self._unknown_id) & (np.arange(self._max_tokens) < lengths[:, None])
        return Tokenized(ids, is_truncated, is_unknown.sum(axis=1) / np.maximum(1, lengths - self._frame_length))


def _parse(definition: str) -> Any:
    try:
        tokenizer = tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # the library raises no narrower kind
        raise ValueError(f"its tokenizer is damaged: {error}") from None
    # A published file may keep the settings of its last use, such as a cut at 128 tokens.
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def from_word_pieces(vocabulary: Path) -> str:
    """The definition of BERT's tokenizer with this `vocab.txt`."""
    try:
        return BertWordPieceTokenizer(str(vocabulary)).to_str()
    except Exception as error:  # as above
        raise ValueError(f"its {vocabulary.name} is damaged: {error}") from None


def configure(definition: str, settings: dict[str, Any], lowercase: bool) -> str:
    """The definition with the `settings` of `tokenizer_config.json`, which overrule it in transformers too.

    With `lowercase`, texts are first brought to lower case.
    """
    tokenizer = _parse(definition)
    normalizer = tokenizer.normalizer
    if isinstance(normalizer, normalizers.BertNormalizer):
        normalizer.lowercase = settings.get("do_lower_case", normalizer.lowercase)
        normalizer.strip_accents = settings.get("strip_accents", normalizer.strip_accents)
        normalizer.handle_chinese_chars = settings.get("tokenize_chinese_chars", normalizer.handle_chinese_chars)
    if lowercase:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [normalizer])])
    return tokenizer.to_str()
