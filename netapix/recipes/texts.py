"""How `init` has a table's texts read: by a frozen pretrained encoder, as a bag of n-grams, or both side by side.

The limits here were measured on public sets of intents, questions, news and reviews; `docs/texts.md` has the figures.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.config.settings import Settings
from netapix.errors import UnavailableError
from netapix.features.tokens import TokenInput, join_columns
from netapix.formats import ngrams
from netapix.formats.tables.table import DataTable
from netapix.nn.padding import unpadded_lengths
from netapix.pretrained import sources
from netapix.recipes.languages import are_english
from netapix.recipes.recipe import InitOptions


class _DefaultEncoder(NamedTuple):
    name: str
    max_tokens: int  # of a text
    token_budget: int  # of all texts together, which two cores read in a minute or two


ENGLISH = _DefaultEncoder("sentence-transformers/all-MiniLM-L6-v2", 256, 1_200_000)
MULTILINGUAL = _DefaultEncoder("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", 128, 600_000)

SAMPLE_ROWS = 500
TOKENS_PER_WORD = 1.4  # an estimate, so that nothing is fetched for texts that need no encoder
MIN_LONG_SHARE = 0.25  # texts are *long* if this share of them is more than an encoder reads
MAX_LONG_ROWS = 500  # with more long texts, an encoder adds little to the bag
MIN_ROWS_FOR_BAG = 100  # with fewer short texts, the bag adds nothing to an encoder
MIN_WORDS_BESIDE_OTHERS = 6  # on average; shorter texts beside other inputs are mostly names and codes

# Character n-grams are used for texts that are short, and few enough.
MAX_WORDS_FOR_CHAR_NGRAMS = 50
MAX_TOTAL_WORDS_FOR_CHAR_NGRAMS = 2_000_000
WORD_COUNT_SAMPLE_ROWS = 2000


class TextPlan(NamedTuple):
    """What reads the texts."""

    token_input: TokenInput | None = None  # of the encoder, if there is one
    has_bag: bool = True
    are_long: bool = False  # the encoder misses much of them, so the bag leads
    mean_tokens: int | None = None

    @property
    def encoders(self) -> list[str]:
        """The encoder's name, if there is one."""
        return [self.token_input.encoder] if self.token_input else []

    def config_keys(self, table: DataTable, names: Sequence[str]) -> dict[str, int | str]:
        """The keys that set up the bag and the encoder."""
        keys: dict[str, int | str] = {}
        if self.has_bag:
            keys |= {"word_grams": 2, "letter_grams": 5 if _char_ngrams_help(table, names) else 0}
        if self.token_input:
            keys["max_tokens"] = self.token_input.spec.size
            words = self.token_input.prefix.strip()
            if self.token_input.prefix == f"{words} ":  # the key can spell no other
                keys["text_prefix"] = words
        return keys


def _char_ngrams_help(table: DataTable, names: Sequence[str]) -> bool:
    """They help with short texts and misspellings, but only slow long ones."""
    samples = [table[name].text.head(WORD_COUNT_SAMPLE_ROWS) for name in names]
    words_per_row = sum(float(ngrams.word_counts(sample).mean()) for sample in samples)
    return words_per_row <= MAX_WORDS_FOR_CHAR_NGRAMS and len(table) * words_per_row < MAX_TOTAL_WORDS_FOR_CHAR_NGRAMS


def plan_texts(
    table: DataTable, names: Sequence[str], named_encoder: TokenInput | None, has_other_inputs: bool,
    settings: Settings, options: InitOptions,
) -> TextPlan:  # fmt: skip
    """Choose what reads the columns `names`, fetch any encoder, and say why. `named_encoder` is that of `--start`."""
    if not named_encoder and (options.from_scratch or options.no_text_encoder or settings.text_length):
        return TextPlan()
    rows = np.random.default_rng(0).permutation(len(table))[:SAMPLE_ROWS]
    columns = [table[name].text.gather(rows) for name in names]
    texts = join_columns(columns)

    word_counts = np.sum([ngrams.word_counts(column) for column in columns], axis=0)
    token_input = named_encoder or _default_encoder(texts, word_counts, len(table), has_other_inputs, settings)
    if token_input is None:
        return TextPlan()
    if named_encoder:
        sources.fetch(named_encoder.encoder)

    tokenized = token_input.tokenizer.encode(texts)
    truncated_share = tokenized.is_truncated.mean()
    are_long = bool(truncated_share >= MIN_LONG_SHARE)
    has_bag = len(table) >= MIN_ROWS_FOR_BAG or bool(truncated_share)
    beside = ", beside a bag of n-grams" if has_bag else ""
    notices.note(f"The texts are read by {token_input.encoder}{beside}; --scratch leaves the encoder out.")
    if truncated_share:
        notices.note(
            f"About {max(0.01, truncated_share):.0%} of them have more than the {token_input.spec.size} tokens that "
            "it reads. The bag reads them whole."
        )
    return TextPlan(token_input, has_bag, are_long, mean_tokens=round(unpadded_lengths(tokenized.ids).mean()))


def _default_encoder(
    texts: list[str], word_counts: Array, row_count: int, has_other_inputs: bool, settings: Settings
) -> TokenInput | None:
    """The encoder for this sample of the texts, which this downloads. None, with the reason, for the bag alone."""
    present_counts = word_counts[word_counts > 0]
    if not len(present_counts) or (has_other_inputs and present_counts.mean() < MIN_WORDS_BESIDE_OTHERS):
        return None
    default = ENGLISH if are_english(list(filter(None, texts))) else MULTILINGUAL
    token_counts = TOKENS_PER_WORD * word_counts + 2
    reason = None
    if (token_counts > default.max_tokens).mean() >= MIN_LONG_SHARE and row_count > MAX_LONG_ROWS:
        reason = "on this many long texts an encoder adds little"
    elif row_count * np.minimum(token_counts, default.max_tokens).mean() > default.token_budget:
        reason = "an encoder would take minutes to read them all"
    if reason:
        notices.note(f"The texts become a bag of n-grams, since {reason}; --start {default.name} adds one.")
        return None

    if default is MULTILINGUAL:
        notices.note("The texts are not all English, so the encoder is a multilingual one.")
    try:
        sources.fetch(default.name)
        return sources.open_text_input(default.name, settings)
    except UnavailableError as error:
        notices.warn(f"{error}. The texts become a bag of n-grams, which on few of them is far less accurate.")
        return None
