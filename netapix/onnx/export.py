"""A model as ONNX. It walks the ops of a traced forward pass, so a layer needs no exporter of its own."""

import json
from pathlib import Path

import numpy as np

from netapix import __version__
from netapix.autograd.graph import no_grad
from netapix.autograd.tensor import Tensor
from netapix.autograd.trace import Op, tracing
from netapix.backends.types import Array
from netapix.errors import RecordingError, WeightsError, missing_extra
from netapix.formats.files import write_whole
from netapix.model.model import Model

try:
    import onnx
except ImportError:
    raise missing_extra("Export", "onnx", "onnx") from None

from netapix.onnx import marks
from netapix.onnx.ops import Writer

OPSET, IR_VERSION = 17, 8


def _traced(model: Model, batch: int) -> tuple[Array, list[Op], Array]:
    """The input, the ops that the output needs, and the output."""
    (source, target, _), network = model.task, model.network
    assert network.device == "reference"  # which fuses nothing
    with no_grad(), tracing() as ops:
        x = Tensor.wrap(np.empty((batch, *source.spec.shape), np.float32), network.backend)
        (y,), _ = network.compute({network.graph.input: source.encode_tensor(x)}, [network.graph.output], False)
        y = target.decode_tensor(y.reshape(batch, *target.spec.shape))
    needed, kept = {id(y.buffer)}, []
    for op in reversed(ops):
        if id(op.output) in needed and not any(op.output is buffer for buffer in op.inputs):
            needed.update(map(id, op.inputs))
            kept.append(op)
    return x.buffer, kept[::-1], y.buffer


def _written(model: Model) -> Writer:
    """Two traces with different batches show which sizes follow the batch, and must agree in all else."""
    x, ops, y = _traced(model, 2)
    _, others, _ = _traced(model, 3)
    out = Writer({name: slot.value.buffer for name, slot in model.slots.items()})
    if [op.name for op in ops] != [op.name for op in others]:
        raise RecordingError("this network cannot be exported: what its layers do depends on the size of the batch")
    names = {id(x): "input"}
    for op, other in zip(ops, others, strict=True):
        inputs: list[str | Array] = []
        for buffer, twin in zip(op.inputs, other.inputs, strict=True):
            if buffer is not None:
                if id(buffer) not in names and buffer is not twin and not np.array_equal(buffer, twin, equal_nan=True):  # type: ignore[arg-type]
                    raise RecordingError(
                        f"{op.label} cannot be exported: "
                        "it uses an array that changes with the batch or from call to call"
                    )
                inputs.append(names.get(id(buffer), buffer))
        names[id(op.output)] = out.write(op, other, *inputs)
    out.nodes.append(onnx.helper.make_node("Identity", [out.named(names.get(id(y), y))], ["output"]))
    return out


def export(model: Model, path: Path) -> None:
    if 4 * sum(slot.size for slot in model.slots.values()) > 2**31 - 2**24:
        raise WeightsError(f"{path}: one ONNX file holds at most 2 GiB of weights")
    out, description = _written(model), model.task.description()
    ends = (
        [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *side.spec.shape])]
        for name, side in (("input", model.task.input), ("output", model.task.target))
    )
    written = onnx.helper.make_model(
        onnx.helper.make_graph(out.nodes, "netapix", *ends, [constant for _, constant in out.constants.values()]),
        producer_name="netapix",
        producer_version=__version__,
        ir_version=IR_VERSION,
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
    )
    facts = {
        "classes": model.classes,
        "columns": model.columns,
        "resize": description.resize,
        "kinds": description.kinds,
        **{name: getattr(description, name) for name in ("fast_decoding", "shrink", "mask", "series")},
    }
    # A byte of a folder's name that is no UTF-8 becomes the JSON escape that stands for it.
    texts = {
        name: json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
        for name, value in facts.items()
        if value
    }
    onnx.helper.set_model_props(written, texts | {marks.KEY: marks.marked(model.facts(), out.nodes)})
    onnx.checker.check_model(written)
    write_whole(path, written.SerializeToString())
