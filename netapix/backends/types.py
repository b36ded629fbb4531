"""The plain values that kernels take besides buffers: windows, strided views, and settings of losses and updates."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]

INTEGER_PRECISIONS = ("int16", "int8")
INFERENCE_PRECISIONS = ("float32", *INTEGER_PRECISIONS)

NORM_EPSILON = 1e-5
NORM_MOMENTUM = 0.1  # how far a batch norm's running statistics move towards each batch's
CLIP_EPSILON = 1e-6  # added to a gradient's norm before dividing by it


class Window(NamedTuple):
    """A convolution's or a pool's sliding window. The padding at the bottom and the right follows from the output."""

    height: int
    width: int
    stride: int
    top: int = 0  # padding
    left: int = 0
    dilation: int = 1  # the spacing, in pixels, of a filter's weights

    def extent(self) -> "Window":
        """The window without dilation that covers the same pixels, holes included."""
        height = (self.height - 1) * self.dilation + 1
        width = (self.width - 1) * self.dilation + 1
        return self._replace(height=height, width=width, dilation=1)


class View(NamedTuple):
    """An array's offset and strides within a buffer, in elements. A stride may be negative, or 0 to repeat a value."""

    offset: int
    strides: Shape

    @staticmethod
    def contiguous(shape: Shape, broadcast_to: Shape | None = None) -> "View":
        """The view of a whole row-major array of `shape`, broadcast to another shape if one is given."""
        strides = tuple(0 if length == 1 else math.prod(shape[axis + 1 :]) for axis, length in enumerate(shape))
        new_axis_count = 0 if broadcast_to is None else len(broadcast_to) - len(shape)
        return View(0, (0,) * new_axis_count + strides)


class Loop(NamedTuple):
    """One axis of a loop over two inputs and an output, with the stride of each."""

    length: int
    a_stride: int
    b_stride: int
    out_stride: int

    @property
    def strides(self) -> tuple[int, int, int]:
        return self.a_stride, self.b_stride, self.out_stride


def coalesce_loops(shape: Shape, a: View, b: View, out: View) -> list[Loop]:
    """The fewest loops that cover `shape`, outermost first. Axes that are contiguous in all three operands merge."""
    loops: list[Loop] = []
    for loop in map(Loop, shape, a.strides, b.strides, out.strides):
        if loop.length == 1:
            continue
        extents = tuple(loop.length * stride for stride in loop.strides)
        if loops and loops[-1].strides == extents:
            outer = loops.pop()
            loop = loop._replace(length=outer.length * loop.length)
        loops.append(loop)
    return loops


# The columns of the row of float32 that tells `augment` how to change one image.
SOURCE = slice(0, 6)  # a 2x3 affine matrix: the pixel at (row, column) is sampled at matrix·(row, column, 1)
COLOUR = slice(6, 9)  # gain, mix, offset: a colour c becomes gain·c + mix·(the mean of its channels) + offset
ERASED = slice(9, 13)  # top, left, bottom and right of a box that is filled with grey
UNCHANGED = (1, 0, 0, 0, 1, 0, 1, 0, 0, 0, 0, 0, 0)  # the row that leaves an image as it is
AUGMENTATION_SIZE = len(UNCHANGED)
ERASED_GREY = 0.5


class Loss(NamedTuple):
    """A loss function with its settings. `entropy` and `binary` take logits."""

    kind: str
    smoothing: float = 0.0
    cap: float = float("inf")  # the most that one class's -ln(p) adds to the reported loss
    dice: float = 0.0  # the weight of an added Dice loss, which is tensor code and not part of any kernel

    def coefficients(self, size: int) -> tuple[float, float, float]:
        """The `target_scale`, `target_offset` and `row_scale` for rows of `size` values.

        A smoothed target is target_scale·target + target_offset. A row's loss is row_scale times the sum of its terms.
        """
        if self.kind == "entropy":
            return 1 - self.smoothing, self.smoothing / size, 1
        smoothing = self.smoothing if self.kind == "binary" else 0
        return 1 - smoothing, smoothing / 2, 1 / size


class Update(NamedTuple):
    """An optimizer's update rule, with the hyperparameters that stay fixed during a run."""

    rule: str
    momentum: float = 0.0  # Adam's first beta
    beta2: float = 0.0  # Adam's second beta, RMSProp's alpha
    epsilon: float = 1e-8
    l1: float = 0.0
    l2: float = 0.0
    decay: float = 0.0  # decoupled weight decay, as in AdamW
    lr_factor: float = 1.0


class Quantization(NamedTuple):
    """The integer precision of one constant weight, and the cache of its quantized forms."""

    precision: str  # one of `INTEGER_PRECISIONS`
    cache: dict[Hashable, Any]  # where the backend keeps the weight's integer forms


class FusedKernels(Protocol):
    """Kernels that a backend may offer in place of tensor code."""

    def layer_norm(self, x: Array, gain: Array, bias: Array, epsilon: float, out: Array) -> None:
        """Normalise each row. `x` and `out` are [rows, channels]."""

    def layer_norm_backward(
        self, x: Array, gain: Array, epsilon: float, dy: Array, dx: Array, dgain: Array, dbias: Array
    ) -> None: ...

    def attention(
        self, queries: Array, keys: Array, values: Array, lengths: Array | None, heads: int, out: Array
    ) -> None:
        """Attention on [sample, position, channel], all of one shape. No key past its sample's length is seen."""

    def attention_backward(
        self, queries: Array, keys: Array, values: Array, lengths: Array | None, heads: int,
        dy: Array, dq: Array, dk: Array, dv: Array,
    ) -> None: ...  # fmt: skip
