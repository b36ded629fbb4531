"""Opens an ONNX file as one of our models or as a backbone. Either is first checked against ONNX's own evaluator."""

from pathlib import Path
from typing import Any

import numpy as np

from netapix import notices
from netapix.errors import WeightsError, format_list
from netapix.formats import npw
from netapix.model.backbone import Backbone, ImageSize
from netapix.model.model import Model, restore_model
from netapix.onnx import metadata
from netapix.onnx.export_check import check_export
from netapix.onnx.import_check import check_import
from netapix.onnx.reading import initializers, read_onnx
from netapix.onnx.translation import translate
from netapix.spec import Spec


def open_onnx(path: Path, wanted_input: Spec | ImageSize | None) -> Model | Backbone:
    """The model in an unchanged export of ours, or else the file's graph as our layers, for `wanted_input`."""
    proto = read_onnx(path)
    if metadata.is_present(proto):
        model = _restore_export(proto, path)
        if model:
            return model
        notices.warn(
            f"{path}: its graph has changed since netapix exported it, so only the graph is read, "
            "without the names of classes and columns or the way of resizing"
        )
    with np.errstate(all="ignore"):  # constants may overflow as they are folded, which the check then finds
        translated = translate(proto, wanted_input)
    check_import(proto, translated)
    first_name, *other_names = (output.name for output in proto.graph.output)
    if other_names:
        notices.warn(f"{path}: only its first output, '{first_name}', is taken, and not {format_list(other_names)}")
    return translated.backbone


def _restore_export(proto: Any, path: Path) -> Model | None:
    """The model that a file's metadata describes, or None if its graph no longer computes that model."""
    model_metadata = metadata.read(proto)
    if model_metadata is None or [output.name for output in proto.graph.output[1:]] not in ([], ["quantiles"]):
        return None
    weights_file = npw.WeightsFile(headers=None, weights=initializers(proto), metadata=model_metadata)
    model = restore_model(weights_file, path, device="reference", from_onnx=True)
    try:
        # The digest covers only the nodes, and not the constants.
        warning = check_export(proto, model, is_new=False)
    except WeightsError:
        return None
    if warning:
        notices.warn(f"{path}: {warning}")
    return model
