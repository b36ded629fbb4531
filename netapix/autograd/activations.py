"""Activation functions, dropout and top-k sparsification.

`record_op` wraps a kernel's output as a tensor, and registers its `backward` with autograd. `owns_gradients` promises
that `backward` returns buffers that nothing else holds.

A *replay* repeats the recorded kernel calls of a step without running its Python, as a CUDA graph does.
"""

import numpy as np

from netapix.autograd.operands import SOFTMAXES, Allocator, as_float_tensor, canonical_activation, checked_int
from netapix.autograd.tensor import Operand, Tensor, record_op
from netapix.backends import replay
from netapix.backends.types import Array
from netapix.errors import ConfigError, ShapeError


def activate(x: Operand, activation: str) -> Tensor:
    """Apply an activation by its name in the config language.

    `softmax` spans all of each sample, and `channel_softmax` only the last axis.
    """
    x = as_float_tensor(x, "the input")
    activation = canonical_activation(activation)
    if activation in SOFTMAXES:
        return softmax(x, axis=None if activation == "softmax" else -1)
    return x if activation == "linear" else x.unary(activation)


def softmax(x: Operand, axis: int | None = None) -> Tensor:
    """exp(x) / Σ exp(x) along `axis`, or else over all of each sample, even an image. A vector is one sample."""
    x = as_float_tensor(x, "the input")
    if axis is None:
        samples = x.flatten() if x.ndim > 1 else x.reshape(-1)
        return _softmax_last_axis(samples).reshape(x.shape)
    if not -x.ndim <= axis < x.ndim:
        raise ShapeError(f"shape {x.shape} has no axis {axis}")
    if axis % x.ndim == x.ndim - 1:
        return _softmax_last_axis(x)
    order = list(range(x.ndim))
    order[axis], order[-1] = order[-1], order[axis]
    return _softmax_last_axis(x.transpose(order)).transpose(order)


def _softmax_last_axis(x: Tensor) -> Tensor:
    allocator = Allocator(x)
    shape_2d = (-1, x.shape[-1])
    output = allocator.empty(x.shape)
    allocator.backend.softmax(x.buffer.reshape(shape_2d), output.reshape(shape_2d))

    def backward(grad_output: Array) -> list[Array]:
        grad_input = allocator.empty(grad_output.shape)
        allocator.backend.softmax_backward(
            output.reshape(shape_2d), grad_output.reshape(shape_2d), grad_input.reshape(shape_2d)
        )
        return [grad_input]

    return record_op("softmax", output, [x], backward, owns_gradients=True)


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
    x = as_float_tensor(x, "the input")
    if seed is None:
        replay.refuse_while_recording("draws its own random numbers, where it should use `context.dropout`")
    hash_seed = np.random.default_rng(seed).integers(2**31)
    first_sample = 0
    key = np.array([hash_seed, first_sample], np.int32)
    return dropout_with_key(x, rate, x.backend.from_numpy(key), salt=0)


def dropout_with_key(x: Tensor, rate: float, key: Array, salt: int) -> Tensor:
    """Dropout whose mask is a hash of `key`, `salt` and the position, so the backward pass recomputes it.

    `key` is a buffer, which can change between replays: the seed, and the index of the batch's first sample.
    `salt` tells apart the layers that share it.
    """
    if not 0 <= rate < 1:
        raise ConfigError(f"a dropout rate must be at least 0 and below 1, not {rate}")
    allocator = Allocator(x)
    shape_2d = (len(x) if x.ndim else 1, -1)

    def apply_dropout(values: Array) -> Array:
        output = allocator.empty(values.shape)
        allocator.backend.dropout(values.reshape(shape_2d), key, salt, rate, output.reshape(shape_2d))
        return output

    def backward(grad_output: Array) -> list[Array]:
        return [apply_dropout(grad_output)]

    return record_op("dropout", apply_dropout(x.buffer), [x], backward, owns_gradients=True)


def top_k(x: Operand, keep: int) -> Tensor:
    """Zero all but each sample's `keep` largest values."""
    x = as_float_tensor(x, "the input")
    keep = checked_int(keep, "keep")
    sample_count = len(x) if x.ndim > 1 else 1
    sample_size = x.size // sample_count
    if keep > sample_size:
        raise ShapeError(f"cannot keep {keep} of {sample_size} values")

    shape_2d = (sample_count, sample_size)
    mask = x.backend.empty(x.shape, x.dtype)
    x.backend.top_k_mask(x.buffer.reshape(shape_2d), keep, mask.reshape(shape_2d))
    # The mask has no gradient. It is an op, and not a constant, so that an export computes it from `x`.
    return x * record_op("top_mask", mask, [x], backward=None, keep=keep)
