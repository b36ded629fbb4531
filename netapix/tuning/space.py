"""The search space of `tune`: which keys it varies, and between which values."""

import math
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from netapix.config.overrides import sections_by_address
from netapix.config.parsing import Config
from netapix.config.settings import SERIES_KEYS
from netapix.errors import ConfigError

# With other data, other held-out samples or another loss, two trials' losses could not be compared.
FIXED_KEYS = {
    "target", "ignore", "task", "images", "numbers", "categories", "booleans", "dates", "day_first", "separator",
    "decimal", "header", "sheet", "mask_ignore", "mask_soft", "seed", "validation", "holdout", "folds", "split_group",
    "split_time", "loss.activation", "texts", *SERIES_KEYS, "time",
}  # fmt: skip
MAX_TUNED_DROPOUTS = 3
MIN_LOG_RATIO = 8  # high / low, from which a range is log-uniform


class Range(NamedTuple):
    """A uniform distribution, which is log-uniform if it spans a wide ratio. Searches store it as a list."""

    low: float
    high: float
    is_integer: bool = False

    @property
    def is_logarithmic(self) -> bool:
        return self.low > 0 and self.high >= MIN_LOG_RATIO * self.low

    def format(self, value: float) -> str:
        """A value as a config would write it."""
        return str(round(value)) if self.is_integer else f"{value:.3g}"


Space: TypeAlias = dict[str, Range | list[str]]  # each key's range, or its choices

# By optimizer, which is the config key `learning`. "gradient" is the update rule of the original C program.
LEARNING_RATES = {"gradient": Range(1e-5, 0.1), "sgd": Range(1e-4, 1.0)}
ADAPTIVE_LEARNING_RATES = Range(3e-5, 0.05)  # for the other optimizers


def parse_space(tries: Mapping[str, str]) -> Space:
    """Parse the values of `--try`, each of which is `a,b,c` or `low..high`."""
    space: Space = {}
    for key, text in tries.items():
        if key in FIXED_KEYS:
            raise ConfigError(f"cannot try {key}: trials must be judged on the same samples by the same loss")
        is_range = ".." in text and not {"/", "\\"} & set(text)  # a path may have two dots too
        if is_range:
            space[key] = _parse_range(key, text)
        else:
            space[key] = list(dict.fromkeys(choice.strip() for choice in text.split(",")))
    return space


def _parse_range(key: str, text: str) -> Range:
    low_text, _, high_text = text.partition("..")
    try:
        low = float(low_text)
        high = float(high_text)
    except ValueError:
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise ConfigError(f"cannot try {key}={text}: a range is two numbers, the lower first, as in 0.001..0.1")
    return Range(low, high, is_integer=low_text.strip().isdigit() and high_text.strip().isdigit())


def default_space(config: Config) -> Space:
    """The space to search without `--try`: learning rate, weight decay, batch size and the last dropout rates.

    The learning rate, `eta`, gets its whole plausible range, since the config's value may be far off. For L-BFGS, only
    the L2 penalty is searched.
    """
    settings = config.settings
    if settings.learning == "lbfgs":
        return {"l2": Range(1e-6, 0.1)}
    space: Space = {"eta": LEARNING_RATES.get(settings.learning, ADAPTIVE_LEARNING_RATES)}
    if settings.learning == "adamw":
        space["decay"] = Range(1e-3, 2)
    else:
        space["l2"] = Range(1e-7, 1e-2)
    batch_sizes = {max(2, settings.batch // 2), settings.batch, 2 * settings.batch}
    space["batch"] = [str(size) for size in sorted(batch_sizes)]

    for address in _dropout_addresses(config)[:MAX_TUNED_DROPOUTS]:
        space[f"{address}.rate"] = Range(0, 0.7)
    return space


def _dropout_addresses(config: Config) -> list[str]:
    """The name by which `--set` addresses each dropout layer, such as `dropout2`, from the last layer to the first."""
    by_section: dict[int, str] = {}
    for address, index in reversed(sections_by_address(config.sections).items()):
        if config.sections[index].name == "dropout":
            by_section[index] = address  # a layer has several addresses, and the first overwrites the others
    return list(by_section.values())
