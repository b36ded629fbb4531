"""The figure that every plot is drawn on: its style, and its saving."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from netapix.errors import DataError
from netapix.formats.atomic import atomic_open
from netapix.formats.images import PLOT_SOFTWARE
from netapix.notices import printable
from netapix.plotting.fonts import fonts_for

COLOURS = ("#1f6fb2", "#d9631e", "#2e8b57", "#9452a5", "#c23b4e", "#7a6a53", "#1aa0a8", "#b59410")


@contextlib.contextmanager
def saved_figure(path: Path, width: float, height: float, texts: Iterable[str] = ()) -> Iterator[Figure]:
    """A figure, sized in inches, which is saved when the block ends. Its fonts are chosen to cover `texts`."""
    file_format = path.suffix.lower().lstrip(".")
    if file_format not in ("png", "svg", "pdf"):
        raise DataError(f"{path}: a picture's name must end in .png, .svg or .pdf")
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update({
            "text.parse_math": False,  # a dollar sign in a class name is a dollar sign
            "svg.fonttype": "none",
            "font.family": fonts_for(texts, path).families,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "grid.color": "#e6e6e6",
            "axes.axisbelow": True,
            "legend.frameon": False,
        })  # fmt: skip
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure((width, height), dpi=110, layout="constrained")
        yield figure
        with atomic_open(path) as file:
            figure.savefig(
                file, format=file_format, metadata={"Software": PLOT_SOFTWARE} if file_format == "png" else None
            )


def number_formatter() -> FuncFormatter:
    """Tick labels with thousands separators, and with no offset or power of ten in the axis' corner."""
    return FuncFormatter(lambda value, _: f"{value:,.12g}")


def shorten(text: object, max_length: int = 28) -> str:
    """A user's text as a label: printable, and with its middle cut out if it is too long."""
    label = printable(text)
    if len(label) <= max_length:
        return label
    head_length = max_length // 3
    tail_length = max_length - head_length - 1
    return f"{label[:head_length]}…{label[-tail_length:]}"
