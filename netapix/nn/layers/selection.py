"""Layers that let only some values through: dropout, maxout and top-k."""

from typing import ClassVar

from netapix.autograd import activations, pooling
from netapix.autograd.tensor import Tensor
from netapix.errors import ShapeError
from netapix.nn.keys import Integer, Real, key
from netapix.nn.layer import Context, Layer, activation_key, layer
from netapix.spec import Spec


@layer
class Dropout(Layer):
    """In training, zeroes values at random and scales up the rest. Otherwise it does nothing."""

    section: ClassVar[str] = "dropout"
    keeps_size: ClassVar[bool] = True  # so a later layer's `input=` also sizes this one's input
    random: ClassVar[bool] = True  # it calls `context.dropout`, which draws the mask

    rate: float = key(Real(below=1), "The share that is dropped.", 0.5)
    activation: str = activation_key()

    @property
    def any_length(self) -> bool:
        return True

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        return context.dropout(inputs[0], self.rate)

    def detail(self) -> str:
        return f"{self.rate:g}"


@layer
class Maxout(Layer):
    """The largest of each group of neighbouring values, or of neighbouring channels in an image."""

    section: ClassVar[str] = "maxout"

    pieces: int = key(Integer(), "Values in a group.", 2)
    activation: str = activation_key()

    def output_spec(self, *inputs: Spec) -> Spec:
        (x,) = inputs
        if x.channels % self.pieces:
            noun = "values" if x.is_vector else "channels"
            raise ShapeError(f"{x.channels} {noun} do not divide into groups of {self.pieces}")
        return x.with_channels(x.channels // self.pieces)

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        return pooling.maxout(inputs[0], self.pieces)


@layer
class TopK(Layer):
    """Zeroes all but a sample's largest values."""

    section: ClassVar[str] = "topk"
    keeps_size: ClassVar[bool] = True

    keep: int = key(Integer(), "How many stay.")
    activation: str = activation_key()

    def output_spec(self, *inputs: Spec) -> Spec:
        if self.keep > inputs[0].size:
            raise ShapeError(f"it cannot keep {self.keep} of {inputs[0].size} values")
        return inputs[0]

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        return activations.top_k(inputs[0], self.keep)

    def detail(self) -> str:
        return str(self.keep)
