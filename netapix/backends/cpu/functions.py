"""Activations and the functions under them, on vectors. Each is within a few units of float32's last place."""

from __future__ import annotations

import math

from netapix.backends.cpu.simd import Vector, inline, power_of_two, splat, where
from netapix.backends.types import LEAK, POINTWISE

LINEAR, RELU, LEAKY, LOGISTIC, TANH, SOFTPLUS, GELU = range(len(POINTWISE))
ROUNDER = 1.5 * 2**23  # adding this to a float32 pushes its fraction out
LN2_HIGH = 0.693359375  # few enough bits that multiples of it are exact
LN2_LOW = math.log(2) - LN2_HIGH
LOG2_E, ROOT_HALF, NORMAL_PEAK = 1 / math.log(2), math.sqrt(0.5), 1 / math.sqrt(2 * math.pi)


@inline
def exp(x: Vector) -> Vector:
    """For x at most 0, which is all that stable formulas need: 2ⁿ·eʳ with a whole n and a small r."""
    x = where(x < -88, -88, x)
    n = (x * LOG2_E + ROUNDER) - ROUNDER
    r = (x - n * LN2_HIGH) - n * LN2_LOW
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040)))))))
    return series * power_of_two(where(n > -127, n, -127))


@inline
def logistic(x: Vector) -> Vector:
    small = exp(-abs(x))
    return where(x < 0, small, 1) / (1 + small)


@inline
def softplus(x: Vector) -> Vector:
    # ln(1 + e) = 2·atanh(e / (2 + e)), whose series is short for e at most 1.
    small = exp(-abs(x))
    s = small / (2 + small)
    q = s * s
    tail = 2 * s * (1 + q * (1 / 3 + q * (1 / 5 + q * (1 / 7 + q * (1 / 9 + q * (1 / 11 + q * (1 / 13)))))))
    return where(x < 0, 0, x) + tail


@inline
def tanh(x: Vector) -> Vector:
    small, q = exp(-2 * abs(x)), x * x
    size = (1 - small) / (1 + small)
    near_zero = x * (1 + q * (-1 / 3 + q * (2 / 15 + q * (-17 / 315))))  # where the quotient would cancel
    return where(abs(x) < 0.2, near_zero, where(x < 0, -size, size))


@inline
def normal_cdf(x: Vector) -> Vector:
    """Abramowitz and Stegun's 7.1.26."""
    t = 1 / (1 + 0.3275911 * ROOT_HALF * abs(x))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    tail = 0.5 * series * exp(-0.5 * x * x)
    return where(x < 0, tail, 1 - tail)


@inline
def sign(x: Vector) -> Vector:
    return where(x > 0, 1, where(x < 0, -1, x))


@inline
def activate(x: Vector, kind: int) -> Vector:
    if kind == LINEAR:
        return x
    if kind == RELU:
        return where(x < 0, 0, x)
    if kind == LEAKY:
        return where(x < 0, LEAK * x, x)
    if kind == LOGISTIC:
        return logistic(x)
    if kind == TANH:
        return tanh(x)
    if kind == SOFTPLUS:
        return softplus(x)
    return x * normal_cdf(x)


@inline
def through(y: Vector, dy: Vector, kind: int) -> Vector:
    """The gradient before an activation, from its output `y` (for GELU, its input) and the gradient after it."""
    if kind == LINEAR:
        return dy
    if kind == RELU:
        return where(y > 0, dy, 0)
    if kind == LEAKY:
        return where(y > 0, dy, LEAK * dy)
    if kind == LOGISTIC:
        return dy * y * (1 - y)
    if kind == TANH:
        return dy * (1 - y * y)
    if kind == SOFTPLUS:
        return dy * (splat(1) - exp(-y))
    return dy * (normal_cdf(y) + y * NORMAL_PEAK * exp(-0.5 * y * y))
