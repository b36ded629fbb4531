"""Tables from files and data frames. This module only recognises them, so importing it does not import Polars."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

SEPARATORS = {"tab": "\t", "semicolon": ";", "comma": ",", "bar": "|"}
OTHER_MARK = {".": ",", ",": "."}  # the thousands separator for each decimal mark
PARQUET_SUFFIXES = (".parquet", ".pq")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
# These always mean a table. A `.txt` may be one too, or a text.
SUFFIXES = (".csv", ".tsv", ".tab", ".xlsx", *PARQUET_SUFFIXES, *JSON_LINES_SUFFIXES)


class LayoutHints(NamedTuple):
    """What the user or a model says about a file's layout, in place of a guess."""

    separator: str | None = None  # a key of `SEPARATORS`
    header: bool | None = None
    expected: Collection[str] = ()  # column names that the header is expected to have
    sheet: str | None = None


def table_suffix(path: Path) -> str:
    """The file's suffix in lower case, or the one before `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_table_file(path: Path) -> bool:
    return table_suffix(path) in (*SUFFIXES, ".txt") and path.is_file()


def is_frame(data: object) -> bool:
    """True for a DataFrame, a LazyFrame, a `DataTable`, a dict of columns and a list of dicts."""
    if isinstance(data, list | tuple):
        return len(data) > 0 and isinstance(data[0], Mapping)
    # Look at the class and not the instance, since a LazyFrame warns when its columns are read.
    # `resolve_list` tells a `DataTable` without importing it.
    return isinstance(data, Mapping) or any(hasattr(type(data), name) for name in ("columns", "resolve_list"))
