"""Segmentation mask files to and from *codes*: one integer for each pixel, however the file stores it.

A grey pixel's code is its level. A coloured pixel's is 2²⁴ plus its red, green and blue bytes.
"""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from netapix.formats import images
from netapix.formats.image_files import BadImageError, open_image

COLOURED = 1 << 24  # the bit that marks a code as a colour
MIN_PAINT_ALPHA = 16  # anything fainter is hardly visible, and is rather what an eraser has left
MIN_PAINT_PIXELS = 4  # of one opacity; single pixels are specks
MIN_BLACK_PIXELS = 50  # fewer may be the dark fringe of another colour
_PALETTE_SIZE = 256
_LOSSY_FORMATS = ("JPEG", "MPO", "AVIF", "HEIF")
Codes = NDArray[np.int32]


def codes_to_rgb(codes: ArrayLike) -> NDArray[np.int32]:
    """The RGB colour of each code, in a new last axis."""
    codes = np.asarray(codes, np.int32)[..., None]
    shifts = np.array([16, 8, 0], np.int32)
    return np.where(codes >= COLOURED, (codes >> shifts) & 255, codes)


def rgb_to_codes(colours: NDArray[Any]) -> Codes:
    red, green, blue = np.moveaxis(colours.astype(np.int32), -1, 0)
    is_grey = (red == green) & (green == blue)
    return np.where(is_grey, red, COLOURED | (red << 16) | (green << 8) | blue)


def format_code(code: int) -> str:
    """A code as the user sees it: a grey level such as `255`, or a colour such as `#ff0000`."""
    return f"#{code - COLOURED:06x}" if code >= COLOURED else str(code)


def read(path: Path, *, translucent: bool = True) -> tuple[Codes, dict[int, int] | None]:
    """A mask's codes as [height, width] and, if the file has a palette, each code's index in it.

    Without a palette, transparent pixels are 0, and if all the visible pixels are black, alpha serves as the code.
    With `translucent`, paint of any opacity counts. Without, it must be at least half opaque.
    """
    with open_image(path) as image:
        image.load()
        image = images.exif_transpose(image)
    if image.mode == "P":
        return _read_paletted(image)

    if image.mode in ("L", "F") or image.mode.startswith("I"):
        levels = np.asarray(image)
        if not ((levels >= 0) & (levels < 2**16) & (levels == np.rint(levels))).all():
            raise BadImageError(path, "a mask holds whole numbers from 0 to 65,535, and this does not")
        return levels.astype(np.int32), None

    pixels = np.asarray(image.convert("RGBA"))
    codes = rgb_to_codes(pixels[..., :3])
    alpha = pixels[..., 3].astype(np.int32)
    if alpha.min() < 255 and not codes[alpha > 0].any():  # black paint on a transparent layer
        return alpha, None
    paint_alpha = _faintest_paint(alpha) if translucent and alpha.min() < 255 else 255
    is_painted = alpha > paint_alpha // 2  # so a smoothed edge is cut at its middle
    if translucent and _has_black_paint(codes, is_painted):
        raise BadImageError(path, "its black cannot be told from its transparent part; paint that in another colour")
    return np.where(is_painted, codes, 0), None


def _faintest_paint(alpha: Codes) -> int:
    """The lowest opacity of any paint, since labelling tools may save a class as they show it: translucent.

    A pixel beside a more opaque one may be the smoothed edge of that, and so does not count.
    """
    padded = np.pad(alpha, 1)
    row_maxima = np.maximum.reduce([padded[:-2], padded[1:-1], padded[2:]])
    maxima = np.maximum.reduce([row_maxima[:, :-2], row_maxima[:, 1:-1], row_maxima[:, 2:]])  # of each 3x3 pixels
    peaks = alpha[(alpha == maxima) & (alpha >= MIN_PAINT_ALPHA)]
    levels = np.flatnonzero(np.bincount(peaks) >= MIN_PAINT_PIXELS)
    return int(levels[0]) if len(levels) else 255


def _has_black_paint(codes: Codes, is_painted: NDArray[np.bool_]) -> bool:
    """True for black things on a transparent layer, and not for a black background with transparent corners."""
    black_count = int(np.count_nonzero(is_painted & (codes == 0)))
    transparent_count = int(np.count_nonzero(~is_painted))
    return black_count >= MIN_BLACK_PIXELS and transparent_count > max(codes.size / 2, 2 * black_count)


def is_lossy(path: Path) -> bool:
    """True if the file's format changes pixels' values to save space, as JPEG does."""
    with open_image(path) as image:
        if image.format == "WEBP":
            return b"VP8L" not in path.read_bytes()  # the chunk of lossless pixels
        return image.format in _LOSSY_FORMATS or image.info.get("compression") == "jpeg"  # the last is for TIFF


def _read_paletted(image: Image.Image) -> tuple[Codes, dict[int, int] | None]:
    """Like `read`, for a palette image. If two used entries have one colour, the indices serve as the codes."""
    indices = np.asarray(image)
    palette = np.zeros(3 * _PALETTE_SIZE, np.uint8)
    colours = image.getpalette() or []
    palette[: len(colours)] = colours
    codes = rgb_to_codes(palette.reshape(_PALETTE_SIZE, 3))

    used_indices = np.flatnonzero(np.bincount(indices.ravel()))
    if len(set(codes[used_indices])) < len(used_indices):  # a palette that nobody filled in
        return indices.astype(np.int32), None
    return codes[indices], {int(codes[index]): int(index) for index in used_indices}


def encode_png(classes: NDArray[np.uint8], codes: Sequence[int], indices: Sequence[int] | None) -> bytes:
    """A map of class indices as a PNG. Each class is drawn with its code and, if given, its palette index."""
    if indices:
        image = Image.fromarray(np.array(indices, np.uint8)[classes])
        palette = np.zeros((_PALETTE_SIZE, 3), np.uint8)
        palette[list(indices)] = codes_to_rgb(codes)
        image.putpalette(palette.tobytes())
    elif max(codes) >= COLOURED:
        image = Image.fromarray(codes_to_rgb(codes).astype(np.uint8)[classes])
    else:
        dtype = np.uint8 if max(codes) < 256 else np.uint16
        image = Image.fromarray(np.array(codes, dtype)[classes])
    content = io.BytesIO()
    image.save(content, "PNG")
    return content.getvalue()


def resize_nearest(classes: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    """Resize a map of classes by nearest-neighbour sampling, so that no two classes blend."""
    source_height, source_width = classes.shape
    rows = _nearest_indices(source_height, height)
    columns = _nearest_indices(source_width, width)
    return classes[rows[:, None], columns]


def _nearest_indices(in_size: int, out_size: int) -> NDArray[np.int64]:
    """For each output pixel along an axis, the input pixel under its centre."""
    return (2 * np.arange(out_size) + 1) * in_size // (2 * out_size)
