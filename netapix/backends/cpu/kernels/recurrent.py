"""LSTM and GRU. Each thread takes its own samples through every position, so no thread ever waits for another.

A step is one product of the hidden states with packed weights, and one kernel that turns it into gates and new states.
The `plan_` functions list those calls as a job for each thread. `backends.formulas` has the cells in NumPy.

In the kernels, the sequence buffers point at the current position of the job's first sample, and the scratch has a
row for each sample. They prefetch the next step, since the processor cannot follow so many samples by itself.
"""

from __future__ import annotations

from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.compiler.simd import Constant, Floats, load, prefetch, splat, store
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.blocks import fill
from netapix.backends.cpu.kernels.functions import logistic, tanh
from netapix.backends.cpu.kernels.panels import multiply_panels, pack_panels
from netapix.backends.cpu.kernels.product import matrix
from netapix.backends.cpu.runtime.plan import Plan, planner
from netapix.backends.cpu.runtime.sizes import padded_stride
from netapix.backends.functions import CELLS, CODE
from netapix.backends.types import Shape

LSTM = CODE["lstm"]

# The estimated instructions that the cell kernels spend on one vector of gates, on top of the product's.
CELL_FORWARD_COST = 40
CELL_BACKWARD_COST = 20


@Kernel
def cell_forward(
    hidden_gates: Floats, gates_stride: int, h: Floats, c: Floats, state_stride: int, bias: Floats, x: Floats,
    mask: Floats, out: Floats, gates: Floats, saved: Floats, sample_count: int, length: int, size: int, direction: int,
    cell: Constant, has_bias: Constant, has_mask: Constant,
) -> None:  # fmt: skip
    """One time step. `x` is the input's contribution to the gates. `hidden_gates` (h·w), `h` and `c` are scratch.

    The gates 0 to 3 are an LSTM's i, f, g and o, and the gates 0 to 2 a GRU's r, z and n. `out` gets the new hidden
    state. For the backward pass, `gates` gets the activated gates, and `saved` an LSTM's cell state or a GRU's
    h·w + bias for n. Where `mask` is 0, a sample keeps its state. `direction` is 1, or -1 for a reversed sequence.
    """
    gate_count = 4 if cell == LSTM else 3
    for sample in range(sample_count):
        is_active = not has_mask or mask[sample * length] != 0
        state_offset = sample * length * size
        gates_offset = state_offset * gate_count
        for i in range(0, size, LANES):
            remaining = size - i
            scratch_offset = sample * state_stride + i
            from_hidden = hidden_gates + sample * gates_stride + i
            from_input = x + gates_offset + i
            activated = gates + gates_offset + i
            for gate in range(gate_count):
                prefetch(from_input + (direction * gate_count + gate) * size)
                prefetch(activated + (direction * gate_count + gate) * size)
            prefetch(saved + state_offset + i + direction * size)
            prefetch(out + state_offset + i + direction * size)

            gate0 = load(from_hidden)
            gate1 = load(from_hidden + size)
            gate2 = load(from_hidden + 2 * size)
            previous_h = load(h + scratch_offset)
            if has_bias:
                gate0 += load(bias + i, remaining)
                gate1 += load(bias + size + i, remaining)
                gate2 += load(bias + 2 * size + i, remaining)
            gate0 = logistic(gate0 + load(from_input, remaining))
            gate1 = logistic(gate1 + load(from_input + size, remaining))

            if cell == LSTM:
                gate3 = load(from_hidden + 3 * size) + load(from_input + 3 * size, remaining)
                gate3 = logistic(gate3 + load(bias + 3 * size + i, remaining) if has_bias else gate3)
                gate2 = tanh(gate2 + load(from_input + 2 * size, remaining))
                previous_c = load(c + scratch_offset)
                saved_value = gate1 * previous_c + gate0 * gate2 if is_active else previous_c  # the new cell state
                new_h = gate3 * tanh(saved_value)
                store(c + scratch_offset, saved_value)
                store(activated + 3 * size, gate3, remaining)
            else:
                saved_value = gate2  # the hidden state's contribution to the candidate
                gate2 = tanh(load(from_input + 2 * size, remaining) + gate0 * saved_value)
                new_h = gate2 + gate1 * (previous_h - gate2)

            store(activated, gate0, remaining)
            store(activated + size, gate1, remaining)
            store(activated + 2 * size, gate2, remaining)
            store(saved + state_offset + i, saved_value, remaining)
            store(h + scratch_offset, new_h if is_active else previous_h)
            store(out + state_offset + i, new_h if is_active else previous_h, remaining)


@Kernel
def cell_backward(
    d_hidden_gates: Floats, gates_stride: int, dh: Floats, dc: Floats, state_stride: int, mask: Floats,
    previous_states: Floats, gates: Floats, saved: Floats, dy: Floats, dx: Floats, dz: Floats, sample_count: int,
    length: int, size: int, direction: int, is_first_step: int, cell: Constant, has_mask: Constant,
) -> None:  # fmt: skip
    """The gradient of one step. `previous_states` are an LSTM's cell states, or a GRU's hidden ones, a step earlier.

    It leaves in `dh` the gradient that bypasses the weights, and in `d_hidden_gates` what is to go through them.
    `dx` gets the gradient of the input's contribution to the gates. For a GRU, `dz` gets the gradient of h·w + bias.
    """
    gate_count = 4 if cell == LSTM else 3
    for sample in range(sample_count):
        is_active = not has_mask or mask[sample * length] != 0
        state_offset = sample * length * size
        gates_offset = state_offset * gate_count
        mask_factor = splat(1 if is_active else 0)
        for i in range(0, size, LANES):
            remaining = size - i
            scratch_offset = sample * state_stride + i
            activated = gates + gates_offset + i
            to_hidden = d_hidden_gates + sample * gates_stride + i
            for gate in range(gate_count):
                prefetch(activated + (gate - direction * gate_count) * size)
                prefetch(dx + gates_offset + i + (gate - direction * gate_count) * size)
            prefetch(previous_states + (state_offset + i - direction * size))
            prefetch(dy + (state_offset + i - direction * size))

            gate0 = load(activated, remaining)
            gate1 = load(activated + size, remaining)
            gate2 = load(activated + 2 * size, remaining)
            total_dh = load(dh + scratch_offset, remaining) + load(dy + state_offset + i, remaining)
            saved_value = load(saved + state_offset + i, remaining)
            previous = splat(0) if is_first_step else load(previous_states + state_offset + i, remaining)

            if cell == LSTM:
                gate3 = load(activated + 3 * size, remaining)
                tanh_c = tanh(saved_value)
                next_dc = load(dc + scratch_offset)
                total_dc = mask_factor * (next_dc + total_dh * gate3 * (1 - tanh_c * tanh_c))
                d_gate0 = total_dc * gate2 * gate0 * (1 - gate0)
                d_gate1 = total_dc * previous * gate1 * (1 - gate1)
                d_gate2 = total_dc * gate0 * (1 - gate2 * gate2)
                d_hidden_gate2 = d_gate2
                d_gate3 = mask_factor * total_dh * tanh_c * gate3 * (1 - gate3)
                store(dx + gates_offset + i + 3 * size, d_gate3, remaining)
                store(to_hidden + 3 * size, d_gate3, remaining)
                store(dc + scratch_offset, total_dc * gate1 if is_active else next_dc)
                store(dh + scratch_offset, splat(0) if is_active else total_dh)
            else:
                d_gate2 = mask_factor * total_dh * (1 - gate1) * (1 - gate2 * gate2)
                d_gate0 = d_gate2 * saved_value * gate0 * (1 - gate0)
                d_hidden_gate2 = d_gate2 * gate0
                d_gate1 = mask_factor * total_dh * (previous - gate2) * gate1 * (1 - gate1)
                store(dz + gates_offset + i, d_gate0, remaining)
                store(dz + gates_offset + i + size, d_gate1, remaining)
                store(dz + gates_offset + i + 2 * size, d_hidden_gate2, remaining)
                store(dh + scratch_offset, total_dh * gate1 if is_active else total_dh)

            store(dx + gates_offset + i, d_gate0, remaining)
            store(dx + gates_offset + i + size, d_gate1, remaining)
            store(dx + gates_offset + i + 2 * size, d_gate2, remaining)
            store(to_hidden, d_gate0, remaining)
            store(to_hidden + size, d_gate1, remaining)
            store(to_hidden + 2 * size, d_hidden_gate2, remaining)


@planner
def plan_rnn(plan: Plan, cell: str, shape: Shape, reverse: bool, has_bias: bool, has_mask: bool) -> None:
    """The states of a whole sequence, of `shape` [sample, position, unit]. `x` is already projected onto the gates."""
    batch, length, size = shape
    x, w, bias, mask, out, gates, saved = plan.buffers(7)
    gate_count = CELLS[cell]
    gates_size = gate_count * size
    direction = -1 if reverse else 1
    steps = range(length)[::direction]
    (w_panels,) = pack_panels(plan, w, size, gates_size)

    state_stride = padded_stride(size)
    gates_stride = padded_stride(gates_size + LANES)  # the kernel reads whole vectors, also past the last gate's end
    hidden_gates = plan.scratch(batch * gates_stride)
    h = plan.scratch(batch * state_stride)
    c = plan.scratch(batch * state_stride)
    scratch = (hidden_gates, gates_stride, h, c, state_stride)

    work = batch * length * (size + CELL_FORWARD_COST) * gates_size / LANES
    for job, start, count in plan.parallel_phase(batch, work):
        job.call(fill, hidden_gates, count * gates_stride, 0)
        job.call(fill, h, count * state_stride, 0)
        job.call(fill, c, count * state_stride, 0)
        for step in steps:
            if step != steps[0]:  # the initial state is 0, and so is its product
                multiply_panels(job, matrix(h, count, size, state_stride), w_panels, hidden_gates, gates_stride)
            position = start * length + step
            inputs = (bias, x + position * gates_size, mask + position)
            outputs = (out + position * size, gates + position * gates_size, saved + position * size)
            sizes = (count, length, size, direction)
            job.call(cell_forward, *scratch, *inputs, *outputs, *sizes, CODE[cell], has_bias, has_mask)


@planner
def plan_rnn_backward(plan: Plan, cell: str, shape: Shape, reverse: bool, has_mask: bool) -> None:
    """Backpropagation through time, as far as the gates. The caller then computes the weights' gradients."""
    batch, length, size = shape
    w, mask, y, gates, saved, dy, dx, dz = plan.buffers(8)
    states = saved if cell == "lstm" else y  # an LSTM's cell states, or a GRU's hidden ones
    gate_count = CELLS[cell]
    gates_size = gate_count * size
    direction = -1 if reverse else 1
    steps = range(length)[::direction]
    (w_t_panels,) = pack_panels(plan, w, gates_size, size, is_transposed=True)

    state_stride = padded_stride(size)
    gates_stride = padded_stride(gates_size)
    d_hidden_gates = plan.scratch(batch * gates_stride)
    dh = plan.scratch(batch * state_stride)
    dc = plan.scratch(batch * state_stride)
    scratch = (d_hidden_gates, gates_stride, dh, dc, state_stride)

    work = batch * length * (size + CELL_BACKWARD_COST) * gates_size / LANES
    for job, start, count in plan.parallel_phase(batch, work):
        job.call(fill, dh, count * state_stride, 0)
        job.call(fill, dc, count * state_stride, 0)
        for step in reversed(steps):
            is_first_step = step == steps[0]
            position = start * length + step
            previous_states = states + (position - direction) * size
            inputs = (mask + position, previous_states, gates + position * gates_size, saved + position * size)
            gradients = (dy + position * size, dx + position * gates_size, dz + position * gates_size)
            sizes = (count, length, size, direction)
            job.call(cell_backward, *scratch, *inputs, *gradients, *sizes, is_first_step, CODE[cell], has_mask)
            if not is_first_step:
                d_gates = matrix(d_hidden_gates, count, gates_size, gates_stride)
                multiply_panels(job, d_gates, w_t_panels, dh, state_stride, accumulate=True)
