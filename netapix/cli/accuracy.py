"""`netapix accuracy`"""

from pathlib import Path

import click

from netapix.cli import options
from netapix.cli.options import PATH, example
from netapix.cli.output import print_json, print_table


@click.command(epilog=example("accuracy output/ labels/"))
@click.argument("outputs", type=PATH)
@click.argument("targets", type=PATH)
@options.as_json
def accuracy(outputs: Path, targets: Path, as_json: bool) -> None:
    """Compare .npo files with the texts or images of the same names."""
    from netapix.evaluation.accuracy import compare

    metrics = compare(outputs, targets)
    if as_json:
        print_json(metrics)
        return
    rows = [("samples", f"{metrics['samples']:,}")]
    if metrics["accuracy"] is not None:  # images have none
        rows.append(("accuracy (hit rate)", f"{metrics['accuracy']:.2%}"))
    # The original C program's score, 100·(1 - mean error / largest error).
    rows.append(("classic score (no hit rate)", f"{metrics['classic_score']:.2f}%"))
    print_table(rows)
