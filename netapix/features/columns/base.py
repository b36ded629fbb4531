"""What every kind of column does."""

import abc
import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from netapix.backends.types import Array

if TYPE_CHECKING:
    from netapix.formats.table import Parsed, Table


class Options(NamedTuple):
    """The keys of [config] that bear on how a column is read."""

    day_first: bool | None = None
    word_grams: int = 2
    letter_grams: int = 0
    text_length: int = 0
    vocabulary: int = 100_000


@dataclass(frozen=True)
class Column(abc.ABC):
    name: str

    kind: ClassVar[str]
    key: ClassVar[str]  # of [config], which lists the columns of this kind

    @classmethod
    def of(cls, table: "Table", name: str, options: Options) -> "Column":
        """With all that it must remember of this table to read any other alike."""
        return cls(name)

    @property
    def width(self) -> int:
        return 1

    @abc.abstractmethod
    def read(self, table: "Table") -> Array:
        """[row] or [row, width], with NaN for a gap. Raises `DataError` for a cell that is neither."""

    def stored(self) -> dict[str, Any]:
        return {"kind": self.kind} | {own.name: getattr(self, own.name) for own in dataclasses.fields(self)[1:]}

    def _checked(self, table: "Table", parsed: "Parsed", problem: str) -> Array:
        table.refuse(self.name, parsed.wrong, problem)
        return parsed.values
