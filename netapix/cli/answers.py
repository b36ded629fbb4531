"""`netapix run`, `evaluate` and `accuracy`"""

from pathlib import Path

import click

from netapix.cli import options
from netapix.cli.options import PATH, example
from netapix.cli.output import say, say_json, say_table, tell
from netapix.notices import printable


@click.command(epilog=example("run new.jpg weights/best.npw", "run inputs/ weights/best.npw answers/ --json"))
@click.argument("source", metavar="INPUT", type=PATH)
@click.argument("weights", type=PATH)
@click.argument("folder", type=PATH, default="output")
@options.as_json
@click.option("--png", is_flag=True, help="Also write each output image as a PNG.")
@options.skip_bad
@click.option(
    "--device",
    type=options.DEVICES,
    help="Where to compute. By default the CPU, with plain NumPy for a small job. "
    "An answer's last digits depend on this, "
    "and on how many inputs are answered together.",
)
def run(
    source: Path, weights: Path, folder: Path, as_json: bool, png: bool, skip_bad: bool, device: str | None
) -> None:
    """Answer for an .npi, an image, a table, or a folder of them.

    Prints each answer, and writes it as an .npo in FOLDER (by default ./output).
    """
    from netapix.model.model import load_model
    from netapix.tools.answering import answer_all

    model = load_model(weights, device or "reference")
    for answer in answer_all(source, model, folder, device, skip_bad, png):
        if as_json:
            verdict = model.task.target.answer(answer.output)
            say_json({"input": answer.source, "output": answer.output.ravel().tolist()} | verdict)
        else:
            print(printable(f"{answer.source}: {model.task.target.in_words(answer.output, answer.file)}"))


@click.command(epilog=example("evaluate test.npt weights/best.npw --plot confusion.png"))
@click.argument("data", type=PATH)
@click.argument("weights", type=PATH)
@options.as_json
@click.option(
    "--plot", type=PATH, metavar="FILE", help="Draw the confusion matrix, a sheet of images, or predicted against true."
)
@click.option("--target", metavar="COLUMN", help="A table's target, if not the one that the model was trained on.")
@options.skip_bad
@options.device
def evaluate(
    data: Path, weights: Path, as_json: bool, plot: Path | None, target: str | None, skip_bad: bool, device: str
) -> None:
    """Measure a model on DATA with known answers."""
    from netapix.model.model import load_model
    from netapix.tools import evaluation

    model = load_model(weights, device)
    result = evaluation.evaluate(data, model, target, skip_bad)
    figures = result.figures
    if plot:
        from netapix.tools.sheets import plot_evaluation

        plot_evaluation(result, plot)
    if as_json:
        say_json(figures)
        return
    formats = {
        "samples": ("samples", "{:,}"),
        "loss": (f"loss ({model.loss.kind})", "{:.6f}"),
        "accuracy": ("accuracy", "{:.2%}"),
        "psnr": ("PSNR", "{:.2f} dB"),
        "mae": ("mean error", "{:,.6g}"),
        "rmse": ("root mean square error", "{:,.6g}"),
        "r2": ("R²", "{:.4f}"),
    }
    say_table(
        [
            (title, form.format(figures[name]))
            for name, (title, form) in formats.items()
            if figures.get(name) is not None
        ]
    )
    if "classes" in figures:
        rows = zip(figures["classes"], figures["support"], figures["precision"], figures["recall"], strict=True)
        say()
        say_table(
            [
                ("class", "samples", "precision", "recall"),
                *(
                    (name, f"{count:,}", f"{precision:.1%}", f"{recall:.1%}" if count else "-")
                    for name, count, precision, recall in rows
                ),
            ]
        )
    if plot:
        tell(f"Drew {plot}")


@click.command(epilog=example("accuracy output/ labels/"))
@click.argument("outputs", type=PATH)
@click.argument("targets", type=PATH)
@options.as_json
def accuracy(outputs: Path, targets: Path, as_json: bool) -> None:
    """Compare .npo files with the texts or images of the same names."""
    from netapix.tools.accuracy import compare

    figures = compare(outputs, targets)
    if as_json:
        say_json(figures)
        return
    hits = [] if figures["accuracy"] is None else [("accuracy (hit rate)", f"{figures['accuracy']:.2%}")]
    say_table(
        [
            ("samples", f"{figures['samples']:,}"),
            *hits,
            ("classic score (no hit rate)", f"{figures['classic_score']:.2f}%"),
        ]
    )
