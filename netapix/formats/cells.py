"""What the text in a cell stands for. Polars does the parsing, a whole column at a time."""

import re
import string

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


def is_gap(cells: pl.Series) -> pl.Series:
    return cells.str.to_lowercase().is_in(GAPS)


def numbers(cells: pl.Series, mark: str) -> pl.Series:
    """Null where a cell is no number with this decimal mark."""
    bare = cells.str.replace_many(_TIDY).str.strip_suffix("%").str.strip_chars()
    digits = bare.str.replace_all(f"[{',' if mark == '.' else '.'} '’]", "").str.replace(",", ".", literal=True)
    values = digits.cast(pl.Float64, strict=False) / (1 + 99 * cells.str.ends_with("%").cast(pl.Float64))
    return values.set(~bare.str.contains(_STYLES[mark]), None)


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
    for form in (day + time for day in (*_DAYS, *either_way) for time in _TIMES) if len(samples) else ():
        if _parsed(samples, form).is_not_null().any():
            result = result.zip_with(result.is_not_null(), _parsed(text, form))
    return result


def _parsed(text: pl.Series, form: str) -> pl.Series:
    values = text.str.to_datetime(form, time_unit="ms", strict=False).cast(pl.Int64) / 1000
    return values.set(((values < _EARLIEST) | (values > _LATEST)).fill_null(False), None)
