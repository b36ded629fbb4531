"""Reads the column that `weight=` names: how much each row of a table counts."""

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.data.source import ReadOptions
from netapix.errors import DataError, pluralize
from netapix.features.decimals import NumberFormat, infer_decimals
from netapix.features.diagnostics import TableDiagnostics
from netapix.features.table.number import read_numbers
from netapix.formats.tables.table import DataTable

MIN_EFFECTIVE_SHARE = 0.02  # of the rows; weights that leave fewer in effect get a warning


def find_weight_column(table: DataTable, options: ReadOptions) -> str | None:
    """The column that `weight=` names. Validation data may lack it."""
    if not options.settings.weight:
        return None
    try:
        return table.resolve(options.settings.weight)
    except DataError:
        if options.purpose == "train":
            raise
    notices.note(f"{table.source}: there is no column '{options.settings.weight}', so its rows all count the same")
    return None


def read_row_weights(table: DataTable, name: str, decimal: str | None, skip_bad: bool) -> tuple[DataTable, Array]:
    """The rows that count at all, and their weights. `decimal` is the decimal mark, if the config names one."""
    marked_table = infer_decimals(table, [name], decimal)
    diagnostics = TableDiagnostics(marked_table, skip_bad)
    diagnostics.is_training = True
    weights = read_numbers(marked_table, name, NumberFormat.from_table(marked_table, [name]), diagnostics)
    diagnostics.reject(name, ~(weights >= 0) & ~diagnostics.failed, "is no weight, which is a number from 0 up")
    diagnostics.raise_if_errors()
    for warning in diagnostics.summary():
        notices.warn(warning)

    is_kept = ~diagnostics.failed & (weights > 0)
    if not is_kept.any():
        raise DataError(f"{table.source}: every weight in '{name}' is zero")
    zero_count = int((weights == 0).sum())
    if zero_count:
        notices.note(f"{table.source}: left out {pluralize(zero_count, 'row')} with a weight of 0")
    weights = weights[is_kept]
    effective_count = weights.sum() ** 2 / np.square(weights).sum()  # Kish's effective sample size
    if effective_count < MIN_EFFECTIVE_SHARE * len(weights):
        notices.warn(
            f"{table.source}: the weights in '{name}' are so uneven that {len(weights):,} rows "
            f"count as about {effective_count:,.0f}"
        )
    return table.filter(is_kept), weights
