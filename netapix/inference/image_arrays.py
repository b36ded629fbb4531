"""Finds the images in arrays, so that a per-pixel model can prepare them just as it does files."""

from typing import Any

import numpy as np

from netapix.backends.types import Array
from netapix.spec import Spec

PICTURE_CHANNELS = (1, 3)
_RGBA_CHANNELS = 4


def split_images(x: Any, spec: Spec) -> tuple[list[Array], bool] | None:
    """The [row, column, channel] images in an array or a list of arrays, and whether `x` is a single image.

    None if `x` is anything else, such as a batch in the network's own shape, `spec`. That is what `prepare` gives, and
    so it is never shrunk again.
    """
    if isinstance(x, list | tuple) and x and all(_is_image(item, spec) for item in x):
        return [np.atleast_3d(item) for item in x], False
    if not isinstance(x, np.ndarray):
        return None
    is_flat_batch = x.ndim == 2 and x.shape[1] == spec.size
    is_grey_batch = x.ndim == 3 and (*x.shape[1:], 1) == spec.shape
    if is_flat_batch or is_grey_batch or x.shape[1:] == spec.shape:
        return None
    if _is_image(x, spec):
        return [np.atleast_3d(x)], True
    return (list(x), False) if x.ndim == 4 and len(x) and _is_image(x[0], spec) else None


def _is_image(x: Any, spec: Spec) -> bool:
    if not (isinstance(x, np.ndarray) and x.ndim in (2, 3) and x.size and x.dtype.kind in "biuf"):
        return False
    channels = np.atleast_3d(x).shape[2]
    if spec.channels not in PICTURE_CHANNELS:
        return channels == spec.channels
    return channels in PICTURE_CHANNELS or (channels == _RGBA_CHANNELS and x.dtype == np.uint8)
