"""Notices a column that gives the target away, and so will probably be unknown when an answer is wanted."""

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.errors import listing
from netapix.features.classes import Classes
from netapix.features.findings import TableFindings
from netapix.features.numbers import Numbers
from netapix.features.table.category import Category
from netapix.features.table.column import column_slices
from netapix.features.table.input import TableInput
from netapix.features.table.number import Number
from netapix.features.task import Task
from netapix.formats.tables.table import Table

FEWEST, MOST = 50, 5000  # rows to judge by
EXPLAINED = 0.98  # of the target's variance or, for classes, of the mistakes that a constant answer makes
EXPLAINED_BY_A_TOTAL = 0.75
MOST_COMBINED = 100  # columns


def warn_of_leaks(table: Table, task: Task, targets: Array) -> None:
    source = task.inputs.get(TableInput.kind)
    is_judged = isinstance(task.target, Classes | Numbers) and len(table) >= FEWEST and len(task.columns) > 1
    if not (is_judged and isinstance(source, TableInput)):
        return
    is_sampled = np.arange(len(table)) % max(1, len(table) // MOST) == 0
    sample = table.filter(is_sampled)
    x = np.nan_to_num(source.read_table(sample, TableFindings(sample)).load())
    y = np.nan_to_num(targets[is_sampled, 0])
    target = task.target.columns[0]
    is_class = task.classes is not None
    columns = [(column, x[:, span.start]) for column, span in column_slices(source.schema)]
    leaks = [
        column.name
        for column, values in columns
        if _explained(values, y, isinstance(column, Category), is_class) > EXPLAINED
    ]
    if leaks:
        notices.warn(
            f"'{listing(leaks)}' gives '{target}' away; if it is not known beforehand, leave it out with --ignore"
        )
    elif not is_class and len(columns) <= min(MOST_COMBINED, len(y) // 10) and np.ptp(y):
        numbers = {column.name: values for column, values in columns if isinstance(column, Number)}
        if terms := _terms_of_sum(numbers, y):
            notices.warn(
                f"'{target}' is almost a sum of {listing(terms)}; "
                "if one of them is worked out from it, leave that out with --ignore"
            )


def _terms_of_sum(numbers: dict[str, Array], y: Array) -> list[str]:
    """The columns that add up to the target: exactly, or but for a little, if one of them is a total that holds it."""
    if len(numbers) < 2:
        return []
    design = np.stack([values - values.mean() for values in numbers.values()], axis=1)
    centred = y - y.mean()
    spreads = np.maximum(design.std(axis=0), 1e-30)
    weights = np.linalg.lstsq(design / spreads, centred)[0]
    explained = 1 - np.mean((design / spreads @ weights - centred) ** 2) / y.var()
    has_total = any(
        0.6 < slope < 1.1 and spread > y.std() and np.mean(values >= y) > 0.99
        for values, slope, spread in zip(numbers.values(), weights / spreads, spreads, strict=True)
    )
    if explained < (EXPLAINED_BY_A_TOTAL if has_total else EXPLAINED):
        return []
    return [name for name, weight in zip(numbers, weights, strict=True) if abs(weight) > 0.1 * y.std()]


def _explained(x: Array, y: Array, is_category: bool, is_class: bool) -> float:
    """How well each row's target is told by that of its neighbour in the column's order."""
    order = np.lexsort((np.random.default_rng(0).random(len(x)), x))
    x = x[order]
    y = y[order]
    comparable = (x[1:] == x[:-1]) if is_category else np.ones(len(x) - 1, bool)
    if comparable.mean() < 0.5 or not np.ptp(y):
        return 0
    if is_class:
        shares = np.bincount(y) / len(y)
        changes = (y[1:] != y[:-1])[comparable].sum() - (0 if is_category else np.count_nonzero(shares) - 1)
        return float(1 - changes / comparable.sum() / (1 - shares @ shares))
    return float(1 - np.mean(np.diff(y)[comparable] ** 2) / (2 * y.var()))
