"""Infers a segmentation data set's classes from the values in all of its masks.

A pixel's *code* is its grey level or its colour as one integer. A pixel is *flat* if its neighbours have the same code.
A mask is *soft* if antialiasing or JPEG has blended its edges, so that it has values which are not classes. There,
the classes' colours lie more than `MAX_SOFT_DISTANCE` levels apart. A *coding* lists the code of each class.
"""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from netapix.backends.types import Array
from netapix.config.settings import Settings
from netapix.errors import DataError, format_list, pluralize
from netapix.features.mask import MAX_CLASSES, MAX_SOFT_DISTANCE, MaskCoding, flat_pixels
from netapix.formats import masks

MAX_HISTOGRAM_SIZE = 4096  # codes kept per mask; a JPEG has thousands of colours, and the rare ones decide nothing
MIN_SOFT_VALUES = 5  # soft masks have at least this many different values
MIN_SOFT_CONTRAST = 100  # soft masks span at least this many levels in some colour channel
MAX_CLASS_RARITY = 10_000  # in soft masks, a value on under one in this many pixels is not a class
MIN_FLAT_SHARE = 0.25  # a value with a smaller share of flat pixels counts as an edge value
VOID_VALUES = (255, 65535)  # these conventionally mark the pixels to ignore
MAX_SOLID_CANDIDATES = 4 * MAX_CLASSES  # in soft masks, only this many values, by flat pixels, may become classes


class MaskHistogram(NamedTuple):
    """The pixel counts of one mask, by code."""

    counts: dict[int, int]
    flat_counts: dict[int, int]  # counts only the flat pixels
    palette_indices: dict[int, int] | None  # None if the file has no palette


def histogram(codes: Array, palette_indices: dict[int, int] | None) -> MaskHistogram:
    return MaskHistogram(_count_codes(codes), _count_codes(flat_pixels(codes)), palette_indices)


def _count_codes(codes: Array) -> dict[int, int]:
    unique_codes, counts = np.unique(codes, return_counts=True)
    most_common = np.argsort(-counts)[:MAX_HISTOGRAM_SIZE]
    return dict(zip(unique_codes[most_common].tolist(), counts[most_common].tolist(), strict=True))


def infer_coding(
    histograms: Iterable[MaskHistogram], settings: Settings, folder: Path
) -> tuple[MaskCoding, list[float]]:
    """The coding of the masks in a folder, and each class's share of their pixels."""
    counts, flat_counts, palette_indices = _merge(histograms)
    is_soft = _is_soft(counts, flat_counts) if settings.mask_soft is None else settings.mask_soft
    codes = _solid_codes(counts, flat_counts) if is_soft else list(counts)
    codes.sort(key=lambda code: palette_indices.get(code, code))
    if is_soft:
        palette_indices = {}

    # Users know a value by its palette index if it has one, and else by its grey level or its colour.
    codes_by_name = {masks.format_code(palette_indices.get(code, code)): code for code in codes}
    if settings.mask_ignore is None:
        ignored = _guess_ignored(codes_by_name)
    else:
        ignored = _parse_ignored(settings.mask_ignore, codes_by_name, folder)
    codes = [code for code in codes if code not in ignored]
    if not 2 <= len(codes) <= MAX_CLASSES:
        advice = "there is nothing to learn" if len(codes) < 2 else "if they are pictures, the task is images"
        raise DataError(f"{folder}: the masks have {pluralize(len(codes), 'different value')}; {advice}")

    class_counts = _count_class_pixels(counts, codes, ignored)
    background = class_counts.index(max(class_counts))
    class_palette_indices = tuple(palette_indices[code] for code in codes) if palette_indices else None
    coding = MaskCoding(
        codes=tuple(codes), ignored=ignored, soft=is_soft, indices=class_palette_indices, background=background
    )
    return coding, [count / sum(class_counts) for count in class_counts]


def _count_class_pixels(counts: Counter[int], class_codes: list[int], ignored: tuple[int, ...]) -> list[float]:
    """Each class's number of pixels. A value counts for the class, or the ignored value, whose colour is nearest."""
    value_colours = masks.codes_to_rgb(list(counts))
    class_colours = masks.codes_to_rgb([*class_codes, *ignored])
    distances = abs(value_colours[:, None] - class_colours).max(axis=2)  # [value, class]
    pixel_counts = np.bincount(distances.argmin(axis=1), weights=list(counts.values()), minlength=len(class_codes))
    return pixel_counts[: len(class_codes)].tolist()


def _merge(histograms: Iterable[MaskHistogram]) -> tuple[Counter[int], Counter[int], dict[int, int]]:
    """The total counts and flat counts, and each code's palette index if all the masks share one palette."""
    counts = Counter[int]()
    flat_counts = Counter[int]()
    palette_entries = set[tuple[int, int]]()
    all_have_palettes = True
    for mask in histograms:
        counts.update(mask.counts)
        flat_counts.update(mask.flat_counts)
        if mask.palette_indices is None:
            all_have_palettes = False
        else:
            palette_entries.update(mask.palette_indices.items())

    used_indices = {index for _, index in palette_entries}
    is_one_to_one = len(palette_entries) == len(counts) == len(used_indices)
    palette_indices = dict(palette_entries) if all_have_palettes and is_one_to_one else {}
    return counts, flat_counts, palette_indices


def _is_soft(counts: Counter[int], flat_counts: Counter[int]) -> bool:
    """True if the values span a wide range and most of them are seldom flat, as after antialiasing or JPEG."""
    if len(counts) < MIN_SOFT_VALUES:
        return False
    contrast = np.ptp(masks.codes_to_rgb(list(counts)), axis=0).max()
    if contrast < MIN_SOFT_CONTRAST:
        return False
    edge_value_count = sum(flat_counts[code] < MIN_FLAT_SHARE * count for code, count in counts.items())
    return 2 * edge_value_count > len(counts)


def _solid_codes(counts: Counter[int], flat_counts: Counter[int]) -> list[int]:
    """The class codes of soft masks: values that fill areas, and 0 and 255 if grey masks span that range."""
    has_near_black = min(counts) < MAX_SOFT_DISTANCE
    is_grey_up_to_near_white = 255 - 2 * MAX_SOFT_DISTANCE < max(counts) < 256  # a colour's code is far higher
    solid = [0, 255] if has_near_black and is_grey_up_to_near_white else []
    for code, flat_count in flat_counts.most_common(MAX_SOLID_CANDIDATES):
        distances = abs(masks.codes_to_rgb(solid) - masks.codes_to_rgb(code)).max(axis=1)
        is_distinct = (distances > MAX_SOFT_DISTANCE).all()
        is_mostly_flat = 2 * flat_count > counts[code]
        is_common = counts[code] > counts.total() / MAX_CLASS_RARITY
        if is_distinct and is_mostly_flat and is_common:
            solid.append(code)
    return solid


def _guess_ignored(codes_by_name: dict[str, int]) -> tuple[int, ...]:
    """The code of a void value such as 255, if it stands beside two or more small class numbers."""
    if len(codes_by_name) <= 2 or not all(name.isdigit() for name in codes_by_name):
        return ()
    *class_numbers, highest = sorted(map(int, codes_by_name))
    class_number_limit = 2 * len(codes_by_name) + 32  # numbering may skip some; higher values are taken for grey levels
    are_small = class_numbers[-1] < class_number_limit
    return (codes_by_name[str(highest)],) if highest in VOID_VALUES and are_small else ()


def _parse_ignored(mask_ignore: str, codes_by_name: dict[str, int], folder: Path) -> tuple[int, ...]:
    """The codes that the key `mask_ignore` lists. A number that names no value of the masks is taken as a code."""
    names = [name.strip().lower() for name in mask_ignore.split(",")]
    names = [name for name in names if name != "none"]
    unknown = [name for name in names if name not in codes_by_name and not name.isdigit()]
    if unknown:
        raise DataError(
            f"{folder}: mask_ignore names {format_list(unknown)}, "
            f"but the masks have {format_list(list(codes_by_name), 30)}"
        )
    return tuple(codes_by_name[name] if name in codes_by_name else int(name) for name in names)
