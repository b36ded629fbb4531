"""`netapix tune`"""

import math
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from netapix.cli import options
from netapix.cli.options import PATH, example
from netapix.cli.output import print_note, print_text
from netapix.notices import printable

if TYPE_CHECKING:
    from netapix.tuning.search import TrialResult


DEFAULT_TRIALS = 20


@click.command(
    epilog=example(
        "tune net.npx photos/ --minutes 10", "tune net.npx houses.csv --try eta=0.001..0.1 --try batch=32,128"
    )
)
@click.argument("config", type=PATH)
@click.argument("data", type=PATH)
@click.option(
    "--trials",
    type=click.IntRange(1),
    metavar="N",
    help=f"Stop at this many trials, counting earlier runs. Without --minutes, the default is {DEFAULT_TRIALS}.",
)
@click.option(
    "--minutes",
    type=click.FloatRange(0, min_open=True),
    metavar="N",
    help="Stop after this long, but not before one trial has finished.",
)
@click.option(
    "--try", "tries", metavar="KEY=CHOICES", multiple=True, callback=options.parse_pairs,
    help="A key as for --set, with a,b,c or low..high. By default the rate, the decay, the batch and any dropout.",
)  # fmt: skip
@click.option("--out", type=PATH, metavar="DIR", help="The output folder. By default tuned/, beside CONFIG.")
@options.overrides
@click.option("--validation", type=PATH, metavar="DATA", help="Validate on this, and train on all of DATA.")
@options.skip_bad
@options.device
def tune(
    config: Path, data: Path, trials: int | None, minutes: float | None, tries: dict[str, str], out: Path | None,
    overrides: dict[str, str], validation: Path | None, skip_bad: bool, device: str,
) -> None:  # fmt: skip
    """Search for settings with a lower validation error, and write best.npx and best.npw.

    The same command goes on with a search that was stopped.
    """
    from netapix.training.request import Request
    from netapix.tuning.search import Search

    started = time.monotonic()
    out = out or config.parent / "tuned"
    request = Request(config, data, validation, overrides=overrides, device=device, skip_bad=skip_bad)
    search = Search(request, tries, out)
    if not (trials or minutes):
        trials = DEFAULT_TRIALS
    setup_seconds = time.monotonic() - started
    seconds_left = 60 * minutes - setup_seconds if minutes else math.inf
    best = search.run(trials, seconds_left, report=lambda result: print_text(_format_trial(result)))
    print_text(f"\nThe best: {_format_trial(best)}")
    paths = out / "best.npx", out / "best.npw"
    missing = [str(path) for path in paths if not path.exists()]
    if missing:
        print_note(f"{' and '.join(missing)} had been removed, and no better trial was found", warning=True)
    else:
        print_note(f"Wrote {paths[0]} and {paths[1]}")


def _format_trial(result: "TrialResult") -> str:
    settings = " ".join(f"{key}={value}" for key, value in result.settings.items()) or "the config as it is"
    error = "" if result.validation_loss is None else f"{result.validation_loss:.6f}"
    remark = f"  ({result.remark})" if result.remark else ""
    return printable(f"Trial {result.number:>3}  {error:>9}  {settings}{remark}")
