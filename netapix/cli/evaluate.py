"""`netapix evaluate`"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from netapix.cli import options
from netapix.cli.options import PATH, example
from netapix.cli.output import print_json, print_note, print_table, print_text
from netapix.cli.precision import apply_precision
from netapix.cli.thresholds import apply_threshold
from netapix.errors import DataError, pluralize
from netapix.notices import printable

if TYPE_CHECKING:
    from netapix.evaluation.result import Evaluation

MAX_PRINTED_MISTAKES = 5


@click.command(
    epilog=example(
        "evaluate test.npt weights/best.npw --plot confusion.png",
        "evaluate photos/ weights/best.npw --report report.html",
        "evaluate 2025.csv weights/best.npw --history earlier.csv --once",
    )
)
@click.argument("data", type=PATH)
@click.argument("weights", type=PATH)
@options.as_json
@click.option(
    "--plot", type=PATH, metavar="FILE", help="Draw the confusion matrix, a sheet of images, or predicted against true."
)
@click.option(
    "--report", type=PATH, metavar="FILE.html", help="Write one page with the figures and the worst mistakes."
)
@click.option("--target", metavar="COLUMN", help="A table's target, if not the one that the model was trained on.")
@click.option(
    "--history", type=PATH, metavar="DATA", help="A series' earlier rows, so that all of its rows are scored."
)
@click.option("--once", is_flag=True, help="Score one forecast from the end of the history, not one from every step.")
@options.threshold
@options.precision
@options.sheet
@options.skip_bad
@options.threads
@options.device
def evaluate(
    data: Path, weights: Path, as_json: bool, plot: Path | None, report: Path | None, target: str | None,
    history: Path | None, once: bool, threshold: float | None, precision: str | None, sheet: str | None,
    skip_bad: bool, threads: int, device: str,
) -> None:  # fmt: skip
    """Measure a model on DATA with known answers."""
    from netapix.backends import get_backend
    from netapix.data import leakage
    from netapix.evaluation.evaluate import evaluate as evaluate_model
    from netapix.model.model import load_model

    if once and not history:
        raise click.UsageError("--once needs --history")
    if report and report.suffix.lower() not in (".html", ".htm"):
        raise DataError(f"{report}: a report's name must end in .html")
    model = load_model(weights, device="reference")  # `load_model` takes no thread count, hence the move
    model.network.move(get_backend(device, options.thread_count(threads)))
    model = apply_threshold(model, threshold, weights)
    model = apply_precision(model, precision, device)
    training_digests = leakage.read(weights.parent)  # to warn of samples that the model was trained on
    result = evaluate_model(data, model, target, sheet, skip_bad, training_digests, history, once, threshold)
    for warning in result.warnings:
        print_note(warning, warning=True)
    if plot:
        result.plot(plot)
    if report:
        from netapix.web.report import write_report

        write_report(result, weights, data, report)
    if as_json:
        print_json(result.values)
    else:
        _print_evaluation(result)
    if plot:
        print_note(f"Drew {plot}")
    if report:
        print_note(f"Wrote {report}")


def _print_evaluation(evaluation: "Evaluation") -> None:
    from netapix.evaluation.formatting import format_tables

    main_table, *other_tables = format_tables(evaluation)
    print_table(main_table.rows)
    for table in other_tables:
        print_text(f"\n{printable(table.title)}")
        print_table(table.rows)
    mistakes = evaluation.values["mistakes"][:MAX_PRINTED_MISTAKES]
    if mistakes:
        print_text("\nThe worst")
    for mistake in mistakes:
        print_text(printable(f"{mistake['input']}: {evaluation.metrics.format_mistake(mistake)}"))
    print_note(f"On {pluralize(evaluation.count, 'sample')}, {evaluation.verdict()}")
