"""A global counter of in-place writes, by which a cache that holds copies of weights knows that it is stale."""

import weakref
from collections.abc import Iterable

import numpy as np

from netapix.backends.types import Array

version = 0  # rises with every write that we know of
_frozen_version = 0  # `version` at the last write that could have been to a frozen weight
_exposed: "weakref.WeakValueDictionary[int, Array]" = weakref.WeakValueDictionary()  # by id
_trained: "weakref.WeakValueDictionary[int, Array]" = weakref.WeakValueDictionary()


def bump_version() -> None:
    """Record that some tensor was written in place."""
    global version, _frozen_version
    version += 1
    _frozen_version = version


def bump_trained_version(buffers: Iterable[Array] = ()) -> None:
    """Record a write to trained buffers only, and count `buffers` as trained from now on.

    Any other buffer keeps its `version_of`, so a frozen weight is not quantized again after each update.
    """
    global version
    version += 1
    for base in map(_base_array, buffers):
        if isinstance(base, np.ndarray) and id(base) not in _trained:
            _trained[id(base)] = base


def version_of(buffer: Array) -> int:
    """A number that rises with every write that could have been to this buffer, which is on the host."""
    return version if id(_base_array(buffer)) in _trained else _frozen_version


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
