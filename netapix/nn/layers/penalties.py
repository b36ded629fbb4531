"""Layers that pass their input on, and add a term to the loss."""

from typing import ClassVar

from netapix.autograd import losses
from netapix.autograd.tensor import Tensor
from netapix.nn.keys import Real, key
from netapix.nn.layer import Context, Layer, activation_key, layer
from netapix.nn.layers.joins import common_spec
from netapix.spec import Spec


class _Penalty(Layer):
    keeps_size: ClassVar[bool] = True  # so a later layer's `input=` also sizes this one's input
    is_passthrough: ClassVar[bool] = True  # its output has the values of its first input
    penalises: ClassVar[bool] = True  # it adds to the loss, so it need not feed another layer


@layer
class Sparsity(_Penalty):
    """Passes its input on, and adds weight·Σ KL(rho ‖ a unit's batch mean) to the loss. It suits logistic units."""

    section: ClassVar[str] = "sparsity"

    rho: float = key(Real(positive=True, below=1), "The mean that each unit should have.", 0.05)
    weight: float = key(Real(), "The penalty's weight.", 1.0)
    activation: str = activation_key()

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        context.penalties.append(losses.sparsity(inputs[0], self.rho, self.weight))
        return inputs[0]


@layer
class Reconstruct(_Penalty):
    """With `from=decoded,original`: passes `decoded` on, and adds weight·½‖difference‖², batch mean, to the loss."""

    section: ClassVar[str] = "reconstruct"
    arity: ClassVar[tuple[int, float]] = 2, 2  # the minimum and the maximum number of inputs

    weight: float = key(Real(), "The penalty's weight.", 1.0)
    activation: str = activation_key()

    def output_spec(self, *inputs: Spec) -> Spec:
        common_spec(inputs)  # raises unless the two agree
        return inputs[0]

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        context.penalties.append(losses.reconstruction(inputs[0], inputs[1], self.weight))
        return inputs[0]
