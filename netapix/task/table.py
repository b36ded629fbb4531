"""The columns of a table, as a network's input."""

from typing import TYPE_CHECKING, Self

from netapix.backends.types import Array
from netapix.errors import DataError, listing
from netapix.task.base import Input, measure, rows_of

if TYPE_CHECKING:
    from netapix.formats.table import Table


class TableInput(Input):
    def measured(self, values: Array, rows: Array) -> Self:
        return self.replace(scaling=measure(rows_of(values, rows)))

    def read(self, table: "Table", otherwise: tuple[str, ...] | None = None) -> Array:
        """A network that knows no names takes the columns that are `otherwise` given, or all, in order."""
        columns = self.columns or otherwise or table.names
        if len(columns) != self.spec.size:
            raise DataError(
                f"{table.path}: the network takes {self.spec.size} inputs, but there are {len(columns)} columns: "
                f"{listing(columns)}"
            )
        return table.numbers(columns)
