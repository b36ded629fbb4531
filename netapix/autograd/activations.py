"""Activations, and the ops that switch values off."""

import math

import numpy as np

from netapix.autograd.operands import SOFTMAXES, Allocator, checked, known, whole
from netapix.autograd.tensor import Operand, Tensor, derive
from netapix.backends import replay
from netapix.backends.types import Array
from netapix.errors import ConfigError, ShapeError


def activate(x: Operand, activation: str) -> Tensor:
    """Apply an activation by its name in the config language."""
    x = checked(x, "the input")
    activation = known(activation)
    if activation in SOFTMAXES:
        return softmax(x, None if activation == "softmax" else -1)
    return x if activation == "linear" else x.unary(activation)


def softmax(x: Operand, axis: int | None = None) -> Tensor:
    """Along an `axis`, or else over each sample's whole output, also when that is an image. A vector is one sample."""
    x = checked(x, "the input")
    if axis is None:
        return softmax(x.flatten() if x.ndim > 1 else x.reshape(-1), -1).reshape(x.shape)
    if not -x.ndim <= axis < x.ndim:
        raise ShapeError(f"shape {x.shape} has no axis {axis}")
    if axis % x.ndim != x.ndim - 1:
        order = list(range(x.ndim))
        order[axis], order[-1] = order[-1], order[axis]
        return softmax(x.transpose(order), -1).transpose(order)
    allocator = Allocator(x)
    rows = (-1, x.shape[-1])
    y = allocator.empty(x.shape)
    allocator.backend.softmax(x.buffer.reshape(rows), y.reshape(rows))

    def backward(dy: Array) -> list[Array]:
        dx = allocator.empty(dy.shape)
        allocator.backend.softmax_backward(y.reshape(rows), dy.reshape(rows), dx.reshape(rows))
        return [dx]

    return derive("softmax", y, [x], backward, fresh=True)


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


def silu(x: Operand) -> Tensor:
    """x·logistic(x)"""
    return activate(x, "silu")


def relu6(x: Operand) -> Tensor:
    """min(max(x, 0), 6)"""
    return activate(x, "relu6")


def hardsigmoid(x: Operand) -> Tensor:
    """relu6(x + 3) / 6"""
    return activate(x, "hardsigmoid")


def hardswish(x: Operand) -> Tensor:
    """x·hardsigmoid(x)"""
    return activate(x, "hardswish")


def dropout(x: Operand, rate: float, seed: int | None = None) -> Tensor:
    """Zero a share `rate` of the values, and scale up the rest. The same `seed` drops the same values."""
    x = checked(x, "the input")
    if seed is None:
        replay.refuse_while_recording("draws its own random numbers, where it should use `context.dropout`")
    key = np.array([np.random.default_rng(seed).integers(2**31), 0], np.int32)
    return keyed_dropout(x, rate, x.backend.from_numpy(key), 0)


def keyed_dropout(x: Tensor, rate: float, key: Array, salt: int) -> Tensor:
    """No mask is kept: the backward pass works it out again from the key."""
    if not 0 <= rate < 1:
        raise ConfigError(f"a dropout rate must be at least 0 and below 1, not {rate}")
    allocator = Allocator(x)
    rows = (len(x) if x.ndim else 1, -1)

    def drop(values: Array) -> Array:
        out = allocator.empty(values.shape)
        allocator.backend.dropout(values.reshape(rows), key, salt, rate, out.reshape(rows))
        return out

    return derive("dropout", drop(x.buffer), [x], lambda dy: [drop(dy)], fresh=True)


def top_k(x: Operand, keep: int) -> Tensor:
    """Zero all but each sample's `keep` largest values."""
    x = checked(x, "the input")
    keep = whole(keep, "keep")
    rows = x.shape[0] if x.ndim > 1 else 1, math.prod(x.shape[1:]) if x.ndim > 1 else x.size
    if keep > rows[1]:
        raise ShapeError(f"cannot keep {keep} of {rows[1]} values")
    allocator = Allocator(x)
    mask = allocator.empty(x.shape)
    allocator.backend.top_mask(x.buffer.reshape(rows), keep, mask.reshape(rows))

    return x * derive("top_mask", mask, [x], None, keep=keep)
