"""Finds system fonts for the letters that matplotlib's own lacks."""

import contextlib
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

OWN = "DejaVu Sans"


class Fonts(NamedTuple):
    families: list[str]  # to try in turn, for each letter
    lacking: frozenset[str]  # the letters that none has


def fonts_for(texts: Iterable[str], picture: Path) -> Fonts:
    fonts = _covering(frozenset("".join(texts)))
    # An SVG keeps its text as text, for the viewer's fonts to draw.
    return fonts._replace(lacking=frozenset()) if picture.suffix.lower() == ".svg" else fonts


def _drawn_by(path: str, letters: frozenset[str]) -> frozenset[str]:
    with contextlib.suppress(OSError, RuntimeError):
        font = FT2Font(path)
        if font.scalable and "last resort" not in font.family_name.lower():  # which has a box for everything
            return frozenset(letter for letter in letters if font.get_char_index(ord(letter)))
    return frozenset()


@functools.cache
def _covering(letters: frozenset[str]) -> Fonts:
    families = [OWN]
    lacking = letters - _drawn_by(font_manager.findfont(OWN), letters)
    # matplotlib's list of fonts is as old as its cache, so the system is asked again. Plain sans comes first.
    paths = sorted(
        font_manager.findSystemFonts() if lacking else [],
        key=lambda path: ("Sans" not in path, "Regular" not in path, path),
    )
    drawn = {path: _drawn_by(path, lacking) for path in paths}
    while lacking and drawn:
        path = max(drawn, key=lambda path: len(drawn[path] & lacking))
        if not (covered := drawn.pop(path) & lacking):
            break
        with contextlib.suppress(OSError, RuntimeError, NotImplementedError):
            font_manager.fontManager.addfont(path)
            families.append(FT2Font(path).family_name)
            lacking -= covered
    return Fonts(families, lacking)
