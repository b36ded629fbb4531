"""Counts the values in segmentation masks, and tells from the counts whether their edges are blended, or *soft*.

A pixel's *code* is its grey level or its colour as one integer. A pixel is *flat* if its neighbours have the same code.
"""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from netapix.backends.types import Array
from netapix.features.mask import MAX_CLASSES, MAX_SOFT_DISTANCE, flat_pixels
from netapix.formats import masks

MAX_HISTOGRAM_SIZE = 4096  # codes kept per mask; a JPEG has thousands of colours, and the rare ones decide nothing
MAX_CODE_SET_SIZE = 8  # this bounds the memory; only masks of few values can be taken for binary ones
MIN_SOFT_VALUES = 5  # soft masks have at least this many different values
MIN_AREA_SHARE = 0.05  # of all pixels; where fewer are flat, there are no areas for edges to lie between
MIN_FLAT_SHARE = 0.25  # a value with a smaller share of flat pixels counts as an edge value
VOID_VALUES = (255, 65535)  # these conventionally mark the pixels to ignore
MIN_BLENDED_SHARE = 0.1  # of the pixels with edge values, in soft masks; thin classes lie between others only by chance


class MaskHistogram(NamedTuple):
    """The pixel counts of one mask, or of several, by code."""

    counts: Counter[int]
    flat_counts: Counter[int]
    blended_counts: Counter[int]  # counts the pixels whose colour lies between those of two opposite neighbours
    paths: list[Path]
    lossy_path: Path | None  # a file in a format like JPEG
    palette_entries: dict[tuple[int, int], Path]  # a file for each (code, index) that is in use
    plain_codes: dict[int, Path]  # a file for each code of the masks that have no palette
    code_sets: dict[frozenset[int], Path]  # a file for each combination of codes, of the masks that have few


def histogram(path: Path) -> MaskHistogram:
    codes, palette_indices = masks.read(path)
    counts = _count_codes(codes)
    return MaskHistogram(
        counts=counts,
        flat_counts=_count_codes(flat_pixels(codes)),
        blended_counts=_count_codes(_blended_pixels(codes)) + _count_codes(_blended_pixels(codes.T)),
        paths=[path],
        lossy_path=path if masks.is_lossy(path) else None,
        palette_entries=dict.fromkeys((palette_indices or {}).items(), path),
        plain_codes={} if palette_indices else dict.fromkeys(counts, path),
        code_sets={frozenset(counts): path} if len(counts) <= MAX_CODE_SET_SIZE else {},
    )


def _blended_pixels(codes: Array) -> Array:
    """The codes of the pixels that differ from their upper and lower neighbours, and lie between them."""
    upper = codes[:-2]
    inner = codes[1:-1]
    lower = codes[2:]
    differs = (inner != upper) & (inner != lower)
    colours = masks.codes_to_rgb(inner[differs])
    step_in = np.sign(colours - masks.codes_to_rgb(upper[differs]))
    step_out = np.sign(masks.codes_to_rgb(lower[differs]) - colours)
    return inner[differs][(step_in * step_out >= 0).all(axis=1)]


def _count_codes(codes: Array) -> Counter[int]:
    unique_codes, counts = np.unique(codes, return_counts=True)
    most_common = np.argsort(-counts)[:MAX_HISTOGRAM_SIZE]
    return Counter(dict(zip(unique_codes[most_common].tolist(), counts[most_common].tolist(), strict=True)))


def merge(histograms: Iterable[MaskHistogram]) -> MaskHistogram:
    total = MaskHistogram(
        Counter(), Counter(), Counter(), paths=[], lossy_path=None, palette_entries={}, plain_codes={}, code_sets={}
    )
    for mask in histograms:
        total.counts.update(mask.counts)
        total.flat_counts.update(mask.flat_counts)
        total.blended_counts.update(mask.blended_counts)
        total.paths.extend(mask.paths)
        total.palette_entries.update(mask.palette_entries)
        total.plain_codes.update(mask.plain_codes)
        total.code_sets.update(mask.code_sets)
        total = total._replace(lossy_path=total.lossy_path or mask.lossy_path)
    return total


def looks_soft(total: MaskHistogram) -> bool:
    """True if a file is lossy, or if most values occur only at edges, between their neighbours' values."""
    if total.lossy_path:
        return True
    counts = total.counts
    if len(counts) < MIN_SOFT_VALUES or total.flat_counts.total() < MIN_AREA_SHARE * counts.total():
        return False
    contrast = np.ptp(masks.codes_to_rgb([code for code in counts if code not in VOID_VALUES]), axis=0).max()
    edge_codes = [code for code, count in counts.items() if total.flat_counts[code] < MIN_FLAT_SHARE * count]
    blended_count = sum(total.blended_counts[code] for code in edge_codes)
    edge_count = sum(counts[code] for code in edge_codes)
    are_blends = len(counts) > MAX_CLASSES or blended_count > MIN_BLENDED_SHARE * edge_count
    return contrast > MAX_SOFT_DISTANCE and 2 * len(edge_codes) > len(counts) and are_blends
