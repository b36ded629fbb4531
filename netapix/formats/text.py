"""Reads text files of any encoding, and reads and writes targets and outputs as plain lists of numbers."""

import re
import unicodedata
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from netapix import limits, notices
from netapix.errors import DataError

_UTF8_BOM = b"\xef\xbb\xbf"
_SNIFF_SIZE = 4096  # bytes by which the encoding is guessed


def read_text(path: Path) -> str:
    return decode(path.read_bytes(), path)


def decode(content: bytes, path: Path) -> str:
    """A file's content as NFC-normalized text, in whichever encoding it seems to have. `path` is for messages."""
    from bs4.dammit import UnicodeDammit

    if not content.strip(_UTF8_BOM):  # UnicodeDammit takes an empty text for a failure
        return ""
    result = UnicodeDammit(content, user_encodings=_likely_encodings(content[:_SNIFF_SIZE]))
    text = result.unicode_markup
    if text is None or "\0" in text or result.contains_replacement_characters:
        raise DataError(f"{path}: this is not a text file that can be read; save it as UTF-8")
    if not str(result.original_encoding).startswith("utf"):
        notices.note(
            f"{path} is not UTF-8, so it is read as {result.original_encoding}. If its letters come out wrong, "
            "save it as UTF-8."
        )
    return unicodedata.normalize("NFC", text)


def _likely_encodings(prefix: bytes) -> list[str]:
    """The encodings to try for a file that starts like this. A byte order mark overrules them."""
    if b"\0" not in prefix:
        return ["utf-8", "cp1252"]
    # Only UTF-16 has zero bytes, whose positions give its byte order.
    is_little_endian = prefix[1::2].count(0) > prefix[::2].count(0)
    return ["utf-16-le" if is_little_endian else "utf-16-be"]


def split_lines(text: str) -> list[str]:
    """A text's lines as editors count them. `str.splitlines` also splits at form feeds and the like."""
    return re.split(r"\r\n|\r|\n", text)


def read_numbers(path: Path) -> NDArray[np.float32]:
    """The numbers in a text file, which are separated by whitespace, commas or semicolons."""
    text = read_text(path).replace("\N{MINUS SIGN}", "-")
    words = [word.strip(",") for word in re.split(r"[\s;]+", text) if word.strip(",")]
    may_have_decimal_commas = len(words) > 1 and "." not in text and max(word.count(",") for word in words) == 1
    if may_have_decimal_commas:
        example = next(word for word in words if "," in word)
        raise DataError(f"{path}: '{example}' may be one number or two; write decimals with a point")
    if not words:
        raise DataError(f"{path}: this file holds no numbers")

    numbers = []
    for word in ",".join(words).split(","):
        try:
            numbers.append(float(word))
        except ValueError:
            raise DataError(f"{path}: '{word[:40]}' is not a number") from None
        if not abs(numbers[-1]) < limits.LARGEST_FLOAT:
            raise DataError(f"{path}: '{word}' is not a finite number")
    return np.array(numbers, np.float32)


def format_numbers(values: NDArray[np.float32]) -> str:
    return " ".join(f"{value:.7f}" for value in values.ravel().tolist())
