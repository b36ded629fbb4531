"""What a layer must define."""

from __future__ import annotations

import abc
import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar, dataclass_transform

from netapix.autograd.operands import ACTIVATION_SPELLINGS, ACTIVATIONS
from netapix.autograd.tensor import Tensor
from netapix.backends.types import Array, Shape
from netapix.errors import ShapeError
from netapix.nn.graph import Graph, Vertex
from netapix.nn.keys import Choice, Flag, Keyed, key
from netapix.nn.template import Template
from netapix.nn.weights import Parameter, Weight

T = TypeVar("T")


class Call(NamedTuple):
    """What a layer is told for one forward pass."""

    weights: Mapping[str, Tensor]
    activation: str  # to apply, if the layer `activates`
    training: bool
    key: Array | None  # for random choices
    place: int  # in the network
    pool: int  # a max pool that follows a convolution, for it to fuse
    shape: Shape  # of one sample's output
    penalties: list[Tensor]  # to append to


@dataclass_transform(frozen_default=True)
def layer(cls: type[T]) -> type[T]:
    return dataclass(frozen=True, repr=False, eq=False)(cls)


def activation_key() -> Any:
    return key(Choice(*ACTIVATIONS, spellings=ACTIVATION_SPELLINGS), "Applied to the layer's output.", "linear")


@layer
class Layer(Keyed, Template):
    """Its docstring and fields are its entry in the config reference. The last positional field is `activation`."""

    section: ClassVar[str]
    arity: ClassVar[tuple[int, float]] = 1, 1  # the least and the most inputs
    activates: ClassVar[bool] = False  # its op applies the activation itself
    keeps_size: ClassVar[bool] = False  # so that a later `input=` also sizes the layer before
    passes_on: ClassVar[bool] = False  # its output is its first input's values
    penalises: ClassVar[bool] = False  # it adds to the loss, so it need not feed another layer
    random: ClassVar[bool] = False
    replayable: ClassVar[bool] = True  # its forward pass does nothing but call kernels

    _: KW_ONLY
    frozen: bool = key(Flag(), "Do not train this layer's weights.", False)

    if TYPE_CHECKING:

        @property
        def activation(self) -> str: ...

    def output_shape(self, *shapes: Shape) -> Shape:
        """Raises `ShapeError` for inputs that do not fit."""
        return shapes[0]

    def weights(self, shape: Shape) -> dict[str, Weight]:
        return {}

    @abc.abstractmethod
    def forward(self, call: Call, *inputs: Tensor) -> Tensor: ...

    def operations(self, shape: Shape, output: Shape) -> int:
        return 0 if self.passes_on else max(math.prod(shape), math.prod(output))

    def detail(self) -> str:
        """A few characters for the layer table."""
        return ""

    def configure(self, parameter: Parameter) -> None:
        if self.frozen:
            parameter.requires_grad = False

    def _place(self, graph: Graph, source: Vertex) -> Vertex:
        return graph.add(self, [source])


def image(shape: Shape) -> Shape:
    if len(shape) != 3:
        raise ShapeError(
            f"it needs an image, but gets a vector of {shape[0]} values; "
            "put [reshape] before it, or set width, height and channels in [config]"
        )
    return shape
