"""Warns of target leakage: a column that gives the target away, and so is probably unknown at prediction time."""

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.errors import format_list
from netapix.features.classes import Classes
from netapix.features.diagnostics import TableDiagnostics
from netapix.features.numbers import Numbers
from netapix.features.table.category import Category
from netapix.features.table.column import column_slices
from netapix.features.table.input import TableInput
from netapix.features.table.number import Number
from netapix.features.task import Task
from netapix.formats.tables.table import DataTable

MIN_ROWS = 50  # a smaller table is not checked
SAMPLE_ROWS = 5000  # a larger one is subsampled to about this
LEAK_THRESHOLD = 0.98  # the explained share of the target's variance or, for classes, of its Gini impurity
LEAK_THRESHOLD_WITH_TOTAL = 0.75  # the R² that is enough if a column looks like a total that includes the target
MAX_REGRESSION_COLUMNS = 100
MIN_ROWS_PER_COLUMN = 10  # for the regression
MIN_TERM_WEIGHT = 0.1  # a standardized coefficient above this is reported as a term of the sum
MIN_TOTAL_SLOPE = 0.6  # the range of regression slopes of a column that looks like a total
MAX_TOTAL_SLOPE = 1.1
MIN_TOTAL_ROW_SHARE = 0.99  # of the rows, in which a total is at least the target
MIN_COMPARABLE_SHARE = 0.5  # a category is scored only if this share of adjacent sorted rows have the same one


def warn_of_leaks(table: DataTable, task: Task, targets: Array) -> None:
    """Warn if one column predicts the first target almost perfectly, or a sum of several does."""
    table_input = task.inputs.get(TableInput.kind)
    can_check = isinstance(task.target, Classes | Numbers) and len(table) >= MIN_ROWS and len(task.columns) > 1
    if not (can_check and isinstance(table_input, TableInput)):
        return

    is_sampled = np.arange(len(table)) % max(1, len(table) // SAMPLE_ROWS) == 0
    sample = table.filter(is_sampled)
    x = np.nan_to_num(table_input.read_table(sample, TableDiagnostics(sample)).load())
    y = np.nan_to_num(targets[is_sampled, 0])
    target_name = task.target.columns[0]
    is_classification = task.classes is not None
    # A column's first value is its number, its category index or its timestamp.
    columns = [(column, x[:, span.start]) for column, span in column_slices(table_input.schema)]
    leaks = [
        column.name
        for column, values in columns
        if _explained_share(values, y, isinstance(column, Category), is_classification) > LEAK_THRESHOLD
    ]
    if leaks:
        notices.warn(
            f"'{format_list(leaks)}' gives '{target_name}' away; "
            "if it is not known beforehand, leave it out with --ignore"
        )
        return

    max_columns = min(MAX_REGRESSION_COLUMNS, len(y) // MIN_ROWS_PER_COLUMN)
    if not is_classification and len(columns) <= max_columns and np.ptp(y):
        numbers = {column.name: values for column, values in columns if isinstance(column, Number)}
        terms = _terms_of_sum(numbers, y)
        if terms:
            notices.warn(
                f"'{target_name}' is almost a sum of {format_list(terms)}; "
                "if one of them is worked out from it, leave that out with --ignore"
            )


def _terms_of_sum(numbers: dict[str, Array], y: Array) -> list[str]:
    """The columns with large weights in a linear regression that explains `y`, or none if it does not.

    A looser fit is enough if one of the columns looks like a total that includes the target.
    """
    if len(numbers) < 2:
        return []
    design = np.stack([values - values.mean() for values in numbers.values()], axis=1)
    centred = y - y.mean()
    stds = np.maximum(design.std(axis=0), 1e-30)
    standardized = design / stds
    weights, *_ = np.linalg.lstsq(standardized, centred)
    residuals = standardized @ weights - centred
    r_squared = 1 - np.mean(residuals**2) / y.var()
    has_total = any(
        _looks_like_total(values, slope, std, y)
        for values, slope, std in zip(numbers.values(), weights / stds, stds, strict=True)
    )
    threshold = LEAK_THRESHOLD_WITH_TOTAL if has_total else LEAK_THRESHOLD
    if r_squared < threshold:
        return []
    return [name for name, weight in zip(numbers, weights, strict=True) if abs(weight) > MIN_TERM_WEIGHT * y.std()]


def _looks_like_total(values: Array, slope: float, std: float, y: Array) -> bool:
    """True if a column seems to be `y` plus something: its slope is near 1, it varies more, and it is seldom below."""
    has_unit_slope = MIN_TOTAL_SLOPE < slope < MAX_TOTAL_SLOPE
    return bool(has_unit_slope and std > y.std() and np.mean(values >= y) > MIN_TOTAL_ROW_SHARE)


def _explained_share(x: Array, y: Array, is_category: bool, is_classification: bool) -> float:
    """How well each row's target is predicted by its neighbour's, when the rows are sorted by `x`.

    It is 1 for a perfect prediction, and about 0 for none. Ties are ordered at random.
    """
    order = np.lexsort((np.random.default_rng(0).random(len(x)), x))
    x = x[order]
    y = y[order]
    is_comparable = (x[1:] == x[:-1]) if is_category else np.ones(len(x) - 1, bool)
    if is_comparable.mean() < MIN_COMPARABLE_SHARE or not np.ptp(y):
        return 0
    if is_classification:
        shares = np.bincount(y) / len(y)
        gini_impurity = 1 - shares @ shares
        class_changes = (y[1:] != y[:-1])[is_comparable].sum()
        if not is_category:  # even perfectly sorted classes change at their boundaries
            class_changes -= np.count_nonzero(shares) - 1
        return float(1 - class_changes / is_comparable.sum() / gini_impurity)
    # For unrelated neighbours, the mean squared difference is 2·var(y).
    return float(1 - np.mean(np.diff(y)[is_comparable] ** 2) / (2 * y.var()))
