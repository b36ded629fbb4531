"""Mask files to and from codes: one whole number for each pixel, the same whichever way the file stores it.

A grey pixel's code is its level. A coloured one's is `COLOURED` plus its red, green and blue bytes.
"""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from netapix.formats import images

COLOURED = 1 << 24
Codes = NDArray[np.int32]


def colours_of(codes: ArrayLike) -> NDArray[np.int32]:
    """With a last axis of red, green and blue."""
    codes = np.asarray(codes, np.int32)[..., None]
    return np.where(codes >= COLOURED, codes >> np.array([16, 8, 0], np.int32) & 255, codes)


def _codes_of(colours: NDArray[Any]) -> Codes:
    red, green, blue = np.moveaxis(colours.astype(np.int32), -1, 0)
    return np.where((red == green) & (green == blue), red, COLOURED | red << 16 | green << 8 | blue)


def name_of(code: int) -> str:
    return f"#{code - COLOURED:06x}" if code >= COLOURED else str(code)


def read(path: Path) -> tuple[Codes, dict[int, int] | None]:
    """The codes, upright; and if the file has a palette, each one's index in it."""
    with images.opened(path) as stored:
        stored.load()
        image = images.turned(stored)
    if image.mode == "P":
        indices = np.asarray(image)
        palette = np.zeros(768, np.uint8)
        colours = image.getpalette() or []
        palette[: len(colours)] = colours
        codes = _codes_of(palette.reshape(256, 3))
        used = np.flatnonzero(np.bincount(indices.ravel()))
        if len(set(codes[used])) < len(used):  # a palette that nobody filled in
            return indices.astype(np.int32), None
        return codes[indices], {int(codes[index]): int(index) for index in used}
    if image.mode in ("L", "F") or image.mode.startswith("I"):
        levels = np.asarray(image)
        if not ((levels >= 0) & (levels < 2**16) & (levels == np.rint(levels))).all():
            raise images.BadImageError(path, "a mask holds whole numbers from 0 to 65,535, and this does not")
        return levels.astype(np.int32), None
    pixels = np.asarray(image.convert("RGBA"))
    codes = _codes_of(pixels[..., :3])
    opacity = pixels[..., 3].astype(np.int32)
    if opacity.min() < 255 and not codes[opacity > 0].any():  # black paint on a clear layer
        return opacity, None
    return np.where(opacity > 127, codes, 0), None


def encoded(classes: NDArray[np.uint8], codes: Sequence[int], indices: Sequence[int] | None) -> bytes:
    """A PNG in which each class has its code and, with `indices`, its place in a palette."""
    if indices:
        image = Image.fromarray(np.array(indices, np.uint8)[classes])
        palette = np.zeros((256, 3), np.uint8)
        palette[list(indices)] = colours_of(codes)
        image.putpalette(palette.tobytes())
    elif max(codes) >= COLOURED:
        image = Image.fromarray(colours_of(codes).astype(np.uint8)[classes])
    else:
        image = Image.fromarray(np.array(codes, np.uint8 if max(codes) < 256 else np.uint16)[classes])
    content = io.BytesIO()
    image.save(content, "PNG")
    return content.getvalue()


def fitted(classes: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    """Stretched, with each pixel from the nearest one, so that no two classes blend."""
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new) for new, old in zip((height, width), classes.shape, strict=True)
    )
    return classes[rows[:, None], columns]
