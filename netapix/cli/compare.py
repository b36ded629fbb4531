"""`netapix compare`"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from netapix.cli import options
from netapix.cli.options import PATH, example
from netapix.cli.output import say_json, say_table

if TYPE_CHECKING:
    pass


@click.command(epilog=example("compare run1 run2 run3"))
@click.argument("runs", metavar="RUN...", type=PATH, nargs=-1, required=True)
@options.as_json
def compare(runs: tuple[Path, ...], as_json: bool) -> None:
    """List runs with their results, and the settings in which they differ."""
    from netapix.tuning import comparison

    found = comparison.compare(runs)
    if as_json:
        for run in found:
            say_json(run)
        return
    keys = list(found[0]["settings"])
    accuracy = any(run["accuracy"] is not None for run in found)
    rows = [["run", "validation error", *(["accuracy"] if accuracy else []), "best epoch", *keys]]
    for run in found:
        error = f"{run['error']:.6f}" + ("" if run["validated"] else " (training)")
        share = ["-" if run["accuracy"] is None else f"{run['accuracy']:.2%}"] if accuracy else []
        rows.append(
            [run["run"], error, *share, run["best_epoch"] or "-", *(run["settings"][key] or "-" for key in keys)]
        )
    say_table(rows)
