"""What the text in a cell stands for. Polars does the parsing, a whole column at a time."""

import itertools
import re
import string
from typing import NamedTuple

import polars as pl

# In a column of numbers, booleans or dates. Among categories, only the empty cell is a gap: NA may be a region.
GAPS = [
    "", "na", "n/a", "n.a.", "nan", "nat", "null", "none", "nil", "missing", "unknown", "?", "-", "--", "—", "–", ".",
    "<na>", "#n/a", "#na", "#null!", "#div/0!", "#value!", "#ref!", "#num!", "\\n",
]  # fmt: skip
BOOLEANS = dict.fromkeys(("true", "yes", "y", "t"), 1.0) | dict.fromkeys(("false", "no", "n", "f"), 0.0)

# By decimal mark: digits in groups of three, or ungrouped; then the mark.
_STYLES = {
    mark: rf"^[-+]?(?:(?:[1-9][0-9]{{0,2}}(?:[{group} '’][0-9]{{3}})+|[0-9]+)"
    rf"(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][-+]?[0-9]+)?$"
    for mark, group in ((".", ","), (",", "."))
}
_TIDY = {"\N{MINUS SIGN}": "-", "\N{NO-BREAK SPACE}": " ", "\N{NARROW NO-BREAK SPACE}": " "} | dict.fromkeys("$€£¥", "")

_DAYS = [
    "%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%B %d, %Y", "%B %d %Y",
    "%d.%m.%y",
]  # fmt: skip
_EITHER_WAY = [f"%d{mark}%m{mark}{year}" for mark in "/-" for year in ("%Y", "%y")]  # or with the month first
_TIMES = ["", " %H:%M:%S%.f", " %H:%M", " %I:%M:%S %p", " %I:%M %p"]
_EARLIEST, _LATEST = -1.8e10, 1.6e10  # about the years 1400 and 2480: a year of two digits is not one of four


def marks_of(cell: str) -> str:
    """The decimal marks under which one cell is a number."""
    bare = cell.translate(str.maketrans(_TIDY)).removesuffix("%").strip()  # type: ignore[arg-type,unused-ignore]
    return "".join(mark for mark, style in _STYLES.items() if re.match(style, bare))


# Each function is one query, since a wide table would otherwise spend its time starting them.
_CELL = pl.first()


def _evaluated(cells: pl.Series, expression: pl.Expr) -> pl.Series:
    return cells.to_frame().select(expression).to_series()


def _is_gap() -> pl.Expr:
    return _CELL.str.to_lowercase().is_in(GAPS)


def is_gap(cells: pl.Series) -> pl.Series:
    return _evaluated(cells, _is_gap())


def _bare() -> pl.Expr:
    return _CELL.str.replace_many(_TIDY).str.strip_suffix("%").str.strip_chars()


def numbers(cells: pl.Series, mark: str) -> pl.Series:
    """Null where a cell is no number with this decimal mark."""
    digits = _bare().str.replace_all(f"[{',' if mark == '.' else '.'} '’]", "").str.replace(",", ".", literal=True)
    values = digits.cast(pl.Float64, strict=False) / pl.when(_CELL.str.ends_with("%")).then(100).otherwise(1)
    return _evaluated(cells, pl.when(_bare().str.contains(_STYLES[mark])).then(values))


class Census(NamedTuple):
    """How many cells are each."""

    filled: int
    numbers: int  # with either mark
    only_with_point: int
    only_with_comma: int


def census(cells: pl.Series) -> Census:
    if not cells.str.contains("[0-9]").any():
        return Census(int((~is_gap(cells)).sum()), 0, 0, 0)
    point, comma = (_bare().str.contains(_STYLES[mark]) for mark in ".,")
    masks = ~_is_gap(), point | comma, point & ~comma, comma & ~point
    return Census(*cells.to_frame().select(mask.sum().alias(str(place)) for place, mask in enumerate(masks)).row(0))


def booleans(cells: pl.Series) -> pl.Series:
    return cells.str.to_lowercase().replace_strict(
        BOOLEANS | {"1": 1.0, "0": 0.0}, default=None, return_dtype=pl.Float64
    )


def seconds(cells: pl.Series, day_first: bool) -> pl.Series:
    """Since 1970, by the clock as it is written: an offset from UTC is dropped. Null where a cell is no date."""
    text = cells.str.replace(r"([0-9])T([0-9])", "$1 $2").str.replace(
        r"(:[0-9.]+) ?(Z|UTC|[-+][0-9]{2}:?[0-9]{0,2})$", "$1"
    )
    text = text.str.replace(r"^([12][0-9]{3}-[01][0-9])$", "$1-01")
    result = pl.Series([None], dtype=pl.Float64).new_from_index(0, len(text))
    either_way = [
        form if day_first else form.replace("%d", "%x").replace("%m", "%d").replace("%x", "%m") for form in _EITHER_WAY
    ]
    # A form is tried on the whole column only if it fits one of the spellings that the column has.
    samples = text.filter(
        text.str.replace_many(dict.fromkeys(string.digits, "0")).is_first_distinct()
        | (pl.int_range(len(text), eager=True) < 20)
    )
    samples = samples.filter(samples.str.contains(r"[0-9].*[-/. ].*[0-9]")).head(200)
    forms = [day + time for day in (*_DAYS, *either_way) for time in _TIMES]
    if not len(samples):
        return result
    fits = samples.to_frame().select(_seconds(form).is_not_null().any().alias(form) for form in forms).row(0)
    tried = [_seconds(form) for form in itertools.compress(forms, fits)]
    return _evaluated(text, pl.coalesce(tried)) if tried else result


def _seconds(form: str) -> pl.Expr:
    values = _CELL.str.to_datetime(form, time_unit="ms", strict=False).cast(pl.Int64) / 1000
    return pl.when(values.is_between(_EARLIEST, _LATEST)).then(values)
