"""`netapix export`"""

from pathlib import Path

import click

from netapix.cli.options import PATH, example
from netapix.cli.output import print_note
from netapix.cli.thresholds import apply_threshold
from netapix.errors import DataError


@click.command(epilog=example("export weights/best.npw model.onnx"))
@click.argument("weights", type=PATH)
@click.argument("model", metavar="MODEL.onnx", type=PATH)
@click.option("--quantiles", is_flag=True, help="Give a forecast's quantiles too, as a second output.")
def export(weights: Path, model: Path, quantiles: bool) -> None:
    """Write a model as ONNX, for other runtimes."""
    from netapix.model.model import load_model
    from netapix.onnx import export as onnx_export

    if model.suffix.lower() in (".npw", ".npx", ".npt") or model.resolve() == weights.resolve():
        raise DataError(f"{model}: this is not a name for an ONNX file; end it in .onnx")
    source = apply_threshold(load_model(weights, device="reference"), None, weights)
    onnx_export.export(source, model, quantiles)
    if source.precision != "float32":
        print_note(
            f"An export is float32, so it answers as `netapix run --precision float32` does, not as {source.precision}."
        )
    print_note(f"Wrote {model}")
