"""A table, of which some columns are the target."""

from pathlib import Path

import numpy as np

from netapix import limits
from netapix.data.samples import Samples
from netapix.data.source import Reading, Source
from netapix.errors import DataError, listing
from netapix.formats import files, table
from netapix.formats.description import Description
from netapix.task.classes import Classes
from netapix.task.task import Task


class TableSource(Source):
    def __init__(self, path: Path, reading: Reading) -> None:
        self.name, self.table = str(path), table.read(path)
        if reading.target is None:
            raise DataError(
                f"{path}: say which column to predict, with target= in [config]; "
                f"the columns are {listing(self.table.names, 20)}"
            )
        targets = () if reading.autoencoder else self._resolve(reading.target)
        left_out = {*targets, *self._resolve(reading.ignore or "")}
        columns = tuple(name for name in self.table.names if name not in left_out)
        if not columns:
            raise DataError(f"{path}: no column is left to predict from")
        self.known = Description((len(columns),), (len(targets or columns),), None, None, columns, targets or None)
        if len(targets) == 1 and not self.table.is_numeric(targets[0]):
            self.known = self.as_classes()

    def as_classes(self, binary: bool = False) -> Description:
        if len(self.known.target_columns or ()) != 1:
            return self.known
        (name,) = self.known.target_columns or ()
        classes = tuple(
            sorted(set(self.table.labels(name)), key=float if self.table.is_numeric(name) else files.natural)
        )
        if len(classes) > min(limits.CLASSES, max(50, len(self.table.lines) // 2)):
            raise DataError(
                f"{self.name}: column '{name}' has {len(classes):,} different values, too many for classes; "
                "predicting a number takes a numeric column and the msqe or mae loss"
            )
        return self.known.replace(target_shape=(len(classes),), classes=classes)

    def _resolve(self, names: str) -> tuple[str, ...]:
        written = [names] if names in self.table.names else [name.strip() for name in names.split(",") if name.strip()]
        return tuple(dict.fromkeys(map(self.table.resolve, written)))

    def load(self, task: Task) -> Samples:
        names, target = self.known.target_columns or (), task.target
        inputs = targets = task.table_input.read(self.table, self.known.columns)
        if len(names) == 1 and (isinstance(target, Classes) or self.known.classes):
            found, labels = np.unique(self.table.labels(names[0]), return_inverse=True)
            target = target if isinstance(target, Classes) else Classes(target.spec)
            target = target.replace(given_names=target.given_names or self.as_classes().classes)
            return Samples.checked(self.name, inputs, target.numbers_of(found.tolist(), self.name)[labels, None])
        if names:
            targets = self.table.numbers(names)
        if targets.shape[1] != target.spec.size:
            raise DataError(
                f"{self.name}: the network has {target.spec.size} outputs, but the target is {targets.shape[1]}: "
                f"{listing(names or self.known.columns or ())}"
            )
        return Samples.checked(self.name, inputs, targets)
