"""The linear layers: `Connected`, which is a dense layer, and `Convolutional`."""

import math
from dataclasses import KW_ONLY
from typing import ClassVar

from netapix import limits
from netapix.autograd import products
from netapix.autograd.tensor import Tensor
from netapix.autograd.windows import Padding, sequence_padding, window_geometry
from netapix.backends.types import Window
from netapix.errors import ConfigError, ShapeError
from netapix.nn.keys import Choice, Flag, Integer, PaddingSides, Real, key
from netapix.nn.layer import Context, Layer, activation_key, layer, mask_after_window, require_image
from netapix.nn.weights import FanScaledInit, Parameter, Weight
from netapix.spec import Spec

DEFAULT_KERNEL_SIZE = 3


@layer
class _Linear(Layer):
    activates: ClassVar[bool] = True  # `forward` applies the activation itself, fused into its kernel

    _: KW_ONLY
    bias: bool = key(Flag(), "Add a trained bias to each output.", True)
    l1: float | None = key(Real(), "This layer's L1 penalty, in place of the config's.", None)
    l2: float | None = key(Real(), "This layer's L2 penalty, in place of the config's.", None)

    def _with_bias(self, weight: Weight, out_features: int) -> dict[str, Weight]:
        weights = {"weight": weight}
        if self.bias:
            weights["bias"] = Weight((out_features,))
        return weights

    def configure(self, parameter: Parameter) -> None:
        """Give a new parameter this layer's training settings: `frozen`, `eta_factor`, and its own penalties."""
        super().configure(parameter)
        if self.l1 is not None:
            parameter.l1 = self.l1
        if self.l2 is not None:
            parameter.l2 = self.l2


@layer
class Connected(_Linear):
    """Every output is a weighted sum of every input. An image is flattened, channel fastest."""

    section: ClassVar[str] = "connected"

    output: int | None = key(
        Integer(), "Outputs. By default the next section's `input`; for the last layer, the size of the targets.", None
    )
    activation: str = activation_key()
    _: KW_ONLY
    transpose: bool = key(Flag(), "With `share`: use those weights transposed, with a bias of its own.", False)
    along: str = key(
        Choice("values", "channels"),
        "`channels` sends each pixel or position through the same weights, and `softmax` then means `channel_softmax`.",
        "values",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.along == "channels" and self.activation == "softmax":
            object.__setattr__(self, "activation", "channel_softmax")

    @property
    def any_length(self) -> bool:
        return self.along == "channels"

    def output_spec(self, *inputs: Spec) -> Spec:
        if self.output is None:
            raise ShapeError("its size is unknown; give it output=N")
        return inputs[0].with_channels(self.output) if self.along == "channels" else Spec.of(self.output)

    def weights(self, x: Spec) -> dict[str, Weight]:
        out_features = self.output_spec(x).channels
        weight = Weight.matrix(self.in_features(x), out_features)
        if self.transpose:
            weight = weight._replace(shape=weight.shape[::-1])
        return self._with_bias(weight, out_features)

    def in_features(self, x: Spec) -> int:
        """The number of values that each output sums over."""
        return x.channels if self.along == "channels" else x.size

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        weight = context.weights["weight"]
        if self.transpose:
            weight = weight.T
        op = products.connected_channels if self.along == "channels" else products.connected
        return op(inputs[0], weight, context.weights.get("bias"), context.activation)

    def flops(self, x: Spec, output: Spec) -> int:
        return 2 * self.in_features(x) * output.size

    def detail(self) -> str:
        return "transposed" if self.transpose else ""


@layer
class Convolutional(_Linear):
    """Slides filters over an image, or along a sequence.

    Each side becomes (side - filter + 2·padding) / stride + 1, rounded down.
    """

    section: ClassVar[str] = "convolutional"
    reads: ClassVar[str] = "window"  # of a time series' input, it takes the window of steps and not the calendar

    channels: int = key(Integer(), "Filters, which are the output's channels.")
    size: int | None = key(Integer(), "The side of a square filter; 3 if `width` and `height` are left out too.", None)
    activation: str = activation_key()
    _: KW_ONLY
    width: int | None = key(Integer(), "The filter's width.", None)
    height: int | None = key(Integer(), "The filter's height.", None)
    stride: int = key(Integer(maximum=limits.PADDING), "The step between filter positions.", 1)
    padding: Padding = key(PaddingSides(), "Zeros around the image. `same` keeps the size at stride 1.", 0)
    dilation: int = key(Integer(maximum=limits.PADDING), "The step between the filter's taps.", 1)
    groups: int = key(
        Integer(), "Split the channels and the filters into groups that pair up. One for each channel is depthwise.", 1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        conflicting_sides = {self.width, self.height} - {None, self.size}
        if self.size and conflicting_sides:
            raise ConfigError("give the filter a size, or a width and a height, but not both")
        has_only_one_side = (self.width is None) != (self.height is None)
        if not self.size and has_only_one_side:
            raise ConfigError("give the filter both a width and a height, or a size")

    @property
    def filter(self) -> tuple[int, int]:
        """The kernel's height and width."""
        side = DEFAULT_KERNEL_SIZE if self.size is None else self.size
        height = side if self.height is None else self.height
        width = side if self.width is None else self.width
        return height, width

    @property
    def window(self) -> Window:
        return Window(*self.filter, self.stride, dilation=self.dilation)

    def _kernel_shape(self, x: Spec) -> tuple[int, ...]:
        """The kernel's spatial axes. Along a sequence it has only a width."""
        return self.filter[1:] if x.is_sequence else self.filter

    def output_spec(self, *inputs: Spec) -> Spec:
        x = inputs[0] if inputs[0].is_sequence else require_image(inputs[0])
        if x.channels % self.groups or self.channels % self.groups:
            raise ShapeError(
                f"{x.channels} channels and {self.channels} filters do not both divide into {self.groups} groups"
            )
        if x.is_sequence:
            padding = sequence_padding(self.padding, self.window.width, self.dilation)
            _, _, out_length = window_geometry(1, x.shape[0], self.window._replace(height=1), padding)
            return Spec.of(out_length, self.channels)
        height, width, _ = x.shape
        _, out_height, out_width = window_geometry(height, width, self.window, self.padding)
        return Spec.of(out_height, out_width, self.channels)

    def output_mask(self, mask: Tensor | None, x: Tensor, output: Spec) -> Tensor | None:
        """The mask that is 0 where a sequence's output exists only because it was padded to the batch's length."""
        padding = sequence_padding(self.padding, self.window.width, self.dilation)
        return mask_after_window(mask, output, self.window.extent().width, self.stride, padding)

    def weights(self, x: Spec) -> dict[str, Weight]:
        kernel_shape = self._kernel_shape(x)
        kernel_area = math.prod(kernel_shape)
        group_channels = x.channels // self.groups
        fans = FanScaledInit(
            fan_in=kernel_area * group_channels,
            fan_out=kernel_area * self.channels // self.groups,
            classic_limit=math.sqrt(6 / (x.size + self.output_spec(x).size)),  # for `init=xavier`
        )
        weight = Weight((self.channels, *kernel_shape, group_channels), fans)
        return self._with_bias(weight, self.channels)

    def forward(self, context: Context, *inputs: Tensor, pool: int = 1) -> Tensor:
        """The convolution. `pool` is the size of a following max pool that has been fused into it, or 1."""
        return products.convolve(
            inputs[0], context.weights["weight"], context.weights.get("bias"), context.activation,
            stride=self.stride, padding=self.padding, pool=pool, groups=self.groups, dilation=self.dilation,
        )  # fmt: skip

    def flops(self, x: Spec, output: Spec) -> int:
        return 2 * output.size * math.prod(self._kernel_shape(x)) * x.channels // self.groups

    def detail(self) -> str:
        height, width = self.filter
        text = f"{width}x{height}"
        if self.stride > 1:
            text += f"/{self.stride}"
        if self.dilation > 1:
            text += f" dilated {self.dilation}"
        if self.groups > 1:
            text += f" in {self.groups} groups"
        return text
