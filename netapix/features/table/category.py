"""A categorical column, encoded as indices into its list of categories."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.errors import format_list
from netapix.features.decimals import validate_mark
from netapix.features.diagnostics import Diagnostics
from netapix.features.table.column import Bounds, Column, ColumnOptions
from netapix.features.table.spelling import LabelMatcher, count_labels

if TYPE_CHECKING:
    from netapix.formats.tables.table import DataTable

MAX_CATEGORIES = 300  # categories that get a one-hot position of their own
MAX_RARE = 2000  # further categories that are remembered, so that they cause no warning
MAX_HINTED = 3  # categories that an empty field of the served form names
MIN_COUNT = 2  # rows that a category needs; one that occurs once would only memorise that row's target


@dataclass(frozen=True, kw_only=True)
class Category(Column):
    """A categorical column. `values[i]` has the index i + 1, and all rare or unseen categories share index 0.

    A missing value is a category like any other. For a `[lookup]`, the rare ones are among the `values` too, after
    those that are one-hot encoded.
    """

    kind: ClassVar[str] = "category"
    key: ClassVar[str] = "categories"  # the key of [config] that lists such columns

    values: tuple[str, ...] = ()
    rare: tuple[str, ...] = field(default=(), repr=False)  # seen in training, but too seldom to get an index
    decimal: str | None = None  # the decimal mark of labels that are numbers
    encoded_count: int | None = None  # how many of the `values` are one-hot encoded, if not all

    @property
    def encoded_values(self) -> tuple[str, ...]:
        return self.values[: self.encoded_count]

    def validate(self) -> None:
        validate_mark(self.decimal)
        if len(set(self.values)) < len(self.values) or not 0 <= (self.encoded_count or 0) <= len(self.values):
            raise ValueError("its categories are malformed")

    @classmethod
    def fit(cls, table: DataTable, name: str, options: ColumnOptions) -> Self:
        """Give an index to each of the most frequent categories, and remember the next ones as `rare`."""
        decimal = table.decimals.get(name)
        counts = count_labels(table[name], decimal)
        by_frequency = sorted(counts, key=lambda label: -counts[label])
        values = [label for label in by_frequency[:MAX_CATEGORIES] if counts[label] >= MIN_COUNT]
        rare = by_frequency[len(values) : len(values) + MAX_RARE]
        missing_share = counts.get("", 0) / len(table)
        column = cls(name=name, missing_share=missing_share, values=tuple(values), rare=tuple(rare), decimal=decimal)
        if options.lookup and rare:
            return column.replace(values=(*values, *rare), rare=(), encoded_count=len(values))
        return column

    @property
    def plausible_range(self) -> Bounds:
        return 0, len(self.values)

    @functools.cached_property
    def _ambiguous_indices(self) -> list[int]:
        """The indices that are also another category's label, such as index 1 if the label "1" has index 3."""
        index_of = {label: index for index, label in enumerate(self.values, 1)}
        indices = range(len(self.values) + 1)
        return [index for index in indices if str(index) in index_of and index_of[str(index)] != index]

    @functools.cached_property
    def _matcher(self) -> LabelMatcher:
        """Finds each cell's position in `values`, or -1. `is_legacy` is true of a model in an older file format."""
        return LabelMatcher(self.values, is_legacy=self.is_legacy)

    @functools.cached_property
    def _rare_matcher(self) -> LabelMatcher:
        return LabelMatcher(self.rare)

    def transform(self, table: DataTable, diagnostics: Diagnostics) -> Array:
        """Read each row's category index as [row, 1], and warn of categories that training never saw."""
        cells = table[self.name]
        indices = self._matcher.find(cells, self.decimal)
        is_new = (indices < 0) & ~self.is_missing(table, indices)
        if is_new.any() and self.rare:
            is_new &= self._rare_matcher.find(cells, self.decimal) < 0
        rare_count = len(self.rare) + len(self.values) - len(self.encoded_values)
        remembers_all = not self.is_legacy and rare_count < MAX_RARE
        problem = "a category that training " + ("never saw" if remembers_all else "saw seldom or never")
        diagnostics.warn_unlike_training(self.name, is_new, problem)
        return (indices + 1).astype(np.float64)[:, None]

    def check_indices(self, indices: Array, diagnostics: Diagnostics) -> None:
        """Warn of values in a user's array that may not be the indices that `transform` gives."""
        is_fraction_or_nan = indices != np.floor(indices)
        diagnostics.warn(
            None, is_fraction_or_nan, f"'{self.name}' is no category's index, and counts as an unknown one"
        )
        if self._ambiguous_indices:
            text = f"'{self.name}' is taken as the index that `prepare` gives; if it is the label, pass a frame"
            diagnostics.warn(None, np.isin(indices, self._ambiguous_indices), text)

    def is_missing(self, table: DataTable, values: Array) -> Array:
        return table[self.name].matches(lambda texts: texts == "")

    def merge(self, other: Column) -> Self:
        """Return a copy that also knows the rare categories of `other`, the same column fitted on further data.

        The indices cannot change, so it warns of frequent categories in `other` that have none.
        """
        column = super().merge(other)
        if not isinstance(other, Category):
            return column
        matcher = LabelMatcher(self.encoded_values, is_legacy=self.is_legacy)
        unlearnt = matcher.unmatched([label for label in other.encoded_values if label])
        if unlearnt and len(self.encoded_values) < MAX_CATEGORIES:  # else no model could hold them all
            notices.warn(
                f"the starting weights have no place for {format_list(unlearnt)} in '{self.name}', which count as one "
                "unknown category; to tell them apart, train without those weights"
            )
        indexed = set(self.values)
        candidates = (*self.rare, *other.values[len(other.encoded_values) :], *other.rare)
        rare = [label for label in dict.fromkeys(candidates) if label not in indexed]
        return column.replace(rare=tuple(rare[:MAX_RARE]))

    def describe(self, row_count: int) -> str:
        return f"category, of {len(self.encoded_values)} that recur"

    def form_field(self) -> dict[str, Any]:
        hint = format_list([value for value in self.values if value], MAX_HINTED)
        return super().form_field() | {"values": self.encoded_values, "hint": hint}
