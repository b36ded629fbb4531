"""Decision thresholds: the probability from which a class or a label is predicted, and the rules that fit it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.errors import format_list
from netapix.features.metrics import format_share, wilson_bounds
from netapix.features.scores import DEFAULT_CUTOFF, format_cutoff, precision_recall_curve

MIN_SUPPORT = 20  # with fewer held-out positives, one of them moves the recall by over five points
MAX_REPORTED = 10  # labels whose cutoffs are printed
UNSETTLED_WARNING = (
    "this is not the best.npw of a finished run, so its threshold has not been settled, and it says what is likeliest"
)
_GOALS = ("recall", "precision")


class Rule(NamedTuple):
    """A parsed `threshold=`: ("probability", 0.3), ("f1", NaN), ("recall", 0.8) or ("precision", 0.9)."""

    metric: str
    value: float

    @staticmethod
    def parse(text: str) -> "Rule":
        """Raises ValueError unless `text` is one of the four forms. A number may be a percentage."""
        metric, colon, number = (part.strip() for part in text.lower().rpartition(":"))
        if number == "f1" and not colon:
            return Rule("f1", math.nan)
        value = float(number[:-1]) / 100 if number.endswith("%") else float(number)
        is_valid = (metric in _GOALS and 0 < value <= 1) if colon else 0 <= value <= 1
        if not is_valid:
            raise ValueError(text)
        return Rule(metric or "probability", value)

    def __str__(self) -> str:
        if self.metric == "f1":
            return self.metric
        return f"{self.metric}:{self.value:.12g}" if self.metric in _GOALS else f"{self.value:.12g}"


class RuleText:
    """The key type of `threshold=`. It gives a rule in its normal spelling, or None for `none`."""

    def __call__(self, value: Any) -> str | None:
        if str(value).lower() == "none":
            return None
        try:
            return str(Rule.parse(str(value)))
        except ValueError:
            raise ValueError(f"it must be {self}") from None

    def __str__(self) -> str:
        return "a probability from 0 to 1, `f1`, a goal such as `recall:0.8` or `precision:0.9`, or `none`"


@dataclass(frozen=True)
class Threshold:
    """A rule with its `cutoffs`: one for two classes, or one for each label. There are none until it is fitted."""

    rule: str
    cutoffs: tuple[float, ...] = ()

    @staticmethod
    def from_rule(text: str, count: int) -> "Threshold":
        """A threshold of `count` cutoffs, which a plain probability gives at once."""
        metric, value = Rule.parse(text)
        return Threshold(text, (value,) * count if metric == "probability" else ())

    def validate(self) -> None:
        try:
            Rule.parse(self.rule)
        except ValueError:
            raise ValueError("its 'threshold' is malformed") from None
        if not all(0 <= cutoff <= 1 for cutoff in self.cutoffs):
            raise ValueError("its 'threshold' is malformed")

    def fit(self, probabilities: Array, is_positive: Array, weights: Array | None, names: Sequence[str]) -> "Threshold":
        """Fit a cutoff for each of the `names`, and warn of doubtful ones. The held-out arrays are [sample, name]."""
        rule = Rule.parse(self.rule)
        fits = [_fit_cutoff(rule, *columns, weights) for columns in zip(probabilities.T, is_positive.T, strict=True)]
        supports = is_positive.sum(axis=0)

        def warn(is_affected: Sequence[bool] | Array, problem: str) -> None:
            affected = [f"'{name}'" for name, flag in zip(names, is_affected, strict=True) if flag]
            if affected:
                notices.warn(f"threshold={rule}: {problem.format(format_list(affected))}")

        warn(supports == 0, f"no held-out sample has {{}}, so its threshold stays at {DEFAULT_CUTOFF:.0%}")
        is_scarce = (supports > 0) & (supports < MIN_SUPPORT)
        warn(is_scarce, f"under {MIN_SUPPORT} held-out samples have {{}}, so new data may give quite other figures")
        warn(
            [fit.misses_goal for fit in fits],
            "the held-out samples do not show that precision for {}; it gets as near as it can",
        )
        for index in np.flatnonzero(supports)[:MAX_REPORTED]:
            notices.note(f"threshold={rule}: {fits[index].describe(names[index], supports[index])}")
        return Threshold(self.rule, tuple(fit.cutoff for fit in fits))


class _Fit(NamedTuple):
    cutoff: float
    precision: float = math.nan
    recall: float = math.nan
    misses_goal: bool = False

    def describe(self, name: str, support: int) -> str:
        return (
            f"the model says '{name}' from a probability of {format_cutoff(self.cutoff)} on. "
            f"It then finds {format_share(self.recall)} of the {support:,} that were held out, "
            f"and is right {format_share(self.precision)} of the times that it says so."
        )


def _fit_cutoff(rule: Rule, probabilities: Array, is_positive: Array, weights: Array | None) -> _Fit:
    if not is_positive.any():
        return _Fit(DEFAULT_CUTOFF)
    precision, recall, thresholds, predicted = precision_recall_curve(probabilities, is_positive, weights)
    misses_goal = False
    goal = rule.value - 1e-9  # 4 of 5 must count as 0.8, however the sums round
    if rule.metric == "recall":
        index = int(np.argmax(recall >= goal))
        false_positives = predicted - np.cumsum(is_positive[np.argsort(-probabilities)])[predicted - 1]
        index = int(np.flatnonzero(false_positives == false_positives[index])[-1])  # more are found at no cost
    elif rule.metric == "precision":
        # Of many cutoffs, some reach the goal by luck, so each must do so with a standard error to spare.
        assured_precision, _ = wilson_bounds(precision, predicted, z=1)
        is_precise = assured_precision >= goal
        misses_goal = not is_precise.any()
        index = int(np.argmax(assured_precision if misses_goal else is_precise * recall))
    else:
        index = int(np.argmax(precision * recall / np.maximum(precision + recall, 1e-300)))

    # Halfway to the next lower probability, which leaves a margin on both sides.
    next_lower = thresholds[index + 1] if index + 1 < len(thresholds) else 0
    cutoff = float(np.clip((thresholds[index] + next_lower) / 2, 0, 1))
    return _Fit(cutoff, precision[index], recall[index], misses_goal)
