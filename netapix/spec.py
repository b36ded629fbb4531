"""`Spec`: the shape of one sample at some point in a network, and whether it is a vector, a sequence or an image."""

import math
from typing import Literal, NamedTuple, TypeAlias

SpecKind: TypeAlias = Literal["vector", "sequence", "image"]


class Spec(NamedTuple):
    """A sample's kind and shape.

    A vector is (values,), a sequence (positions, channels) and an image (rows, columns, channels).
    """

    kind: SpecKind
    shape: tuple[int, ...]

    @staticmethod
    def of(*shape: int) -> "Spec":
        """The spec of this shape. This is the one place where a number of axes becomes a kind."""
        if len(shape) == 3:
            return Spec("image", shape)
        if len(shape) == 2:
            return Spec("sequence", shape)
        return Spec("vector", shape)

    @property
    def is_vector(self) -> bool:
        return self.kind == "vector"

    @property
    def is_sequence(self) -> bool:
        return self.kind == "sequence"

    @property
    def is_image(self) -> bool:
        return self.kind == "image"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def channels(self) -> int:
        """The length of the last axis. Each value of a vector counts as a channel."""
        return self.shape[-1]

    def with_channels(self, channels: int) -> "Spec":
        return Spec(self.kind, (*self.shape[:-1], channels))

    def flatten(self) -> "Spec":
        return Spec.of(self.size)

    def contradicts(self, other: "Spec") -> bool:
        """True if the sizes differ, or both are images whose shapes differ by more than axes of length 1.

        An image with at most one axis longer than 1 counts as a vector, and fits anything of its size.
        """
        if self.size != other.size:
            return True
        if not (self.is_image and other.is_image):
            return False
        squeezed = [length for length in self.shape if length > 1]
        other_squeezed = [length for length in other.shape if length > 1]
        return len(squeezed) > 1 and len(other_squeezed) > 1 and squeezed != other_squeezed

    def __str__(self) -> str:
        """The shape as people write it, with an image's width first."""
        if self.is_image:
            height, width, channels = self.shape
            return f"{width}x{height}x{channels}"
        return "x".join(map(str, self.shape))
