"""Padding masks, attention and embeddings. Sequences are [sample, position, channel]."""

from typing import NamedTuple

import numpy as np

from netapix.autograd import primitives
from netapix.autograd.activations import softmax
from netapix.autograd.operands import Allocator, as_float_tensor, buffer_or_none, cast_like, checked_int
from netapix.autograd.tensor import Operand, Tensor, record_op
from netapix.backends import replay
from netapix.backends.types import Array, FusedKernels
from netapix.errors import DataError, ShapeError

MASK_PENALTY = 1e30  # subtracted at padded positions, so that they never win a maximum or a softmax


def sequence_mask(x: Operand, lengths: Operand | None) -> Tensor | None:
    """A [sample, position] mask: 1 before each sample's length, and 0 on its padding. None without `lengths`."""
    if lengths is None:
        return None
    x = as_float_tensor(x, "a sequence")
    lengths = cast_like(x, lengths, "the lengths", x.shape[:1]).detach()
    positions = x.coerce(np.arange(x.shape[1]))
    return positions.lt(lengths.reshape(-1, 1))


def padding_mask(x: Tensor) -> Tensor:
    """The `sequence_mask` of x[sample, position] or x[sample, position, channel], with trailing zeros as padding."""
    x = x.detach()
    magnitudes = x.abs().max(2) if x.ndim > 2 else x
    is_nonzero = 1 - magnitudes.eq(0)
    lengths = (is_nonzero * np.arange(1, x.shape[1] + 1)).max(1)
    mask = sequence_mask(x, lengths)
    assert mask is not None
    return mask


def attention(
    queries: Operand,
    keys: Operand,
    values: Operand,
    heads: int = 1,
    *,
    causal: bool = False,
    lengths: Operand | None = None,
) -> Tensor:
    """softmax(q·kᵀ / √d)·v in each head, which has d of the channels. If `causal`, no position sees a later one.

    No position sees a key past its sample's length.
    """
    q = as_float_tensor(queries, "the queries", ndim=3)
    heads = checked_int(heads, "heads")
    k = as_float_tensor(cast_like(q, keys, "the keys"), "the keys", ndim=3)
    v = as_float_tensor(cast_like(q, values, "the values"), "the values", ndim=3)
    for x in (q, k, v):
        if x.shape[2] % heads:
            raise ShapeError(f"{x.shape[2]} channels do not divide into {heads} heads")
    if lengths is not None:
        lengths = cast_like(k, lengths, "the lengths", k.shape[:1]).detach()
    if q.backend.fused is not None and not causal and q.shape == k.shape == v.shape:
        return _fused_attention(q.backend.fused, q, k, v, lengths, heads)

    mask = sequence_mask(k, lengths)
    q = _split_heads(q, heads)
    k = _split_heads(k, heads)
    v = _split_heads(v, heads)
    scale = q.shape[-1] ** -0.5
    scores = (q.transpose(0, 2, 1, 3) * scale) @ k.transpose(0, 2, 3, 1)  # [sample, head, query, key]
    if mask is not None:
        scores = scores + ((mask - 1) * MASK_PENALTY)[:, None, None, :]
    if causal:
        scores = scores + np.triu(np.full(scores.shape[2:], -np.inf), 1)
    output = softmax(scores, -1) @ v.transpose(0, 2, 1, 3)  # [sample, head, query, channel]
    return output.transpose(0, 2, 1, 3).reshape(*q.shape[:2], -1)


def _split_heads(x: Tensor, heads: int) -> Tensor:
    """Reshape to [sample, position, head, channel]."""
    return x.reshape(*x.shape[:2], heads, -1)


def _fused_attention(
    kernels: FusedKernels, q: Tensor, k: Tensor, v: Tensor, lengths: Tensor | None, heads: int
) -> Tensor:
    """Attention as one op, for a backend that has kernels for it."""
    allocator = Allocator(q)
    shape = q.shape
    input_buffers = (q.buffer, k.buffer, v.buffer, buffer_or_none(lengths))
    output = allocator.empty(shape)
    kernels.attention(*input_buffers, heads, output)

    def backward(grad_output: Array) -> list[Array | None]:
        grad_q = allocator.empty(shape)
        grad_k = allocator.empty(shape)
        grad_v = allocator.empty(shape)
        kernels.attention_backward(*input_buffers, heads, grad_output.reshape(shape), grad_q, grad_k, grad_v)
        return [grad_q, grad_k, grad_v]

    return record_op("attention", output, [q, k, v], backward, owns_gradients=True)


class RowGradient(NamedTuple):
    """The sparse gradient of a large embedding table, which lets an update skip the rows that no token used."""

    values: Array  # [row, channel]
    is_used: Array  # [row]


def embedding(tokens: Operand, table: Operand) -> Tensor:
    """Each token's row of the table. Tokens are whole numbers from 0."""
    table = as_float_tensor(table, "the table", ndim=2)
    index_tensor = _token_indices(table.coerce(tokens), table)
    indices = index_tensor.buffer
    backend = table.backend
    table_shape = table.shape
    axis = 0
    row_gradient = getattr(table, "row_gradient", None)  # set on a `Parameter` that is being updated sparsely

    def backward(grad_output: Array) -> list[Array | None]:
        if row_gradient is None:
            return [primitives.scatter_add(backend, grad_output, indices, axis, table_shape), None]
        grad_rows = grad_output.reshape(-1, table_shape[1])
        backend.add_rows(grad_rows, indices.reshape(-1), row_gradient.values, row_gradient.is_used)
        return [None, None]

    output = primitives.take(backend, table.buffer, indices, axis)
    return record_op("take", output, [table, index_tensor], backward, owns_gradients=True, axis=axis)


def _token_indices(tokens: Tensor, table: Tensor) -> Tensor:
    """The tokens as int32 row indices. An invalid one raises `DataError`, unless kernels are being recorded."""
    backend = table.backend
    if replay.is_recording():
        # A replay cannot raise. A negative token would count from the end, so it is made fractional: the cast then
        # gives an index out of range, for which `take` gives NaN.
        return (tokens + tokens.lt(0) * 0.5).convert(backend, np.int32)
    values = tokens.numpy()
    invalid = values[(values != values.round()) | (values < 0) | (values >= len(table))]
    if invalid.size:
        raise DataError(
            f"an embedding of {len(table):,} tokens takes whole numbers from 0 to {len(table) - 1}, not {invalid[0]:g}"
        )
    return Tensor.wrap(backend.from_numpy(values.astype(np.int32)), backend)


def embedding_bag(tokens: Operand, weights: Operand, table: Operand) -> Tensor:
    """The weighted sum of the tokens' rows of the table. Both the tokens and the weights are [sample, token]."""
    vectors = embedding(tokens, table)
    weights = cast_like(vectors, weights, "the weights", vectors.shape[:-1])
    weights = as_float_tensor(weights, "the weights", ndim=2)
    return (weights[:, None, :] @ vectors).flatten()
