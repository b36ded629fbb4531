"""Files and pictures as data URIs, so that a page holds them itself."""

import base64
import tempfile
from collections.abc import Callable
from pathlib import Path

from netapix.backends.types import Array
from netapix.formats import pictures


def data_uri(content: bytes, media_type: str = "image/png") -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def thumbnail_uri(image: Array, max_side: int) -> str:
    """An image of [row, column, channel], in bytes or from 0 to 1, as a PNG of at most this many pixels a side."""
    if image.shape[2] not in (1, 3):
        image = image.mean(axis=2, keepdims=True)
    picture = pictures.from_floats(image)
    width, height = picture.size
    scale = max_side / max(width, height)
    if scale < 1:
        picture = picture.resize(max(1, round(scale * width)), max(1, round(scale * height)), "stretch")
    return data_uri(picture.encode(".png"))


def plot_uri(draw: Callable[[Path], None]) -> str:
    """The PNG that `draw` saves at the path which it is given."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "plot.png")
        draw(path)
        return data_uri(path.read_bytes())
