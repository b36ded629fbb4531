"""Images, as inputs and as targets."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.errors import DataError
from netapix.features.base import Input, Target, measure, rows_of
from netapix.formats.description import Scaling
from netapix.formats.raw import as_floats

if TYPE_CHECKING:
    from netapix.formats.pictures import Picture

FULL_RANGE = (0.0, 1.0)


@dataclass(frozen=True)
class ImageInput(Input):
    """`levels` are black and white. Only a data set of more than 8 bits has them, for all its images."""

    resize: str | None = None  # None where no image file was seen; `crop` then serves
    levels: tuple[float, float] | None = None
    fast_decoding: bool = False
    shrink: int = 1  # before an image is cut into tiles
    column: str | None = None  # of a table, which names the images

    def __post_init__(self) -> None:
        if self.levels and self.levels != FULL_RANGE:
            black, white = self.levels
            object.__setattr__(self, "scaling", Scaling((black,), (white - black,)))

    def described(self) -> dict[str, Any]:
        own: dict[str, Any] = {
            "resize": self.resize,
            "levels": self.levels,
            "fast_decoding": self.fast_decoding or None,
        }
        own |= {"shrink": self.shrink if self.shrink > 1 else None, "image_column": self.column}
        return super().described() | own | ({"input_scaling": None} if self.levels else {})

    def measured(self, values: Array, rows: Array) -> Self:
        if self.levels is None:
            return self
        ends = np.array([(block.min(), block.max()) for block in rows_of(values, rows)])
        return self.replace(levels=_usual_range(float(ends.min()), float(ends.max())), scaling=None)

    def read(self, path: Path, content: bytes | None = None) -> Array:
        """Bytes or, for a deep image, floats. With `resize=tiles`, they are of the whole image at its working size."""
        from netapix.formats import images

        side = max(self.spec.shape[:2]) if self.fast_decoding and self.spec.is_image else None
        return self.prepare(images.load(path, None if self.resize == "tiles" else side, content), path)

    def pixels_of(self, image: Any) -> Array:
        """A path or a Pillow image, as floats in the network's shape."""
        is_path = isinstance(image, str | os.PathLike)
        pixels = self.read(Path(image)) if is_path else self.prepare(picture_of(image), "the image")
        return as_floats(pixels).reshape(self.spec.shape)

    def working_size(self, height: int, width: int) -> tuple[int, int]:
        """The size at which the network sees an image."""
        if self.resize == "tiles":
            return -(-height // self.shrink), -(-width // self.shrink)
        return self.spec.shape[0], self.spec.shape[1]

    def prepare(self, picture: "Picture", source: object) -> Array:
        pixels = picture.pixels(
            self._shape_for(picture, source), "stretch" if self.resize == "tiles" else self.resize or "crop"
        )
        if not self.settled:
            return pixels
        black, white = self.levels or FULL_RANGE
        brightest = pixels.max() if picture.is_deep else pixels.max() / 255
        if brightest <= black + 2 * (white - black):
            return pixels
        if self.levels is None:
            notices.warn(
                f"{source}: its values go up to {brightest:g}, and the model knows 0 to 1; 255 is taken as white"
            )
            return pixels / np.float32(255)
        notices.warn(
            f"{source}: this image is far brighter than any that the model was trained on; has it as many bits?"
        )
        return pixels

    def _shape_for(self, picture: "Picture", source: object) -> tuple[int, ...]:
        """A network that knows only its input's length takes images of exactly that."""
        spec, (width, height) = self.spec, picture.size
        if spec.is_image and spec.channels in (1, 3):
            return *self.working_size(height, width), spec.channels
        channels, rest = divmod(spec.size, width * height)
        if not spec.is_image and not rest and channels in (1, 3):
            return height, width, channels
        takes = (
            f"images of {spec.channels} channels"
            if spec.is_image
            else f"{spec.size} values and has no image size to resize to"
        )
        raise DataError(
            f"{source}: this image is {width}x{height}, but the network takes {takes}; "
            "set width, height and channels in its config, or resize the image"
        )


def is_picture(x: object) -> bool:
    return isinstance(x, str | os.PathLike) or hasattr(x, "getbands")


def picture_of(image: Any) -> "Picture":
    """From a path or a Pillow image."""
    from netapix.formats import images

    return images.load(Path(image)) if isinstance(image, str | os.PathLike) else images.upright(image)


def _usual_range(darkest: float, brightest: float) -> tuple[float, float]:
    """0 to 1, 0 to 255, or the range of so many bits, where the data fills one of those; else the data's own."""
    if darkest >= -0.05 * brightest and brightest > 0:
        for white in (1.0, 255.0):
            if white / 2 < brightest <= 1.1 * white:
                return 0.0, white
        if 100 / 65535 < brightest < 1:
            return 0.0, (2 ** math.ceil(math.log2(round(65535 * brightest) + 1)) - 1) / 65535
    return (darkest, brightest) if brightest - darkest > 1e-20 else FULL_RANGE


class ImageTarget(Target):
    main = "psnr"

    def measured(self, values: Array, rows: Array) -> Self:
        """Only asked of an image that is predicted from a table."""
        return self.replace(scaling=measure(rows_of(values, rows)))

    def compare(self, outputs: Array, targets: Array) -> Array:
        misses = outputs.astype(np.float64) - targets
        return np.stack([abs(misses).mean(1), (misses**2).mean(1)], axis=1)

    def terms(self, compared: Array) -> Array:
        return -10 * np.log10(np.maximum(compared[:, 1:], 1e-10))

    def figures(self, compared: Array, targets: Array) -> dict[str, Any]:
        return {"psnr": self.terms(compared).mean()}

    def badness(self, compared: Array) -> Array:
        return compared[:, 1]

    def mistake(self, compared: Array) -> dict[str, Any]:
        return {"psnr": self.terms(compared[None]).item()}

    def in_words(self, output: Array, file: object) -> str:
        return f"a {output.shape[1]}x{output.shape[0]} image, in {file}"

    def as_bytes(self, values: Array) -> Array:
        """Some pixels of an answer, as `png` takes them."""
        from netapix.formats import pictures

        return pictures.as_bytes(values)

    def png(self, pixels: Array) -> bytes:
        from netapix.formats import pictures

        return pictures.from_floats(pixels).encoded(".png")
