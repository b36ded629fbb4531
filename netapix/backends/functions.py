"""The one table of element-wise functions. Every backend, the config language and export take their names from it."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from netapix.backends.types import Array

LEAK = 0.01  # the leaky ReLU's slope below zero

_erf = np.frompyfunc(math.erf, 1, 1)


def _normal_cdf(x: Array) -> Array:
    return 0.5 + 0.5 * np.asarray(_erf(x / math.sqrt(2)), x.dtype)


def softplus(x: Array) -> Array:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def logistic(x: Array) -> Array:
    exponential = np.exp(-np.abs(x))  # at most 1, so it cannot overflow
    return np.where(x < 0, exponential, 1) / (1 + exponential)


def _hardsigmoid(x: Array) -> Array:
    return np.clip(x / 6 + 0.5, 0, 1)


class UnaryFunction(NamedTuple):
    """A function with its derivative, which takes what the forward pass `saves`: its output y, or its input x."""

    value: Callable[[Array], Array]
    derivative: Callable[[Array], Any]
    saves: Literal["input", "output"] = "output"
    is_rectifier: bool = False  # of the ReLU family, so the layer before it gets He initialisation


ACTIVATIONS = {
    "linear": UnaryFunction(lambda x: x, np.ones_like),
    "relu": UnaryFunction(lambda x: np.maximum(x, 0), lambda y: y > 0, is_rectifier=True),
    "leaky": UnaryFunction(
        lambda x: np.where(x > 0, x, LEAK * x), lambda y: np.where(y > 0, 1, y.dtype.type(LEAK)), is_rectifier=True
    ),
    "logistic": UnaryFunction(logistic, lambda y: y * (1 - y)),
    "th": UnaryFunction(np.tanh, lambda y: 1 - y * y),
    "softplus": UnaryFunction(softplus, lambda y: -np.expm1(-y)),
    "gelu": UnaryFunction(
        lambda x: x * _normal_cdf(x),
        lambda x: _normal_cdf(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi),
        saves="input",
        is_rectifier=True,
    ),
    "silu": UnaryFunction(
        lambda x: x * logistic(x), lambda x: logistic(x) * (1 + x * logistic(-x)), saves="input", is_rectifier=True
    ),
    "relu6": UnaryFunction(lambda x: np.clip(x, 0, 6), lambda y: (y > 0) & (y < 6), is_rectifier=True),
    "hardsigmoid": UnaryFunction(_hardsigmoid, lambda y: ((y > 0) & (y < 1)) / y.dtype.type(6)),
    "hardswish": UnaryFunction(
        lambda x: x * _hardsigmoid(x),
        lambda x: np.where(abs(x) < 3, x / 3 + 0.5, x > 0),
        saves="input",
        is_rectifier=True,
    ),
}
UNARY = ACTIVATIONS | {
    "abs": UnaryFunction(np.abs, np.sign, saves="input"),
    "exp": UnaryFunction(np.exp, lambda y: y),
    "log": UnaryFunction(np.log, lambda x: 1 / x, saves="input"),
    "sqrt": UnaryFunction(np.sqrt, lambda y: 0.5 / y),
    "sin": UnaryFunction(np.sin, np.cos, saves="input"),
    "cos": UnaryFunction(np.cos, lambda x: -np.sin(x), saves="input"),
}
# Comparisons give 1 or 0.
BINARY: dict[str, Callable[[Array, Array], Array]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "power": np.power,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "less": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
    "mask": lambda a, b: np.where(b != 0, a, 0),  # unlike a product, it stops a NaN
}

# These never decrease and their derivative follows from their output, so a layer's kernel can apply them itself,
# even after max pooling, and keep nothing else for the backward pass.
FUSABLE = tuple(name for name, function in ACTIVATIONS.items() if function.saves == "output")

LOSSES = ("msqe", "entropy", "binary", "mae")  # the first three are MSE, cross-entropy and binary cross-entropy
CELLS = {"lstm": 4, "gru": 3}  # each with its number of gates
RULES = ("gradient", "sgd", "adam", "rmsprop")  # `gradient` is SGD with the learning rate inside its momentum
# Compiled kernels cannot take names, so each gets a number. Nothing stored depends on it.
CODE = {name: code for code, name in enumerate([*UNARY, *BINARY, *LOSSES, *RULES, *CELLS])}
