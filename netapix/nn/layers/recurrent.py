"""The recurrent layers, `LSTM` and `GRU`."""

import math
from dataclasses import KW_ONLY
from typing import ClassVar

from netapix.autograd.joins import concatenate
from netapix.autograd.recurrent import recurrence
from netapix.autograd.tensor import Tensor
from netapix.backends.functions import CELLS
from netapix.nn.keys import Choice, Flag, Integer, key
from netapix.nn.layer import Context, Layer, activation_key, layer, require_sequence
from netapix.nn.weights import Weight
from netapix.spec import Spec

_REVERSE = "_reverse"  # the suffix of the backward direction's weight names
_FORGET_GATE = 1  # an LSTM's f, and a GRU's z: the gate that keeps the old state


@layer
class _Recurrent(Layer):
    """The base of both layers. A subclass's `section` names its cell, and `CELLS` has each cell's number of gates."""

    reads: ClassVar[str] = "window"  # of a time series' input, it gets the window and not the calendar

    output: int = key(Integer(), "The size of the state, in each direction.")
    activation: str = activation_key()
    _: KW_ONLY
    layers: int = key(Integer(maximum=100), "How many lie on top of each other.", 1)
    bidirectional: bool = key(Flag(), "A second state runs from the end to the start, and the two are joined.", False)
    steps: str = key(
        Choice("last", "all"), "`last` gives the final state, and `all` the state at every position.", "last"
    )

    @property
    def _directions(self) -> tuple[str, ...]:
        """For each direction, the suffix of its weights' names."""
        return ("", _REVERSE) if self.bidirectional else ("",)

    @property
    def _out_channels(self) -> int:
        return self.output * len(self._directions)

    def output_spec(self, *inputs: Spec) -> Spec:
        x = require_sequence(inputs[0])
        return x.with_channels(self._out_channels) if self.steps == "all" else Spec.of(self._out_channels)

    def weights(self, x: Spec) -> dict[str, Weight]:
        hidden_size = self.output
        gates_size = CELLS[self.section] * hidden_size
        # The forget gate starts open, so that early positions reach the end.
        initial_bias = tuple(float(index // hidden_size == _FORGET_GATE) for index in range(gates_size))

        weights = {}
        for level in range(1, self.layers + 1):
            in_channels = x.channels if level == 1 else self._out_channels
            for direction in self._directions:
                suffix = f"{level}{direction}"
                weights[f"weight{suffix}"] = Weight.matrix(in_channels, gates_size)
                weights[f"hidden_weight{suffix}"] = Weight.matrix(hidden_size, gates_size)
                weights[f"bias{suffix}"] = Weight((gates_size,), initial_bias)
                weights[f"hidden_bias{suffix}"] = Weight((gates_size,))
        return weights

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        """The last level's states: [sample, position, channel], or [sample, channel] for `steps=last`."""
        x = inputs[0]
        for level in range(1, self.layers + 1):
            states = [self._run_direction(context, x, level, direction) for direction in self._directions]
            if level == self.layers and self.steps == "last":
                final_positions = (-1, 0)  # going forwards, and going backwards
                states = [state[:, position] for state, position in zip(states, final_positions, strict=False)]
            x = concatenate(states, -1) if self.bidirectional else states[0]
            del states  # so that the next level can reuse their memory
        return x

    def _run_direction(self, context: Context, x: Tensor, level: int, direction: str) -> Tensor:
        suffix = f"{level}{direction}"
        return recurrence(
            self.section,
            x,
            weight=context.weights[f"weight{suffix}"],
            hidden_weight=context.weights[f"hidden_weight{suffix}"],
            bias=context.weights[f"bias{suffix}"],
            hidden_bias=context.weights[f"hidden_bias{suffix}"],
            mask=context.mask,
            reverse=direction == _REVERSE,
        )

    def flops(self, x: Spec, output: Spec) -> int:
        weight_count = sum(math.prod(weight.shape) for weight in self.weights(x).values())
        return 2 * x.shape[0] * weight_count

    def activation_count(self, x: Spec, output: Spec) -> int:
        """About how many values one sample's forward pass holds in memory."""
        vectors_per_position = 2 * CELLS[self.section] + 3  # the gates before and after activation, and the states
        return x.shape[0] * vectors_per_position * self._out_channels * self.layers

    def detail(self) -> str:
        details = []
        if self.layers > 1:
            details.append(f"{self.layers} layers")
        if self.bidirectional:
            details.append("both ways")
        return ", ".join(details)


class LSTM(_Recurrent):
    """Long short-term memory along a sequence, with PyTorch's formulas."""

    section: ClassVar[str] = "lstm"


class GRU(_Recurrent):
    """A gated recurrent unit along a sequence, with PyTorch's formulas."""

    section: ClassVar[str] = "gru"
