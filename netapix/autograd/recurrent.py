"""Recurrent ops, with PyTorch's formulas and order of gates. Sequences are [sample, position, channel]."""

from netapix.autograd import primitives
from netapix.autograd.operands import Allocator, cast_like, checked
from netapix.autograd.products import connected_channels
from netapix.autograd.sequences import mask_of
from netapix.autograd.tensor import Operand, Tensor, derive
from netapix.backends.functions import CELLS
from netapix.backends.types import Array, View
from netapix.errors import ShapeError


def lstm(
    x: Operand, weight: Operand, hidden_weight: Operand, bias: Operand | None = None,
    hidden_bias: Operand | None = None, *, lengths: Operand | None = None, reverse: bool = False,
) -> Tensor:  # fmt: skip
    """An LSTM's state at every position. The weights are [input, 4·state] and [state, 4·state], for gates i, f, g, o.

    Past a sample's length the state stays, so the last position has its final one; with `reverse`, the first has.
    """
    return recurrence("lstm", x, weight, hidden_weight, bias, hidden_bias, mask_of(x, lengths), reverse)


def gru(
    x: Operand, weight: Operand, hidden_weight: Operand, bias: Operand | None = None,
    hidden_bias: Operand | None = None, *, lengths: Operand | None = None, reverse: bool = False,
) -> Tensor:  # fmt: skip
    """As `lstm`, for a GRU with the gates r, z, n."""
    return recurrence("gru", x, weight, hidden_weight, bias, hidden_bias, mask_of(x, lengths), reverse)


def recurrence(
    cell: str, x: Operand, weight: Operand, hidden_weight: Operand, bias: Operand | None, hidden_bias: Operand | None,
    mask: Tensor | None, reverse: bool,
) -> Tensor:  # fmt: skip
    w = checked(hidden_weight, "the hidden weights", 2)
    size, wide = w.shape
    # The input's share of the gates needs no earlier state, so it is one product for all positions.
    given = connected_channels(
        checked(cast_like(w, x, "a sequence"), "a sequence", 3), cast_like(w, weight, "the weights"), bias
    )
    if not wide == CELLS[cell] * size == given.shape[2]:
        raise ShapeError(
            f"both weights of a state of {size} need {CELLS[cell] * size} columns, not {given.shape[2]} and {wide}"
        )
    b = None if hidden_bias is None else cast_like(w, hidden_bias, "the hidden bias", (wide,))
    mask = None if mask is None else cast_like(w, mask, "the mask", given.shape[:2]).detach()
    allocator = Allocator(w, w, b)
    batch, length, _ = given.shape
    weights = w.buffer
    backend = allocator.backend
    live = None if mask is None else mask.buffer
    y, gates, kept = (allocator.empty((batch, length, own)) for own in (size, wide, size))
    backend.recur(cell, given.buffer, weights, None if b is None else b.buffer, live, reverse, y, gates, kept)

    def backward(dy: Array) -> list[Array | None]:
        dx = allocator.empty(gates.shape)
        dw, db = allocator.gradients()
        dz = allocator.empty(gates.shape) if cell == "gru" else None
        backend.recur_backward(cell, weights, live, reverse, y, gates, kept, dy, dx, dz)
        if dw is not None or db is not None:
            before = primitives.zeros(backend, y.shape, y)
            whole = View.whole(y.shape)
            if length > 1:  # each position's state, moved to the position that took it in
                source, target = (whole._replace(offset=size * moved) for moved in (reverse, not reverse))
                backend.copy(y, source, (batch, length - 1, size), target, before)
            rows = (dx if dz is None else dz).reshape(-1, wide)
            backend.dense_backward(before.reshape(-1, size), weights, rows, rows, "linear", None, dw, db)
        return [dx, dw, db, None]

    return derive("recur", y, [given, w, b, mask], backward, fresh=True, cell=cell, reverse=reverse)
