"""Turns a request's body into a query. No path that a request names is ever read.

A *query* is a group of samples to predict on. A model's *task* is its inputs and target, with their preprocessing.
"""

import codecs
import contextlib
import dataclasses
import email.message
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from netapix import limits
from netapix.errors import DataError, format_list
from netapix.features.image_loading import Upload
from netapix.features.task import Task
from netapix.formats import images, tables
from netapix.formats.tables.delimited import from_text
from netapix.formats.tables.frames import from_frame
from netapix.formats.tables.table import DataTable
from netapix.formats.text import decode
from netapix.inference.query import Query, from_array, from_table, from_values

MAX_ROWS = 100_000  # in JSON
# Clients name these for any bytes, so they tell nothing.
_DEFAULT_CHARSETS = ("utf-8", "utf8", "us-ascii", "ascii", "binary", "unknown-8bit")
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_NOT_DELIMITED = {".xls", ".xlsx", ".ods", ".gz", *tables.PARQUET_SUFFIXES, *tables.JSON_LINES_SUFFIXES}


class TooLargeError(DataError):
    """A request is over a limit."""


class Body(NamedTuple):
    """A request's content, with its Content-Type header."""

    content: bytes
    content_type: str = ""
    name: str | None = None  # for messages, such as that of the file which the page was given

    @property
    def path(self) -> Path:
        return Path(self.name or "the body")

    @property
    def media_type(self) -> str:
        return self.content_type.partition(";")[0].strip().lower()

    def transcoded(self) -> bytes:
        """The content as UTF-8 if only the header's `charset` tells its encoding, and else as it is, like a file."""
        header = email.message.Message()
        header["Content-Type"] = self.content_type
        charset = header.get_content_charset(failobj="utf-8")
        if charset in _DEFAULT_CHARSETS or self.content.startswith(_BYTE_ORDER_MARKS):
            return self.content
        for encoding in (charset, "utf-8"):
            with contextlib.suppress(LookupError, ValueError):
                return self.content.decode(encoding).encode()
        raise DataError(
            f"{self.path} cannot be read in the charset '{charset}' that its Content-Type names; send UTF-8"
        )


def read_query(body: Body, task: Task) -> Query:
    """The query in a body of CSV, JSON or one image."""
    if not body.content:
        raise DataError(f"{body.path} is empty")
    if body.media_type.startswith("multipart/"):
        raise DataError("send the file itself as the body, not a form; with curl, --data-binary @FILE")
    if body.media_type == "text/csv" and task.columns:
        return _from_csv(body, task)
    if task.query_form == "image" and body.media_type != "application/json":
        return _from_image(body, task)
    return _from_json(body, task)


def _from_image(body: Body, task: Task) -> Query:
    if images.count_pixels(body.path, body.content) > limits.UPLOAD_PIXELS:
        raise TooLargeError(f"this image has more than {limits.UPLOAD_PIXELS:,} pixels")
    return from_values([Upload(str(body.path), body.content)], task)


def _from_csv(body: Body, task: Task) -> Query:
    if body.path.suffix.lower() in _NOT_DELIMITED:
        raise DataError(f"{body.path}: save this table as CSV first, or give it to `netapix run`")
    text = decode(body.transcoded(), body.path)
    table = from_text(body.path, text, tables.LayoutHints(expected=task.columns))
    return _from_table(table, task)


def _from_table(table: DataTable, task: Task) -> Query:
    table = dataclasses.replace(table, folder=None)  # so that no cell is taken as a path
    return from_table(table, task)


def _from_json(body: Body, task: Task) -> Query:
    """A query from `{"rows": [...]}` for a model that takes columns, and else from `{"inputs": [...]}`."""
    content = body.transcoded()
    try:
        request = json.loads(content)
    except (ValueError, RecursionError) as error:
        cause = "it is no text" if isinstance(error, UnicodeError) else error
        alternative = ", or CSV as text/csv," if task.columns else ","
        raise DataError(f"this model takes JSON{alternative} and the body is none ({cause})") from None
    key = "rows" if task.columns else "inputs"
    rows = request.get(key) if isinstance(request, dict) else None
    if not isinstance(rows, list) or not 0 < len(rows) <= MAX_ROWS:
        form = '{"rows": [{"column": value}]}' if key == "rows" else '{"inputs": [[number]]}'
        alternative = "an image as the body, or " if task.query_form == "image" else ""
        raise DataError(f"this model takes {alternative}JSON like {form}, with 1 to {MAX_ROWS:,} {key}")
    return _from_rows(rows, task, body.name or "rows") if key == "rows" else _from_inputs(rows, task)


def _from_rows(rows: list[Any], task: Task, name: str) -> Query:
    for number, row in enumerate(rows):
        if not isinstance(row, dict) or any(isinstance(row.get(column), list | dict) for column in task.columns):
            raise DataError(f"row {number} must be an object of numbers, texts, booleans and nulls")
        missing = [column for column in task.columns if column not in row]
        if missing:
            raise DataError(f"row {number} lacks the column {format_list(missing)}; a gap is written as null")
    columns = {column: [row[column] for row in rows] for column in task.columns}
    return _from_table(from_frame(columns, name), task)


def _from_inputs(rows: list[Any], task: Task) -> Query:
    size = task.input_spec.size
    try:
        values = np.array(rows, np.float64).reshape(len(rows), size)
    except (TypeError, ValueError, OverflowError):
        raise DataError(f"each input must be {size:,} numbers") from None
    if not (abs(values) < limits.LARGEST_FLOAT).all():
        raise DataError("an input holds NaN or infinity")
    return from_array(values, task, lambda index: f"inputs:{index}")
