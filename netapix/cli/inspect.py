"""`netapix inspect`"""

from pathlib import Path
from typing import Any

import click

from netapix.cli import options
from netapix.cli.options import PATH, example
from netapix.cli.output import print_json, print_note, print_table, print_text
from netapix.errors import format_list
from netapix.notices import printable


@click.command(epilog=example("inspect net.npx", "inspect weights/best.npw --plot filters.png"))
@click.argument("file", type=PATH)
@options.as_json
@click.option("--values", is_flag=True, help="Print every weight and bias.")
@click.option("--plot", type=PATH, metavar="FILE", help="Draw the first layer's filters.")
def inspect(file: Path, as_json: bool, values: bool, plot: Path | None) -> None:
    """Show the layers of a config or of weights."""
    from netapix.inspection import summary
    from netapix.nn.summary import format_summary

    graph, metadata = summary.inspect(file, values)
    if plot:
        from netapix.inspection.filters import plot_filters

        plot_filters(graph, plot)
    if as_json:
        print_json(metadata)
        return
    print_text(f"{format_summary(graph)}\n\nLoss: {metadata['loss']}")
    for name in ("classes", "columns", "target_columns"):
        if name in metadata:
            print_text(printable(f"{name.replace('_', ' ').capitalize()}: {format_list(metadata[name], 30)}"))
    if metadata.get("precision", "float32") != "float32":
        print_text(f"Precision: {metadata['precision']}")
    if "classic" in metadata:  # only for weights: whether the original C program can read the file
        is_classic = metadata["classic"]
        layout = "classic, which the original runs too" if is_classic else "extended, which the original refuses"
        print_text(f"Layout: {layout}")
        for layer in metadata["layers"]:
            if layer["weights"]:
                _print_layer_weights(layer)
    if plot:
        print_note(f"Drew {plot}")


def _print_layer_weights(layer: dict[str, Any]) -> None:
    """Print a layer's settings, the statistics of its weights and, with --values, the weights themselves."""
    settings = " ".join(f"{name}={value}" for name, value in layer["settings"].items() if value is not False)
    print_text(f"\nLayer {layer['number']} [{layer['type']}] {settings}")
    statistics = "min", "max", "mean", "std"
    rows = [["", "shape", *statistics]]
    for role, weight in layer["weights"].items():
        shape = "x".join(map(str, weight["shape"]))
        rows.append([f"  {role}", shape, *(f"{weight[name]:.4g}" for name in statistics)])
    print_table(rows)
    for role, weight in layer["weights"].items():
        if weight.get("values"):
            print(f"  {role}:")
            _print_values(weight["values"], weight["shape"])


def _print_values(values: list[float], shape: list[int]) -> None:
    """Print a line for each index along the first axis, or one line for a vector."""
    line_length = len(values) // shape[0] if len(shape) > 1 else len(values)
    for start in range(0, len(values), line_length):
        print(" ".join(f"{value:.7f}" for value in values[start : start + line_length]))
