"""The two classic layers."""

import math
from dataclasses import KW_ONLY
from typing import ClassVar, Literal

from netapix import limits
from netapix.autograd import products
from netapix.autograd.tensor import Tensor
from netapix.backends.types import Shape
from netapix.errors import ConfigError, ShapeError
from netapix.nn.keys import Flag, Real, Whole, key
from netapix.nn.layers.base import Call, Layer, activation_key, image, layer
from netapix.nn.weights import Fans, Parameter, Weight


@layer
class _Linear(Layer):
    activates: ClassVar[bool] = True

    _: KW_ONLY
    bias: bool = key(Flag(), "Add a trained bias to each output.", True)
    l1: float | None = key(Real(), "This layer's L1 penalty, in place of the config's.", None)
    l2: float | None = key(Real(), "This layer's L2 penalty, in place of the config's.", None)

    def _with_bias(self, weight: Weight, outputs: int) -> dict[str, Weight]:
        return {"weight": weight, "bias": Weight((outputs,))} if self.bias else {"weight": weight}

    def configure(self, parameter: Parameter) -> None:
        super().configure(parameter)
        parameter.l1 = parameter.l1 if self.l1 is None else self.l1
        parameter.l2 = parameter.l2 if self.l2 is None else self.l2


@layer
class Connected(_Linear):
    """Every output is a weighted sum of every input. An image is flattened, channel fastest."""

    section: ClassVar[str] = "connected"

    output: int | None = key(
        Whole(), "Outputs. By default the next section's `input`; for the last layer, the size of the targets.", None
    )
    activation: str = activation_key()
    _: KW_ONLY
    transpose: bool = key(Flag(), "With `share`: use those weights transposed, with a bias of its own.", False)

    def output_shape(self, *shapes: Shape) -> Shape:
        if self.output is None:
            raise ShapeError("its size is unknown; give it output=N")
        return (self.output,)

    def weights(self, shape: Shape) -> dict[str, Weight]:
        inputs, (outputs,) = math.prod(shape), self.output_shape(shape)
        fans = Fans(inputs, outputs, math.sqrt(1 / (inputs + outputs)))
        return self._with_bias(Weight((outputs, inputs) if self.transpose else (inputs, outputs), fans), outputs)

    def forward(self, call: Call, *inputs: Tensor) -> Tensor:
        weight = products.transposed(call.weights["weight"]) if self.transpose else call.weights["weight"]
        return products.connected(inputs[0], weight, call.weights.get("bias"), call.activation)

    def operations(self, shape: Shape, output: Shape) -> int:
        return 2 * math.prod(shape) * output[0]

    def detail(self) -> str:
        return "transposed" * self.transpose


@layer
class Convolutional(_Linear):
    """Slides filters over an image. Each side becomes (side - filter + 2·padding) / stride + 1, rounded down."""

    section: ClassVar[str] = "convolutional"

    channels: int = key(Whole(), "Filters, which are the output's channels.")
    size: int | None = key(Whole(), "The side of a square filter; 3 if `width` and `height` are left out too.", None)
    activation: str = activation_key()
    _: KW_ONLY
    width: int | None = key(Whole(), "The filter's width.", None)
    height: int | None = key(Whole(), "The filter's height.", None)
    stride: int = key(Whole(most=limits.PADDING), "The step between filter positions.", 1)
    padding: int | Literal["same"] = key(
        Whole(0, "same", limits.PADDING), "Zeros on every side. `same` keeps the size at stride 1.", 0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.size and {self.width, self.height} - {None, self.size}:
            raise ConfigError("give the filter a size, or a width and a height, but not both")
        if not self.size and (self.width is None) != (self.height is None):
            raise ConfigError("give the filter both a width and a height, or a size")

    @property
    def filter(self) -> tuple[int, int]:
        """Rows and columns."""
        return self.height or self.size or 3, self.width or self.size or 3

    def output_shape(self, *shapes: Shape) -> Shape:
        height, width, _ = image(shapes[0])
        _, rows, columns = products.slide(height, width, *self.filter, self.stride, self.padding)
        return rows, columns, self.channels

    def weights(self, shape: Shape) -> dict[str, Weight]:
        area, tensors = math.prod(self.filter), math.prod(shape) + math.prod(self.output_shape(shape))
        fans = Fans(area * shape[2], area * self.channels, math.sqrt(6 / tensors))
        return self._with_bias(Weight((self.channels, *self.filter, shape[2]), fans), self.channels)

    def forward(self, call: Call, *inputs: Tensor) -> Tensor:
        weights = call.weights["weight"], call.weights.get("bias")
        return products.convolve(
            inputs[0], *weights, call.activation, stride=self.stride, padding=self.padding, pool=call.pool
        )

    def operations(self, shape: Shape, output: Shape) -> int:
        return 2 * math.prod(output) * math.prod(self.filter) * shape[2]

    def detail(self) -> str:
        return f"{self.filter[1]}x{self.filter[0]}" + f"/{self.stride}" * (self.stride > 1)
