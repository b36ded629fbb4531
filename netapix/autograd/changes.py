"""Keeps track of whether weights may have changed, for whatever was worked out from them."""

import weakref
from typing import Any

import numpy as np

from netapix.backends.types import Array

count = 0  # rises with every write that we know of
_exposed: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def note() -> None:
    global count
    count += 1


def _memory(buffer: Array) -> Any:
    return buffer.base if isinstance(buffer.base, np.ndarray) else buffer


def expose(buffer: Array) -> None:
    """The program gets the buffer itself, and can write to it at any time from now on."""
    if isinstance(buffer, np.ndarray) and not is_exposed(buffer):
        _exposed[id(_memory(buffer))] = _memory(buffer)
        note()


def is_exposed(buffer: Array) -> bool:
    return id(_memory(buffer)) in _exposed
