"""Tells whether some texts are in English, so that `init` can choose an encoder for them."""

import functools
from collections.abc import Sequence
from typing import Any

MAX_CHARACTERS = 400  # of a text, by which its language is told
MIN_PROBABILITY = 0.6  # below which a text's language counts as unknown, as that of a name or a code does
RELATED_LANGUAGES = 3  # the likeliest ones count together, since such as Croatian and Bosnian share their texts
# Texts are not English if at least these shares of them are in another language.
MIN_SHARE_OF_KNOWN = 0.1
MIN_SHARE_OF_ALL = 0.04
_ENGLISH = ("en", "pcm")  # terse English is often taken for Nigerian Pidgin
_NO_LANGUAGE = "zxx"


@functools.cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def are_english(texts: Sequence[str]) -> bool:
    """False if a fair share of the texts is in other languages."""
    english_count = other_count = 0
    for text in texts:
        ranking = _identifier().rank(text[:MAX_CHARACTERS].lower())[:RELATED_LANGUAGES]
        english = sum(probability for language, probability in ranking if language in _ENGLISH)
        other = sum(probability for language, probability in ranking if language not in (*_ENGLISH, _NO_LANGUAGE))
        english_count += english > MIN_PROBABILITY
        other_count += other > MIN_PROBABILITY
    min_count = max(1, MIN_SHARE_OF_KNOWN * (english_count + other_count), MIN_SHARE_OF_ALL * len(texts))
    return other_count < min_count
