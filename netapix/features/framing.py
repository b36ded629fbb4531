"""`Framing`: how a published model's own library fits a photo to the model's input."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from netapix.formats.pictures import Picture

FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # in the order of Pillow's numbers for them
_MAX_SCALED_PIXELS = 2**24


@dataclass(frozen=True, kw_only=True)
class Framing:
    """A photo is stretched to a frame, or scaled until it covers it. The input is then cut from its centre."""

    height: int  # of the frame, which is at least as large as the input
    width: int
    filter: str
    rounds_offset: bool = False  # half a pixel of margin is rounded to even, as by timm, and not down

    def validate(self) -> None:
        if self.filter not in FILTERS or min(self.height, self.width) < 1:
            raise ValueError("its 'framing' is malformed")

    def scaled(self, height_factor: float, width_factor: float) -> Framing:
        return replace(self, height=round(self.height * height_factor), width=round(self.width * width_factor))

    def apply(self, picture: Picture, height: int, width: int, stretches: bool) -> Picture:
        """The picture at the input's size."""
        source_width, source_height = picture.size
        scaled_height = max(self.height, height)
        scaled_width = max(self.width, width)
        if not stretches and source_height * scaled_width > source_width * scaled_height:
            scaled_height = scaled_width * source_height // source_width
        elif not stretches:
            scaled_width = scaled_height * source_width // source_height

        to_whole: Any = round if self.rounds_offset else math.floor
        top = to_whole((scaled_height - height) / 2)
        left = to_whole((scaled_width - width) / 2)
        box = (left, top, left + width, top + height)
        resample = FILTERS.index(self.filter)
        if scaled_width * scaled_height <= _MAX_SCALED_PIXELS:
            return picture.map(lambda plane: plane.resize((scaled_width, scaled_height), resample).crop(box))
        # Of a long strip, only the part that is kept is resized, which differs by rounding alone.
        x_scale = source_width / scaled_width
        y_scale = source_height / scaled_height
        source_box = (left * x_scale, top * y_scale, (left + width) * x_scale, (top + height) * y_scale)
        return picture.map(lambda plane: plane.resize((width, height), resample, source_box))
