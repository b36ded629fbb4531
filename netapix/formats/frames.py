"""Recognises a table in a program's memory, without importing the library that made it."""

from collections.abc import Mapping


def is_frame(data: object) -> bool:
    """A DataFrame, one of our own tables, a dict of columns or a list of dicts."""
    rows = isinstance(data, list | tuple) and len(data) > 0 and isinstance(data[0], Mapping)
    return rows or isinstance(data, Mapping) or hasattr(data, "columns") or hasattr(data, "resolve_list")
