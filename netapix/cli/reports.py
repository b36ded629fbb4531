"""`netapix inspect`, `plot-loss`, `export` and `import`"""

from pathlib import Path
from typing import Any

import click

from netapix.cli import options
from netapix.cli.options import PATH, example
from netapix.cli.output import say, say_json, say_table, tell
from netapix.errors import DataError, listing
from netapix.notices import printable


@click.command(epilog=example("inspect net.npx", "inspect weights/best.npw --plot filters.png"))
@click.argument("file", type=PATH)
@options.as_json
@click.option("--values", is_flag=True, help="Print every weight and bias.")
@click.option("--plot", type=PATH, metavar="FILE", help="Draw the first layer's filters.")
def inspect(file: Path, as_json: bool, values: bool, plot: Path | None) -> None:
    """Show the layers of a config or of weights."""
    from netapix.nn.summary import table_of
    from netapix.tools import inspection

    graph, facts = inspection.inspect(file, values)
    if plot:
        from netapix.tools.sheets import plot_filters

        plot_filters(graph, plot)
    if as_json:
        say_json(facts)
        return
    say(f"{table_of(graph)}\n\nLoss: {facts['loss']}")
    for name in ("classes", "columns", "target_columns"):
        if name in facts:
            say(printable(f"{name.replace('_', ' ').capitalize()}: {listing(facts[name], 30)}"))
    if "classic" in facts:
        say(
            "Layout: "
            + ("classic, which the original runs too" if facts["classic"] else "extended, which the original refuses")
        )
        _say_weights(facts["layers"])
    if plot:
        tell(f"Drew {plot}")


def _say_weights(layers: list[dict[str, Any]]) -> None:
    for layer in layers:
        if layer["weights"]:
            settings = " ".join(f"{name}={value}" for name, value in layer["settings"].items() if value is not False)
            say(f"\nLayer {layer['number']} [{layer['type']}] {settings}")
            names = "min", "max", "mean", "std"
            rows = [
                (f"  {role}", "x".join(map(str, found["shape"])), *(f"{found[name]:.4g}" for name in names))
                for role, found in layer["weights"].items()
            ]
            say_table([("", "shape", *names), *rows])
        for role, found in layer["weights"].items():
            if numbers := found.get("values"):
                width = len(numbers) // found["shape"][0] if len(found["shape"]) > 1 else len(numbers)
                lines = (
                    " ".join(f"{number:.7f}" for number in numbers[start : start + width])
                    for start in range(0, len(numbers), width)
                )
                print(f"  {role}:", *lines, sep="\n")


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
        if best := best_epochs(run):
            say(printable(f"The lowest validation errors in {name}:"))
            accuracy = any(epoch.accuracy is not None for epoch in best)
            rows = [
                (epoch.number, epoch.iteration, f"{epoch.error:.6f}", f"{epoch.accuracy or 0:.2%}" if accuracy else "")
                for epoch in best
            ]
            say_table([("epoch", "iteration", "error", "accuracy" if accuracy else ""), *rows])
    tell(f"Drew {out}")


@click.command(epilog=example("export weights/best.npw model.onnx"))
@click.argument("weights", type=PATH)
@click.argument("model", metavar="MODEL.onnx", type=PATH)
def export(weights: Path, model: Path) -> None:
    """Write a model as ONNX, for other runtimes."""
    from netapix.model.model import load_model
    from netapix.tools import export as onnx_export

    if model.suffix.lower() in (".npw", ".npx", ".npt") or model.resolve() == weights.resolve():
        raise DataError(f"{model}: this is not a name for an ONNX file; end it in .onnx")
    onnx_export.export(load_model(weights, "reference"), model)
    tell(f"Wrote {model}")


@click.command(
    "import", epilog=example("import timm/resnet18.a1_in1k resnet.npw", "import mobilenet.onnx mobilenet.npw")
)
@click.argument("source")
@click.argument("model", metavar="MODEL.npw", type=PATH)
@click.option("--size", type=options.Size(), help="Of its input. By default, the one that it was made for.")
def import_model(source: str, model: Path, size: tuple[int, int] | None) -> None:
    """Write a published model as an .npw of ordinary layers.

    SOURCE is a Hugging Face name, a folder with the same files, or an .onnx file.
    """
    from netapix.tools.importing import imported

    if model.suffix.lower() != ".npw":
        raise DataError(f"{model}: this is not a name for a weights file; end it in .npw")
    result = imported(source, size)
    result.save(model)
    tell(
        f"Wrote {model}: {len(result.network.graph.layers):,} layers, "
        f"from {result.task.input.spec} to {result.task.target.spec}"
    )
