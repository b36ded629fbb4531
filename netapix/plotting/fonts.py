"""Finds system fonts for the letters that matplotlib's own lacks."""

import contextlib
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

DEFAULT_FAMILY = "DejaVu Sans"


class Fonts(NamedTuple):
    families: list[str]  # to try in turn, for each letter
    undrawable: frozenset[str]  # the letters that none has


def fonts_for(texts: Iterable[str], picture: Path) -> Fonts:
    """The fonts in which to draw some texts into the file `picture`."""
    fonts = _choose_fonts(frozenset("".join(texts)))
    # An SVG keeps its text as text, for the viewer's fonts to draw.
    return fonts._replace(undrawable=frozenset()) if picture.suffix.lower() == ".svg" else fonts


def _letters_in_font(path: str, letters: frozenset[str]) -> frozenset[str]:
    """Those of the letters that the font file has glyphs for."""
    with contextlib.suppress(OSError, RuntimeError):
        font = FT2Font(path)
        if font.scalable and "last resort" not in font.family_name.lower():  # which has a box for everything
            return frozenset(letter for letter in letters if font.get_char_index(ord(letter)))
    return frozenset()


@functools.cache
def _choose_fonts(letters: frozenset[str]) -> Fonts:
    """A greedy cover of the letters: the default font, and then whichever system font has most of the rest."""
    families = [DEFAULT_FAMILY]
    undrawable = letters - _letters_in_font(font_manager.findfont(DEFAULT_FAMILY), letters)
    # matplotlib's list of fonts is as old as its cache, so the system is asked again. Plain sans comes first.
    paths = sorted(
        font_manager.findSystemFonts() if undrawable else [],
        key=lambda path: ("Sans" not in path, "Regular" not in path, path),
    )
    letters_by_font = {path: _letters_in_font(path, undrawable) for path in paths}
    while undrawable and letters_by_font:
        path = max(letters_by_font, key=lambda path: len(letters_by_font[path] & undrawable))
        covered = letters_by_font.pop(path) & undrawable
        if not covered:
            break
        with contextlib.suppress(OSError, RuntimeError, NotImplementedError):
            font_manager.fontManager.addfont(path)
            families.append(FT2Font(path).family_name)
            undrawable -= covered
    return Fonts(families, undrawable)
