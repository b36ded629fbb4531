"""Layers that carry a state along a sequence."""

import itertools
import math
from dataclasses import KW_ONLY
from typing import ClassVar

from netapix.autograd.joins import concatenate
from netapix.autograd.recurrent import recurrence
from netapix.autograd.tensor import Tensor
from netapix.backends.functions import CELLS
from netapix.nn.keys import Choice, Flag, Whole, key
from netapix.nn.layer import Context, Layer, activation_key, layer, require_sequence
from netapix.nn.weights import Weight
from netapix.spec import Spec

ROLES = "weight", "hidden_weight", "bias", "hidden_bias"


@layer
class _Recurrent(Layer):
    reads: ClassVar[str] = "window"

    output: int = key(Whole(), "The size of the state, in each direction.")
    activation: str = activation_key()
    _: KW_ONLY
    layers: int = key(Whole(most=100), "How many lie on top of each other.", 1)
    bidirectional: bool = key(Flag(), "A second state runs from the end to the start, and the two are joined.", False)
    steps: str = key(
        Choice("last", "all"), "`last` gives the final state, and `all` the state at every position.", "last"
    )

    @property
    def _directions(self) -> tuple[str, ...]:
        return ("", "_reverse") if self.bidirectional else ("",)

    def output_spec(self, *inputs: Spec) -> Spec:
        x = require_sequence(inputs[0])
        channels = self.output * len(self._directions)
        return x.with_channels(channels) if self.steps == "all" else Spec.of(channels)

    def weights(self, x: Spec) -> dict[str, Weight]:
        wide = CELLS[self.section] * self.output
        found = dict[str, Weight]()
        # The second gate keeps the old state, and starts open so that early positions reach the end.
        bias = Weight((wide,), tuple(float(place // self.output == 1) for place in range(wide)))
        for level, direction in itertools.product(range(1, self.layers + 1), self._directions):
            inputs = x.channels if level == 1 else self.output * len(self._directions)
            own = Weight.matrix(inputs, wide), Weight.matrix(self.output, wide), bias, Weight((wide,))
            found |= {f"{role}{level}{direction}": weight for role, weight in zip(ROLES, own, strict=True)}
        return found

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        x = inputs[0]
        for level in range(1, self.layers + 1):
            states = []
            for direction in self._directions:
                weight, hidden_weight, bias, hidden_bias = (
                    context.weights[f"{role}{level}{direction}"] for role in ROLES
                )
                states.append(
                    recurrence(self.section, x, weight, hidden_weight, bias, hidden_bias, context.mask, bool(direction))
                )
            if level == self.layers and self.steps == "last":
                states = [state[:, end] for state, end in zip(states, (-1, 0), strict=False)]
            x = concatenate(states, -1) if self.bidirectional else states[0]
        return x

    def operations(self, x: Spec, output: Spec) -> int:
        return 2 * x.shape[0] * sum(math.prod(weight.shape) for weight in self.weights(x).values())

    def working_values(self, x: Spec, output: Spec) -> int:
        return x.shape[0] * self.output * (2 * CELLS[self.section] + 3) * self.layers * len(self._directions)

    def detail(self) -> str:
        return ", ".join(
            filter(
                None, [f"{self.layers} layers" if self.layers > 1 else "", "both ways" if self.bidirectional else ""]
            )
        )


class LSTM(_Recurrent):
    """Long short-term memory along a sequence, with PyTorch's formulas."""

    section: ClassVar[str] = "lstm"


class GRU(_Recurrent):
    """A gated recurrent unit along a sequence, with PyTorch's formulas."""

    section: ClassVar[str] = "gru"
