"""The plain values that kernels take besides buffers."""

from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]

# Compiled kernels know an activation, a loss or an update rule by its position in these.
POINTWISE = ("linear", "relu", "leaky", "logistic", "th", "softplus", "gelu")
LOSSES = ("msqe", "entropy", "binary", "mae")
RULES = ("gradient", "sgd", "adam", "rmsprop")

# These never decrease and their slope follows from their output, so a layer can apply them on the way out,
# even after max pooling, and keep nothing else for the backward pass.
FUSABLE = POINTWISE[:-1]
LEAK = 0.01
NORM_EPSILON = 1e-5
NORM_MOMENTUM = 0.1


class Window(NamedTuple):
    """How a filter or a pool slides over an image. Zeros pad the top and the left, and as much else as is needed."""

    height: int
    width: int
    stride: int
    top: int = 0
    left: int = 0


class Loss(NamedTuple):
    """`entropy` and `binary` take logits. No one class's surprise, -ln(y), is reported above `cap`."""

    kind: str
    smoothing: float = 0.0
    cap: float = float("inf")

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
    memory: float = 0.0  # how slowly the mean square moves: Adam's second beta, RMSProp's alpha
    epsilon: float = 1e-8
    l1: float = 0.0
    l2: float = 0.0
    decay: float = 0.0
