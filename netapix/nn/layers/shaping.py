"""Layers that reshape, slice or pass on their input, and test-time flip averaging.

A layer that `keeps_size` has as many outputs as inputs, and one that `is_passthrough` has the same values too. A `Spec`
is one sample's shape, and `context.output` is the spec of the layer's output.
"""

import math
from dataclasses import KW_ONLY
from typing import ClassVar, Self

from netapix.autograd.tensor import Tensor
from netapix.errors import ShapeError
from netapix.nn.keys import Choice, Integer, key
from netapix.nn.layer import Context, Layer, activation_key, layer
from netapix.spec import Spec


@layer
class Reshape(Layer):
    """The same values as an image or, with `length`, a sequence. One size may be left out; with none, a vector."""

    section: ClassVar[str] = "reshape"
    keeps_size: ClassVar[bool] = True
    is_passthrough: ClassVar[bool] = True

    height: int | None = key(Integer(), "Rows.", None)
    width: int | None = key(Integer(), "Columns.", None)
    channels: int | None = key(Integer(), "Channels.", None)
    activation: str = activation_key()

    _: KW_ONLY
    length: int | None = key(Integer(), "A sequence's positions.", None)

    @classmethod
    def to(cls, spec: Spec) -> Self:
        """The layer that reshapes its input to `spec`."""
        if spec.is_sequence:
            return cls(length=spec.shape[0], channels=spec.channels)
        if spec.is_image:
            height, width, channels = spec.shape
            return cls(height, width, channels)
        return cls()

    @property
    def sides(self) -> tuple[int | None, ...]:
        """The requested shape, with None for each size that is left out."""
        return (self.length, self.channels) if self.length else (self.height, self.width, self.channels)

    def output_spec(self, *inputs: Spec) -> Spec:
        (x,) = inputs
        if self.length and (self.height or self.width):
            raise ShapeError("a sequence has a length, and an image a width and a height; give one or the other")
        stated_sizes = [size for size in self.sides if size is not None]
        if not stated_sizes:
            return x.flatten()
        if self.sides.count(None) > 1:
            raise ShapeError("it needs at least two of width, height and channels")

        inferred_size = max(1, x.size // math.prod(stated_sizes))
        output = Spec.of(*(inferred_size if size is None else size for size in self.sides))
        if output.size != x.size:
            size_note = "" if x.is_vector else f", which is {x.size}"
            raise ShapeError(f"{output} is {output.size} values, but it gets {x}{size_note}")
        return output

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        return inputs[0].reshape(-1, *context.output.shape)


@layer
class Slice(Layer):
    """A stretch of the input's values, of its channels, or of a sequence's positions."""

    section: ClassVar[str] = "slice"

    start: int = key(Integer(0), "The first one, counting from 0.", 0)
    size: int | None = key(Integer(), "How many. By default, all the rest.", None)
    activation: str = activation_key()
    _: KW_ONLY
    along: str = key(
        Choice("values", "channels", "positions"), "`values` flattens an image or a sequence first.", "values"
    )

    @property
    def any_length(self) -> bool:
        """True if it takes only the first position, as of a class token."""
        return self.along == "positions" and self.start == 0 and self.size == 1

    def output_spec(self, *inputs: Spec) -> Spec:
        x = inputs[0].flatten() if self.along == "values" else inputs[0]
        if self.along == "positions" and not x.is_sequence:
            raise ShapeError(f"along=positions needs a sequence, but it gets {x}")
        length = x.shape[0] if self.along == "positions" else x.channels
        size = max(1, length - self.start) if self.size is None else self.size
        if self.start + size > length:
            raise ShapeError(f"{size} {self.along} from {self.start} on do not fit in {length}")
        return Spec.of(size, x.channels) if self.along == "positions" else x.with_channels(size)

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        if self.along == "positions":
            return inputs[0][:, self.start : self.start + context.output.shape[0]]
        x = inputs[0].flatten() if self.along == "values" else inputs[0]
        return x[..., self.start : self.start + context.output.channels]

    def output_mask(self, mask: Tensor | None, x: Tensor, output: Spec) -> Tensor | None:
        """The output's padding mask, [sample, position]. It is sliced with the positions."""
        if mask is not None and self.along == "positions":
            return mask[:, self.start : self.start + output.shape[0]]
        return super().output_mask(mask, x, output)

    def detail(self) -> str:
        return f"from {self.start}"


@layer
class Mirror(Layer):
    """When answering: the mean of its input for an image and for the mirrored image, which takes twice as long.

    It passes its input on while training. Put it last, with the last activation, and train with `flip=1`.
    """

    section: ClassVar[str] = "mirror"
    keeps_size: ClassVar[bool] = True
    needs_mirrored_input: ClassVar[bool] = True  # in inference, it gets a second input: the same for the flipped image

    activation: str = activation_key()

    def output_spec(self, *inputs: Spec) -> Spec:
        if not inputs[0].is_vector:
            raise ShapeError(f"it needs a vector, such as the scores of the classes, but gets {inputs[0]}")
        return inputs[0]

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        if len(inputs) == 1:  # as in training
            return inputs[0]
        original, mirrored = inputs
        return (original + mirrored) * 0.5


@layer
class Identity(Layer):
    """Passes its input on. It is a place for an activation or a name."""

    section: ClassVar[str] = "identity"
    keeps_size: ClassVar[bool] = True
    is_passthrough: ClassVar[bool] = True

    activation: str = activation_key()

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        return inputs[0]
