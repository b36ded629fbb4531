"""Ops on sequences, which are [sample, position, channel]."""

import numpy as np

from netapix.autograd.activations import softmax
from netapix.autograd.operands import Allocator, cast_like, checked, tracked, whole
from netapix.autograd.tensor import Operand, Tensor, derive
from netapix.backends import replay
from netapix.errors import DataError, ShapeError


def attention(queries: Operand, keys: Operand, values: Operand, heads: int = 1, *, causal: bool = False) -> Tensor:
    """softmax(q·kᵀ / √d)·v in each head, which has d of the channels. If `causal`, no position sees a later one."""
    q, heads = checked(queries, "the queries", 3), whole(heads, "heads")
    k, v = (checked(cast_like(q, x, what), what, 3) for x, what in ((keys, "the keys"), (values, "the values")))
    if uneven := [x.shape[2] for x in (q, k, v) if x.shape[2] % heads]:
        raise ShapeError(f"{uneven[0]} channels do not divide into {heads} heads")
    if (fused := q.backend.fused) and q.shape == k.shape == v.shape and not (causal or tracked(q, k, v)):
        y = Allocator(q).empty(q.shape)
        fused.attention(q.buffer, k.buffer, v.buffer, heads, y)
        return derive("attention", y, [q, k, v], None)

    q, k, v = (x.reshape(*x.shape[:2], heads, -1) for x in (q, k, v))
    scores = (q.transpose(0, 2, 1, 3) * q.shape[-1] ** -0.5) @ k.transpose(0, 2, 3, 1)
    if causal:
        scores = scores + np.triu(np.full(scores.shape[2:], -np.inf), 1)
    return (softmax(scores, -1) @ v.transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3).reshape(*q.shape[:2], -1)


def embedding(tokens: Operand, table: Operand) -> Tensor:
    """Each token's row of the table. Tokens are whole numbers from 0."""
    table = checked(table, "the table", 2)
    tokens = table.operand(tokens)
    if replay.state.tape is not None:  # there is no one to tell, so a negative token gives NaN as a large one does
        return table.take(tokens + tokens.binary(0, "less") * 0.5)
    numbers = tokens.numpy()
    if (wrong := numbers[(numbers != numbers.round()) | (numbers < 0) | (numbers >= len(table))]).size:
        raise DataError(
            f"an embedding of {len(table):,} tokens takes whole numbers from 0 to {len(table) - 1}, not {wrong[0]:g}"
        )
    return table.take(numbers)
