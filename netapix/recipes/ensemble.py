"""The network for a table: binned numbers, a quickly learnt gain for each input, and an average over folds."""

import math
from collections.abc import Sequence

from netapix.config.settings import Settings
from netapix.features.columns.base import Column
from netapix.features.table import number_count, texts_of
from netapix.formats.description import Description
from netapix.recipes.recipe import batch_for, head, section

FEWEST_HELD_OUT = 20  # rows of a table; a smaller one is not validated
MOST_FOLDED = 200_000  # rows; with more, one network does nearly as well in a fifth of the time
MOST_FOLDED_TEXTS = 20_000
FEWEST_UPDATES = 750
MOST_BINS = 4000  # of all the numbers together


def ensemble(rows: int, columns: Sequence[Column], known: Description, settings: Settings) -> list[str]:
    """The config's lines, from the training keys on."""
    large, numbers = rows > 10_000, number_count(columns)
    batch = batch_for(rows, 128 if rows <= 30_000 else 256 if rows <= MOST_FOLDED else 512)
    epochs = max(min(20, math.ceil(4_000_000 / rows)), math.ceil(FEWEST_UPDATES * batch / max(rows, batch)))
    updates = epochs * math.ceil(rows / batch)
    epochs = min(epochs, 150)
    lines = [f"epochs={epochs}  # passes over the data", f"batch={batch}", *_validation(rows, settings)]
    if rows >= FEWEST_HELD_OUT:
        lines += [f"patience={max(8, epochs // 4)}  # a noisy table is learnt in the first few epochs"]
    if known.classes and rows >= FEWEST_HELD_OUT:
        lines += ["calibrate=1  # makes the probabilities as sure as the held-out rows bear out"]
    lines += ["learning=adamw", "eta=0.01  # the peak learning rate", "schedule=cosine", "warmup=0.05"]
    lines += [f"decay={min(0.6, 500 / updates):.1g}", "decay_biases=0", "average=0.98"]
    # Bins let a network bend where a tree would split, but each needs rows to learn from.
    bins = min(32, rows // 16, MOST_BINS // max(1, numbers))
    lines += section("table  # scales and bins the numbers, flags gaps, and spreads out categories", f"bins={bins}")
    lines += section("scale  # learns which inputs matter", "eta_factor=25")
    for width in (192, 128, 64) if large else (128, 64, 64):
        lines += section("connected", f"output={width}", "activation=relu")
    if texts_of(columns):
        lines += ["name=columns", *bag(known, "from=input", "eta_factor=0.5"), *section("concat", "from=columns")]
    return lines + head(known, sized=False)


def bag(known: Description, *keys: str) -> list[str]:
    """No wider than the answer needs, since the model holds a vector for every n-gram."""
    return section(
        "bag  # sums a trained vector for each n-gram of the texts",
        f"channels={min(32, max(4, known.target_size))}",
        *keys,
    )


def for_texts(rows: int, known: Description, settings: Settings) -> list[str]:
    """With nothing but texts: a linear model of their n-grams, which on small data beats deeper ones."""
    batch = batch_for(rows, 32 if rows <= 30_000 else 128)
    epochs = min(40, max(3, math.ceil(FEWEST_UPDATES * batch / rows)))
    lines = [f"epochs={epochs}  # passes over the data", f"batch={batch}"]
    lines += (
        ["validation=0  # too few rows to hold any out"]
        if rows < FEWEST_HELD_OUT
        else ["validation=5%"]
        if settings.split_time or rows > MOST_FOLDED_TEXTS
        else ["folds=5  # five networks, each validated on other rows; the model is their average"]
    )
    if known.classes and rows >= FEWEST_HELD_OUT:
        lines += ["calibrate=1  # makes the probabilities as sure as the held-out rows bear out"]
    lines += ["learning=adamw", "eta=0.01  # the peak learning rate", "schedule=cosine", "decay=0"]
    return lines + bag(known) + head(known, sized=False)


def _validation(rows: int, settings: Settings) -> list[str]:
    if rows < FEWEST_HELD_OUT:
        return ["validation=0  # too few rows to hold any out"]
    if settings.split_time or rows > MOST_FOLDED:
        return ["validation=10%"]
    folds = 8 if rows <= 5000 and not settings.split_group else 5
    return [f"folds={folds}  # so many networks, each validated on other rows; the model is their average"]
