"""Categories, as their places in a list."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from netapix.backends.types import Array
from netapix.features.columns.base import Column, Options
from netapix.features.spelling import respelled

if TYPE_CHECKING:
    from netapix.formats.table import Table


MOST_VALUES = 300
RAREST = 2  # rows that a category needs; one that occurs once teaches only that row's answer


@dataclass(frozen=True)
class Category(Column):
    """Place 0 is for every rare or new one. A gap is a category like any other."""

    kind: ClassVar[str] = "category"
    key: ClassVar[str] = "categories"

    values: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not all(isinstance(value, str) for value in self.values) or len(set(self.values)) < len(self.values):
            raise ValueError("its categories are malformed")
        object.__setattr__(self, "values", tuple(self.values))

    @classmethod
    def of(cls, table: "Table", name: str, options: Options) -> Column:
        counts = table.labels(name).alias("value").value_counts().sort(["count", "value"], descending=[True, False])
        return cls(name, tuple(value for value, count in counts.head(MOST_VALUES).rows() if count >= RAREST))

    def read(self, table: "Table") -> Array:
        places, labels = {value: place for place, value in enumerate(self.values, 1)}, table.labels(self.name)
        different = labels.unique()
        spellings = respelled([label for label in different if label not in places], self.values)
        found = [places.get(spellings.get(label, label), 0) for label in different]
        return labels.replace_strict(different, found).to_numpy().astype(np.float64)
