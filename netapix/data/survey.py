"""Looks at all the masks of a data set, and tells what their values mean."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from netapix.backends.types import Array
from netapix.config.settings import Settings
from netapix.errors import DataError, counted, listing
from netapix.features.mask import MOST_CLASSES, NEAR, Coding, flat_pixels
from netapix.formats import masks

FEWEST_SOFT = 5  # different values


class Census(NamedTuple):
    """Of one mask."""

    counts: dict[int, int]  # pixels, by code
    flat: dict[int, int]  # those within a flat stretch
    indices: dict[int, int] | None  # in its palette

    @staticmethod
    def of(codes: Array, indices: dict[int, int] | None) -> "Census":
        def counted(values: Array) -> dict[int, int]:
            found, counts = np.unique(values, return_counts=True)
            most = np.argsort(-counts)[:4096]  # a JPEG has thousands of colours, and the rare ones decide nothing
            return dict(zip(found[most].tolist(), counts[most].tolist(), strict=True))

        return Census(counted(codes), counted(flat_pixels(codes)), indices)


def coding_of(censuses: Iterable[Census], settings: Settings, source: object) -> tuple[Coding, list[float]]:
    """The coding, and each class's share of the pixels."""
    counts = Counter[int]()
    flat = Counter[int]()
    places = set[tuple[int, int]]()
    paletted = True
    for census in censuses:
        counts.update(census.counts)
        flat.update(census.flat)
        places.update((census.indices or {}).items())
        paletted &= census.indices is not None
    indices = dict(places) if paletted and len(places) == len(counts) == len({index for _, index in places}) else {}
    soft = _is_soft(counts, flat) if settings.mask_soft is None else settings.mask_soft
    codes = sorted(_solid(counts, flat) if soft else counts, key=lambda code: indices.get(code, code))
    indices = {} if soft else indices
    ignored = _ignored({masks.name_of(indices.get(code, code)): code for code in codes}, settings.mask_ignore, source)
    codes = [code for code in codes if code not in ignored]
    if not 2 <= len(codes) <= MOST_CLASSES:
        advice = "there is nothing to learn" if len(codes) < 2 else "if they are pictures, the task is images"
        raise DataError(f"{source}: the masks have {counted(len(codes), 'different value')}; {advice}")
    distances = abs(masks.colours_of(list(counts))[:, None] - masks.colours_of([*codes, *ignored])).max(axis=2)
    pixels = np.bincount(distances.argmin(axis=1), list(counts.values()), len(codes))[: len(codes)].tolist()
    kept = tuple(indices[code] for code in codes) if indices else None
    coding = Coding(tuple(codes), ignored, soft, kept, pixels.index(max(pixels)))
    return coding, [count / sum(pixels) for count in pixels]


def _is_soft(counts: Counter[int], flat: Counter[int]) -> bool:
    """Blending and JPEG leave many values that are seldom flat, in masks whose classes lie far apart."""
    if len(counts) < FEWEST_SOFT or np.ptp(masks.colours_of(list(counts)), axis=0).max() < 100:
        return False
    return 2 * sum(4 * flat[code] < count for code, count in counts.items()) > len(counts)


def _solid(counts: Counter[int], flat: Counter[int]) -> list[int]:
    """The classes of soft masks: the values that fill areas. Grey ones always have black and white, however thin."""
    chosen = [0, 255] if max(counts) < 256 and min(counts) < NEAR and max(counts) > 255 - 2 * NEAR else []
    for code, count in flat.most_common(4 * MOST_CLASSES):
        apart = not chosen or abs(masks.colours_of(chosen) - masks.colours_of(code)).max(axis=1).min() > NEAR
        if apart and 2 * count > counts[code] > counts.total() / 10_000:
            chosen.append(code)
    return chosen


def _ignored(named: dict[str, int], listed: str | None, source: object) -> tuple[int, ...]:
    if listed is None:
        numbers = sorted(int(name) for name in named if name.isdigit())
        is_void = len(numbers) == len(named) > 2 and numbers[-1] in (255, 65535) and numbers[-2] < 2 * len(numbers) + 32
        return (named[str(numbers[-1])],) if is_void else ()
    names = [name.strip().lower() for name in listed.split(",") if name.strip().lower() != "none"]
    if wrong := [name for name in names if name not in named and not name.isdigit()]:
        raise DataError(f"{source}: mask_ignore names {listing(wrong)}, but the masks have {listing(list(named), 30)}")
    return tuple(named[name] if name in named else int(name) for name in names)
