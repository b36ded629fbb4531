"""The one table of element-wise functions. Every backend, the config language and export take their names from it."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from netapix.backends.types import Array

LEAK = 0.01

_erf = np.frompyfunc(math.erf, 1, 1)


def _normal_cdf(x: Array) -> Array:
    return 0.5 + 0.5 * np.asarray(_erf(x / math.sqrt(2)), x.dtype)


def softplus(x: Array) -> Array:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def logistic(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _hardsigmoid(x: Array) -> Array:
    return np.clip(x / 6 + 0.5, 0, 1)


class Unary(NamedTuple):
    """`derivative` takes what the forward pass `saves`: its output y, or its input x."""

    value: Callable[[Array], Array]
    derivative: Callable[[Array], Any]
    saves: Literal["input", "output"] = "output"
    is_rectifier: bool = False  # so the layer before it starts with He's weights


ACTIVATIONS = {
    "linear": Unary(lambda x: x, np.ones_like),
    "relu": Unary(lambda x: np.maximum(x, 0), lambda y: y > 0, is_rectifier=True),
    "leaky": Unary(
        lambda x: np.where(x > 0, x, LEAK * x), lambda y: np.where(y > 0, 1, y.dtype.type(LEAK)), is_rectifier=True
    ),
    "logistic": Unary(logistic, lambda y: y * (1 - y)),
    "th": Unary(np.tanh, lambda y: 1 - y * y),
    "softplus": Unary(softplus, lambda y: -np.expm1(-y)),
    "gelu": Unary(
        lambda x: x * _normal_cdf(x),
        lambda x: _normal_cdf(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi),
        "input",
        is_rectifier=True,
    ),
    "silu": Unary(
        lambda x: x * logistic(x), lambda x: logistic(x) * (1 + x * logistic(-x)), "input", is_rectifier=True
    ),
    "relu6": Unary(lambda x: np.clip(x, 0, 6), lambda y: (y > 0) & (y < 6), is_rectifier=True),
    "hardsigmoid": Unary(_hardsigmoid, lambda y: ((y > 0) & (y < 1)) / y.dtype.type(6)),
    "hardswish": Unary(
        lambda x: x * _hardsigmoid(x), lambda x: np.where(abs(x) < 3, x / 3 + 0.5, x > 0), "input", is_rectifier=True
    ),
}
UNARY = ACTIVATIONS | {
    "abs": Unary(np.abs, np.sign, "input"),
    "exp": Unary(np.exp, lambda y: y),
    "log": Unary(np.log, lambda x: 1 / x, "input"),
    "sqrt": Unary(np.sqrt, lambda y: 0.5 / y),
    "sin": Unary(np.sin, np.cos, "input"),
    "cos": Unary(np.cos, lambda x: -np.sin(x), "input"),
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

# These never decrease and their derivative follows from their output, so a layer can apply them on the way out,
# even after max pooling, and keep nothing else for the backward pass.
FUSABLE = tuple(name for name, function in ACTIVATIONS.items() if function.saves == "output")

LOSSES = ("msqe", "entropy", "binary", "mae")
CELLS = {"lstm": 4, "gru": 3}  # each with its number of gates
RULES = ("gradient", "sgd", "adam", "rmsprop")
# Compiled kernels cannot take names, so each gets a number. Nothing stored depends on it.
CODE = {name: code for code, name in enumerate([*UNARY, *BINARY, *LOSSES, *RULES, *CELLS])}
