"""Ops on sequences, which are [sample, position, channel]."""

import numpy as np

from netapix.autograd.activations import softmax
from netapix.autograd.operands import cast_like, checked, whole
from netapix.autograd.tensor import Operand, Tensor
from netapix.backends import replay
from netapix.errors import DataError, ShapeError


def attention(queries: Operand, keys: Operand, values: Operand, heads: int = 1, *, causal: bool = False) -> Tensor:
    """softmax(q·kᵀ / √d)·v in each head, which has d of the channels. If `causal`, no position sees a later one."""
    queries, heads = checked(queries, "the queries", 3), whole(heads, "heads")

    def by_head(x: Operand, what: str) -> Tensor:
        x = checked(cast_like(queries, x, what), what, 3)
        if x.shape[2] % heads:
            raise ShapeError(f"{x.shape[2]} channels do not divide into {heads} heads")
        return x.reshape(*x.shape[:2], heads, -1)

    q = by_head(queries, "the queries").transpose(0, 2, 1, 3)
    k = by_head(keys, "the keys").transpose(0, 2, 3, 1)
    v = by_head(values, "the values").transpose(0, 2, 1, 3)
    scores = (q * q.shape[-1] ** -0.5) @ k
    if causal:
        scores = scores + np.triu(np.full(scores.shape[2:], -np.inf), 1)
    return (softmax(scores, -1) @ v).transpose(0, 2, 1, 3).reshape(*queries.shape[:2], -1)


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
