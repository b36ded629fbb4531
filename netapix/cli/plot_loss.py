"""`netapix plot-loss`"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from netapix.cli.options import PATH, example
from netapix.cli.output import print_note, print_table, print_text
from netapix.notices import printable

if TYPE_CHECKING:
    from netapix.formats.log import Epoch


@click.command("plot-loss", epilog=example("plot-loss", "plot-loss run1/train.log run2/train.log -o both.svg"))
@click.argument("logs", metavar="[LOG]...", type=PATH, nargs=-1)
@click.option("-o", "--out", type=PATH, default="loss.png", show_default=True, metavar="FILE", help="A PNG or an SVG.")
def plot_loss(logs: tuple[Path, ...], out: Path) -> None:
    """Draw training logs, and list their best epochs.

    A LOG may be a run's folder. The default is weights/train.log.
    """
    from netapix.formats import log
    from netapix.tools.loss_plot import best_epochs, plot_logs

    paths = [path / "train.log" if path.is_dir() else path for path in logs or [Path("weights/train.log")]]
    runs = {str(path): log.read(path) for path in paths}
    plot_logs(runs, out)
    for name, run in runs.items():
        epochs = best_epochs(run)
        if epochs:
            print_text(printable(f"The lowest validation errors in {name}:"))
            _print_epochs(epochs)
    print_note(f"Drew {out}")


def _print_epochs(epochs: "list[Epoch]") -> None:
    has_accuracy = any(epoch.accuracy is not None for epoch in epochs)
    rows: list[list[object]] = [["epoch", "iteration", "error", "accuracy" if has_accuracy else ""]]
    for epoch in epochs:
        accuracy = f"{epoch.accuracy or 0:.2%}" if has_accuracy else ""
        rows.append([epoch.number, epoch.iteration, f"{epoch.loss:.6f}", accuracy])
    print_table(rows)
