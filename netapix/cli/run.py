"""`netapix run`"""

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
from netapix.cli.output import say_json, tell
from netapix.errors import DataError
from netapix.notices import printable

if TYPE_CHECKING:
    from netapix.features.target import Target
    from netapix.inference.predictor import Answer
    from netapix.inference.query import Query


class _Run(click.Command):
    """Its inputs come first and may be many, and its folder may be left out, so the weights tell the three apart."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.allow_extra_args = True
        words = super().parse_args(ctx, args)
        if ctx.resilient_parsing:
            return words
        names = ctx.params
        paths = [names.pop("source"), names["weights"], names["folder"], *map(Path, words)]
        has_folder = True
        if ctx.get_parameter_source("folder") is not click.core.ParameterSource.DEFAULT:
            has_folder = paths[-1].suffix.lower() != ".npw" or paths[-2].suffix.lower() == ".npw" or paths[-1].is_dir()
        paths += [] if has_folder else [Path("output")]
        *names["sources"], names["weights"], names["folder"] = paths
        ctx.args = []
        return []


@click.command(
    cls=_Run,
    epilog=example(
        "run new.jpg weights/best.npw",
        "run a/ b/ weights/best.npw answers/ --json",
        "run new.csv weights/best.npw --csv answers.csv",
    ),
)
@click.argument("source", metavar="INPUT...", type=PATH)
@click.argument("weights", type=PATH)
@click.argument("folder", type=PATH, default="output")
@options.as_json
@click.option("--csv", "table", type=PATH, metavar="FILE", help="Write one table, and no .npo files. - is stdout.")
@click.option("--png", is_flag=True, help="Also write each output image or mask as a PNG.")
@click.option(
    "--tiles", is_flag=True, help="Answer at each image's own size, with an image model that was not trained so."
)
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
    sources: list[Path], weights: Path, folder: Path, as_json: bool, table: Path | None, png: bool, tiles: bool,
    sheet: str | None, skip_bad: bool, threads: int, device: str | None,
) -> None:  # fmt: skip
    """Answer for .npi files, images, tables, or folders of them.

    Prints each answer, and writes it as an .npo in FOLDER (by default ./output).
    """
    from netapix.formats.files import AtomicDirectory
    from netapix.inference.device import DeviceChooser
    from netapix.inference.files import list_files, read_files
    from netapix.inference.predictor import Predictor
    from netapix.inference.writing import CsvRows, write_png
    from netapix.model.model import load_model

    if as_json and table == Path("-"):
        raise click.UsageError("--json and --csv - would both print; give --csv a file")
    model = load_model(weights, "reference")
    task = model.task.in_tiles() if tiles else model.task
    found = list_files(sources, task, folder)
    inputs = {file.path.resolve() for file in found} if png or table else set()
    if png and not task.target.can_draw:
        raise DataError("--png needs a network whose output is a mask, or a grey or colour image")
    if table and table.resolve() in {weights.resolve(), *inputs}:
        raise DataError(f"{table}: this input would be overwritten; choose another name")
    chooser = DeviceChooser(model.network, device, options.thread_count(threads))
    predictor = Predictor(model.network, task, chooser.before_work)

    errors: list[str] = []
    answered = 0

    def answers_to(query: "Query", directory: AtomicDirectory | None) -> Iterator["Answer"]:
        nonlocal answered
        chooser.expected_samples = max(len(found), len(query))
        for answer in predictor.answers(query, None if table else directory):
            if answer.error:
                errors.append(answer.error)
            else:
                answered += 1
                if png and directory:
                    write_png(answer, task.target, directory, inputs)
                if as_json or not table:
                    _print(answer, task.target, as_json, folder)
            yield answer
        for warning in query.findings.summary():
            tell(warning, warning=True)

    def queries() -> Iterator["Query"]:
        yield from read_files(found, task, skip_bad, sheet)
        if not answered:
            raise DataError("\n".join(errors[:20]))

    with AtomicDirectory(folder) if png or not table else contextlib.nullcontext() as directory:
        if table:
            rows_of = CsvRows(task, with_errors=skip_bad)
            _write_table((row for query in queries() for row in rows_of(query, answers_to(query, directory))), table)
        else:
            for query in queries():
                collections.deque(answers_to(query, directory), maxlen=0)


def _print(answer: "Answer", target: "Target", as_json: bool, folder: Path) -> None:
    assert answer.output is not None
    if as_json:
        say_json(answer.to_json(target))
        return
    series = f" ({', '.join(answer.ids.values())})" if answer.ids else ""
    start = f"from {answer.times[0]}, " if answer.times else ""
    text = target.to_text(answer.output, folder / f"{answer.stem}.npo")
    print(printable(f"{answer.name}{series}: {start}{text}"))


def _write_table(rows: Iterator[list[object]], path: Path) -> None:
    from netapix.formats import files
    from netapix.formats.tables.writing import write_rows

    if path == Path("-"):
        # A terminal would act on the control characters in a name.
        safe = ([printable(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
        write_rows(sys.stdout, safe if sys.stdout.isatty() else rows)
        return
    with files.replacing(path) as file:
        write_rows(codecs.getwriter("utf-8")(file, "backslashreplace"), rows)  # type: ignore[arg-type]
    tell(f"Wrote {path}")
