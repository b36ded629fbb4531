"""Finds the classes of *soft* masks, in which antialiasing or lossy compression has made values that are no classes.

A pixel's *code* is its grey level or its colour as one integer. A class shows as an *area*: pixels whose colour, once
smoothed, hardly changes. A *line* is too thin to have an area. If no blend of two classes explains a line's colour, it
is a class whose colour has been lost. All distances are in levels, in the channel that differs most.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from netapix.backends.types import Array
from netapix.features.mask import MAX_CLASSES, MAX_SOFT_DISTANCE
from netapix.formats import masks
from netapix.streams import parallel_map

NOISE = 8  # what compression may add to a smoothed area
ROUNDING = 3  # what JPEG's and WebP's colour space may add to a colour
LINE_REACH = 3  # pixels from a line's middle to the area on either side
MIN_LINE_CONTRAST = 48  # more than the ringing beside a JPEG's edge
MIN_CRISP_SHARE = 0.85  # of the lines' pixels, if the masks had no blended edges before they were compressed
MIN_LOST_SHARE = 0.02  # of the edges' length; fewer pixels of no class are put down to corners and specks
MAX_CLASS_RARITY = 10_000  # areas of under one in this many pixels are not a class, unless one is a plateau
MIN_PLATEAU_PIXELS = 100  # more than a JPEG's block, which can be level by accident
PLATEAU_CANDIDATES = 32  # a mask's commonest colours
MAX_CANDIDATES = 4 * MAX_CLASSES


class Survey(NamedTuple):
    """What some masks hold. The counters count pixels by code."""

    areas: Counter[int]
    plateaus: Counter[int]  # the areas of one exact colour that are large within a single mask
    lines: Counter[int]
    crisp_count: int  # pixels of `lines` that have no blend beside them
    edge_length: int  # in pixels

    def lost_colours(self, class_codes: Sequence[int]) -> Counter[int]:
        """The colours of the areas and lines that these classes do not explain. Empty unless there are many."""
        lost = far_from_blends(self.areas + self.lines, class_codes)
        if self.crisp_count > MIN_CRISP_SHARE * self.lines.total():  # then a grey line is not a blend of white
            for code in (code for code in self.lines if code < masks.COLOURED):
                if (code_distances(class_codes, code) > 2 * MAX_SOFT_DISTANCE).all():
                    lost[code] = self.lines[code]
        return lost if lost.total() > MIN_LOST_SHARE * self.edge_length else Counter()


def survey(paths: Sequence[Path]) -> Survey:
    areas = Counter[int]()
    plateaus = Counter[int]()
    lines = Counter[int]()
    crisp_count = edge_length = 0
    for mask in parallel_map(_survey_mask, paths, len(paths), "Finding classes"):
        areas.update(mask.areas)
        plateaus.update(mask.plateaus)
        lines.update(mask.lines)
        crisp_count += mask.crisp_count
        edge_length += mask.edge_length
    return Survey(areas, plateaus, lines, crisp_count, edge_length)


def _survey_mask(path: Path) -> Survey:
    codes, _ = masks.read(path)
    is_grey = codes.max() < masks.COLOURED
    pixels = codes[None] if is_grey else np.moveaxis(masks.codes_to_rgb(codes), -1, 0)  # [channel, row, column]
    pixels = pixels.astype(np.int16 if pixels.max() <= 255 else np.int32, order="C")
    smooth = (_window_sum(pixels, reach=1) + 4) // 9

    is_area = _distance(smooth, pixels) <= 2 * NOISE  # at a line, smoothing makes a band of a colour that no pixel has
    is_line = np.zeros(codes.shape, bool)
    is_crisp = np.zeros(codes.shape, bool)
    edge_length = 0
    for axis in (-2, -1):
        is_area &= _distance(_shifted(smooth, -1, axis), _shifted(smooth, 1, axis)) <= NOISE
        is_middle, has_no_blend = _line_middles(pixels, axis)
        is_line |= is_middle
        is_crisp |= is_middle & has_no_blend
        is_edge = _distance(_shifted(pixels, -1, axis), _shifted(pixels, 1, axis)) > MIN_LINE_CONTRAST
        edge_length += int(is_edge.sum()) // 2  # each is seen from both sides
    is_line &= _window_sum(is_line.astype(np.uint8), LINE_REACH) >= 2 * LINE_REACH  # the tip of an area is shorter
    is_area &= is_crisp | ~is_line  # the top of a blurred line is level too, but not at its class's colour
    areas = _count(smooth[:, is_area])
    return Survey(areas, _plateaus(areas), _count(pixels[:, is_line]), int((is_line & is_crisp).sum()), edge_length)


def _plateaus(areas: Counter[int]) -> Counter[int]:
    """The colours of one mask's large, level areas. The top of a blurred thing is not level: it has a wide rim."""
    colours = masks.codes_to_rgb(list(areas))
    counts = np.array(list(areas.values()))
    plateaus = Counter[int]()
    for code, _ in areas.most_common(PLATEAU_CANDIDATES):
        distances = abs(colours - masks.codes_to_rgb(code)).max(axis=1)
        core = counts[distances <= ROUNDING].sum()
        rim = counts[distances <= 2 * NOISE].sum() - core
        if core >= MIN_PLATEAU_PIXELS and core > 2 * rim:
            plateaus[code] = areas[code]
    return plateaus


def _line_middles(pixels: Array, axis: int) -> tuple[Array, Array]:
    """Where a pixel stands out most from two like sides along `axis`, and where no blend lies between it and them."""
    side = _shifted(pixels, -LINE_REACH, axis)
    contrast = _distance(pixels, side)
    are_sides_alike = _distance(side, _shifted(pixels, LINE_REACH, axis)) <= MAX_SOFT_DISTANCE
    is_middle = are_sides_alike & (contrast > MIN_LINE_CONTRAST)
    has_no_blend = np.ones_like(is_middle)
    for offset in (-2, -1, 1, 2):
        neighbour_contrast = _distance(_shifted(pixels, offset, axis), side)
        is_middle &= contrast >= neighbour_contrast
        has_no_blend &= np.minimum(neighbour_contrast, contrast - neighbour_contrast) <= contrast // 4
    return is_middle, has_no_blend


def _window_sum(values: Array, reach: int) -> Array:
    """The sum over the square of pixels that lie within `reach` of each."""
    for axis in (-2, -1):
        values = functools.reduce(np.add, [_shifted(values, offset, axis) for offset in range(-reach, reach + 1)])
    return values


def _shifted(pixels: Array, offset: int, axis: int) -> Array:
    """Each pixel's neighbour at this offset. Past the edge, it is the last pixel."""
    return pixels.take(np.arange(pixels.shape[axis]) + offset, axis, mode="clip")


def _distance(first: Array, second: Array) -> Array:
    """The distance between colours whose channels are on the first axis."""
    return abs(first - second).max(axis=0)


def _count(colours: Array) -> Counter[int]:
    """The count of each code among [channel, pixel] colours."""
    codes = colours[0] if len(colours) == 1 else masks.rgb_to_codes(colours.T)
    distinct_codes, counts = np.unique(codes, return_counts=True)
    return Counter(dict(zip(distinct_codes.tolist(), counts.tolist(), strict=True)))


def code_distances(codes: Sequence[int], code: int) -> Array:
    """The distance of each of the `codes` from one `code`."""
    return abs(masks.codes_to_rgb(codes) - masks.codes_to_rgb(code)).max(axis=1)


def area_codes(areas: Counter[int]) -> list[int]:
    """The colours around which areas cluster, from the commonest. A wide blur has every level alike, and no cluster."""
    codes = sorted(areas, key=areas.__getitem__, reverse=True)
    colours = masks.codes_to_rgb(codes).T
    counts = np.array([areas[code] for code in codes])
    centres = []
    is_free = np.ones(len(codes), bool)
    for _ in range(MAX_CANDIDATES):
        if not is_free.any():
            break
        commonest = int(is_free.argmax())
        distances = _distance(colours, colours[:, [commonest]])
        core = counts[distances <= NOISE].sum()
        rim = counts[distances <= 2 * NOISE].sum() - core
        is_cluster = core > 2 * rim and core > counts.sum() / MAX_CLASS_RARITY
        if is_cluster:
            centres.append(codes[commonest])
        is_free &= distances > (MAX_SOFT_DISTANCE if is_cluster else ROUNDING)
    return centres


def far_from_blends(counts: Counter[int], class_codes: Sequence[int]) -> Counter[int]:
    """The `counts` of the colours that are far from every class, and from every blend of two."""
    colours = masks.codes_to_rgb(list(counts))
    is_explained = np.zeros(len(counts), bool)
    for start, end in itertools.combinations_with_replacement(masks.codes_to_rgb(class_codes).astype(float), 2):
        direction = end - start
        share = (colours - start) @ direction / max(1, direction @ direction)
        nearest_blend = start + share.clip(0, 1)[:, None] * direction
        is_explained |= abs(colours - nearest_blend).max(axis=1) <= MAX_SOFT_DISTANCE
    return Counter(dict(itertools.compress(counts.items(), ~is_explained)))


def undo_rounding(code: int) -> int:
    """The colour that was probably saved: red for `#fe0000`, and a grey for `#7f8080`."""
    colour = masks.codes_to_rgb(code)
    if np.ptp(colour) <= ROUNDING:
        colour[:] = np.median(colour)
    colour[colour <= ROUNDING] = 0
    colour[colour >= 255 - ROUNDING] = 255
    return int(masks.rgb_to_codes(colour))
