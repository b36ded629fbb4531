"""Finds the values of segmentation masks that mark pixels to ignore, or *void*.

A pixel's *code* is its grey level or its colour as one integer. Its *name* is how users know it: by its palette index
if it has one, and else by its grey level or its colour.
"""

from collections.abc import Mapping
from pathlib import Path

from netapix import notices
from netapix.data.mask_histogram import VOID_VALUES, MaskHistogram
from netapix.errors import DataError, format_list, pluralize
from netapix.features.mask import MAX_STRAY_PIXELS
from netapix.formats import masks

MIN_STRAY_RARITY = 100  # a few pixels are taken for strays if the void value has this many for each of them


def guess_ignored(total: MaskHistogram, codes_by_name: Mapping[str, int]) -> tuple[int, ...]:
    """The code of a void value such as 255, if it stands beside two or more small class numbers."""
    if len(codes_by_name) <= 2 or not all(name.isdigit() for name in codes_by_name):
        return ()
    *class_numbers, highest = sorted(map(int, codes_by_name))
    class_number_limit = 2 * len(codes_by_name) + 32  # numbering may skip some; higher values are taken for grey levels
    if highest not in VOID_VALUES or class_numbers[-1] >= class_number_limit:
        return ()
    _raise_if_foreground(total, codes_by_name, highest, class_numbers[1:])
    return (codes_by_name[str(highest)],)


def _raise_if_foreground(
    total: MaskHistogram, codes_by_name: Mapping[str, int], void_number: int, class_numbers: list[int]
) -> None:
    """Raise DataError if the void value may rather mark the objects. `class_numbers` leaves out the background's."""
    void = codes_by_name[str(void_number)]
    class_codes = [codes_by_name[str(number)] for number in class_numbers]
    with_classes = [path for codes, path in total.code_sets.items() if not codes.isdisjoint(class_codes)]
    with_void = [path for codes, path in total.code_sets.items() if void in codes and len(codes) > 1]
    if not (with_classes and with_void):
        return
    remedy = f"If {void_number} marks pixels to ignore, set mask_ignore={void_number}"
    class_count = sum(total.counts[code] for code in class_codes)
    if class_count <= min(MAX_STRAY_PIXELS, total.counts[void] / MIN_STRAY_RARITY):
        raise DataError(
            f"{with_classes[0]}: this mask has a stray value, since the masks hold only two but for "
            f"{pluralize(class_count, 'pixel')}; paint over those. {remedy}"
        )
    if len(class_numbers) == 1 and set(with_void).isdisjoint(with_classes):
        raise DataError(
            f"{with_void[0]} seems to mark objects with {void_number}, and {with_classes[0]} with {class_numbers[0]}; "
            f"save all masks in one way. {remedy}"
        )


def parse_ignored(mask_ignore: str, codes_by_name: Mapping[str, int], folder: Path) -> tuple[int, ...]:
    """The codes that the key `mask_ignore` lists. A number that names no value of the masks is kept for later data."""
    known_names = format_list(list(codes_by_name), 30)
    colours = {masks.format_code(code): code for code in codes_by_name.values() if code >= masks.COLOURED}
    codes_by_name = colours | dict(codes_by_name)  # a palette's entry may be named by its colour too
    names = [name.strip().lower() for name in mask_ignore.split(",")]
    names = [name for name in names if name != "none"]
    absent = [name for name in names if name not in codes_by_name]
    if absent:
        problem = f"{folder}: mask_ignore names {format_list(absent)}, but the masks have {known_names}"
        if not all(map(str.isdigit, absent)):
            raise DataError(problem)
        notices.warn(problem)
    present = [codes_by_name[name] for name in names if name in codes_by_name]
    # With a palette, a number is an index: 255 does not mean the class that happens to be white.
    return (*present, *(code for code in map(int, absent) if code not in codes_by_name.values()))
