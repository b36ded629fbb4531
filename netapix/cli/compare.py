"""`netapix compare`"""

from pathlib import Path
from typing import Any

import click

from netapix.cli import options
from netapix.cli.options import PATH, example
from netapix.cli.output import print_json, print_table


@click.command(epilog=example("compare run1 run2 run3"))
@click.argument("runs", metavar="RUN...", type=PATH, nargs=-1, required=True)
@options.as_json
def compare(runs: tuple[Path, ...], as_json: bool) -> None:
    """List runs with their results, and the settings in which they differ."""
    from netapix.tuning import comparison

    results = comparison.compare(runs)
    if as_json:
        for result in results:
            print_json(result)
        return
    has_accuracy = any(result["accuracy"] is not None for result in results)
    header = ["run", "validation error"]
    if has_accuracy:
        header.append("accuracy")
    header += ["best epoch", *results[0]["settings"]]
    print_table([header, *(_table_row(result, has_accuracy) for result in results)])


def _table_row(result: dict[str, Any], has_accuracy: bool) -> list[object]:
    error = f"{result['error']:.6f}" + ("" if result["validated"] else " (training)")
    row = [result["run"], error]
    if has_accuracy:
        row.append("-" if result["accuracy"] is None else f"{result['accuracy']:.2%}")
    row.append(result["best_epoch"] or "-")
    row += [value or "-" for value in result["settings"].values()]
    return row
