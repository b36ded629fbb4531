"""Checks on an op's operands. Kernels trust their arguments, so nothing reaches one without passing here."""

import operator
from typing import Any

from netapix.autograd.graph import mode
from netapix.autograd.tensor import Operand, Tensor, as_tensor
from netapix.backends import functions
from netapix.backends.types import Array, Shape
from netapix.errors import ConfigError, ShapeError, suggestion

SOFTMAXES = ("softmax", "channel_softmax")
ACTIVATIONS = (*functions.ACTIVATIONS, *SOFTMAXES)
ACTIVATION_SPELLINGS = {"tanh": "th", "sigmoid": "logistic", "swish": "silu"}


def checked(value: Operand, what: str, ndim: int | None = None) -> Tensor:
    tensor = as_tensor(value).floating()
    if ndim is not None and tensor.ndim != ndim:
        layout = " (sample, row, column, channel)" if what == "images" else ""
        raise ShapeError(f"{what} must have {ndim} axes{layout}, not shape {tensor.shape}")
    if tensor.size == 0:
        raise ShapeError(f"{what} must not be empty, as shape {tensor.shape} is")
    return tensor


def cast_like(lead: Tensor, value: Operand, what: str, shape: Shape | None = None) -> Tensor:
    """`value` in the precision of `lead`, whose device it must share."""
    tensor = checked(lead.operand(value), what)
    if shape is not None and tensor.shape != shape:
        raise ShapeError(f"{what} must have shape {shape}, not {tensor.shape}")
    return tensor if tensor.dtype == lead.dtype else tensor.converted(lead.backend, lead.dtype)


def whole(value: Any, what: str, least: int = 1) -> int:
    try:
        if least <= operator.index(value) < 2**31:
            return operator.index(value)
    except TypeError:
        pass
    raise ConfigError(f"{what} must be a whole number from {least} up, not {value!r}")


def known(activation: str) -> str:
    name = ACTIVATION_SPELLINGS.get(activation, activation)
    if name not in ACTIVATIONS:
        raise ConfigError(f"unknown activation '{activation}'; {suggestion(str(activation), ACTIVATIONS)}")
    return name


def fusable(activation: str, backward: bool = True) -> tuple[str, str]:
    """An activation as (what a kernel can apply on its way out, what is left to apply after).

    Unless the `backward` pass needs its derivative from its output, a kernel can apply any but a softmax.
    """
    name = known(activation)
    return (name, "linear") if name in (functions.FUSABLE if backward else functions.ACTIVATIONS) else ("linear", name)


def tracked(*tensors: Tensor | None) -> bool:
    return mode.tracking and any(tensor is not None and tensor.requires_grad for tensor in tensors)


class Allocator:
    """Makes an op's buffers. Unlike a tensor, it can be kept for the backward pass without keeping any values alive."""

    def __init__(self, like: Tensor, *inputs: Tensor | None) -> None:
        self.backend = like.backend
        self._dtype = like.dtype
        self._wanted = [tensor.shape if tensor is not None and tensor.requires_grad else None for tensor in inputs]

    def empty(self, shape: Shape) -> Array:
        return self.backend.empty(shape, self._dtype)

    def gradients(self) -> list[Array | None]:
        """A buffer for each input that wants a gradient."""
        return [None if shape is None else self.empty(shape) for shape in self._wanted]
