"""The forward and backward passes of `Tensor`'s arithmetic, on raw buffers.

Each op returns its output and its backward function, like `jax.vjp`. That function keeps alive only the buffers which
it needs, so that a recording can reuse the others.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from netapix.autograd import primitives
from netapix.autograd.graph import Backward
from netapix.backends.functions import UNARY
from netapix.backends.reference import Backend
from netapix.backends.types import Array

# Maps the output's gradient to that of one operand, before the sum over the broadcast axes.
_GradientRule: TypeAlias = Callable[[Array], Array]

_COMPARISONS = ("less", "less_equal", "equal")


def unary(backend: Backend, x: Array, function: str) -> tuple[Array, Backward]:
    """One of `functions.UNARY`."""
    output = primitives.unary(backend, x, function)
    saved = x if UNARY[function].saves == "input" else output

    def backward(grad_output: Array) -> list[Array]:
        return [primitives.unary_backward(backend, saved, grad_output, function)]

    return output, backward


def binary(
    backend: Backend, a: Array, b: Array, function: str, needs_input_grad: tuple[bool, bool]
) -> tuple[Array, Backward | None]:
    """One of `functions.BINARY`, with broadcasting. A comparison has no backward function."""
    output = primitives.binary(backend, a, b, function)
    if function in _COMPARISONS or not any(needs_input_grad):
        return output, None

    all_rules = _gradient_rules(backend, function, a, b, output)
    rules = [rule if is_needed else None for rule, is_needed in zip(all_rules, needs_input_grad, strict=True)]
    shapes = (a.shape, b.shape)

    def backward(grad_output: Array) -> list[Array | None]:
        return [
            None if rule is None else primitives.sum_to(backend, rule(grad_output), shape)
            for rule, shape in zip(rules, shapes, strict=True)
        ]

    return output, backward


def matmul(backend: Backend, a: Array, b: Array, needs_input_grad: tuple[bool, bool]) -> tuple[Array, Backward]:
    """a @ b, for operands of at least two axes."""
    needs_grad_a, needs_grad_b = needs_input_grad

    def backward(grad_output: Array) -> list[Array | None]:
        grad_a = None
        grad_b = None
        if needs_grad_a:
            grad_a = primitives.matmul(backend, grad_output, b, transpose_b=True)
            grad_a = primitives.sum_to(backend, grad_a, a.shape)
        if needs_grad_b:
            grad_b = primitives.matmul(backend, a, grad_output, transpose_a=True)
            grad_b = primitives.sum_to(backend, grad_b, b.shape)
        return [grad_a, grad_b]

    return primitives.matmul(backend, a, b), backward


def reduce_sum(backend: Backend, x: Array, axes: Sequence[int], scale: float | None) -> tuple[Array, Backward]:
    """The sum over `axes`, which are kept. A `scale` makes it a mean."""
    input_shape = x.shape

    def backward(grad_output: Array) -> list[Array]:
        if scale is not None:
            grad_output = _apply(backend, "multiply", grad_output, scale)
        return [primitives.broadcast(backend, grad_output, input_shape)]

    return primitives.reduce(backend, x, "add", axes, 1 if scale is None else scale), backward


def reduce_extremum(backend: Backend, x: Array, function: str, axes: Sequence[int]) -> tuple[Array, Backward]:
    """The `maximum` or `minimum` over `axes`, which are kept. Ties share the gradient evenly."""
    output = primitives.reduce(backend, x, function, axes)

    def backward(grad_output: Array) -> list[Array]:
        is_extremum = _apply(backend, "equal", x, output)
        # At least 1, since a NaN extremum equals nothing.
        tie_count = _apply(backend, "maximum", primitives.reduce(backend, is_extremum, "add", axes), 1)
        grad_per_tie = _apply(backend, "divide", grad_output, tie_count)
        del tie_count  # so that the result can reuse its memory
        return [_apply(backend, "multiply", is_extremum, grad_per_tie)]

    return output, backward


def _gradient_rules(
    backend: Backend, function: str, a: Array, b: Array, output: Array
) -> tuple[_GradientRule, _GradientRule | None]:
    """The rules for `a` and for `b`, where output = function(a, b). Each keeps alive only the buffers that it names."""
    match function:
        case "add":
            return lambda grad: grad, lambda grad: grad
        case "subtract":
            return lambda grad: grad, lambda grad: _apply(backend, "multiply", grad, -1)
        case "multiply":
            return lambda grad: _apply(backend, "multiply", grad, b), lambda grad: _apply(backend, "multiply", grad, a)
        case "divide":
            return lambda grad: _apply(backend, "divide", grad, b), lambda grad: _grad_divisor(backend, grad, b, output)
        case "power":
            return lambda grad: _grad_base(backend, grad, a, b), lambda grad: _grad_exponent(backend, grad, a, output)
        case "maximum":
            return lambda grad: _where_larger(backend, grad, a, b), lambda grad: _where_larger(backend, grad, b, a)
        case "minimum":
            return lambda grad: _where_larger(backend, grad, b, a), lambda grad: _where_larger(backend, grad, a, b)
        case "mask":  # where(b != 0, a, 0)
            return lambda grad: _apply(backend, "mask", grad, b), None
    raise NotImplementedError(function)


def _grad_divisor(backend: Backend, grad: Array, divisor: Array, quotient: Array) -> Array:
    """grad·quotient / -divisor"""
    numerator = _apply(backend, "multiply", grad, quotient)
    denominator = _apply(backend, "multiply", divisor, -1)
    return _apply(backend, "divide", numerator, denominator)


def _grad_base(backend: Backend, grad: Array, base: Array, exponent: Array) -> Array:
    """grad·exponent·base^(exponent - 1)"""
    scaled_grad = _apply(backend, "multiply", grad, exponent)
    lowered = _apply(backend, "subtract", exponent, 1)
    lowered = _apply(backend, "add", lowered, _apply(backend, "equal", exponent, 0))  # x⁰ has the slope 0, not 0·∞
    factor = _apply(backend, "power", base, lowered)
    return _apply(backend, "multiply", scaled_grad, factor)


def _grad_exponent(backend: Backend, grad: Array, base: Array, power: Array) -> Array:
    """grad·power·ln(base)"""
    scaled_grad = _apply(backend, "multiply", grad, power)
    factor = _apply(backend, "add", base, _apply(backend, "equal", base, 0))  # 0ˣ has the slope 0, not 0·∞
    factor = primitives.unary(backend, factor, "log")
    return _apply(backend, "multiply", scaled_grad, factor)


def _where_larger(backend: Backend, grad: Array, a: Array, b: Array) -> Array:
    """`grad` where a > b, half of it where a = b, and 0 elsewhere."""
    weight = _apply(backend, "less", b, a)
    weight = _apply(backend, "add", weight, _apply(backend, "multiply", _apply(backend, "equal", a, b), 0.5))
    return _apply(backend, "multiply", grad, weight)


def _apply(backend: Backend, function: str, a: Array, b: Array | float) -> Array:
    """function(a, b), where `b` may be a Python number."""
    if isinstance(b, int | float):
        b = primitives.constant(backend, b, like=a)
    return primitives.binary(backend, a, b, function)
