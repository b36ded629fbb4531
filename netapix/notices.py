"""Notes and warnings for the user. They go to the `netapix` logger, which is silent until someone listens."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import logging

listener: Callable[[str, bool], None] | None = None  # the command line's: it gets the text, and whether it warns


@functools.cache
def _logger() -> "logging.Logger":
    import logging

    logger = logging.getLogger("netapix")
    logger.addHandler(logging.NullHandler())
    return logger


def printable(text: object) -> str:
    """Users' text as it is safe to show: control characters, and bytes that were no text, are spelled out."""
    return re.sub("[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], str(text))


def note(text: str) -> None:
    listener(text, False) if listener else _logger().info(text)


def warn(text: str) -> None:
    listener(text, True) if listener else _logger().warning(text)


def _ignore(text: str, warning: bool) -> None:
    """The listener that drops everything."""


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """For work that repeats what has been said."""
    global listener
    before = listener
    listener = _ignore
    try:
        yield
    finally:
        listener = before
