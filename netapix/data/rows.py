"""What all sources that are tables share: opening one, and reading its target columns."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from netapix import limits, notices
from netapix.backends.types import Array
from netapix.data.kinds import FEW
from netapix.data.samples import Samples
from netapix.data.source import ReadOptions, Source
from netapix.data.totals import rows_of_totals
from netapix.errors import DataError, counted, listing
from netapix.features.base import Target
from netapix.features.classes import Classes
from netapix.features.columns.base import Options
from netapix.features.columns.date import Date
from netapix.features.columns.number import Boolean, Number
from netapix.features.labels import Labels, listed
from netapix.formats import files, tables
from netapix.formats.description import Description
from netapix.formats.table import Table

SEPARATORS = ";|, "  # between labels in one cell


def open_table(data: Any, reading: ReadOptions) -> Table:
    """A file or a frame, without any rows of totals."""
    if isinstance(data, Table):
        return data
    settings = reading.settings
    expected = [name.strip() for name in (reading.target or "").split(",") if name.strip() and not reading.autoencoder]
    table = (
        tables.read(data, tables.Layout(settings.separator, settings.header, expected))
        if isinstance(data, Path)
        else tables.from_frame(data)
    )
    table.decimal = {"point": ".", "comma": ",", None: None}[settings.decimal]
    if reading.task:
        table.usual_decimal = table.usual_decimal or reading.task.table_input.decimal
    if table.separator and (totals := rows_of_totals(table)).any():
        notices.note(
            f"{data}: left out {counted(int(totals.sum()), 'row')} of totals, "
            f"on line {listing(table.lines[totals].tolist())}"
        )
        return table.only(~totals)
    return table


def with_targets(table: Table, targets: tuple[str, ...]) -> Table:
    """Without the rows that lack one. Among words, only an empty cell is a gap: a class may be called None."""
    lacking = np.zeros(len(table), bool)
    for name in targets:
        if table.is_numeric(name):
            parsed = table.numbers(name)
            gaps = np.isnan(parsed.values)
            gaps[parsed.wrong] = False
        else:
            gaps = (table.text(name) == "").to_numpy()
        lacking |= gaps
    if lacking.all():
        raise DataError(f"{table.source}: no row has a value for {listing(targets)}")
    if lacking.any():
        notices.note(
            f"{table.source}: skipped {counted(int(lacking.sum()), 'row')} without a value for {listing(targets)}"
        )
        return table.only(~lacking)
    return table


def label_separator(table: Table, name: str, certain: bool = False) -> str | None:
    """What lies between the labels, if a column lists several. Unless that is `certain`, they must mix freely."""
    cells = table.text(name).unique().to_list()
    for separator in SEPARATORS:
        lists = [listed(cell, separator) for cell in cells]
        labels, several = {label for own in lists for label in own}, sum(len(own) > 1 for own in lists)
        alone = {own[0] for own in lists if len(own) == 1}
        mixes = sum(len(own) > 1 and set(own) <= alone for own in lists)
        if several and (
            certain or 2 * mixes >= several > 1 or len(cells) > (1 if separator in ";|" else 2) * len(labels)
        ):
            return separator
    return SEPARATORS[0] if certain else None


def are_flags(table: Table, names: Sequence[str]) -> bool:
    """Whether these columns hold nothing but 0 and 1, or yes and no."""
    try:
        return all(np.isin(np.nan_to_num(Boolean(name).read(table)), (0, 1)).all() for name in names)
    except DataError:
        return False


class RowSource(Source):
    """A sample for each row of `table` that has a target. `known` starts with what the target columns hold."""

    def __init__(self, table: Table, reading: ReadOptions, labelled: bool) -> None:
        self.name, self._settings = str(table.source), reading.settings
        if reading.target is None:
            raise DataError(
                f"{self.name}: say which column to predict, with target= in [config]; "
                f"the columns are {listing(table.names, 20)}"
            )
        names = () if reading.autoencoder else table.resolve_list(reading.target)
        separator = None
        if reading.task and isinstance(reading.task.target, Labels):
            labelled, separator = True, reading.task.target.separator
        elif labelled and len(names) == 1 and not are_flags(table, names):
            separator = label_separator(table, names[0], certain=True)
        self.table = table if separator else with_targets(table, names)  # an empty list is no gap
        self.known = Description(target_shape=(len(names),), target_columns=names or None)
        if labelled and separator:
            found = {label for cell in table.text(names[0]).unique() for label in listed(cell, separator)}
            if not 0 < len(found) <= limits.CLASSES:
                raise DataError(f"{self.name}: column '{names[0]}' lists {counted(len(found), 'label')}")
            labels = tuple(sorted(found, key=files.natural))
            self.known = self.known.replace(target_shape=(len(labels),), labels=labels, label_separator=separator)
        elif labelled:
            self.known = self.known.replace(labels=names)
        elif len(names) == 1 and not self.table.is_numeric(names[0]):
            self.known = self.as_classes()

    def as_classes(self, binary: bool = False) -> Description:
        if len(self.known.target_columns or ()) != 1 or self.known.labels:
            return self.known
        (name,) = self.known.target_columns or ()
        classes = sorted(self.table.labels(name).unique(), key=files.natural)
        if self.table.is_numeric(name):
            if len(wrong := self.table.numbers(name).wrong) == 0:
                classes.sort(key=float)
            elif len(classes) > FEW:
                raise self.table.mistake(name, wrong[0], "is not a number")
        if len(classes) > min(limits.CLASSES, max(50, len(self.table) // 2)):
            raise DataError(
                f"{self.name}: column '{name}' has {len(classes):,} different values, too many for classes; "
                "predicting a number takes a numeric column and the msqe or mae loss"
            )
        return self.known.replace(target_shape=(len(classes),), classes=tuple(classes))

    def targets(self, target: Target) -> Array | None:
        """None for an auto-encoder."""
        table, names = self.table, self.known.target_columns or ()
        if isinstance(target, Labels):
            targets = self._labels(target, names)
        elif len(names) == 1 and (isinstance(target, Classes) or self.known.classes):
            labels = table.labels(names[0])
            target = target if isinstance(target, Classes) else Classes(target.spec)
            target = target.replace(given_names=target.given_names or self.as_classes().classes, columns=names)
            found = labels.unique().sort()
            numbers = labels.replace_strict(found, target.numbers_of(found.to_list(), self.name).tolist())
            return numbers.to_numpy().astype(np.int32)[:, None]
        elif names:
            targets = np.stack([Number(name).read(table) for name in names], axis=1)
        else:
            return None
        if targets.shape[1] != target.spec.size:
            raise DataError(
                f"{self.name}: the network has {target.spec.size} outputs, but the target is {targets.shape[1]}: "
                f"{listing(target.names or names)}"
            )
        return targets

    def _labels(self, target: Labels, names: tuple[str, ...]) -> Array:
        table = self.table
        if not target.separator:
            flags = np.stack([Boolean(name).read(table) for name in names], axis=1)
            if len(wrong := np.argwhere(~np.isin(flags, (0, 1)))):
                raise table.mistake(names[wrong[0, 1]], wrong[0, 0], "is neither 0 nor 1, as a label must be")
            return flags.astype(np.float32)
        places = {label: place for place, label in enumerate(target.labels)}
        flags = np.zeros((len(table), len(places)), np.float32)
        for row, cell in enumerate(table.text(names[0])):
            for label in listed(cell, target.separator):
                if label not in places:
                    raise table.mistake(names[0], row, f"has a label that is none of {listing(target.labels)}")
                flags[row, places[label]] = 1
        return flags

    def with_split(self, samples: Samples, rows: Array | slice = slice(None)) -> Samples:
        """Give the samples the groups or the times of the `rows` that they are from."""
        table, settings = self.table, self._settings
        if settings.split_group:
            samples.groups = table.labels(settings.split_group).rank("dense").to_numpy().astype(np.int64)[rows]
        elif name := settings.split_time:
            column = Number(name) if table.is_numeric(name) else Date.of(table, name, Options(settings.day_first))
            samples.times = np.nan_to_num(column.read(table).reshape(len(table), -1)[rows, 0], nan=-np.inf)
        return samples
