"""Text files, whatever they were saved with, and the lists of numbers that classic targets and outputs are."""

import re
import unicodedata
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from netapix.errors import DataError

# Left to choose among every code page, the detector reads short Western texts as something else.
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def read_text(path: Path) -> str:
    from charset_normalizer import from_bytes

    text = from_bytes(path.read_bytes(), cp_isolation=_ENCODINGS, threshold=1.0).best()
    if text is None:
        raise DataError(f"{path}: this is not a text file that can be read; save it as UTF-8")
    return unicodedata.normalize("NFC", str(text))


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
        if not abs(numbers[-1]) < 3e38:
            raise DataError(f"{path}: '{word}' is not a finite number")
    if not numbers:
        raise DataError(f"{path}: this file holds no numbers")
    return np.array(numbers, np.float32)


def format_numbers(values: NDArray[np.float32]) -> str:
    return " ".join(f"{value:.7f}" for value in values.ravel().tolist())
