"""Fits the schema of a training table: each column's kind, and the statistics or vocabulary that it needs."""

from collections.abc import Sequence

from netapix import notices
from netapix.config.settings import Settings
from netapix.data.source import ReadOptions
from netapix.errors import DataError
from netapix.features.base import InputFeature
from netapix.features.diagnostics import TableDiagnostics
from netapix.features.table.column import Column, ColumnOptions
from netapix.features.table.date import Date
from netapix.features.table.guessing import guess_kind, may_be_serial, reason_to_drop
from netapix.features.table.input import KIND_ORDER, TableInput
from netapix.features.table.number import Boolean, Number
from netapix.features.text import TextColumn, TextInput
from netapix.formats.tables.table import DataTable

COLUMN_KINDS = [Column.kinds[kind] for kind in (*KIND_ORDER, TextColumn.kind)]
MAX_PROBLEMS = 30  # errors that are reported together


def declared_kinds(table: DataTable, settings: Settings) -> dict[str, type[Column]]:
    """The kind of each column that `numbers=`, `categories=` or a similar key lists."""
    kinds = {}
    for kind in COLUMN_KINDS:
        for name in table.resolve_list(getattr(settings, kind.key)):
            kinds[name] = kind
    return kinds


def configured_decimal(settings: Settings) -> str | None:
    """The decimal mark that `decimal=` names, if it is set."""
    return {"point": ".", "comma": ",", None: None}[settings.decimal]


def fit_time_column(table: DataTable, name: str, options: ColumnOptions) -> Column:
    """A column of times, fitted as numbers or as dates."""
    kind = Number if table[name].is_numeric else Date
    return kind.fit(table, name, options)


def fit_inputs(table: DataTable, names: Sequence[str], options: ReadOptions) -> list[InputFeature]:
    """Fit these columns, and return the inputs for a table, a bag and an encoder. Useless columns are left out."""
    declared = declared_kinds(table, options.settings)
    if options.autoencoder:  # its target is its input, and a category's index cannot be regressed
        # Released auto-encoders have their columns in the order of the declared kinds.
        names = sorted(names, key=lambda name: COLUMN_KINDS.index(declared.get(name, Number)))
        declared = {name: kind if kind is Boolean else Number for name, kind in declared.items()}
    columns = _fit_columns(table, names, declared, options)

    text_columns = [column for column in columns if isinstance(column, TextColumn)]
    tabular_columns = [column for column in columns if not isinstance(column, TextColumn)]
    has_missing = any(column.missing_share for column in tabular_columns)
    if has_missing and options.autoencoder:
        raise DataError(f"{table.source}: an auto-encoder needs a table without gaps")

    inputs: list[InputFeature] = []
    if tabular_columns:
        are_numbers = all(isinstance(column, Number) for column in columns)
        is_for_trained_model = bool(options.task)  # one that stores no columns, and so takes only numbers
        # A plain table is all numbers, and needs no [table] layer.
        is_plain = options.autoencoder or is_for_trained_model or (are_numbers and not declared and not has_missing)
        inputs.append(TableInput.from_columns(tabular_columns, plain=is_plain))
    if text_columns and (options.needs_vocabulary or not options.token_input):
        inputs.append(TextInput.from_columns(text_columns))
    if text_columns and options.token_input:
        inputs.append(options.token_input.for_columns(table, [column.name for column in text_columns]))
    return inputs


def _fit_columns(
    table: DataTable, names: Sequence[str], declared: dict[str, type[Column]], options: ReadOptions
) -> list[Column]:
    """Fit each useful column, and check its cells. The errors of all the columns are raised together."""
    declared_non_numeric = [name for name in names if declared.get(name, Number) is not Number]
    table.prefetch(declared_non_numeric)  # loads their text in one pass over the file
    diagnostics = TableDiagnostics(table, options.skip_bad)
    diagnostics.is_training = True
    columns = []
    problems = []
    for name in names:
        try:
            kind = declared[name] if name in declared else _choose_kind(table, name, options)
            if kind is None:
                continue
            column = kind.fit(table, name, options.settings.column_options)
            columns.append(column)
            if kind is not TextColumn:  # any cell is a valid text
                column.transform(table, diagnostics)  # only for the bad cells that it reports
        except DataError as error:
            problems.append(str(error))

    advised_keys = "ignore=, since an auto-encoder takes no words," if options.autoencoder else "categories= or ignore="
    try:
        diagnostics.raise_if_errors(f"Correct such a cell, or list its column under {advised_keys} in [config].")
    except DataError as error:
        problems.append(str(error))
    if problems:
        raise DataError("\n".join(problems[:MAX_PROBLEMS]))
    if not columns:
        raise DataError(f"{table.source}: no column is left to predict from")
    return columns


def _choose_kind(table: DataTable, name: str, options: ReadOptions) -> type[Column] | None:
    """The kind of a column that the config does not list, or None if it is left out."""
    if options.task:  # a trained model that stores no columns takes only numbers
        return Number
    kind = Number if options.autoencoder else guess_kind(table, name)
    if kind is TextColumn and not (options.needs_vocabulary or options.token_input):
        notices.note(f"{table.source}: left out '{name}', which is free text; `netapix init` writes layers for it")
        return None
    reason = reason_to_drop(table, name, kind)
    if reason and kind is not Number:
        notices.note(f"{table.source}: left out '{name}', which is {reason}")
        return None
    # A numeric column is always kept, since released configs take it as an input.
    if reason == "an id":
        notices.warn(f"{table.source}: '{name}' looks like an id; add it to ignore= in [config]")
    elif kind is Number and may_be_serial(table, name):
        notices.warn(
            f"{table.source}: '{name}' counts up as an id does; unless it is a measurement or a time, "
            "add it to ignore= in [config]"
        )
    return kind
