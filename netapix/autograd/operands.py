"""Validation of an op's operands. Kernels trust their arguments, so nothing reaches one without passing here."""

import contextlib
import operator
from collections.abc import Sequence
from typing import Any

from netapix.autograd.graph import mode
from netapix.autograd.tensor import Operand, Tensor, as_tensor
from netapix.backends import functions
from netapix.backends.types import Array, Shape
from netapix.errors import ConfigError, ShapeError, suggestion

SOFTMAXES = ("softmax", "channel_softmax")
ACTIVATIONS = (*functions.ACTIVATIONS, *SOFTMAXES)
ACTIVATION_SPELLINGS = {"tanh": "th", "sigmoid": "logistic", "swish": "silu"}  # alias: the config's name

INT32_LIMIT = 2**31


def as_float_tensor(value: Operand, name: str, ndim: int | None = None) -> Tensor:
    """`value` as a non-empty float tensor, with `ndim` axes if that is given. `name` is for the error message."""
    tensor = as_tensor(value).as_float()
    if ndim is not None and tensor.ndim != ndim:
        layout = " (sample, row, column, channel)" if name == "images" else ""
        raise ShapeError(f"{name} must have {ndim} axes{layout}, not shape {tensor.shape}")
    if tensor.size == 0:
        raise ShapeError(f"{name} must not be empty, as shape {tensor.shape} is")
    return tensor


def cast_like(like: Tensor, value: Operand, name: str, shape: Shape | None = None) -> Tensor:
    """`value` in the precision of `like`. It must be on the same device, and have `shape` if that is given."""
    tensor = as_float_tensor(like.coerce(value), name)
    if shape is not None and tensor.shape != shape:
        raise ShapeError(f"{name} must have shape {shape}, not {tensor.shape}")
    return tensor if tensor.dtype == like.dtype else tensor.convert(like.backend, like.dtype)


def checked_int(value: Any, name: str, minimum: int = 1) -> int:
    """`value` as an int. Raises `ConfigError` unless it is an integer of at least `minimum` that fits an int32."""
    with contextlib.suppress(TypeError):
        integer = operator.index(value)
        if minimum <= integer < INT32_LIMIT:
            return integer
    raise ConfigError(f"{name} must be a whole number from {minimum} up, not {value!r}")


def canonical_activation(activation: str) -> str:
    """An activation's name in the config language, from any of its spellings."""
    name = ACTIVATION_SPELLINGS.get(activation, activation)
    if name not in ACTIVATIONS:
        raise ConfigError(f"unknown activation '{activation}'; {suggestion(str(activation), ACTIVATIONS)}")
    return name


def split_activation(activation: str, saves_output: bool = True) -> tuple[str, str]:
    """The activation to fuse into a kernel, and the one left to apply after it. One of the two is `linear`.

    `saves_output` means that the backward pass gets the derivative from the kernel's output, which only some
    activations allow. Otherwise any but a softmax can be fused.
    """
    name = canonical_activation(activation)
    fusable = functions.FUSABLE if saves_output else functions.ACTIVATIONS
    return (name, "linear") if name in fusable else ("linear", name)


def needs_grad(*tensors: Tensor | None) -> bool:
    """True if an op on these inputs will be recorded for the backward pass."""
    return mode.is_grad_enabled and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def buffer_or_none(tensor: Tensor | None) -> Array | None:
    return None if tensor is None else tensor.buffer


class Allocator:
    """Allocates an op's buffers on the device, and in the precision, of `like`.

    A backward function can hold it without keeping any values alive, as holding a tensor would.
    """

    def __init__(self, like: Tensor, inputs: Sequence[Tensor | None] = ()) -> None:
        self.backend = like.backend
        self._dtype = like.dtype
        self._grad_shapes = [x.shape if x is not None and x.requires_grad else None for x in inputs]

    def empty(self, shape: Shape) -> Array:
        return self.backend.empty(shape, self._dtype)

    def empty_gradients(self) -> list[Array | None]:
        """An uninitialised buffer for each of the `inputs` that requires a gradient, and None for the others."""
        return [None if shape is None else self.empty(shape) for shape in self._grad_shapes]
