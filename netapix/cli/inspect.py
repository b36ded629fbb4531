"""`netapix inspect`"""

from pathlib import Path
from typing import Any

import click

from netapix.cli import options
from netapix.cli.options import PATH, example
from netapix.cli.output import say, say_json, say_table, tell
from netapix.errors import listing
from netapix.notices import printable


@click.command(epilog=example("inspect net.npx", "inspect weights/best.npw --plot filters.png"))
@click.argument("file", type=PATH)
@options.as_json
@click.option("--values", is_flag=True, help="Print every weight and bias.")
@click.option("--plot", type=PATH, metavar="FILE", help="Draw the first layer's filters.")
def inspect(file: Path, as_json: bool, values: bool, plot: Path | None) -> None:
    """Show the layers of a config or of weights."""
    from netapix.inspection import summary
    from netapix.nn.summary import table_of

    graph, facts = summary.inspect(file, values)
    if plot:
        from netapix.inspection.filters import plot_filters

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
