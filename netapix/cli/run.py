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
    from netapix.features.base import Target
    from netapix.inference.answering import Answer


class _Run(click.Command):
    """Its inputs come first and may be many, and its folder may be left out, so the weights tell the three apart."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.allow_extra_args = True
        words = super().parse_args(ctx, args)
        if ctx.resilient_parsing:
            return words
        names = ctx.params
        paths, has_folder = [names.pop("source"), names["weights"], names["folder"], *map(Path, words)], True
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
    skip_bad: bool, threads: int, device: str | None,
) -> None:  # fmt: skip
    """Answer for .npi files, images, tables, or folders of them.

    Prints each answer, and writes it as an .npo in FOLDER (by default ./output).
    """
    from netapix.formats.files import AtomicDirectory
    from netapix.inference import answering, queries
    from netapix.model.model import load_model

    if as_json and table == Path("-"):
        raise click.UsageError("--json and --csv - would both print; give --csv a file")
    model = load_model(weights, "reference")
    if tiles:
        model.task = model.task.in_tiles()
    target, found = model.task.target, queries.listed_files(sources, model.task, folder)
    if png and not answering.can_draw(target):
        raise DataError("--png needs a network whose output is a mask, or a grey or colour image")
    if table and table.resolve() in {weights.resolve(), *(path.resolve() for path, _ in found)}:
        raise DataError(f"{table}: this input would be overwritten; choose another name")
    with AtomicDirectory(folder) if png or not table else contextlib.nullcontext() as directory:
        asked = queries.queries(found, model.task, skip_bad, with_ids=bool(table))
        answerer = answering.Answerer(model, device, options.thread_count(threads), len(found))
        answers = answering.counting_problems(answerer.answers(asked, None if table else directory))
        if png and directory:
            answers = answering.with_pictures(answers, target, directory, (path for path, _ in found))
        if as_json or not table:
            answers = _printed(answers, target, as_json)
        if table:
            _write_table(answering.table_rows(answers, target, skip_bad), table)
        else:
            collections.deque(answers, maxlen=0)


def _printed(answers: Iterator["Answer"], target: "Target", as_json: bool) -> Iterator["Answer"]:
    for answer in answers:
        query, output, file = answer
        if output is not None and as_json:
            say_json(answer.facts(target))
        elif output is not None:
            about = f" ({', '.join(query.ids.values())})" if query.steps and query.ids else ""
            when = f"from {query.steps[0]}, " if query.steps else ""
            print(printable(f"{query.source}{about}: {when}{target.in_words(output, file)}"))
        yield answer


def _write_table(rows: Iterator[list[object]], path: Path) -> None:
    from netapix.formats import files, spreadsheet

    if path == Path("-"):
        # A terminal would act on the control characters in a name.
        safe = ([printable(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
        spreadsheet.write(sys.stdout, safe if sys.stdout.isatty() else rows)
        return
    with files.replacing(path) as file:
        spreadsheet.write(codecs.getwriter("utf-8")(file, "backslashreplace"), rows)  # type: ignore[arg-type]
    tell(f"Wrote {path}")
