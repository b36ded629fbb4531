"""Notices a column that gives the target away, and so will probably be unknown when an answer is wanted."""

import itertools
from collections.abc import Sequence

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.data.samples import Samples
from netapix.errors import listing
from netapix.task.columns.base import Column
from netapix.task.columns.category import Category

FEWEST, MOST = 50, 5000  # rows to judge by
EXPLAINED = 0.98  # of the target's variance or, for classes, of the mistakes that a constant answer makes
MOST_COMBINED = 100  # columns


def warn_of_leaks(samples: Samples, columns: Sequence[Column], target: str) -> None:
    if len(samples) < FEWEST or len(columns) < 2:
        return
    step = max(1, len(samples) // MOST)
    x, y, is_class = (
        np.nan_to_num(samples.inputs[::step]),
        samples.targets[::step, 0],
        samples.targets.dtype == np.int32,
    )
    starts = list(itertools.accumulate((column.width for column in columns), initial=0))
    leaks = [
        column.name
        for column, start in zip(columns, starts, strict=False)
        if _explained(x[:, start], y, isinstance(column, Category), is_class) > EXPLAINED
    ]
    if leaks:
        notices.warn(
            f"'{listing(leaks)}' gives '{target}' away; if it is not known beforehand, leave it out with --ignore"
        )
    elif not is_class and len(columns) <= min(MOST_COMBINED, len(y) // 10) and np.ptp(y):
        numbers = {
            column.name: x[:, start]
            for column, start in zip(columns, starts, strict=False)
            if not isinstance(column, Category)
        }
        design = np.stack([*(values - values.mean() for values in numbers.values()), np.ones(len(y))], axis=1)
        design /= np.maximum(design.std(axis=0), 1e-30) + (design.std(axis=0) == 0)
        weights = np.linalg.lstsq(design, y)[0]
        if np.mean((design @ weights - y) ** 2) < (1 - EXPLAINED) * y.var():
            terms = [name for name, weight in zip(numbers, weights, strict=False) if abs(weight) > 0.1 * y.std()]
            notices.warn(
                f"'{target}' is almost a sum of {listing(terms)}; if one of them is worked out from it, "
                "leave that out with --ignore"
            )


def _explained(x: Array, y: Array, is_category: bool, is_class: bool) -> float:
    """How well each row's target is told by that of its neighbour in the column's order."""
    order = np.lexsort((np.random.default_rng(0).random(len(x)), x))
    x, y = x[order], y[order]
    comparable = (x[1:] == x[:-1]) if is_category else np.ones(len(x) - 1, bool)
    if comparable.mean() < 0.5 or not np.ptp(y):
        return 0
    if is_class:
        shares = np.bincount(y) / len(y)
        changes = (y[1:] != y[:-1])[comparable].sum() - (0 if is_category else np.count_nonzero(shares) - 1)
        return float(1 - changes / comparable.sum() / (1 - shares @ shares))
    return float(1 - np.mean(np.diff(y)[comparable] ** 2) / (2 * y.var()))
