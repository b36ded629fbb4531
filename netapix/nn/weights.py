"""A layer's weights: what they are, where they are kept, and how they start."""

import math
from dataclasses import dataclass
from typing import NamedTuple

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
    sparse = False  # a trainer may update only the rows that were used
    row_gradient: RowGradient | None = None  # in place of `grad`, while one does

    def __init__(self, data: Operand, requires_grad: bool = True, *, device: str = "cpu") -> None:
        super().__init__(data, requires_grad, dtype=np.float32, device=device)


class Fans(NamedTuple):
    """What the random starts depend on."""

    inputs: int  # that one output sums over
    outputs: int  # that one input reaches
    classic_range: float


class Normal(NamedTuple):
    """A random start that does not depend on the layer's size."""

    std: float


class Weight(NamedTuple):
    shape: Shape
    start: Fans | Normal | float | tuple[float, ...] = 0.0
    trained: bool = True  # else it is a statistic

    @staticmethod
    def matrix(inputs: int, outputs: int) -> "Weight":
        """[input, output], with the usual random start."""
        return Weight((inputs, outputs), Fans(inputs, outputs, math.sqrt(1 / (inputs + outputs))))


@dataclass(eq=False)
class Slot:
    """The home of one weight. Layers share a weight by pointing to the same slot, which is empty until `create()`."""

    weight: Weight
    tensor: Parameter | None = None
    # For a model's first and last weight: what that model takes and gives, so that saving a module alone loses neither.
    fed_by: object = None
    feeds: object = None

    @property
    def size(self) -> int:
        return math.prod(self.weight.shape)

    @property
    def value(self) -> Parameter:
        assert self.tensor is not None
        return self.tensor


def initial(weight: Weight, init: str, seed: tuple[int, ...]) -> Array:
    if isinstance(weight.start, Normal):
        return np.random.default_rng(seed).standard_normal(weight.shape, np.float32) * weight.start.std
    if not isinstance(weight.start, Fans):
        return np.full(weight.shape, weight.start, np.float32)
    generator = np.random.default_rng(seed)
    fans = weight.start
    if init == "he":
        return generator.standard_normal(weight.shape, np.float32) * math.sqrt(2 / fans.inputs)
    limit = fans.classic_range if init == "xavier" else math.sqrt(6 / (fans.inputs + fans.outputs))
    return (generator.random(weight.shape, np.float32) * 2 - 1) * limit
