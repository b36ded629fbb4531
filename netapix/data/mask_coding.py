"""Infers a segmentation data set's classes from the values in all of its masks.

A pixel's *code* is its grey level or its colour as one integer. A pixel is *flat* if its neighbours have the same code.
A mask is *soft* if antialiasing or JPEG has blended its edges, so that it has values which are not classes. A *coding*
lists the code of each class.
"""

import itertools
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from netapix.config.settings import Settings
from netapix.data import mask_palettes, mask_void, soft_masks
from netapix.data.mask_histogram import MIN_FLAT_SHARE, MaskHistogram, looks_soft, merge
from netapix.errors import DataError, format_list, pluralize
from netapix.features.mask import MAX_CLASSES, MAX_SOFT_DISTANCE, MaskCoding
from netapix.formats import masks

MIN_CLOSE_SHARE = 0.002  # of all pixels, from which flat ones of a value near a class are not put down to compression
MAX_CLASS_NUMBER = soft_masks.NOISE  # values up to this may be numbers of classes, or noise on black
MIN_WHITE = 255 - 2 * MAX_SOFT_DISTANCE  # what is left of a thin white line once it is blurred
_LOSSLESS_ADVICE = "save the masks as PNG, without smoothing their edges"


def infer_coding(
    histograms: Iterable[MaskHistogram], settings: Settings, folder: Path
) -> tuple[MaskCoding, list[float]]:
    """The coding of the masks in a folder, and each class's share of their pixels."""
    total = merge(histograms)
    counts = total.counts
    is_soft = looks_soft(total) if settings.mask_soft is None else settings.mask_soft
    if is_soft:
        survey = soft_masks.survey(total.paths)
        codes = _soft_codes(total, survey)
        if settings.mask_soft is None:  # whoever sets the key accepts that a lost class joins the nearest
            _raise_if_class_lost(total, survey, codes, folder)
        palette_indices = {}
    else:
        codes = list(counts)
        palette_indices = mask_palettes.shared_palette(total)
    codes.sort(key=lambda code: palette_indices.get(code, code))

    # Users know a value by its palette index if it has one, and else by its grey level or its colour.
    codes_by_name = {masks.format_code(palette_indices.get(code, code)): code for code in codes}
    if settings.mask_ignore is None:
        ignored = mask_void.guess_ignored(total, codes_by_name)
    else:
        ignored = mask_void.parse_ignored(settings.mask_ignore, codes_by_name, folder)
    codes = [code for code in codes if code not in ignored]
    if not 2 <= len(codes) <= MAX_CLASSES:
        advice = "there is nothing to learn" if len(codes) < 2 else "if they are pictures, the task is images"
        raise DataError(f"{folder}: the masks have {pluralize(len(codes), 'different value')}; {advice}")

    class_counts = _count_class_pixels(counts, codes, ignored)
    background = class_counts.index(max(class_counts))
    class_palette_indices = tuple(palette_indices[code] for code in codes) if palette_indices else None
    coding = MaskCoding(
        codes=tuple(codes),
        ignored=ignored,
        soft=is_soft,
        indices=class_palette_indices,
        background=background,
        translucent=True,
    )
    return coding, [count / sum(class_counts) for count in class_counts]


def _count_class_pixels(counts: Counter[int], class_codes: list[int], ignored: tuple[int, ...]) -> list[float]:
    """Each class's number of pixels. A value counts for the class, or the ignored value, whose colour is nearest."""
    value_colours = masks.codes_to_rgb(list(counts))
    class_colours = masks.codes_to_rgb([*class_codes, *ignored])
    distances = abs(value_colours[:, None] - class_colours).max(axis=2)  # [value, class]
    pixel_counts = np.bincount(distances.argmin(axis=1), weights=list(counts.values()), minlength=len(class_codes))
    return pixel_counts[: len(class_codes)].tolist()


def _soft_codes(total: MaskHistogram, survey: soft_masks.Survey) -> list[int]:
    """The class codes of soft masks: the values of their areas, and of any things that are too small to have one."""
    codes = [_drawn_value(total, code) for code in soft_masks.area_codes(survey.areas)]
    if len(codes) < 2 or survey.lost_colours(codes):
        codes += _missing_extremes(total.counts, codes)
    codes += _rare_classes(total, survey, codes)
    if not total.lossy_path:
        codes += _small_classes(total, codes)
        if len(codes) == 1:
            codes += _line_class(survey, background=codes[0])
    return codes


def _raise_if_class_lost(total: MaskHistogram, survey: soft_masks.Survey, codes: list[int], folder: Path) -> None:
    """Raise DataError if soft masks show a class that is not among the `codes`."""
    lost = survey.lost_colours(codes)
    cause = f"lossy compression, as in {total.lossy_path}," if total.lossy_path else "smoothing"
    advice = _LOSSLESS_ADVICE
    if len(codes) > 1:
        advice += "; or set mask_soft=1 to take the nearest class"
    if not total.lossy_path and len(total.counts) <= MAX_CLASSES:
        advice += "; or set mask_soft=0 to take each value as a class"
    if lost:
        ((lost_code, _),) = lost.most_common(1)
        raise DataError(
            f"{folder}: {cause} has smeared thin or small things of about {masks.format_code(lost_code)}, "
            f"so that their class cannot be told; {advice}"
        )
    if len(codes) < 2:
        raise DataError(f"{folder}: {cause} has left no two classes that can be told apart; {advice}")
    close_codes = _close_codes(total, codes)
    if close_codes:
        values = format_list([masks.format_code(code) for code in sorted(close_codes)])
        raise DataError(f"{folder}: after {cause} the values {values} are too close to be told apart; {advice}")


def _drawn_value(total: MaskHistogram, code: int) -> int:
    """The value that a class was drawn with. `code` is its smoothed colour, which for thin things is a little off."""
    # In a lossy colour mask no single pixel is reliable, so the smoothed colour stays.
    if not total.lossy_path or code < masks.COLOURED:
        codes = list(total.counts)
        is_near = soft_masks.code_distances(codes, code) <= 2 * soft_masks.NOISE
        code = max(itertools.compress(codes, is_near), key=total.counts.__getitem__, default=code)
    return soft_masks.undo_rounding(code) if total.lossy_path else code


def _rare_classes(total: MaskHistogram, survey: soft_masks.Survey, class_codes: list[int]) -> list[int]:
    """The values of further classes that fill an area in some mask, however small their share of all the pixels."""
    codes = list(class_codes)
    for code, _ in survey.plateaus.most_common(soft_masks.MAX_CANDIDATES):
        if (soft_masks.code_distances(codes, code) > MAX_SOFT_DISTANCE).all():
            codes.append(_drawn_value(total, code))
    return codes[len(class_codes) :]


def _small_classes(total: MaskHistogram, class_codes: list[int]) -> list[int]:
    """The values of further classes in lossless masks, whose things are flat inside, but too small to have an area."""
    min_count = total.counts.total() / soft_masks.MAX_CLASS_RARITY
    codes = list(class_codes)
    for code, flat_count in total.flat_counts.most_common(soft_masks.MAX_CANDIDATES):
        is_solid = total.counts[code] > min_count and flat_count >= MIN_FLAT_SHARE * total.counts[code]
        if is_solid and soft_masks.far_from_blends(Counter([code]), codes):
            codes.append(code)
    return codes[len(class_codes) :]


def _line_class(survey: soft_masks.Survey, background: int) -> list[int]:
    """The value of any thin lines on one plain background. They are purest where they stand out most."""
    line_codes = list(survey.lost_colours([background]))
    if not line_codes:
        return []
    contrasts = soft_masks.code_distances(line_codes, background)
    return [line_codes[contrasts.argmax()]]


def _missing_extremes(counts: Counter[int], class_codes: list[int]) -> list[int]:
    """Black and white, if grey masks reach them only in lines that are too thin to have an area."""
    colours = masks.codes_to_rgb(list(counts))
    is_grey = np.ptp(colours, axis=1).max() <= MAX_SOFT_DISTANCE
    if not (is_grey and colours.min() < MAX_SOFT_DISTANCE and MIN_WHITE < colours.max() <= 255):
        return []
    return [code for code in (0, 255) if (soft_masks.code_distances(class_codes, code) > MAX_SOFT_DISTANCE).all()]


def _close_codes(total: MaskHistogram, class_codes: list[int]) -> list[int]:
    """Values that fill large areas, but would count as one class. Empty if there are none."""
    min_count = MIN_CLOSE_SHARE * total.counts.total()
    solid_codes = [code for code, count in total.flat_counts.items() if count > max(min_count, total.counts[code] / 2)]
    class_numbers = [code for code in solid_codes if code <= MAX_CLASS_NUMBER]
    levels_of_black = 2 if total.lossy_path else 1  # compression can make two of one
    if len(class_numbers) > levels_of_black:
        return class_numbers
    for code in solid_codes:
        distances = soft_masks.code_distances(class_codes, code)
        if distances.min() > soft_masks.NOISE:
            return [code, class_codes[distances.argmin()]]
    return []
