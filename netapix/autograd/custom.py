"""User-defined ops, and the check of any gradient against finite differences."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from netapix.autograd.graph import no_grad, set_grad_enabled
from netapix.autograd.tensor import Operand, Tensor, as_tensor, record_op
from netapix.backends import replay
from netapix.backends.types import Array, Shape
from netapix.errors import GradientError, ShapeError

_MIN_GRADIENT_SCALE = 0.01  # below this, errors are measured in absolute terms


def operation(forward: Callable[..., tuple[Array, Callable[[Array], Any]]]) -> Callable[..., Tensor]:
    """Make an op from a function on arrays, which returns its result and its backward function.

    The backward function maps the result's gradient to one gradient, or None, for each positional argument. Keyword
    arguments are passed on as they are.
    """

    @functools.wraps(forward)
    def apply(*operands: Operand, **kwargs: Any) -> Tensor:
        # A recorded step is replayed as kernel calls alone, which would leave out the user's Python code.
        replay.refuse_while_recording(f"calls {forward.__name__}, an op on arrays")
        inputs = [as_tensor(operand) for operand in operands]
        output, user_backward = forward(*(tensor.data for tensor in inputs), **kwargs)
        shapes = [tensor.shape for tensor in inputs]
        dtypes = [tensor.as_float().dtype for tensor in inputs]
        xp = inputs[0].backend.xp

        def backward(grad_output: Array) -> Sequence[Array | None]:
            gradients = user_backward(grad_output)
            if not isinstance(gradients, tuple | list):
                gradients = [gradients]
            _check_gradient_shapes(forward.__name__, gradients, shapes)
            return [
                None if gradient is None else xp.asarray(gradient, dtype, order="C")
                for gradient, dtype in zip(gradients, dtypes, strict=True)
            ]

        # Array expressions may give strided results, or wider types than kernels accept.
        output = xp.asarray(output, np.result_type(*dtypes), order="C")
        return record_op(forward.__name__, output, inputs, backward)

    return apply


def _check_gradient_shapes(op_name: str, gradients: Sequence[Array | None], input_shapes: list[Shape]) -> None:
    shapes = [None if gradient is None else np.shape(gradient) for gradient in gradients]
    shapes_match = all(shape in (None, expected) for shape, expected in zip(shapes, input_shapes, strict=False))
    if len(shapes) != len(input_shapes) or not shapes_match:
        raise ShapeError(f"{op_name} gave gradients of shapes {shapes} for inputs of shapes {input_shapes}")


def check_gradients(
    function: Callable[..., Tensor], *inputs: Operand, tolerance: float = 1e-6, step: float = 1e-6
) -> float:
    """Compare a function's gradients with central differences, in float64.

    Returns the worst error, relative to that input's largest slope, and raises `GradientError` if it exceeds
    `tolerance`. Inputs should keep clear of corners, such as zero for ReLU.
    """
    leaves = [Tensor(value, requires_grad=True, dtype=np.float64) for value in inputs]
    with set_grad_enabled(enabled=True):
        output = function(*leaves)
        # A plain sum would hide errors that cancel, as they do under softmax.
        projection = np.random.default_rng(0).standard_normal(output.shape)
        output.backward(projection)

    def projected_output() -> float:
        with no_grad():
            return float((function(*leaves).numpy() * projection).sum())

    max_error = 0.0
    for input_index, leaf in enumerate(leaves):
        analytical = np.zeros(leaf.shape) if leaf.grad is None else leaf.grad.numpy()
        numerical = _central_differences(projected_output, leaf, step)
        errors = np.abs(analytical - numerical) / max(np.abs(numerical).max(), _MIN_GRADIENT_SCALE)
        if not errors.max() <= tolerance:  # a NaN fails too
            index = tuple(map(int, np.unravel_index(errors.argmax(), leaf.shape)))
            raise GradientError(
                f"input {input_index} at {index}: "
                f"backward gives {analytical[index]:.6g}, but finite differences give {numerical[index]:.6g}"
            )
        max_error = max(max_error, float(errors.max()))
    return max_error


def _central_differences(function: Callable[[], float], leaf: Tensor, step: float) -> Array:
    """The numerical gradient of `function` with respect to `leaf`, which is perturbed in place and restored."""
    gradient = np.zeros(leaf.shape)
    for index, value in np.ndenumerate(leaf.numpy()):
        leaf.data[index] = value + step
        above = function()
        leaf.data[index] = value - step
        below = function()
        leaf.data[index] = value
        gradient[index] = (above - below) / (2 * step)
    return gradient
