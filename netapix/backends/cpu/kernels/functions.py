"""The functions of `backends.functions`, on vectors. Each is within a few units of float32's last place."""

from __future__ import annotations

import math

from netapix.backends.cpu.compiler.simd import (
    Floats,
    Vector,
    equal,
    exponent_of,
    inline,
    load,
    maximum,
    power,
    power_of_two,
    splat,
    sqrt,
    store,
    where,
)
from netapix.backends.functions import CODE, LEAK

LINEAR = CODE["linear"]
RELU = CODE["relu"]
LEAKY = CODE["leaky"]
LOGISTIC = CODE["logistic"]
TANH = CODE["th"]
SOFTPLUS = CODE["softplus"]
GELU = CODE["gelu"]
SILU = CODE["silu"]
RELU6 = CODE["relu6"]
HARDSIGMOID = CODE["hardsigmoid"]
HARDSWISH = CODE["hardswish"]
ABS = CODE["abs"]
EXP = CODE["exp"]
LOG = CODE["log"]
SQRT = CODE["sqrt"]
SIN = CODE["sin"]
COS = CODE["cos"]
ADD = CODE["add"]
SUBTRACT = CODE["subtract"]
MULTIPLY = CODE["multiply"]
DIVIDE = CODE["divide"]
POWER = CODE["power"]
MAXIMUM = CODE["maximum"]
MINIMUM = CODE["minimum"]
MASK = CODE["mask"]
LESS = CODE["less"]
LESS_EQUAL = CODE["less_equal"]
EQUAL = CODE["equal"]

ROUNDER = 1.5 * 2**23  # adding this to a float32 pushes its fraction out
LN2_HIGH = 0.693359375  # few enough bits that multiples of it are exact
LN2_LOW = math.log(2) - LN2_HIGH
PI_HIGH, PI_MIDDLE = 3.140625, 9.67502593994140625e-4  # likewise
PI_LOW = math.pi - PI_HIGH - PI_MIDDLE
LARGEST_ANGLE = 8192
LOG2_E = 1 / math.log(2)
ROOT_HALF = math.sqrt(0.5)
NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)


@inline
def exp(x: Vector) -> Vector:
    """For x up to 88, which is more than stable formulas need: 2ⁿ·eʳ with a whole n and a small r."""
    x = where(x < -88, -88, x)
    n = (x * LOG2_E + ROUNDER) - ROUNDER
    r = (x - n * LN2_HIGH) - n * LN2_LOW
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040)))))))
    return series * power_of_two(where(n > -127, n, -127))


@inline
def any_exp(x: Vector) -> Vector:
    half = exp(0.5 * where(x > 89, 89, x))  # 2ⁿ alone would overflow before the result does
    return where(x < 80, exp(where(x < 80, x, 0)), half * half)


@inline
def log(x: Vector) -> Vector:
    """n·ln 2 + 2·atanh((m - 1) / (m + 1)), where x = 2ⁿ·m and m is near 1."""
    n = exponent_of(where(x > 2.0**127, 2.0**127, x) * ROOT_HALF)
    m = 0.5 * (x * power_of_two(-n))
    s = (m - 1) / (m + 1)
    q = s * s
    result = (n + 1) * LN2_HIGH + ((n + 1) * LN2_LOW + 2 * s * (1 + q * (1 / 3 + q * (1 / 5 + q * (1 / 7 + q / 9)))))
    return where(x > 0, where(x < math.inf, result, x), where(equal(x, 0), -math.inf, math.nan))


@inline
def sine(x: Vector, half_turns: float) -> Vector:
    """sin(x + half_turns·π), for x up to LARGEST_ANGLE."""
    n = (x * (1 / math.pi) + half_turns + ROUNDER) - ROUNDER
    k = n - half_turns
    r = ((x - k * PI_HIGH) - k * PI_MIDDLE) - k * PI_LOW
    q = r * r
    series = r + r * q * (-1 / 6 + q * (1 / 120 + q * (-1 / 5040 + q * (1 / 362880 + q * (-1 / 39916800)))))
    return where(equal(0.5 * n, (0.5 * n + ROUNDER) - ROUNDER), series, -series)


@inline
def clipped(x: Vector, most: float) -> Vector:
    return where(x < 0, 0, where(x > most, most, x))


@inline
def add_compensated(total: Floats, error: Floats, term: Vector) -> None:
    """Kahan's summation, whose rounding does not grow with the number of terms. Both are whole vectors."""
    before = load(total)
    term = term - load(error)
    store(total, before + term)
    lost = ((before + term) - before) - term
    store(error, where(abs(lost) < math.inf, lost, 0))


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
    small = exp(-2 * abs(x))
    q = x * x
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
    if kind == GELU:
        return x * normal_cdf(x)
    if kind == SILU:
        return x * logistic(x)
    if kind == RELU6:
        return clipped(x, 6)
    gate = clipped(x * (1 / 6) + 0.5, 1)
    return gate if kind == HARDSIGMOID else x * gate


@inline
def activation_gradient(y: Vector, dy: Vector, kind: int) -> Vector:
    """The gradient before an activation, from the one after it and from `y`: the output or input that it saves."""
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
    if kind == GELU:
        return dy * (normal_cdf(y) + y * NORMAL_PEAK * exp(-0.5 * y * y))
    if kind == SILU:
        gate = logistic(y)
        return dy * gate * (1 + y * (1 - gate))
    if kind == RELU6:
        return where(y > 0, where(y < 6, dy, 0), 0)
    if kind == HARDSIGMOID:
        return where(y > 0, where(y < 1, dy * (1 / 6), 0), 0)
    return where(abs(y) < 3, dy * (y * (1 / 3) + 0.5), where(y > 0, dy, 0))


@inline
def unary(x: Vector, kind: int) -> Vector:
    if kind == ABS:
        return abs(x)
    if kind == EXP:
        return any_exp(x)
    if kind == LOG:
        return log(x)
    if kind == SQRT:
        return sqrt(x)
    if kind == SIN:
        return sine(x, 0.0)
    if kind == COS:
        return sine(x, 0.5)
    return activate(x, kind)


@inline
def unary_gradient(saved: Vector, dy: Vector, kind: int) -> Vector:
    if kind == ABS:
        return dy * sign(saved)
    if kind == EXP:
        return dy * saved
    if kind == LOG:
        return dy / saved
    if kind == SQRT:
        return 0.5 * dy / saved
    if kind == SIN:
        return dy * sine(saved, 0.5)
    if kind == COS:
        return -dy * sine(saved, 0.0)
    return activation_gradient(saved, dy, kind)


@inline
def binary(a: Vector, b: Vector, kind: int) -> Vector:
    if kind == ADD:
        return a + b
    if kind == SUBTRACT:
        return a - b
    if kind == MULTIPLY:
        return a * b
    if kind == DIVIDE:
        return a / b
    if kind == POWER:
        return power(a, b)
    if kind == MAXIMUM:
        return maximum(a, b)
    if kind == MINIMUM:
        return -maximum(-a, -b)
    if kind == MASK:
        return where(equal(b, 0), 0, a)
    less = where(a < b, 1, 0)
    same = where(equal(a, b), 1, 0)
    return less if kind == LESS else same if kind == EQUAL else less + same
