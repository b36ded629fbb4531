"""Activations, and the ops that switch values off."""

import math

import numpy as np

from netapix.autograd.operands import Buffers, checked, known, whole
from netapix.autograd.tensor import Operand, Tensor, derive
from netapix.backends.types import Array
from netapix.errors import ConfigError, ShapeError


def activate(x: Operand, activation: str) -> Tensor:
    """Apply an activation by its name in the config language."""
    x, activation = checked(x, "the input"), known(activation)
    if activation == "linear":
        return x
    if activation == "softmax":
        return softmax(x)
    make = Buffers(x)
    y = make.new(x.shape)
    make.backend.activate(x.data, activation, y)
    saved = x.data if activation == "gelu" else y

    def backward(dy: Array) -> list[Array]:
        dx = make.new(dy.shape)
        make.backend.activate_backward(saved, dy, activation, dx)
        return [dx]

    return derive(y, make.backend, [x], backward, fresh=True)


def softmax(x: Operand) -> Tensor:
    """Over each sample's whole output, also when that is an image. A vector is one sample."""
    x = checked(x, "the input")
    make, rows = Buffers(x), (len(x) if x.ndim > 1 else 1, -1)
    y = make.new(x.shape)
    make.backend.softmax(x.data.reshape(rows), y.reshape(rows))

    def backward(dy: Array) -> list[Array]:
        dx = make.new(dy.shape)
        make.backend.softmax_backward(y.reshape(rows), dy.reshape(rows), dx.reshape(rows))
        return [dx]

    return derive(y, make.backend, [x], backward, fresh=True)


def relu(x: Operand) -> Tensor:
    """max(x, 0)"""
    return activate(x, "relu")


def leaky(x: Operand) -> Tensor:
    """max(x, 0.01·x)"""
    return activate(x, "leaky")


def logistic(x: Operand) -> Tensor:
    """1 / (1 + exp(-x))"""
    return activate(x, "logistic")


def tanh(x: Operand) -> Tensor:
    """The hyperbolic tangent."""
    return activate(x, "th")


def softplus(x: Operand) -> Tensor:
    """ln(1 + exp(x))"""
    return activate(x, "softplus")


def gelu(x: Operand) -> Tensor:
    """x·Φ(x), with the exact normal distribution."""
    return activate(x, "gelu")


def dropout(x: Operand, rate: float, seed: int | None = None) -> Tensor:
    """Zero a share `rate` of the values, and scale up the rest. The same `seed` drops the same values."""
    x = checked(x, "the input")
    key = np.array([np.random.default_rng(seed).integers(2**31), 0], np.int32)
    return keyed_dropout(x, rate, x.backend.from_numpy(key), 0)


def keyed_dropout(x: Tensor, rate: float, key: Array, salt: int) -> Tensor:
    """No mask is kept: the backward pass works it out again from the key."""
    if not 0 <= rate < 1:
        raise ConfigError(f"a dropout rate must be at least 0 and below 1, not {rate}")
    make, rows = Buffers(x), (len(x) if x.ndim else 1, -1)

    def drop(values: Array) -> Array:
        out = make.new(values.shape)
        make.backend.dropout(values.reshape(rows), key, salt, rate, out.reshape(rows))
        return out

    return derive(drop(x.data), make.backend, [x], lambda dy: [drop(dy)], fresh=True)


def top_k(x: Operand, keep: int) -> Tensor:
    """Zero all but each sample's `keep` largest values."""
    x, keep = checked(x, "the input"), whole(keep, "keep")
    rows = x.shape[0] if x.ndim > 1 else 1, math.prod(x.shape[1:]) if x.ndim > 1 else x.size
    if keep > rows[1]:
        raise ShapeError(f"cannot keep {keep} of {rows[1]} values")
    make = Buffers(x)
    mask = make.new(x.shape)
    make.backend.top_mask(x.data.reshape(rows), keep, mask.reshape(rows))

    def masked(values: Array) -> Array:
        out = make.new(values.shape)
        make.backend.multiply(values, mask, out)
        return out

    return derive(masked(x.data), make.backend, [x], lambda dy: [masked(dy)], fresh=True)
