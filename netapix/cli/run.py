"""`netapix run`

A *query* is a group of samples to predict on, such as one table. A model's *task* is its inputs and its target, with
their preprocessing.
"""

import codecs
import collections
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from netapix.cli import options
from netapix.cli.options import PATH, example
from netapix.cli.output import print_json, print_note
from netapix.cli.precision import apply_precision
from netapix.cli.process import without_collecting
from netapix.cli.thresholds import apply_threshold
from netapix.errors import DataError, format_list
from netapix.notices import printable

if TYPE_CHECKING:
    from netapix.features.target import Target
    from netapix.inference.predictor import Prediction
    from netapix.inference.query import Query


DEFAULT_FOLDER = "output"
MAX_PRINTED_ERRORS = 20
MAX_NAMED_UNFAMILIAR = 3


class _RunCommand(click.Command):
    """Parses `INPUT... WEIGHTS [FOLDER]`, which click cannot: the inputs vary in number, and the folder is optional."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.allow_extra_args = True
        extra_arguments = super().parse_args(ctx, args)
        if ctx.resilient_parsing:  # shell completion
            return extra_arguments
        # click has filled its three arguments from the left, so they are dealt out again from the right.
        params = ctx.params
        paths = [params.pop("source"), params["weights"], params["folder"], *map(Path, extra_arguments)]
        has_third_argument = ctx.get_parameter_source("folder") is not click.core.ParameterSource.DEFAULT
        if has_third_argument and _ends_with_weights(paths):
            paths.append(Path(DEFAULT_FOLDER))
        *params["sources"], params["weights"], params["folder"] = paths
        ctx.args = []
        return []


def _ends_with_weights(paths: list[Path]) -> bool:
    """True if the last path is the weights file, so that no output folder was given."""
    *_, previous, last = paths
    return last.suffix.lower() == ".npw" and previous.suffix.lower() != ".npw" and not last.is_dir()


@click.command(
    cls=_RunCommand,
    epilog=example(
        "run new.jpg weights/best.npw",
        "run a/ b/ weights/best.npw answers/ --json",
        "run new.csv weights/best.npw --csv answers.csv",
    ),
)
@click.argument("source", metavar="INPUT...", type=PATH)
@click.argument("weights", type=PATH)
@click.argument("folder", type=PATH, default=DEFAULT_FOLDER)
@options.as_json
@click.option("--csv", "csv_path", type=PATH, metavar="FILE", help="Write one table, and no .npo files. - is stdout.")
@click.option("--png", is_flag=True, help="Also write a PNG of each answer: an image, a mask, or boxes on their image.")
@click.option(
    "--tiles", is_flag=True, help="Answer at each image's own size, with an image model that was not trained so."
)
@click.option("--top", type=click.IntRange(1), metavar="N", help="Give the N likeliest classes, in place of all.")
@options.threshold
@options.precision
@options.sheet
@options.skip_bad
@options.threads
@click.option(
    "--device",
    type=options.DEVICES,
    help="Where to compute. By default the CPU, with plain NumPy for a small job. "
    "An answer's last digits depend on this, and on how many inputs are answered together.",
)
def run(
    sources: list[Path], weights: Path, folder: Path, as_json: bool, csv_path: Path | None, png: bool, tiles: bool,
    top: int | None, threshold: float | None, precision: str | None, sheet: str | None, skip_bad: bool, threads: int,
    device: str | None,
) -> None:  # fmt: skip
    """Answer for .npi files, images, tables, or folders of them.

    Prints each answer, and writes it as an .npo in FOLDER (by default ./output).
    """
    with without_collecting():
        from netapix.formats.atomic import AtomicDirectory
        from netapix.inference.device import DeviceChooser
        from netapix.inference.files import list_files, read_files
        from netapix.inference.predictor import Predictor
        from netapix.inference.writing import CsvRows, to_png, write_png
        from netapix.model.model import load_model

    if as_json and csv_path == Path("-"):
        raise click.UsageError("--json and --csv - would both print; give --csv a file")
    model = load_model(weights, device="reference")  # plain NumPy, until `chooser` moves it for --device or a big job
    model = apply_threshold(model, threshold, weights)
    model = apply_precision(model, precision, device or "cpu")
    task = model.task.as_tiled() if tiles else model.task
    if top and not task.target.has_probabilities:
        raise DataError(f"{weights}: --top needs a model of classes or labels")
    input_files = list_files(sources, task, folder)
    input_paths = {file.path.resolve() for file in input_files} if png or csv_path else set()
    if png and not (task.target.can_draw or task.target.is_overlay):
        raise DataError("--png needs a network whose output is boxes, a mask, or a grey or colour image")
    if csv_path and csv_path.resolve() in {weights.resolve(), *input_paths}:
        raise DataError(f"{csv_path}: this input would be overwritten; choose another name")
    chooser = DeviceChooser(model.network, device, options.thread_count(threads))
    predictor = Predictor(model.network, task, model.detector, chooser.before_work)

    errors: list[str] = []
    unfamiliar_names: list[str] = []
    prediction_count = 0

    def predictions_for(query: "Query", directory: AtomicDirectory | None) -> Iterator["Prediction"]:
        """Yield a query's predictions, and print them and write their files on the way."""
        nonlocal prediction_count
        chooser.expected_samples = max(len(input_files), len(query))
        for sample, prediction in enumerate(predictor.predict_query(query, None if csv_path else directory)):
            if prediction.error:
                errors.append(prediction.error)
            else:
                prediction_count += 1
                if prediction.is_unfamiliar:
                    unfamiliar_names.append(prediction.name)
                if png and directory:
                    assert prediction.output is not None
                    write_png(prediction, to_png(task, query, sample, prediction.output), directory, input_paths)
                if as_json or not csv_path:
                    _print_prediction(prediction, task.target, as_json, top, folder)
            yield prediction
        for warning in query.diagnostics.summary():
            print_note(warning, warning=True)

    def queries() -> Iterator["Query"]:
        """Yield the queries. Raises after the last if every sample was skipped, so that no output is committed."""
        yield from read_files(input_files, task, skip_bad, sheet)
        if not prediction_count:
            raise DataError("\n".join(errors[:MAX_PRINTED_ERRORS]))

    writes_files = png or not csv_path
    with AtomicDirectory(folder) if writes_files else contextlib.nullcontext() as directory:
        if csv_path:
            to_rows = CsvRows(task, "error" if skip_bad else None, model.detector is not None, top)
            rows = (row for query in queries() for row in to_rows(query, predictions_for(query, directory)))
            _write_table(rows, csv_path)
        else:
            for query in queries():
                collections.deque(predictions_for(query, directory), maxlen=0)  # exhausts it, keeping nothing
    if unfamiliar_names and prediction_count > 1:
        print_note(
            f"Unfamiliar, {len(unfamiliar_names):,} of {prediction_count:,} inputs: "
            f"{format_list(unfamiliar_names, MAX_NAMED_UNFAMILIAR)}"
        )


def _print_prediction(prediction: "Prediction", target: "Target", as_json: bool, top: int | None, folder: Path) -> None:
    assert prediction.output is not None
    if as_json:
        print_json(prediction.to_json(target, top))
        return
    # Only a forecast has the ids of a series, and times.
    series = f" ({', '.join(prediction.ids.values())})" if prediction.ids else ""
    start = f"from {prediction.times[0]}, " if prediction.times else ""
    text = target.to_text(prediction.output, folder / f"{prediction.stem}.npo")
    if top:
        ranking = ", ".join(f"{name} ({share:.1%})" for name, share in target.likeliest(prediction.output, top).items())
        text = ranking if ranking.startswith(text) else f"{text}; the likeliest: {ranking}"
    if prediction.is_unfamiliar:
        text += ", but the input is unfamiliar"
    print(printable(f"{prediction.name}{series}: {start}{text}"))


def _write_table(rows: Iterator[list[object]], path: Path) -> None:
    """Write the rows as CSV to `path`, or to stdout if the path is `-`."""
    from netapix.formats import atomic
    from netapix.formats.tables.writing import write_rows

    if path == Path("-"):
        # A terminal would act on the control characters in a name.
        escaped_rows = ([printable(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
        write_rows(sys.stdout, escaped_rows if sys.stdout.isatty() else rows)
        return
    with atomic.atomic_open(path) as file:
        write_rows(codecs.getwriter("utf-8")(file, "backslashreplace"), rows)  # type: ignore[arg-type]
    print_note(f"Wrote {path}")
