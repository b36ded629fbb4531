"""An input of plain numbers, of which only the shape is known."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from netapix.features.base import Input
from netapix.features.findings import Findings
from netapix.features.rows import Rows
from netapix.features.table.input import read_in_order

if TYPE_CHECKING:
    from netapix.formats.tables.table import Table


@dataclass(frozen=True, kw_only=True)
class ArrayInput(Input):
    kind: ClassVar[str] = "array"
    takes: ClassVar[str] = "values"

    def read_table(self, table: Table, findings: Findings) -> Rows:
        return read_in_order(table, self.spec, findings)
