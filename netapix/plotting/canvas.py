"""What every picture shares: its style, and how it reaches its file."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from netapix.errors import DataError
from netapix.formats.files import replacing
from netapix.formats.images import OURS
from netapix.notices import printable
from netapix.plotting.fonts import fonts_for

COLOURS = ("#1f6fb2", "#d9631e", "#2e8b57", "#9452a5", "#c23b4e", "#7a6a53", "#1aa0a8", "#b59410")


@contextlib.contextmanager
def drawing(path: Path, width: float, height: float, texts: Iterable[str] = ()) -> Iterator[Figure]:
    """A figure of so many inches, which is saved when the block ends. `texts` are the user's words in it."""
    if (kind := path.suffix.lower().lstrip(".")) not in ("png", "svg", "pdf"):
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
        with replacing(path) as file:
            figure.savefig(file, format=kind, metadata={"Software": OURS} if kind == "png" else None)


def caption(text: object, most: int = 28) -> str:
    shown = printable(text)
    return shown if len(shown) <= most else f"{shown[: most // 3]}…{shown[most // 3 - most + 1 :]}"
