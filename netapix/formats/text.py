"""Text files, whatever they were saved with, and the lists of numbers that classic targets and outputs are."""

import re
import unicodedata
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from netapix import limits, notices
from netapix.errors import DataError


def read_text(path: Path) -> str:
    return decoded(path.read_bytes(), path)


def decoded(content: bytes, path: Path) -> str:
    from bs4.dammit import UnicodeDammit

    if not content.strip(b"\xef\xbb\xbf"):  # UnicodeDammit takes an empty text for a failure
        return ""
    # Only UTF-16 has zero bytes, whose place gives its byte order. A byte order mark overrules all of these.
    wide = "utf-16-le" if content[1:4096:2].count(0) > content[:4096:2].count(0) else "utf-16-be"
    found = UnicodeDammit(content, user_encodings=[wide] if b"\0" in content[:4096] else ["utf-8", "cp1252"])
    text = found.unicode_markup
    if text is None or "\0" in text or found.contains_replacement_characters:
        raise DataError(f"{path}: this is not a text file that can be read; save it as UTF-8")
    if content and not str(found.original_encoding).startswith("utf"):
        notices.note(
            f"{path} is not UTF-8, so it is read as {found.original_encoding}. If its letters come out wrong, "
            "save it as UTF-8."
        )
    return unicodedata.normalize("NFC", text)


def lines(text: str) -> list[str]:
    """Split as editors count lines, which `splitlines` does not."""
    return re.split(r"\r\n|\r|\n", text)


def read_numbers(path: Path) -> NDArray[np.float32]:
    """Numbers separated by blanks, commas or semicolons."""
    text = read_text(path).replace("\N{MINUS SIGN}", "-")
    words = [word.strip(",") for word in re.split(r"[\s;]+", text) if word.strip(",")]
    if len(words) > 1 and "." not in text and max(word.count(",") for word in words) == 1:
        example = next(word for word in words if "," in word)
        raise DataError(f"{path}: '{example}' may be one number or two; write decimals with a point")
    numbers = []
    for word in ",".join(words).split(",") if words else ():
        try:
            numbers.append(float(word))
        except ValueError:
            raise DataError(f"{path}: '{word[:40]}' is not a number") from None
        if not abs(numbers[-1]) < limits.LARGEST_FLOAT:
            raise DataError(f"{path}: '{word}' is not a finite number")
    if not numbers:
        raise DataError(f"{path}: this file holds no numbers")
    return np.array(numbers, np.float32)


def format_numbers(values: NDArray[np.float32]) -> str:
    return " ".join(f"{value:.7f}" for value in values.ravel().tolist())
