"""Loads an image from any form that a user may give: a path, an upload, a file's bytes or a Pillow image."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from netapix import limits

if TYPE_CHECKING:
    from netapix.formats.images import ImageShape
    from netapix.formats.pictures import Picture

ImageLike: TypeAlias = Any  # a path, an `Upload`, bytes or a Pillow image; Pillow is imported only when one is loaded
Warn: TypeAlias = Callable[[str], None]
UNNAMED = "the image"  # its name in messages, if it has no file


class Upload(NamedTuple):
    """An image file that came in a request."""

    name: str
    content: bytes


def is_pillow_image(value: object) -> bool:
    return hasattr(value, "getbands")


def load_picture(image: ImageLike, warn: Warn | None = None, min_side: int | None = None) -> Picture:
    """Decode an image, upright. With `min_side`, a JPEG may be decoded at a lower resolution, down to that."""
    from netapix.formats import images

    if isinstance(image, str | os.PathLike):
        return images.load(Path(image), min_side, warn=warn)
    if isinstance(image, Upload):
        return images.load(Path(image.name), min_side, image.content, warn, limits.UPLOAD_PIXELS)
    if isinstance(image, bytes):
        return images.load(Path(UNNAMED), min_side, image, warn)
    jpeg_bytes = images.undecoded_jpeg(image) if min_side else None
    if jpeg_bytes:  # so that it is reduced as its file would be
        return images.load(Path(UNNAMED), min_side, jpeg_bytes, warn)
    return images.from_pillow(image)


def read_image_shape(image: ImageLike) -> ImageShape:
    """An image's height, width and channels. Of a `Path`, only the header is read."""
    from netapix.formats import images

    if isinstance(image, Path):
        return images.read_shape(image)
    picture = load_picture(image)
    width, height = picture.size
    return images.ImageShape(height, width, picture.channels)


def image_name(image: ImageLike) -> str:
    """An image's name in messages."""
    if isinstance(image, Upload):
        return image.name
    return str(image) if isinstance(image, str | os.PathLike) else UNNAMED
