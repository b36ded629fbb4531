"""Ops that users define, and the check of any gradient against finite differences."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from netapix.autograd.graph import no_grad, tracking
from netapix.autograd.tensor import Operand, Tensor, as_tensor, derive
from netapix.backends import replay
from netapix.backends.types import Array
from netapix.errors import GradientError, ShapeError


def operation(forward: Callable[..., tuple[Array, Callable[[Array], Any]]]) -> Callable[..., Tensor]:
    """Make an op from a function on arrays, which returns its result and its backward function.

    That function maps the result's gradient to one gradient, or None, for each positional argument. Keyword
    arguments are passed on as they are.
    """

    @functools.wraps(forward)
    def apply(*operands: Operand, **settings: Any) -> Tensor:
        replay.refuse_while_recording(f"calls {forward.__name__}, an op on arrays")
        inputs = [as_tensor(operand) for operand in operands]
        result, backward = forward(*(tensor.data for tensor in inputs), **settings)
        shapes = [tensor.shape for tensor in inputs]
        dtypes = [tensor.floating().dtype for tensor in inputs]
        xp = inputs[0].backend.xp

        def checked_backward(dy: Array) -> Sequence[Array | None]:
            gradients = backward(dy)
            gradients = gradients if isinstance(gradients, tuple | list) else [gradients]
            found = [shape if dx is None else np.shape(dx) for dx, shape in zip(gradients, shapes, strict=False)]
            if len(gradients) != len(shapes) or found != shapes:
                found = [None if dx is None else np.shape(dx) for dx in gradients]
                raise ShapeError(f"{forward.__name__} gave gradients of shapes {found} for inputs of shapes {shapes}")
            pairs = zip(gradients, dtypes, strict=True)
            return [None if dx is None else xp.asarray(dx, dtype, order="C") for dx, dtype in pairs]

        # Array expressions may give strided results, or wider types than kernels accept.
        return derive(
            forward.__name__, xp.asarray(result, np.result_type(*dtypes), order="C"), inputs, checked_backward
        )

    return apply


def check_gradients(
    function: Callable[..., Tensor], *inputs: Operand, tolerance: float = 1e-6, step: float = 1e-6
) -> float:
    """Compare a function's gradients with central differences, in float64.

    Returns the worst error, relative to that input's largest slope, and raises `GradientError` if it exceeds
    `tolerance`. Inputs should keep clear of corners, such as zero for ReLU.
    """
    leaves = [Tensor(value, requires_grad=True, dtype=np.float64) for value in inputs]
    with tracking(True):
        output = function(*leaves)
        # A plain sum would hide errors that cancel, as they do under softmax.
        probe = np.random.default_rng(0).standard_normal(output.shape)
        output.backward(probe)

    def probed(leaf: Tensor, place: tuple[int, ...], value: float) -> float:
        leaf.data[place] = value
        with no_grad():
            return float((function(*leaves).numpy() * probe).sum())

    worst = 0.0
    for index, leaf in enumerate(leaves):
        claimed = np.zeros(leaf.shape) if leaf.grad is None else leaf.grad.numpy()
        measured = np.zeros(leaf.shape)
        for place, value in np.ndenumerate(leaf.numpy()):
            measured[place] = (probed(leaf, place, value + step) - probed(leaf, place, value - step)) / (2 * step)
            leaf.data[place] = value
        errors = np.abs(claimed - measured) / max(np.abs(measured).max(), 0.01)
        if not errors.max() <= tolerance:
            place = tuple(map(int, np.unravel_index(errors.argmax(), leaf.shape)))
            raise GradientError(
                f"input {index} at {place}: "
                f"backward gives {claimed[place]:.6g}, but finite differences give {measured[place]:.6g}"
            )
        worst = max(worst, float(errors.max()))
    return worst
