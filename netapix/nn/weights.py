"""A layer's weights: what they are, where they are kept, and how they start."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from netapix.autograd.tensor import Operand, Tensor
from netapix.backends.types import Array, Shape

INITS = ("auto", "he", "glorot", "xavier")


class Parameter(Tensor):
    """A tensor that a module trains. `l1` and `l2`, where set, replace the optimizer's penalties for it."""

    l1: float | None = None
    l2: float | None = None

    def __init__(self, data: Operand, requires_grad: bool = True, *, device: str = "cpu") -> None:
        super().__init__(data, requires_grad, dtype=np.float32, device=device)


class Fans(NamedTuple):
    """What the random starts depend on."""

    inputs: int  # that one output sums over
    outputs: int  # that one input reaches
    classic_range: float


class Weight(NamedTuple):
    shape: Shape
    start: Fans | float | tuple[float, ...] = 0.0
    trained: bool = True  # else it is a statistic


@dataclass(eq=False)
class Slot:
    """The home of one weight. Layers share a weight by pointing to the same slot, which is empty until `create()`."""

    weight: Weight
    tensor: Parameter | None = None

    @property
    def size(self) -> int:
        return math.prod(self.weight.shape)

    @property
    def value(self) -> Parameter:
        assert self.tensor is not None
        return self.tensor


def initial(weight: Weight, init: str, seed: tuple[int, ...]) -> Array:
    if not isinstance(weight.start, Fans):
        return np.full(weight.shape, weight.start, np.float32)
    generator, fans = np.random.default_rng(seed), weight.start
    if init == "he":
        return generator.standard_normal(weight.shape, np.float32) * math.sqrt(2 / fans.inputs)
    limit = fans.classic_range if init == "xavier" else math.sqrt(6 / (fans.inputs + fans.outputs))
    return (generator.random(weight.shape, np.float32) * 2 - 1) * limit
