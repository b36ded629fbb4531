"""Numbers, and booleans as 1 and 0."""

from typing import TYPE_CHECKING

import numpy as np

from netapix.backends.types import Array
from netapix.features.columns.base import Column

if TYPE_CHECKING:
    from netapix.formats.table import Table


class Number(Column):
    kind, key = "number", "numbers"

    def read(self, table: "Table") -> Array:
        problem = "is not a number{}; correct it, or list the column under categories= or ignore= in [config]"
        values = self._checked(table, table.numbers(self.name), problem)
        table.refuse(self.name, np.flatnonzero(abs(values) > 3e38), "is not a finite number")
        return values


class Boolean(Column):
    kind, key = "boolean", "booleans"

    def read(self, table: "Table") -> Array:
        from netapix.formats import cells

        if table.is_plain(self.name):
            return table.numbers(self.name).values
        return self._checked(table, table.parsed(self.name, cells.booleans), "is not true or false, or yes or no{}")
