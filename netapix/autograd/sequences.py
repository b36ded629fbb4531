"""Ops on sequences, which are [sample, position, channel]."""

from typing import NamedTuple

import numpy as np

from netapix.autograd import primitives
from netapix.autograd.activations import softmax
from netapix.autograd.operands import Allocator, cast_like, checked, whole
from netapix.autograd.tensor import Operand, Tensor, derive
from netapix.backends import replay
from netapix.backends.types import Array
from netapix.errors import DataError, ShapeError

FAR_BELOW = 1e30  # what keeps a padded position from winning a maximum or a softmax


def mask_of(x: Operand, lengths: Operand | None) -> Tensor | None:
    """[sample, position]: 1 before each sample's length, and 0 on its padding."""
    if lengths is None:
        return None
    x = checked(x, "a sequence")
    ends = cast_like(x, lengths, "the lengths", x.shape[:1]).detach()
    return x.operand(np.arange(x.shape[1])).binary(ends.reshape(-1, 1), "less")


def padding_mask(x: Tensor) -> Tensor:
    """For [sample, position, ...], in which the positions of nothing but zeros at the end are padding."""
    x = x.detach()
    filled = 1 - (x.abs().max(2) if x.ndim > 2 else x).binary(0, "equal")
    mask = mask_of(x, (filled * np.arange(1, x.shape[1] + 1)).max(1))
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

    None sees a key past its sample's length.
    """
    q = checked(queries, "the queries", 3)
    heads = whole(heads, "heads")
    k, v = (checked(cast_like(q, x, what), what, 3) for x, what in ((keys, "the keys"), (values, "the values")))
    if uneven := [x.shape[2] for x in (q, k, v) if x.shape[2] % heads]:
        raise ShapeError(f"{uneven[0]} channels do not divide into {heads} heads")
    if (fused := q.backend.fused) and q.shape == k.shape == v.shape and not causal and lengths is None:
        allocator = Allocator(q)
        given = (q.buffer, k.buffer, v.buffer)
        y = allocator.empty(q.shape)
        fused.attention(*given, heads, y)

        def backward(dy: Array) -> list[Array | None]:
            dq, dk, dv = (allocator.empty(own.shape) for own in given)
            fused.attention_backward(*given, heads, dy.reshape(dq.shape), dq, dk, dv)
            return [dq, dk, dv]

        return derive("attention", y, [q, k, v], backward, fresh=True)

    mask = mask_of(k, lengths)
    q, k, v = (x.reshape(*x.shape[:2], heads, -1) for x in (q, k, v))
    scores = (q.transpose(0, 2, 1, 3) * q.shape[-1] ** -0.5) @ k.transpose(0, 2, 3, 1)
    if mask is not None:
        scores = scores + ((mask - 1) * FAR_BELOW)[:, None, None, :]
    if causal:
        scores = scores + np.triu(np.full(scores.shape[2:], -np.inf), 1)
    return (softmax(scores, -1) @ v.transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3).reshape(*q.shape[:2], -1)


class RowGradient(NamedTuple):
    """Where a large table's gradient collects, so that only the rows which were `used` need any work."""

    values: Array
    used: Array


def embedding(tokens: Operand, table: Operand) -> Tensor:
    """Each token's row of the table. Tokens are whole numbers from 0."""
    table = checked(table, "the table", 2)
    tokens = table.operand(tokens)
    backend = table.backend
    if replay.state.tape is None:
        numbers = tokens.numpy()
        if (wrong := numbers[(numbers != numbers.round()) | (numbers < 0) | (numbers >= len(table))]).size:
            raise DataError(
                f"an embedding of {len(table):,} tokens takes whole numbers from 0 to {len(table) - 1}, "
                f"not {wrong[0]:g}"
            )
        picks = Tensor.wrap(backend.from_numpy(numbers.astype(np.int32)), backend)
    else:  # there is no one to tell, so a negative token gives NaN as a large one does
        picks = (tokens + tokens.binary(0, "less") * 0.5).converted(backend, np.int32)
    rows = getattr(table, "row_gradient", None)
    indices = picks.buffer
    shape = table.shape

    def backward(dy: Array) -> list[Array | None]:
        if rows is None:
            return [primitives.scatter_add(backend, dy, indices, 0, shape), None]
        backend.add_rows(dy.reshape(-1, shape[1]), indices.reshape(-1), *rows)
        return [None, None]

    return derive(
        "take", primitives.take(backend, table.buffer, indices, 0), [table, picks], backward, fresh=True, axis=0
    )


def embedding_bag(tokens: Operand, weights: Operand, table: Operand) -> Tensor:
    """The weighted sum of the tokens' rows of the table. Both the tokens and the weights are [sample, token]."""
    vectors = embedding(tokens, table)
    shares = checked(cast_like(vectors, weights, "the weights", vectors.shape[:-1]), "the weights", 2)
    return (shares[:, None, :] @ vectors).flatten()
