"""Samples that are windows on larger images, which keep their own sizes."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from netapix.backends.types import Array, Shape
from netapix.formats.raw import as_floats
from netapix.inference.tiling import window_of


@dataclass(frozen=True)
class Crops:
    """It stands in for an array of [sample, value]. Each of the `windows` is an image's number, a top and a left."""

    images: list[Array]
    windows: Array
    height: int
    width: int
    pads_with_zeros: bool = False  # past an image's edge, as a mask must; else the image is mirrored
    encode: Callable[[Array], Array] | None = None

    @staticmethod
    def grid(sizes: Sequence[Shape], height: int, width: int) -> Array:
        """The fewest windows that cover images of these sizes."""

        def starts(length: int, side: int) -> list[int]:
            return np.linspace(0, max(0, length - side), math.ceil(length / side)).astype(int).tolist()

        return np.array([
            (index, top, left)
            for index, size in enumerate(sizes)
            for top, left in itertools.product(starts(size[0], height), starts(size[1], width))
        ])  # fmt: skip

    @property
    def shape(self) -> Shape:
        return len(self.windows), self.height * self.width * self.images[0].shape[2]

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float32) if self.encode else self.images[0].dtype

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, rows: slice | Array) -> Array:
        return self.moved(rows, None)

    def moved(self, rows: slice | Array, moves: Array | None) -> Array:
        """Each window moves by a share of its sides, as far as its image lets it."""
        windows = self.windows[rows]
        sides = np.array([self.height, self.width])
        crops = []
        corners = windows[:, 1:] + (0 if moves is None else np.rint(moves * sides).astype(int))
        for index, corner in zip(windows[:, 0], corners, strict=True):
            image = self.images[index]
            top, left = np.clip(corner, 0, np.maximum(image.shape[:2] - sides, 0))
            crops.append(window_of(image, top, left, self.height, self.width))
            if self.pads_with_zeros:
                crops[-1][image.shape[0] :] = 0
                crops[-1][:, image.shape[1] :] = 0
        values = np.reshape(crops, (len(crops), -1))
        return self.encode(as_floats(values)) if self.encode else values
