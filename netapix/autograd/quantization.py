"""A mode, like `torch.autocast`, in which dense and convolution ops multiply by some weights as integers."""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence

from netapix.autograd.tensor import Tensor
from netapix.backends.types import Quantization


class _Mode(threading.local):
    weights: Sequence[tuple[Tensor, Quantization]] = ()


_mode = _Mode()


@contextlib.contextmanager
def quantizing(weights: Iterable[tuple[Tensor, Quantization]]) -> Iterator[None]:
    """A block in which this thread's products with these weights may be integer ones. Gradients stay float32."""
    previous = _mode.weights
    _mode.weights = list(weights)
    try:
        yield
    finally:
        _mode.weights = previous


def quantization_of(weight: Tensor) -> Quantization | None:
    """How to multiply by `weight`, if it is one of the block's or a reshaped view of one, and else None."""
    for candidate, quantization in _mode.weights:
        if candidate.size == weight.size and candidate.buffer.ctypes.data == weight.buffer.ctypes.data:
            return quantization
    return None
