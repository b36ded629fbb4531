"""A global counter of in-place writes, by which a cache that holds copies of weights knows that it is stale."""

import weakref

import numpy as np

from netapix.backends.types import Array

version = 0  # rises with every write that we know of
_exposed: "weakref.WeakValueDictionary[int, Array]" = weakref.WeakValueDictionary()  # by id


def bump_version() -> None:
    """Record that some tensor was written in place."""
    global version
    version += 1


def mark_exposed(buffer: Array) -> None:
    """Record that user code holds this buffer, and so can write to it at any time without our knowledge."""
    if isinstance(buffer, np.ndarray) and not is_exposed(buffer):
        base = _base_array(buffer)
        _exposed[id(base)] = base
        bump_version()


def is_exposed(buffer: Array) -> bool:
    return id(_base_array(buffer)) in _exposed


def _base_array(buffer: Array) -> Array:
    return buffer.base if isinstance(buffer.base, np.ndarray) else buffer
