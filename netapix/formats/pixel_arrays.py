"""Turns an array of pixels into a `Picture`, as if it had been decoded from a file."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from netapix.errors import DataError
from netapix.formats import images, pictures

_LEVEL_TOLERANCE = 0.01  # of a level, within which a float counts as a byte divided by 255


def to_picture(values: NDArray[Any]) -> pictures.Picture:
    """A picture of [row, column, channel] values. Floats that came from bytes are bytes again, and so resize alike."""
    if values.dtype != np.uint8:
        values = values.astype(np.float32)
        if not np.isfinite(values).all():
            raise DataError("an image's array holds NaN or infinity")
        levels = pictures.as_bytes(values)
        if abs(255 * values - levels).max() > _LEVEL_TOLERANCE:
            return pictures.Picture.from_deep_pixels(values)
        values = levels
    return images.from_pillow(Image.fromarray(values[..., 0] if values.shape[2] == 1 else values))
