"""`netapix dataset`"""

from pathlib import Path

import click

from netapix.cli.options import PATH, example
from netapix.cli.output import print_text
from netapix.notices import printable


@click.command(epilog=example("dataset fashion-mnist -o fashion/"))
@click.argument("name", type=click.Choice(["mnist", "fashion-mnist", "cifar10"]))
@click.option("-o", "--out", type=PATH, metavar="DIR", help="The folder to write to. By default, the data set's name.")
@click.option("--source", type=PATH, metavar="DIR", help="Read the published archives from this folder.")
@click.option("--mirror", metavar="URL", help="Download the archives from here.")
def dataset(name: str, out: Path | None, source: Path | None, mirror: str | None) -> None:
    """Fetch a well-known data set, as train.npt and test.npt."""
    from netapix.datasets.published import fetch

    out = out or Path(name)
    train_count, test_count = fetch(name, out, source, mirror)
    print_text(
        printable(f"Wrote {train_count:,} samples to {out / 'train.npt'} and {test_count:,} to {out / 'test.npt'}")
    )
