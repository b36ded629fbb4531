"""Weights: the `Parameter` tensor, a layer's description of a weight, the slot that holds one, and initialisation."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from netapix.autograd.sequences import RowGradient
from netapix.autograd.tensor import Operand, Tensor
from netapix.backends.types import Array, Shape

INITS = ("auto", "he", "glorot", "xavier")


class Parameter(Tensor):
    """A tensor that a module trains. `l1` and `l2`, where set, replace the optimizer's penalties for it.

    Its learning rate is `lr_factor` times the optimizer's. Unless it `decays`, the optimizer's own penalties skip it.
    """

    l1: float | None = None
    l2: float | None = None
    lr_factor = 1.0
    decays = True
    sparse = False  # an embedding table, of which a trainer may update only the rows that were used
    row_gradient: RowGradient | None = None  # takes the place of `grad` during such updates

    def __init__(self, data: Operand, requires_grad: bool = True, *, device: str = "cpu") -> None:
        super().__init__(data, requires_grad, dtype=np.float32, device=device)


class FanScaledInit(NamedTuple):
    """A random initialisation whose scale depends on the layer's size."""

    fan_in: int  # the inputs that one output sums over
    fan_out: int  # the outputs that one input reaches
    classic_limit: float  # the bound of the uniform distribution for `init=xavier`, as in the 2018 C program


class NormalInit(NamedTuple):
    """A random initialisation with a fixed standard deviation."""

    std: float


class Weight(NamedTuple):
    """The description of a weight, without its values."""

    shape: Shape
    start: FanScaledInit | NormalInit | float | tuple[float, ...] = 0.0  # a random initialisation, or constants
    trained: bool = True  # False for a statistic, which PyTorch calls a buffer

    @property
    def is_fan_scaled(self) -> bool:
        """True for a matrix or filters, whose random initialisation is scaled by their fan-in and fan-out."""
        return isinstance(self.start, FanScaledInit)

    @staticmethod
    def matrix(in_features: int, out_features: int) -> "Weight":
        """An [input, output] matrix with a random initialisation."""
        classic_limit = math.sqrt(1 / (in_features + out_features))
        return Weight((in_features, out_features), FanScaledInit(in_features, out_features, classic_limit))


class Serializable(Protocol):
    """Anything with a JSON form. A slot's tags are typed by this, since it is all that their readers use."""

    def to_dict(self) -> dict[str, Any]: ...


@dataclass(eq=False)
class Slot:
    """Holds one weight's tensor, and is empty until `create()`. Layers share a weight by using the same slot."""

    descriptor: Weight
    tensor: Parameter | None = None
    tags: dict[str, Serializable] = field(default_factory=dict)  # metadata that follows the weight if shared or copied

    @property
    def size(self) -> int:
        return math.prod(self.descriptor.shape)

    @property
    def parameter(self) -> Parameter:
        """The tensor, once it has been created."""
        assert self.tensor is not None
        return self.tensor


def initial_values(weight: Weight, init: str, seed: tuple[int, ...]) -> Array:
    """A weight's values before training. `init` matters only for a weight that is initialised by its fans.

    "he" is normal, "xavier" is uniform within the classic limit, and any other is uniform within Glorot's.
    """
    initializer = weight.start
    if not isinstance(initializer, FanScaledInit | NormalInit):
        return np.full(weight.shape, initializer, np.float32)

    rng = np.random.default_rng(seed)
    if isinstance(initializer, NormalInit):
        return rng.standard_normal(weight.shape, np.float32) * initializer.std
    if init == "he":
        return rng.standard_normal(weight.shape, np.float32) * math.sqrt(2 / initializer.fan_in)
    glorot_limit = math.sqrt(6 / (initializer.fan_in + initializer.fan_out))
    limit = initializer.classic_limit if init == "xavier" else glorot_limit
    return (rng.random(weight.shape, np.float32) * 2 - 1) * limit
