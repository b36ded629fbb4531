"""A decoded image, and the ways to bring it to a network's shape. Training and every answer go through these."""

import io
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from netapix.formats.raw import as_floats

LUMA = (0.299, 0.587, 0.114)  # as Pillow makes grey


class Picture(NamedTuple):
    """One 8-bit image in grey or RGB; or, for a deep one, a float image for each channel, as Pillow has no other."""

    planes: list[Image.Image]

    @staticmethod
    def deep(values: NDArray[Any]) -> "Picture":
        """From [row, column, channel]."""
        return Picture(
            [Image.fromarray(np.ascontiguousarray(plane, np.float32)) for plane in np.moveaxis(values, 2, 0)]
        )

    @property
    def is_deep(self) -> bool:
        return self.planes[0].mode == "F"

    @property
    def size(self) -> tuple[int, int]:
        """Width and height."""
        return self.planes[0].size

    @property
    def channels(self) -> int:
        return len(self.planes) * len(self.planes[0].getbands())

    def map(self, change: Callable[[Image.Image], Image.Image]) -> "Picture":
        return Picture([change(plane) for plane in self.planes])

    def grey(self) -> "Picture":
        if self.channels == 1:
            return self
        return (
            Picture.deep(self.pixels() @ np.array(LUMA)[:, None])
            if self.is_deep
            else Picture([self.planes[0].convert("L")])
        )

    def fitted(self, width: int, height: int, rule: str = "crop") -> "Picture":
        return self if self.size == (width, height) else self.map(lambda plane: _fitted(plane, width, height, rule))

    def oriented(self, orientation: str) -> "Picture":
        """Turned a quarter anticlockwise, unless it is `portrait` or `landscape` already."""
        width, height = self.size
        wrong = width > height if orientation == "portrait" else width < height
        return self.map(lambda plane: plane.transpose(Image.Transpose.ROTATE_90)) if wrong else self

    def pixels(self, shape: tuple[int, ...] | None = None, rule: str = "crop") -> NDArray[Any]:
        """[row, column, channel], in its own shape or the one given: bytes or, if it is deep, floats."""
        if shape is None:
            planes = [np.atleast_3d(np.asarray(plane)) for plane in self.planes]
            return planes[0] if len(planes) == 1 else np.dstack(planes)
        values = (self.grey() if shape[2] == 1 else self).fitted(shape[1], shape[0], rule).pixels()
        return values if values.shape[2] == shape[2] else values.repeat(shape[2], axis=2)

    def encoded(self, suffix: str) -> bytes:
        """Deep grey stays deep in PNG and TIFF."""
        kind = Image.registered_extensions().get(suffix)
        image = self.planes[0]
        kind = kind if kind in Image.SAVE else "PNG"
        if self.is_deep and (self.channels > 1 or kind not in ("PNG", "TIFF")):
            image = from_floats(self.pixels()).planes[0]
        elif self.is_deep and kind == "PNG":
            image = Image.fromarray(np.rint(np.asarray(image).clip(0, 1) * 65535).astype(np.uint16))
        content = io.BytesIO()
        image.save(content, kind)
        return content.getvalue()


def between_bars(size: tuple[int, int], frame: tuple[int, int]) -> tuple[int, int, int, int]:
    """Where `pad` puts an image in a frame: left, top, width and height."""
    scale = max(size[0] / frame[0], size[1] / frame[1])
    width, height = (max(1, round(side / scale)) for side in size)
    return (frame[0] - width) // 2, (frame[1] - height) // 2, width, height


def _fitted(image: Image.Image, width: int, height: int, rule: str) -> Image.Image:
    """`crop` cuts to the aspect around the centre, `pad` adds black bars, and `stretch` distorts. Then Lanczos."""
    box = (0.0, 0.0, float(image.width), float(image.height))
    size = (width, height)
    if rule == "crop":
        scale = min(image.width / width, image.height / height)
        left = max(0, (image.width - width * scale) / 2)
        top = max(0, (image.height - height * scale) / 2)
        box = left, top, image.width - left, image.height - top
    elif rule == "pad":
        size = between_bars(image.size, size)[2:]
    result = image.resize(size, Image.Resampling.LANCZOS, box, reducing_gap=3)
    if image.mode == "F":  # Lanczos overshoots at edges, and only bytes clip by themselves
        result = Image.fromarray(np.asarray(result).clip(*image.getextrema()))
    left = (width - size[0]) // 2
    top = (height - size[1]) // 2
    return ImageOps.expand(result, (left, top, width - size[0] - left, height - size[1] - top))


def resampled(values: NDArray[Any], box: tuple[float, float, float, float], width: int, height: int) -> NDArray[Any]:
    """A box (left, top, right, bottom) of any floats as [row, column, channel], bilinearly."""
    planes = Picture.deep(values).map(lambda plane: plane.resize((width, height), Image.Resampling.BILINEAR, box))
    return planes.pixels()


def as_bytes(pixels: NDArray[Any]) -> NDArray[np.uint8]:
    """Values outside 0 to 1 are clipped."""
    return pixels if pixels.dtype == np.uint8 else np.rint(np.nan_to_num(pixels).clip(0, 1) * 255).astype(np.uint8)


def from_floats(pixels: NDArray[Any]) -> Picture:
    """In 8 bits."""
    levels = as_bytes(pixels)
    return Picture([Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)])


def draw_lines(lines: Sequence[NDArray[Any]], side: int, thickness: float) -> NDArray[np.float32]:
    """A grey square with white lines on black. Each line is a row of (x, y) points, in pixels."""
    from PIL import ImageDraw

    fine = 3  # times finer than the result, for smooth edges
    canvas = Image.new("L", (fine * side, fine * side))
    for points in lines:
        ImageDraw.Draw(canvas).line((fine * points).ravel().tolist(), 255, round(fine * thickness), "curve")
    return as_floats(Picture([canvas.reduce(fine)]).pixels())
