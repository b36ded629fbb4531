"""What one sample is, at any place in a network."""

import math
from typing import Literal, NamedTuple, TypeAlias

Kind: TypeAlias = Literal["vector", "sequence", "image"]


class Spec(NamedTuple):
    """A vector is (values,), a sequence (positions, channels) and an image (rows, columns, channels)."""

    kind: Kind
    shape: tuple[int, ...]

    @staticmethod
    def of(*shape: int) -> "Spec":
        """The one place where a number of axes becomes a kind."""
        return Spec("image" if len(shape) == 3 else "sequence" if len(shape) == 2 else "vector", shape)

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
        """Each value of a vector counts as one."""
        return self.shape[-1]

    def with_channels(self, channels: int) -> "Spec":
        return Spec(self.kind, (*self.shape[:-1], channels))

    def flattened(self) -> "Spec":
        return Spec.of(self.size)

    def contradicts(self, other: "Spec") -> bool:
        """Whether the same values cannot be both. A vector fits anything of its size; two images must agree."""
        ours, theirs = ([length for length in spec.shape if length > 1] for spec in (self, other))
        planar = self.is_image and other.is_image and min(len(ours), len(theirs)) > 1
        return self.size != other.size or (planar and ours != theirs)

    def __str__(self) -> str:
        """As people write it: an image's width comes first."""
        shape = (self.shape[1], self.shape[0], self.shape[2]) if self.is_image else self.shape
        return "x".join(map(str, shape))
