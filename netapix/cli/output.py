"""Text for people and JSON for programs."""

import math
import sys
from collections.abc import Sequence
from typing import Any

from netapix.notices import printable


def say(text: str = "") -> None:
    """Each line is shown as text, whatever control characters a user's names put in it."""
    print("\n".join(map(printable, text.split("\n"))), flush=True)


def tell(text: str, warning: bool = False) -> None:
    """A note on stderr, which leaves stdout to the results."""
    print(printable(f"Warning: {text}" if warning else text), file=sys.stderr, flush=True)


def complain(error: BaseException) -> None:
    if isinstance(error, OSError) and error.strerror:
        message = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    else:
        message = (
            "out of memory; use a smaller batch, network or input" if isinstance(error, MemoryError) else str(error)
        )
    for index, line in enumerate(message.split("\n")):
        tell(("Error: " if index == 0 else " " * 7) + line)


def say_json(facts: dict[str, Any]) -> None:
    import json

    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: finite(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [finite(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    try:
        print(json.dumps(facts, allow_nan=False))
    except ValueError:  # JSON has no NaN
        print(json.dumps(finite(facts)))


def say_table(rows: Sequence[Sequence[object]]) -> None:
    """The first column on the left, the others on the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for first, *others in cells:
        say("  ".join([first.ljust(widths[0]), *map(str.rjust, others, widths[1:])]).rstrip())
