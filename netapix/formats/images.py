"""Images to and from pixels between 0 and 1. Every image reaches a network through `read`, in training and after."""

import contextlib
import functools
import io
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from netapix import limits
from netapix.errors import DataError

# Cameras write these, and Pillow cannot read them. They are listed so that they are refused, not passed over.
_UNREADABLE = {".heic", ".heif", ".avif", ".jxl", ".cr2", ".cr3", ".nef", ".arw", ".dng", ".raf", ".orf"}
_NO_PICTURES = {"EPS", "MPEG", "HDF5", "BUFR", "GRIB", "WMF", "IPTC"}

Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS or 0, limits.IMAGE_PIXELS) if Image.MAX_IMAGE_PIXELS else None
# Faulty metadata is common and harmless, and a file that is too large is refused below.
warnings.filterwarnings("ignore", module=r"PIL\.")


class BadImageError(DataError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path}: {cause}")
        self.path, self.cause = path, cause


class Outline(NamedTuple):
    """An upright image's shape."""

    height: int
    width: int
    channels: int


@functools.cache
def suffixes() -> frozenset[str]:
    known = Image.registered_extensions().items()
    return frozenset(
        {suffix for suffix, kind in known if kind in Image.OPEN and kind not in _NO_PICTURES} | _UNREADABLE | {".mpo"}
    )


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            if image.width * image.height > limits.IMAGE_PIXELS:
                raise Image.DecompressionBombError
            if image.format in _NO_PICTURES:
                raise UnidentifiedImageError
            yield image
    except Image.DecompressionBombError:
        raise BadImageError(path, f"it has more than {limits.IMAGE_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise BadImageError(
            path,
            "this file is empty"
            if path.stat().st_size == 0
            else "this is not an image format that can be read; save it as JPEG or PNG",
        ) from None
    except Exception as error:  # Pillow's decoders raise many kinds, and each means the same here
        raise BadImageError(path, getattr(error, "strerror", None) or f"this image is damaged ({error})") from None


def _is_grey(image: Image.Image) -> bool:
    return image.mode in ("1", "L", "LA", "La", "F") or image.mode.startswith("I")


def outline(path: Path) -> Outline:
    with _opened(path) as image:
        turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8) and image.format != "TIFF"
        width, height = image.size[::-1] if turned else image.size  # Pillow turns a TIFF itself
        return Outline(height, width, 1 if _is_grey(image) else 3)


def load(path: Path) -> Image.Image:
    """Upright, in 8-bit grey or RGB, with transparency on white."""
    with _opened(path) as image:
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        mode = "L" if _is_grey(image) else "RGB"
        if image.mode == "F" or image.mode.startswith("I"):  # `convert` would clip these, not scale them
            values = np.nan_to_num(np.asarray(image, np.float32))
            peak = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
            return from_pixels(values[..., None] / peak)
        if image.has_transparency_data:
            return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert(mode)
        return image.convert(mode)


def fitted(image: Image.Image, width: int, height: int) -> Image.Image:
    """The resize rule: cut to the aspect around the centre, then resample."""
    if image.size == (width, height):
        return image
    scale = min(image.width / width, image.height / height)
    left, top = max(0, (image.width - width * scale) / 2), max(0, (image.height - height * scale) / 2)
    box = left, top, image.width - left, image.height - top
    return image.resize((width, height), Image.Resampling.LANCZOS, box, reducing_gap=3)


def oriented(image: Image.Image, orientation: str) -> Image.Image:
    """Turned a quarter anticlockwise, unless it is `portrait` or `landscape` already."""
    wrong = image.width > image.height if orientation == "portrait" else image.width < image.height
    return image.transpose(Image.Transpose.ROTATE_90) if wrong else image


def draw_lines(lines: Sequence[NDArray[Any]], side: int, thickness: float) -> NDArray[np.float32]:
    """A grey square with white lines on black. Each line is a row of (x, y) points, in pixels."""
    from PIL import ImageDraw

    fine = 3  # times finer than the result, for smooth edges
    canvas = Image.new("L", (fine * side, fine * side))
    for points in lines:
        ImageDraw.Draw(canvas).line((fine * points).ravel().tolist(), 255, round(fine * thickness), "curve")
    return to_pixels(canvas.reduce(fine))


def read(path: Path, shape: tuple[int, ...] | None = None) -> NDArray[np.float32]:
    """Pixels as [row, column, channel], in the image's own shape or the one given."""
    return to_pixels(load(path), shape)


def to_pixels(image: Image.Image, shape: tuple[int, ...] | None = None) -> NDArray[np.float32]:
    if shape:
        image = fitted(image.convert("L") if shape[2] == 1 else image, shape[1], shape[0]).convert(
            "L" if shape[2] == 1 else "RGB"
        )
    return np.asarray(image).reshape(image.height, image.width, -1) / np.float32(255)


def from_pixels(pixels: NDArray[Any]) -> Image.Image:
    """Values outside 0 to 1 are clipped."""
    levels = np.rint(np.nan_to_num(pixels).clip(0, 1) * 255).astype(np.uint8)
    return Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)


def encoded(image: Image.Image, suffix: str) -> bytes:
    kind = Image.registered_extensions().get(suffix)
    content = io.BytesIO()
    image.save(content, kind if kind in Image.SAVE else "PNG")
    return content.getvalue()
