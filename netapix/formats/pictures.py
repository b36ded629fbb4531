"""`Picture`, a decoded image, and its resizing to a network's input shape, for training and prediction alike."""

import io
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from netapix.formats.raw import as_floats

LUMA = (0.299, 0.587, 0.114)  # the weights with which Pillow turns RGB into grey
MAX_16_BIT = 65535


class Picture(NamedTuple):
    """A decoded image, in grey or RGB.

    An 8-bit picture is a single Pillow image. A *deep* one, of more than 8 bits, has a float image for each channel,
    since Pillow has no mode for several channels of floats.
    """

    planes: list[Image.Image]

    @staticmethod
    def from_deep_pixels(values: NDArray[Any]) -> "Picture":
        """A picture of high bit depth, from floats of shape [height, width, channel]."""
        planes = np.moveaxis(values, 2, 0)
        return Picture([Image.fromarray(np.ascontiguousarray(plane, np.float32)) for plane in planes])

    @property
    def is_deep(self) -> bool:
        """True if it has more than 8 bits to a channel, and so holds floats."""
        return self.planes[0].mode == "F"

    @property
    def size(self) -> tuple[int, int]:
        """(width, height), in Pillow's order."""
        return self.planes[0].size

    @property
    def channels(self) -> int:
        return len(self.planes) * len(self.planes[0].getbands())

    def map(self, transform: Callable[[Image.Image], Image.Image]) -> "Picture":
        """The picture with a transform applied to each plane."""
        return Picture([transform(plane) for plane in self.planes])

    def to_grey(self) -> "Picture":
        if self.channels == 1:
            return self
        if self.is_deep:
            return Picture.from_deep_pixels(self.pixels() @ np.array(LUMA)[:, None])
        return Picture([self.planes[0].convert("L")])

    def resize(self, width: int, height: int, rule: str = "crop") -> "Picture":
        """The picture at another size. `rule` says how another aspect ratio is met: `crop`, `pad` or `stretch`."""
        if self.size == (width, height):
            return self
        return self.map(lambda plane: _resize(plane, width, height, rule))

    def rotate_to(self, orientation: str) -> "Picture":
        """The picture as `portrait` or `landscape`, rotated 90° anticlockwise if it is not so already."""
        width, height = self.size
        needs_rotation = width > height if orientation == "portrait" else width < height
        if not needs_rotation:
            return self
        return self.map(lambda plane: plane.transpose(Image.Transpose.ROTATE_90))

    def pixels(self, shape: tuple[int, ...] | None = None, rule: str = "crop") -> NDArray[Any]:
        """The pixels as [height, width, channel], resized to `shape` if given. uint8, or float32 if it is deep."""
        if shape is None:
            planes = [np.atleast_3d(np.asarray(plane)) for plane in self.planes]
            return planes[0] if len(planes) == 1 else np.dstack(planes)
        height, width, channels = shape
        picture = self.to_grey() if channels == 1 else self
        values = picture.resize(width, height, rule).pixels()
        return values if values.shape[2] == channels else values.repeat(channels, axis=2)

    def encode(self, suffix: str) -> bytes:
        """The bytes of an image file with this suffix (PNG if unknown). Only grey PNG and TIFF go above 8 bits."""
        image_format = Image.registered_extensions().get(suffix)
        if image_format not in Image.SAVE:
            image_format = "PNG"

        image = self.planes[0]
        if self.is_deep and (self.channels > 1 or image_format not in ("PNG", "TIFF")):
            image = from_floats(self.pixels()).planes[0]
        elif self.is_deep and image_format == "PNG":
            image = Image.fromarray(np.rint(np.asarray(image).clip(0, 1) * MAX_16_BIT).astype(np.uint16))

        content = io.BytesIO()
        image.save(content, image_format)
        return content.getvalue()


def letterbox(size: tuple[int, int], frame: tuple[int, int]) -> tuple[int, int, int, int]:
    """The box (left, top, width, height) that an image fills when it is letterboxed into a frame."""
    image_width, image_height = size
    frame_width, frame_height = frame
    scale = max(image_width / frame_width, image_height / frame_height)
    width = max(1, round(image_width / scale))
    height = max(1, round(image_height / scale))
    return (frame_width - width) // 2, (frame_height - height) // 2, width, height


def _resize(image: Image.Image, width: int, height: int, rule: str) -> Image.Image:
    """Resize with a Lanczos filter. `crop` keeps the centre, `pad` adds black bars, and `stretch` distorts."""
    source_box = (0.0, 0.0, float(image.width), float(image.height))
    inner_width = width
    inner_height = height
    if rule == "crop":
        scale = min(image.width / width, image.height / height)
        margin_x = max(0, (image.width - width * scale) / 2)
        margin_y = max(0, (image.height - height * scale) / 2)
        source_box = (margin_x, margin_y, image.width - margin_x, image.height - margin_y)
    elif rule == "pad":
        _, _, inner_width, inner_height = letterbox(image.size, (width, height))

    resized = image.resize((inner_width, inner_height), Image.Resampling.LANCZOS, source_box, reducing_gap=3)
    if image.mode == "F":  # Lanczos overshoots at edges, and only bytes clip by themselves
        resized = Image.fromarray(np.asarray(resized).clip(*image.getextrema()))

    left = (width - inner_width) // 2
    top = (height - inner_height) // 2
    return ImageOps.expand(resized, (left, top, width - inner_width - left, height - inner_height - top))


def crop_and_resize(
    values: NDArray[Any], box: tuple[float, float, float, float], width: int, height: int
) -> NDArray[Any]:
    """Crop floats of shape [height, width, channel] to a box (left, top, right, bottom), and resize bilinearly."""
    resized = Picture.from_deep_pixels(values).map(
        lambda plane: plane.resize((width, height), Image.Resampling.BILINEAR, box)
    )
    return resized.pixels()


def as_bytes(pixels: NDArray[Any]) -> NDArray[np.uint8]:
    """Pixels as uint8. Floats are clipped to the range from 0 to 1, and scaled by 255."""
    if pixels.dtype == np.uint8:
        return pixels
    return np.rint(np.nan_to_num(pixels).clip(0, 1) * 255).astype(np.uint8)


def for_display(pixels: NDArray[Any]) -> NDArray[Any]:
    """A decoded image's pixels, with a deep one's brightest as white, since it seldom fills its range."""
    return pixels if pixels.dtype == np.uint8 else pixels / max(pixels.max(), 1e-30)


def from_floats(pixels: NDArray[Any]) -> Picture:
    """An 8-bit picture, from pixels of shape [height, width, channel]."""
    levels = as_bytes(pixels)
    return Picture([Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)])


def draw_lines(lines: Sequence[NDArray[Any]], side: int, thickness: float) -> NDArray[np.float32]:
    """A grey square with white lines on black. Each line is a row of (x, y) points, in pixels."""
    from PIL import ImageDraw

    supersampling = 3  # for smooth edges
    canvas = Image.new("L", (supersampling * side, supersampling * side))
    for points in lines:
        coordinates = (supersampling * points).ravel().tolist()
        ImageDraw.Draw(canvas).line(coordinates, fill=255, width=round(supersampling * thickness), joint="curve")
    return as_floats(Picture([canvas.reduce(supersampling)]).pixels())
