"""The plain values that kernels take besides buffers."""

import math
from typing import Any, NamedTuple, Protocol, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]

NORM_EPSILON = 1e-5
NORM_MOMENTUM = 0.1


class Window(NamedTuple):
    """How a filter or a pool slides over an image. Padding lies on the top and the left, and elsewhere as needed."""

    height: int
    width: int
    stride: int
    top: int = 0
    left: int = 0
    dilation: int = 1  # the step between a filter's taps

    def spanned(self) -> "Window":
        """The plain window that covers as many pixels."""
        height, width = ((side - 1) * self.dilation + 1 for side in (self.height, self.width))
        return self._replace(height=height, width=width, dilation=1)


class View(NamedTuple):
    """Where an array lies within a buffer, counted in elements. A stride may be negative, or 0 to repeat a value."""

    offset: int
    strides: Shape

    @staticmethod
    def contiguous(shape: Shape, broadcast_to: Shape | None = None) -> "View":
        strides = [0 if length == 1 else math.prod(shape[axis + 1 :]) for axis, length in enumerate(shape)]
        return View(0, (0,) * (len(broadcast_to or shape) - len(shape)) + tuple(strides))


class Loop(NamedTuple):
    """One axis of a loop over two inputs and an output, with the stride of each."""

    length: int
    a: int
    b: int
    out: int


def fewest_loops(shape: Shape, a: View, b: View, out: View) -> list[Loop]:
    """The loops that cover `shape`, outermost first. Axes that follow on in all three operands become one."""
    loops: list[Loop] = []
    for loop in map(Loop, shape, a.strides, b.strides, out.strides):
        if loop.length == 1:
            continue
        if loops and loops[-1][1:] == tuple(loop.length * stride for stride in loop[1:]):
            loop = loop._replace(length=loop.length * loops.pop().length)
        loops.append(loop)
    return loops


# How `augment` changes one image: a row of float32. The pixel at (row, column) comes from SOURCE·(row, column, 1), a
# 2x3 matrix. Then a colour c becomes gain·c + mix·(the mean of its channels) + offset, and a box is filled with grey.
SOURCE, COLOUR, ERASED = slice(0, 6), slice(6, 9), slice(9, 13)  # the box is top, left, bottom, right
UNCHANGED = (1, 0, 0, 0, 1, 0, 1, 0, 0, 0, 0, 0, 0)
AUGMENTATION_SIZE = len(UNCHANGED)


class Loss(NamedTuple):
    """`entropy` and `binary` take logits. No one class's surprise, -ln(y), is reported above `cap`."""

    kind: str
    smoothing: float = 0.0
    cap: float = float("inf")
    dice: float = 0.0  # the weight of the Dice loss beside it, which is no kernel's affair

    def terms(self, size: int) -> tuple[float, float, float]:
        """For rows of `size`: what smoothing keeps of a target, what it adds, and the factor on a row's sum."""
        if self.kind == "entropy":
            return 1 - self.smoothing, self.smoothing / size, 1
        smoothing = self.smoothing if self.kind == "binary" else 0
        return 1 - smoothing, smoothing / 2, 1 / size


class Update(NamedTuple):
    """An update rule with the settings that stay fixed during a run."""

    rule: str
    momentum: float = 0.0  # Adam's first beta
    beta2: float = 0.0  # Adam's second beta, RMSProp's alpha
    epsilon: float = 1e-8
    l1: float = 0.0
    l2: float = 0.0
    decay: float = 0.0
    lr_factor: float = 1.0


class FusedKernels(Protocol):
    """Kernels that a backend may offer in place of tensor code."""

    def layer_norm(self, x: Array, gain: Array, bias: Array, epsilon: float, out: Array) -> None:
        """Of [rows, channels]."""

    def layer_norm_backward(
        self, x: Array, gain: Array, epsilon: float, dy: Array, dx: Array, dgain: Array, dbias: Array
    ) -> None: ...

    def attention(self, queries: Array, keys: Array, values: Array, heads: int, out: Array) -> None:
        """All four have one shape."""

    def attention_backward(
        self, queries: Array, keys: Array, values: Array, heads: int, dy: Array, dq: Array, dk: Array, dv: Array
    ) -> None: ...
