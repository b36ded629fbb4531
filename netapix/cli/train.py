"""`netapix train`"""

from pathlib import Path

import click

from netapix.cli import options
from netapix.cli.options import PATH, example
from netapix.cli.process import without_collecting


@click.command(epilog=example("train net.npx photos/", "train net.npx train.npt --set epochs=5 --out run1"))
@click.argument("config", type=PATH)
@click.argument("data", type=PATH)
@click.argument("weights", type=PATH, required=False)
@click.option(
    "--out", type=PATH, metavar="DIR", help="The output folder. By default weights/, beside WEIGHTS or CONFIG."
)
@options.overrides
@click.option("--validation", type=PATH, metavar="DATA", help="Validate on this, and train on all of DATA.")
@click.option("--resume", is_flag=True, help="Continue the run in the output folder, exactly.")
@click.option("--partial", is_flag=True, help="Load the layers of WEIGHTS that fit, and list the rest.")
@options.skip_bad
@options.device
@click.option("--quiet", is_flag=True, help="Print only the epoch lines.")
@click.option("--profile", is_flag=True, help="At the end, print each layer's time and GFLOP/s.")
def train(
    config: Path, data: Path, weights: Path | None, out: Path | None, overrides: dict[str, str],
    validation: Path | None, resume: bool, partial: bool, skip_bad: bool, device: str, quiet: bool, profile: bool,
) -> None:  # fmt: skip
    """Train the network in CONFIG, from WEIGHTS if given.

    DATA is an .npt file, a folder of them, a folder with a subfolder of images for each class, or a table.
    """
    with without_collecting():
        from netapix.cli.supervision import run_supervised
        from netapix.training.request import Request

    request = Request(
        config,
        data,
        validation=validation,
        weights=weights,
        partial=partial,
        overrides=overrides,
        device=device,
        skip_bad=skip_bad,
    )
    out = out or (weights or config).parent / "weights"
    run_supervised(request, out, resume, quiet, profile)
