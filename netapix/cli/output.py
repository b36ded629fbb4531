"""Prints results to stdout, as text, tables or JSON, and notes and errors to stderr."""

import math
import sys
from collections.abc import Sequence
from typing import Any

from netapix.notices import printable


def print_text(text: str = "") -> None:
    """Print to stdout, with control characters other than the newline escaped."""
    print("\n".join(map(printable, text.split("\n"))), flush=True)


def print_note(text: str, warning: bool = False) -> None:
    """Print a note or a warning to stderr, which leaves stdout to the results."""
    print(printable(f"Warning: {text}" if warning else text), file=sys.stderr, flush=True)


def print_error(error: BaseException) -> None:
    if isinstance(error, OSError) and error.strerror:
        message = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    elif isinstance(error, MemoryError):
        message = "out of memory; use a smaller batch, network or input"
    else:
        message = str(error)
    prefix = "Error: "
    first_line, *further_lines = message.split("\n")
    print_note(prefix + first_line)
    for line in further_lines:
        print_note(" " * len(prefix) + line)


def print_json(fields: dict[str, Any]) -> None:
    """Print one line of JSON, with null for NaN and infinity."""
    import json

    try:
        print(json.dumps(fields, allow_nan=False))
    except ValueError:
        print(json.dumps(_replace_non_finite(fields)))


def _replace_non_finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _replace_non_finite(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_table(rows: Sequence[Sequence[object]]) -> None:
    """Print aligned columns: the first flush left, and the others flush right."""
    texts = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    for row in texts:
        cells = [text.rjust(width) for text, width in zip(row, widths, strict=True)]
        cells[0] = row[0].ljust(widths[0])
        print_text("  ".join(cells).rstrip())
