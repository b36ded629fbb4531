"""`netapix accuracy`"""

from pathlib import Path

import click

from netapix.cli import options
from netapix.cli.options import PATH, example
from netapix.cli.output import say_json, say_table


@click.command(epilog=example("accuracy output/ labels/"))
@click.argument("outputs", type=PATH)
@click.argument("targets", type=PATH)
@options.as_json
def accuracy(outputs: Path, targets: Path, as_json: bool) -> None:
    """Compare .npo files with the texts or images of the same names."""
    from netapix.evaluation.accuracy import compare

    figures = compare(outputs, targets)
    if as_json:
        say_json(figures)
        return
    hits = [] if figures["accuracy"] is None else [("accuracy (hit rate)", f"{figures['accuracy']:.2%}")]
    say_table(
        [
            ("samples", f"{figures['samples']:,}"),
            *hits,
            ("classic score (no hit rate)", f"{figures['classic_score']:.2f}%"),
        ]
    )
