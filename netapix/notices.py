"""Notes and warnings for the user. They go to the `netapix` logger, which is silent until someone listens."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import logging


class Listener(Protocol):
    def __call__(self, text: str, /, *, warning: bool) -> None: ...


listener: Listener | None = None  # the command line sets this, to print in place of the logger


@functools.cache
def _logger() -> "logging.Logger":
    import logging

    logger = logging.getLogger("netapix")
    logger.addHandler(logging.NullHandler())
    return logger


def printable(text: object) -> str:
    """Escape control characters and undecodable bytes in users' text, so that it is safe to print."""
    return re.sub("[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], str(text))


def _log(text: str, /, *, warning: bool) -> None:
    write = _logger().warning if warning else _logger().info
    write(text)


def note(text: str) -> None:
    (listener or _log)(text, warning=False)


def warn(text: str) -> None:
    (listener or _log)(text, warning=True)


def _ignore(text: str, warning: bool) -> None:
    """The listener that drops everything."""


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Drop all notes and warnings, for work that would only repeat them."""
    global listener
    previous_listener = listener
    listener = _ignore
    try:
        yield
    finally:
        listener = previous_listener


@contextlib.contextmanager
def recorded(warnings_only: bool = False) -> Iterator[list[str]]:
    """Collect the texts of all notes and warnings, for a reader who does not see the terminal. They still go there."""
    global listener
    texts = []
    previous_listener = listener

    def record(text: str, /, *, warning: bool) -> None:
        if warning or not warnings_only:
            texts.append(text)
        (previous_listener or _log)(text, warning=warning)

    listener = record
    try:
        yield texts
    finally:
        listener = previous_listener
