"""`netapix export`"""

from pathlib import Path

import click

from netapix.cli.options import PATH, example
from netapix.cli.output import print_note
from netapix.errors import DataError


@click.command(epilog=example("export weights/best.npw model.onnx"))
@click.argument("weights", type=PATH)
@click.argument("model", metavar="MODEL.onnx", type=PATH)
def export(weights: Path, model: Path) -> None:
    """Write a model as ONNX, for other runtimes."""
    from netapix.model.model import load_model
    from netapix.onnx import export as onnx_export

    if model.suffix.lower() in (".npw", ".npx", ".npt") or model.resolve() == weights.resolve():
        raise DataError(f"{model}: this is not a name for an ONNX file; end it in .onnx")
    onnx_export.export(load_model(weights, device="reference"), model)
    print_note(f"Wrote {model}")
