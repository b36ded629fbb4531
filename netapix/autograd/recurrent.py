"""LSTM and GRU, with PyTorch's formulas and order of gates. Sequences are [sample, position, channel]."""

from netapix.autograd import primitives
from netapix.autograd.operands import Allocator, as_float_tensor, buffer_or_none, cast_like
from netapix.autograd.products import connected_channels
from netapix.autograd.sequences import sequence_mask
from netapix.autograd.tensor import Operand, Tensor, record_op
from netapix.backends.functions import CELLS
from netapix.backends.reference import Backend
from netapix.backends.types import Array, View
from netapix.errors import ShapeError


def lstm(
    x: Operand, weight: Operand, hidden_weight: Operand, bias: Operand | None = None,
    hidden_bias: Operand | None = None, *, lengths: Operand | None = None, reverse: bool = False,
) -> Tensor:  # fmt: skip
    """An LSTM's state at every position. The weights are [input, 4·state] and [state, 4·state], for gates i, f, g, o.

    Past a sample's length the state stays, so the last position has its final one; with `reverse`, the first has.
    """
    return recurrence("lstm", x, weight, hidden_weight, bias, hidden_bias, sequence_mask(x, lengths), reverse)


def gru(
    x: Operand, weight: Operand, hidden_weight: Operand, bias: Operand | None = None,
    hidden_bias: Operand | None = None, *, lengths: Operand | None = None, reverse: bool = False,
) -> Tensor:  # fmt: skip
    """As `lstm`, for a GRU with the gates r, z, n."""
    return recurrence("gru", x, weight, hidden_weight, bias, hidden_bias, sequence_mask(x, lengths), reverse)


def recurrence(
    cell: str, x: Operand, weight: Operand, hidden_weight: Operand, bias: Operand | None, hidden_bias: Operand | None,
    mask: Tensor | None, reverse: bool,
) -> Tensor:  # fmt: skip
    """The hidden state of an `lstm` or a `gru` cell at every position. Where `mask` is 0, the state is carried over."""
    hidden_weight = as_float_tensor(hidden_weight, "the hidden weights", ndim=2)
    hidden_size, gates_size = hidden_weight.shape
    x = as_float_tensor(cast_like(hidden_weight, x, "a sequence"), "a sequence", ndim=3)

    # The input's contribution to the gates needs no earlier state, so it is one product for all positions.
    input_gates = connected_channels(x, cast_like(hidden_weight, weight, "the weights"), bias)
    batch_size, length, input_gates_size = input_gates.shape
    gate_count = CELLS[cell]
    expected_size = gate_count * hidden_size
    if gates_size != expected_size or input_gates_size != expected_size:
        raise ShapeError(
            f"both weights of a state of {hidden_size} need {expected_size} columns, "
            f"not {input_gates_size} and {gates_size}"
        )
    if hidden_bias is not None:
        hidden_bias = cast_like(hidden_weight, hidden_bias, "the hidden bias", (gates_size,))
    if mask is not None:
        mask = cast_like(hidden_weight, mask, "the mask", (batch_size, length)).detach()

    allocator = Allocator(hidden_weight, inputs=[hidden_weight, hidden_bias])
    backend = allocator.backend
    weight_buffer = hidden_weight.buffer
    mask_buffer = buffer_or_none(mask)
    output = allocator.empty((batch_size, length, hidden_size))
    gates = allocator.empty((batch_size, length, gates_size))
    # For the backward pass: an LSTM's cell states, or the hidden state's contribution to a GRU's candidate.
    saved = allocator.empty((batch_size, length, hidden_size))
    backend.rnn(
        cell, input_gates.buffer, weight_buffer, buffer_or_none(hidden_bias), mask_buffer, reverse, output, gates, saved
    )

    def backward(grad_output: Array) -> list[Array | None]:
        grad_input_gates = allocator.empty(gates.shape)
        grad_weight, grad_bias = allocator.empty_gradients()  # of the hidden weights and bias; None if not required
        # In an LSTM, the hidden state's contribution to the gates has the same gradient as `input_gates`.
        grad_hidden_gates = allocator.empty(gates.shape) if cell == "gru" else None
        backend.rnn_backward(
            cell, weight_buffer, mask_buffer, reverse, output, gates, saved, grad_output,
            grad_input_gates, grad_hidden_gates,
        )  # fmt: skip
        if grad_weight is not None or grad_bias is not None:
            states = _previous_states(backend, output, reverse).reshape(-1, hidden_size)
            grad_gates = grad_input_gates if grad_hidden_gates is None else grad_hidden_gates
            grad_gates = grad_gates.reshape(-1, gates_size)
            # Over all positions, states·weight + bias is one dense layer. With a linear activation its backward pass
            # never reads `y`, so any array of that shape will do.
            backend.dense_backward(
                states,
                weight_buffer,
                y=grad_gates,
                dy=grad_gates,
                activation="linear",
                dx=None,
                dw=grad_weight,
                db=grad_bias,
            )
        return [grad_input_gates, grad_weight, grad_bias, None]

    inputs = [input_gates, hidden_weight, hidden_bias, mask]
    return record_op("recur", output, inputs, backward, owns_gradients=True, cell=cell, reverse=reverse)


def _previous_states(backend: Backend, states: Array, reverse: bool) -> Array:
    """The state that each position started from: `states` shifted by one step, with zeros at the first."""
    batch_size, length, hidden_size = states.shape
    previous = primitives.zeros(backend, states.shape, like=states)
    if length > 1:
        from_first = View.contiguous(states.shape)
        from_second = from_first._replace(offset=hidden_size)
        source = from_second if reverse else from_first
        target = from_first if reverse else from_second
        backend.copy(states, source, (batch_size, length - 1, hidden_size), target, previous)
    return previous
