"""`netapix import`"""

from pathlib import Path

import click

from netapix.cli import options
from netapix.cli.options import PATH, example
from netapix.cli.output import print_note
from netapix.errors import DataError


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
    from netapix.model.backbone import ImageSize
    from netapix.pretrained.importing import import_pretrained

    if model.suffix.lower() != ".npw":
        raise DataError(f"{model}: this is not a name for a weights file; end it in .npw")
    result = import_pretrained(source, size and ImageSize(height=size[1], width=size[0]))
    result.save(model)
    print_note(
        f"Wrote {model}: {len(result.network.graph.layers):,} layers, "
        f"from {result.task.input_spec} to {result.task.target.spec}"
    )
