"""An input of plain numbers, of which only the shape is known."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from netapix.features.base import InputFeature
from netapix.features.diagnostics import Diagnostics
from netapix.features.rows import Rows
from netapix.features.table.input import read_in_order

if TYPE_CHECKING:
    from netapix.formats.tables.table import DataTable


@dataclass(frozen=True, kw_only=True)
class ArrayInput(InputFeature):
    kind: ClassVar[str] = "array"
    query_form: ClassVar[str] = "values"

    def read_table(self, table: DataTable, diagnostics: Diagnostics) -> Rows:
        return read_in_order(table, self.spec, diagnostics)
