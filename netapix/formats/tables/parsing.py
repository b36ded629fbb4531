"""Parses text cells into numbers, booleans and dates. Each function maps a whole column, cell by cell."""

import itertools
import re
import string
from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from netapix.formats.tables import OTHER_MARK

# The spellings of a missing number, boolean or date. In a category only "" is missing: NA may be a region.
MISSING_WORDS = [
    "", "na", "n/a", "n.a.", "nan", "nat", "null", "none", "nil", "missing", "unknown", "?", "-", "--", "—", "–", ".",
    "<na>", "#n/a", "#na", "#null!", "#div/0!", "#value!", "#ref!", "#num!", "\\n",
]  # fmt: skip
BOOLEAN_WORDS = dict.fromkeys(("true", "yes", "y", "t"), 1.0) | dict.fromkeys(("false", "no", "n", "f"), 0.0)


def _number_pattern(decimal: str) -> str:
    """A regular expression for a number with this decimal mark. Its digits may be grouped in threes."""
    grouped = rf"[1-9][0-9]{{0,2}}(?:[{OTHER_MARK[decimal]} '’][0-9]{{3}})+"
    mantissa = rf"(?:{grouped}|[0-9]+)(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+"
    return rf"^[-+]?(?:{mantissa})(?:[eE][-+]?[0-9]+)?$"


_NUMBER_PATTERNS = {decimal: _number_pattern(decimal) for decimal in OTHER_MARK}
# Typographic minus signs and spaces become plain ones, and currency signs are dropped.
_SIGN_REPLACEMENTS = {
    "\N{MINUS SIGN}": "-",
    "\N{NO-BREAK SPACE}": " ",
    "\N{NARROW NO-BREAK SPACE}": " ",
    **dict.fromkeys("$€£¥", ""),
}
_SIGN_TABLE = {ord(sign): replacement for sign, replacement in _SIGN_REPLACEMENTS.items()}

_DATE_FORMATS = [
    "%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%B %d, %Y", "%B %d %Y",
    "%d.%m.%y",
]  # fmt: skip
_TIME_FORMATS = ["", " %H:%M:%S%.f", " %H:%M", " %I:%M:%S %p", " %I:%M %p"]
_MAX_DATE_BYTES = 50  # a cell of this length or more is not tried as a date
# The plausible dates, from about 1400 to 2480, so that a year of two digits is not taken for one of four.
_MIN_SECONDS = -1.8e10
_MAX_SECONDS = 1.6e10

# In an expression, this stands for the one column that it is evaluated on. Each function builds few, large expressions,
# or a wide table would spend its time starting Polars queries.
_CELL = pl.first()


def _evaluate(cells: pl.Series, expression: pl.Expr) -> pl.Series:
    return cells.to_frame().select(expression).to_series()


def _is_missing_expression() -> pl.Expr:
    return _CELL.str.to_lowercase().is_in(MISSING_WORDS)


def is_missing(cells: pl.Series) -> pl.Series:
    return _evaluate(cells, _is_missing_expression())


# Numbers


def is_number(cell: str) -> bool:
    """True if one cell is a number with either decimal mark."""
    bare = cell.translate(_SIGN_TABLE).removesuffix("%").strip()
    return any(re.match(pattern, bare) for pattern in _NUMBER_PATTERNS.values())


def _without_units() -> pl.Expr:
    """The cell without its currency and per cent signs."""
    return _CELL.str.replace_many(_SIGN_REPLACEMENTS).str.strip_suffix("%").str.strip_chars()


def _plain_number(decimal: str) -> pl.Expr:
    """The cell as a plain literal, with a decimal point and no units or grouping. Null if it is no number."""
    ungrouped = _without_units().str.replace_all(f"[{OTHER_MARK[decimal]} '’]", "")
    is_valid = _without_units().str.contains(_NUMBER_PATTERNS[decimal])
    return pl.when(is_valid).then(ungrouped.str.replace(",", ".", literal=True))


def to_numbers(cells: pl.Series, decimal: str) -> pl.Series:
    """The cells as floats, with null for any that is no number with this decimal mark. `5%` is 0.05."""
    divisor = pl.when(_CELL.str.ends_with("%")).then(100).otherwise(1)
    return _evaluate(cells, _plain_number(decimal).cast(pl.Float64, strict=False) / divisor)


def to_canonical_numbers(cells: pl.Series, decimal: str) -> list[str | None]:
    """Each cell's canonical spelling as a number, which 1, 1.0 and 1,0 share. None if it is no number.

    Integers keep every digit, so that long ids stay apart.
    """
    if not cells.str.contains("[0-9]").any():
        return [None] * len(cells)
    literals = _evaluate(cells, _plain_number(decimal))
    values = to_numbers(cells, decimal)
    return [
        None if value is None else _canonical_spelling(literal, value)
        for literal, value in zip(literals.to_list(), values, strict=True)
    ]


def canonical_numbers_of(labels: Sequence[str]) -> list[str | None]:
    """The canonical spelling of each label that is a number with a decimal point, and None for the others."""
    texts = [label.encode(errors="replace").decode() for label in labels]  # a folder's name may have undecodable bytes
    return to_canonical_numbers(pl.Series(texts, dtype=pl.String), ".")


def _canonical_spelling(literal: str, value: float) -> str:
    """An integer without a point, and any other number to 12 digits. `literal` is its text as a plain literal."""
    long_integer = re.fullmatch(r"[-+]?0*([1-9][0-9]{15,})(?:\.0*)?", literal)  # more digits than a float holds
    if long_integer:
        sign = "-" if value < 0 else ""
        return sign + long_integer[1]
    if value.is_integer() and abs(value) < 1e21:
        return str(int(value))
    return f"{value:.12g}"


class NumberCounts(NamedTuple):
    """How many cells of a column have a value, and how many of those parse as numbers."""

    filled: int
    numbers: int  # with either mark
    only_with_point: int
    only_with_comma: int


def count_numbers(cells: pl.Series) -> NumberCounts:
    if not cells.str.contains("[0-9]").any():
        return NumberCounts(filled=int((~is_missing(cells)).sum()), numbers=0, only_with_point=0, only_with_comma=0)
    with_point = _without_units().str.contains(_NUMBER_PATTERNS["."])
    with_comma = _without_units().str.contains(_NUMBER_PATTERNS[","])
    counts = cells.to_frame().select(
        filled=(~_is_missing_expression()).sum(),
        numbers=(with_point | with_comma).sum(),
        only_with_point=(with_point & ~with_comma).sum(),
        only_with_comma=(with_comma & ~with_point).sum(),
    )
    return NumberCounts(*counts.row(0))


def to_booleans(cells: pl.Series) -> pl.Series:
    """1 and 0 for the words of `BOOLEAN_WORDS`, and null for any other cell."""
    return cells.str.to_lowercase().replace_strict(BOOLEAN_WORDS, default=None, return_dtype=pl.Float64)


# Dates


def to_seconds(cells: pl.Series, day_first: bool) -> pl.Series:
    """Dates as seconds since 1970, in local time: an offset from UTC is dropped. Null for other cells."""
    text = cells.str.replace(r"([0-9])T([0-9])", "$1 $2")  # ISO 8601's T
    text = text.str.replace(r"(:[0-9.]+) ?(Z|UTC|[-+][0-9]{2}:?[0-9]{0,2})$", "$1")  # the time zone
    text = text.str.replace(r"^([12][0-9]{3}-[01][0-9])$", "$1-01")  # a month stands for its first day
    formats = _candidate_formats(text, day_first)
    if not formats:
        return pl.repeat(None, len(text), dtype=pl.Float64, eager=True)
    return _evaluate(text, pl.coalesce([_seconds(date_format) for date_format in formats]))


def to_durations(cells: pl.Series) -> pl.Series:
    """Seconds, from a number of them or from a time of day. Null for any other cell."""
    time_of_day = _CELL.str.to_time("%H:%M:%S%.f", strict=False).cast(pl.Int64) / 1e9
    return _evaluate(cells, pl.coalesce(_CELL.cast(pl.Float64, strict=False), time_of_day))


def _candidate_formats(text: pl.Series, day_first: bool) -> list[str]:
    """The date formats that could parse at least one cell. Trying them all on a whole column would be slow."""
    first, second = ("%d", "%m") if day_first else ("%m", "%d")
    numeric_formats = [mark.join((first, second, year)) for mark, year in itertools.product("/-", ("%Y", "%y"))]
    formats = [date + time for date, time in itertools.product(_DATE_FORMATS + numeric_formats, _TIME_FORMATS)]
    # Replacing every digit with 1 leaves few distinct spellings to try, and a date stays valid.
    spellings = text.str.replace_many(dict.fromkeys(string.digits, "1")).unique()
    has_separated_digits = spellings.str.contains(r"1.*[-/. ].*1")
    spellings = spellings.filter(has_separated_digits & (spellings.str.len_bytes() < _MAX_DATE_BYTES))
    if spellings.is_empty():
        return []
    parses_any = [_datetime(date_format).is_not_null().any().alias(date_format) for date_format in formats]
    return list(itertools.compress(formats, spellings.to_frame().select(parses_any).row(0)))


def _datetime(date_format: str) -> pl.Expr:
    return _CELL.str.to_datetime(date_format, time_unit="ms", strict=False)


def _seconds(date_format: str) -> pl.Expr:
    """The cell in this format as seconds since 1970. Null if it does not parse, or its year is implausible."""
    seconds = _datetime(date_format).cast(pl.Int64) / 1000
    return pl.when(seconds.is_between(_MIN_SECONDS, _MAX_SECONDS)).then(seconds)
