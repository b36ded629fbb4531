"""The element-wise functions, such as activations, on SIMD vectors. `backends.functions` has their NumPy forms.

Most are within a few ulps of float32. `normal_cdf` and the softplus gradient have only a small absolute error.
"""

from __future__ import annotations

import math

from netapix.backends.cpu.compiler.simd import (
    ROUNDING_BIAS,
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

LN2_HIGH = 0.693359375  # few enough bits that multiples of it are exact
LN2_LOW = math.log(2) - LN2_HIGH
PI_HIGH = 3.140625  # likewise
PI_MIDDLE = 9.67502593994140625e-4
PI_LOW = math.pi - PI_HIGH - PI_MIDDLE
MAX_ANGLE = 8192  # the largest magnitude that `sine` takes
LOG2_E = 1 / math.log(2)
SQRT_HALF = math.sqrt(0.5)
INVERSE_SQRT_2PI = 1 / math.sqrt(2 * math.pi)


@inline
def exp(x: Vector) -> Vector:
    """eˣ for x up to 88, which is more than stable formulas need. It is 2ⁿ·eʳ, with an integer n and a small r."""
    x = where(x < -88, -88, x)  # here n is -127, for which `power_of_two` gives 0
    n = (x * LOG2_E + ROUNDING_BIAS) - ROUNDING_BIAS
    r = (x - n * LN2_HIGH) - n * LN2_LOW
    # A minimax polynomial, within 4e-9 of eʳ.
    tail = 0.4999999345 + r * (0.1666652063 + r * (0.0416683879 + r * (0.0083687173 + r * 0.001381461)))
    return (1 + r * (1 + r * tail)) * power_of_two(n)


@inline
def exp_full_range(x: Vector) -> Vector:
    """eˣ for any x, with overflow to infinity."""
    half = exp(0.5 * where(x > 89, 89, x))  # 2ⁿ alone would overflow before the result does
    return where(x < 80, exp(where(x < 80, x, 0)), half * half)


@inline
def log(x: Vector) -> Vector:
    """ln x = (n + 1)·ln 2 + 2·atanh((m - 1) / (m + 1)), where x = 2ⁿ⁺¹·m and m is near 1."""
    n = exponent_of(where(x > 2.0**127, 2.0**127, x) * SQRT_HALF)
    m = 0.5 * (x * power_of_two(-n))
    s = (m - 1) / (m + 1)
    q = s * s
    result = (n + 1) * LN2_HIGH + ((n + 1) * LN2_LOW + 2 * s * (1 + q * (1 / 3 + q * (1 / 5 + q * (1 / 7 + q / 9)))))
    positive_result = where(x < math.inf, result, x)
    other_result = where(equal(x, 0), -math.inf, math.nan)
    return where(x > 0, positive_result, other_result)


@inline
def sine(x: Vector, half_turns: float) -> Vector:
    """sin(x + half_turns·π), for x up to `MAX_ANGLE`. It is ±sin r, where the angle is nπ + r and |r| ≤ π/2."""
    n = (x * (1 / math.pi) + half_turns + ROUNDING_BIAS) - ROUNDING_BIAS
    k = n - half_turns
    r = ((x - k * PI_HIGH) - k * PI_MIDDLE) - k * PI_LOW
    q = r * r
    series = r + r * q * (-1 / 6 + q * (1 / 120 + q * (-1 / 5040 + q * (1 / 362880 + q * (-1 / 39916800)))))
    is_even = equal(0.5 * n, (0.5 * n + ROUNDING_BIAS) - ROUNDING_BIAS)
    return where(is_even, series, -series)


@inline
def larger(a: Vector, b: Vector) -> Vector:
    """A maximum in one instruction. Unlike `maximum`, it loses a NaN in `a`."""
    return where(a > b, a, b)


@inline
def clamp(x: Vector, upper: float) -> Vector:
    """x limited to [0, upper]."""
    return where(x < 0, 0, where(x > upper, upper, x))


@inline
def kahan_add(total: Floats, error: Floats, term: Vector) -> None:
    """total += term by Kahan's summation, whose error does not grow with the count. It loads whole vectors."""
    previous = load(total)
    term = term - load(error)
    store(total, previous + term)
    rounding_error = ((previous + term) - previous) - term
    store(error, where(abs(rounding_error) < math.inf, rounding_error, 0))  # else an infinite total would turn NaN


@inline
def logistic(x: Vector) -> Vector:
    exponential = exp(-abs(x))
    return where(x < 0, exponential, 1) / (1 + exponential)


@inline
def softplus(x: Vector) -> Vector:
    # ln(1 + e) = 2·atanh(e / (2 + e)), whose series is short for e at most 1.
    exponential = exp(-abs(x))
    s = exponential / (2 + exponential)
    q = s * s
    tail = 2 * s * (1 + q * (1 / 3 + q * (1 / 5 + q * (1 / 7 + q * (1 / 9 + q * (1 / 11 + q * (1 / 13)))))))
    return where(x < 0, 0, x) + tail


@inline
def tanh(x: Vector) -> Vector:
    exponential = exp(-2 * abs(x))
    q = x * x
    magnitude = (1 - exponential) / (1 + exponential)
    near_zero = x * (1 + q * (-1 / 3 + q * (2 / 15 + q * (-17 / 315))))  # where the quotient would cancel
    return where(abs(x) < 0.2, near_zero, where(x < 0, -magnitude, magnitude))


@inline
def normal_cdf(x: Vector) -> Vector:
    """Φ(x), by Abramowitz and Stegun's formula 7.1.26."""
    t = 1 / (1 + 0.3275911 * SQRT_HALF * abs(x))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    tail = 0.5 * series * exp(-0.5 * x * x)
    return where(x < 0, tail, 1 - tail)


@inline
def sign(x: Vector) -> Vector:
    return where(x > 0, 1, where(x < 0, -1, x))


@inline
def activate(x: Vector, activation: int) -> Vector:
    """Apply an activation. Its code is a compile-time constant, so only one branch remains."""
    if activation == LINEAR:
        return x
    if activation == RELU:
        return where(x < 0, 0, x)
    if activation == LEAKY:
        return where(x < 0, LEAK * x, x)
    if activation == LOGISTIC:
        return logistic(x)
    if activation == TANH:
        return tanh(x)
    if activation == SOFTPLUS:
        return softplus(x)
    if activation == GELU:
        return x * normal_cdf(x)
    if activation == SILU:
        return x * logistic(x)
    if activation == RELU6:
        return clamp(x, 6)
    gate = clamp(x * (1 / 6) + 0.5, 1)
    return gate if activation == HARDSIGMOID else x * gate


@inline
def activation_gradient(saved: Vector, dy: Vector, activation: int) -> Vector:
    """The gradient before an activation, from `dy` after it.

    `saved` is its input for GELU, SiLU and hardswish, and otherwise its output.
    """
    if activation == LINEAR:
        return dy
    if activation == RELU:
        return where(saved > 0, dy, 0)
    if activation == LEAKY:
        return where(saved > 0, dy, LEAK * dy)
    if activation == LOGISTIC:
        return dy * saved * (1 - saved)
    if activation == TANH:
        return dy * (1 - saved * saved)
    if activation == SOFTPLUS:
        return dy * (splat(1) - exp(-saved))
    if activation == GELU:
        return dy * (normal_cdf(saved) + saved * INVERSE_SQRT_2PI * exp(-0.5 * saved * saved))
    if activation == SILU:
        gate = logistic(saved)
        return dy * gate * (1 + saved * (1 - gate))
    if activation == RELU6:
        return where(saved > 0, where(saved < 6, dy, 0), 0)
    if activation == HARDSIGMOID:
        return where(saved > 0, where(saved < 1, dy * (1 / 6), 0), 0)
    return where(abs(saved) < 3, dy * (saved * (1 / 3) + 0.5), where(saved > 0, dy, 0))  # HARDSWISH


@inline
def unary(x: Vector, function: int) -> Vector:
    if function == ABS:
        return abs(x)
    if function == EXP:
        return exp_full_range(x)
    if function == LOG:
        return log(x)
    if function == SQRT:
        return sqrt(x)
    if function == SIN:
        return sine(x, 0.0)
    if function == COS:
        return sine(x, 0.5)
    return activate(x, function)


@inline
def unary_gradient(saved: Vector, dy: Vector, function: int) -> Vector:
    """The gradient before `unary`, from `dy` after it.

    `saved` is the output for exp and sqrt, and the input for abs, log, sin and cos. For an activation, it is as in
    `activation_gradient`.
    """
    if function == ABS:
        return dy * sign(saved)
    if function == EXP:
        return dy * saved
    if function == LOG:
        return dy / saved
    if function == SQRT:
        return 0.5 * dy / saved
    if function == SIN:
        return dy * sine(saved, 0.5)
    if function == COS:
        return -dy * sine(saved, 0.0)
    return activation_gradient(saved, dy, function)


@inline
def binary(a: Vector, b: Vector, function: int) -> Vector:
    """function(a, b). A comparison gives 1 or 0, and `MASK` gives `a` where `b` is not 0, and 0 elsewhere."""
    if function == ADD:
        return a + b
    if function == SUBTRACT:
        return a - b
    if function == MULTIPLY:
        return a * b
    if function == DIVIDE:
        return a / b
    if function == POWER:
        return power(a, b)
    if function == MAXIMUM:
        return maximum(a, b)
    if function == MINIMUM:
        return -maximum(-a, -b)
    if function == MASK:
        return where(equal(b, 0), 0, a)
    is_less = where(a < b, 1, 0)
    is_equal = where(equal(a, b), 1, 0)
    if function == LESS:
        return is_less
    if function == EQUAL:
        return is_equal
    return is_less + is_equal  # LESS_EQUAL
