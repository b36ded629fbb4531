"""Decides whether the classes of palette masks go by their indices, or by their colours.

A pixel's *code* is its grey level or its colour as one integer. A *palette* maps the codes in use to their indices.
"""

from collections.abc import Mapping
from pathlib import Path

from netapix import notices
from netapix.data.mask_histogram import VOID_VALUES, MaskHistogram
from netapix.errors import DataError
from netapix.features.mask import MAX_SOFT_DISTANCE, MaskCoding
from netapix.formats import masks

_BY_COLOUR = "so classes go by their colours; if the indices are the classes, save all masks with one palette"


def shared_palette(total: MaskHistogram) -> dict[int, int]:
    """The palette that all the masks agree with, or else an empty one. Raises if a class would be taken for two."""
    palette = dict(total.palette_entries.keys())
    if _holds_class_numbers(palette):
        return {}
    for (code, index), path in total.palette_entries.items():
        if index in total.plain_codes and index not in palette and code not in total.plain_codes:
            raise DataError(
                f"{path} gives class {index} the colour {masks.format_code(code)}, but {total.plain_codes[index]} "
                "has no palette, or one that repeats a colour; save all masks with one palette of distinct colours"
            )
    _warn_of_two_colours(total.palette_entries)
    is_one_to_one = len(total.palette_entries) == len(palette) == len(set(palette.values()))
    if not total.plain_codes:
        return palette if is_one_to_one else {}
    # A mask without a palette, such as a blank one, may show the same colours. Greys rather go by their levels.
    is_shown_by_all = total.plain_codes.keys() <= palette.keys() and max(palette) >= masks.COLOURED
    return palette if is_one_to_one and is_shown_by_all else {}


def _holds_class_numbers(palette: Mapping[int, int]) -> bool:
    """True if the colours are greys too dark to tell apart, and the indices are other numbers.

    A GIF or an optimised PNG stores grey masks so, and then only the levels are the user's.
    """
    levels = [code for code in palette if code not in VOID_VALUES]
    are_renumbered = any(code != index for code, index in palette.items())
    return len(levels) > 1 and max(levels) <= MAX_SOFT_DISTANCE and are_renumbered


def _warn_of_two_colours(entries: Mapping[tuple[int, int], Path]) -> None:
    """Warn if an index has two colours. That is harmless if each file has a palette of just its own colours."""
    first_uses: dict[int, tuple[int, Path]] = {}
    for (code, index), path in entries.items():
        first_code, first_path = first_uses.setdefault(index, (code, path))
        if code != first_code:
            notices.warn(
                f"index {index} is {masks.format_code(first_code)} in {first_path} "
                f"and {masks.format_code(code)} in {path}, {_BY_COLOUR}"
            )
            return


def palette_mismatch(path: Path, coding: MaskCoding) -> str | None:
    """A warning if this mask has one of a trained model's colours at another index than the training masks had."""
    if not coding.indices:
        return None
    _, palette = masks.read(path, translucent=coding.translucent)
    for code, index in zip(coding.codes, coding.indices, strict=True):
        new_index = (palette or {}).get(code, index)
        if new_index != index:
            return f"{masks.format_code(code)} is index {new_index} in {path} and was {index} in training, {_BY_COLOUR}"
    return None
