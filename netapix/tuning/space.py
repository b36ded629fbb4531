"""What `tune` may change, and between which values."""

import math
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from netapix.config.parsing import Config, addresses
from netapix.errors import ConfigError

# With other data, other held-out samples or another loss, two trials' errors could not be compared.
FIXED = {
    "target", "ignore", "task", "images", "numbers", "categories", "booleans", "dates", "day_first", "separator",
    "decimal", "header", "sheet", "mask_ignore", "mask_soft", "seed", "validation", "holdout", "folds", "split_group",
    "split_time", "loss.activation", "texts", "time", "series", "horizon", "window",
}  # fmt: skip
RATES = {"gradient": (1e-5, 0.1), "sgd": (1e-4, 1.0)}  # and for the adaptive rules:
ADAPTIVE_RATES = 3e-5, 0.05


class Range(NamedTuple):
    low: float
    high: float
    whole: bool = False

    @property
    def logarithmic(self) -> bool:
        return self.low > 0 and self.high >= 8 * self.low


Space: TypeAlias = dict[str, Range | list[str]]


def given_space(tries: Mapping[str, str]) -> Space:
    """From `a,b,c` and `low..high`."""
    space: Space = {}
    for key, text in tries.items():
        if key in FIXED:
            raise ConfigError(f"cannot try {key}: trials must be judged on the same samples by the same loss")
        low, dots, high = text.partition("..")
        if not dots or "/" in text:
            space[key] = list(dict.fromkeys(choice.strip() for choice in text.split(",")))
            continue
        try:
            ends = float(low), float(high)
        except ValueError:
            ends = math.nan, math.nan
        if not -math.inf < ends[0] < ends[1] < math.inf:
            raise ConfigError(f"cannot try {key}={text}: a range is two numbers, the lower first, as in 0.001..0.1")
        space[key] = Range(*ends, low.strip().isdigit() and high.strip().isdigit())
    return space


def usual_space(config: Config) -> Space:
    """The rate, over its whole plausible range since the config's may be far off; and what holds overfitting back."""
    settings = config.settings
    if settings.learning == "lbfgs":
        return {"l2": Range(1e-6, 0.1)}
    space: Space = {"eta": Range(*RATES.get(settings.learning, ADAPTIVE_RATES))}
    space |= {"decay": Range(1e-3, 2)} if settings.learning == "adamw" else {"l2": Range(1e-7, 1e-2)}
    space["batch"] = [str(size) for size in sorted({max(2, settings.batch // 2), settings.batch, 2 * settings.batch})]
    dropouts = {
        place: name
        for name, place in reversed(addresses(config.sections).items())
        if config.sections[place].name == "dropout"
    }
    return space | {f"{name}.rate": Range(0, 0.7) for name in list(dropouts.values())[:3]}
