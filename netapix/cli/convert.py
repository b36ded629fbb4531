"""`netapix convert ...`

An `.npi` holds an input, an `.npo` an output, and an `.npt` training samples, all as raw float32.
"""

import re
from pathlib import Path

import click

from netapix.cli import options
from netapix.cli.options import PATH, example
from netapix.cli.output import print_text
from netapix.errors import pluralize
from netapix.notices import printable

_samples_out = click.option(
    "-o",
    "--out",
    type=PATH,
    default="output",
    metavar="OUT",
    show_default=True,
    help="A folder, or one packed file if it ends in .npt.",
)
_folder_out = click.option(
    "-o", "--out", type=PATH, default="output", metavar="OUT", show_default=True, help="The folder to write to."
)
_size = click.option("--size", type=options.Size(), help="Crop to this aspect around the centre, and resize.")
_channels = click.option("--channels", type=click.Choice([1, 3]), help="Grey or colour. By default, as the images are.")


def _report(count: int, noun: str, out: Path) -> None:
    print_text(printable(f"Wrote {pluralize(count, noun)} to {out}"))


def _parse_range(context: click.Context, parameter: click.Parameter, text: str | None) -> slice | None:
    """The callback of --range: START:STOP as a slice."""
    if text is None:
        return None
    match = re.fullmatch(r"(-?[0-9]{1,15})?:(-?[0-9]{1,15})?", text)
    if not match:
        raise click.BadParameter(f"'{text}' is not like 0:8000 or 8000:")
    return slice(*(int(bound) if bound else None for bound in match.groups()))


@click.group(epilog=example("convert jpg-to-npt photos/ --size 64x64 -o photos.npt"))
def convert() -> None:
    """Convert between images, tables and netapix's files."""


@convert.command(
    "jpg-to-npt",
    epilog=example("convert jpg-to-npt images/ labels/ -o train.npt", "convert jpg-to-npt photos/ --size 64x64"),
)
@click.argument("images", type=PATH)
@click.argument("targets", type=PATH, required=False)
@_samples_out
@_size
@_channels
@options.skip_bad
def jpg_to_npt(
    images: Path, targets: Path | None, out: Path, size: tuple[int, int] | None, channels: int | None, skip_bad: bool
) -> None:
    """Images of any kind, with their targets, to samples.

    TARGETS holds texts or images of the same names. Without it, the subfolders of IMAGES are the classes.
    """
    from netapix.tools.packing import images_to_npt

    _report(images_to_npt(images, targets, out, size, channels, skip_bad), "sample", out)


@convert.command("jpg-to-npi", epilog=example("convert jpg-to-npi images/ --size 28x28 --channels 1"))
@click.argument("images", type=PATH)
@_folder_out
@_size
@_channels
@options.skip_bad
def jpg_to_npi(images: Path, out: Path, size: tuple[int, int] | None, channels: int | None, skip_bad: bool) -> None:
    """Images of any kind to inputs."""
    from netapix.tools.converting import images_to_npi

    _report(images_to_npi(images, out, size, channels, skip_bad), "input", out)


@convert.command(
    "idx-to-npt", epilog=example("convert idx-to-npt images-idx3-ubyte.gz labels-idx1-ubyte.gz -o train.npt")
)
@click.argument("images", type=PATH)
@click.argument("labels", type=PATH)
@_samples_out
@click.option(
    "--range", "keep", metavar="START:STOP", callback=_parse_range, help="Only these samples, counting from 0."
)
def idx_to_npt(images: Path, labels: Path, out: Path, keep: slice | None) -> None:
    """MNIST's IDX files, plain or gzipped, to samples."""
    from netapix.tools import packing

    _report(packing.idx_to_npt(images, labels, out, keep=keep), "sample", out)


@convert.command("csv-to-npt", epilog=example("convert csv-to-npt houses.csv --target price -o houses.npt"))
@click.argument("table", type=PATH)
@click.option("--target", required=True, metavar="COLUMN", help="The column to predict.")
@options.ignore
@click.option("--classes", is_flag=True, help="The target's numbers are classes, as text always is.")
@_samples_out
def csv_to_npt(table: Path, target: str, ignore: str | None, classes: bool, out: Path) -> None:
    """A numeric table to samples."""
    from netapix.tools.packing import table_to_npt

    _report(table_to_npt(table, target, ignore, classes, out), "sample", out)


@convert.command("npo-to-txt", epilog=example("convert npo-to-txt output/ -o texts/"))
@click.argument("outputs", type=PATH)
@_folder_out
def npo_to_txt(outputs: Path, out: Path) -> None:
    """Outputs to numbers as text."""
    from netapix.tools.converting import outputs_to_text

    _report(outputs_to_text(outputs, out), "text", out)


@convert.command("npo-to-png", epilog=example("convert npo-to-png output/ 64 48 -o pictures/"))
@click.argument("outputs", type=PATH)
@click.argument("width", type=click.IntRange(1))
@click.argument("height", type=click.IntRange(1))
@_folder_out
def npo_to_png(outputs: Path, width: int, height: int, out: Path) -> None:
    """Outputs to grey or colour images."""
    from netapix.tools.converting import outputs_to_png

    _report(outputs_to_png(outputs, width, height, out), "image", out)


@convert.command("png-to-jpg", epilog=example("convert png-to-jpg pictures/ -o jpegs/"))
@click.argument("images", type=PATH)
@_folder_out
@options.skip_bad
def png_to_jpg(images: Path, out: Path, skip_bad: bool) -> None:
    """Images to RGB JPEG."""
    from netapix.tools.converting import images_to_jpeg

    _report(images_to_jpeg(images, out, skip_bad), "image", out)


@convert.command(epilog=example("convert normalize photos/ --orientation landscape --size 64x48"))
@click.argument("images", type=PATH)
@_folder_out
@click.option("--orientation", type=click.Choice(["portrait", "landscape"]), help="Turn the others by a quarter.")
@_size
@options.skip_bad
def normalize(images: Path, out: Path, orientation: str | None, size: tuple[int, int] | None, skip_bad: bool) -> None:
    """Bring images to one orientation or one size."""
    from netapix.tools.converting import normalize_images

    if not (orientation or size):
        raise click.UsageError("give --orientation, --size or both")
    _report(normalize_images(images, out, orientation, size, skip_bad), "image", out)
