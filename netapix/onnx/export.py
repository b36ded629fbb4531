"""A model as ONNX. It walks the ops of a traced forward pass, so a layer needs no exporter of its own."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from netapix import __version__, notices
from netapix.autograd.graph import no_grad
from netapix.autograd.tensor import Tensor
from netapix.autograd.trace import Op, tracing
from netapix.backends.types import Array
from netapix.errors import RecordingError, WeightsError, missing_extra
from netapix.features.base import Feature
from netapix.features.target import Target
from netapix.features.task import Task
from netapix.formats.files import write_whole
from netapix.model.model import Model
from netapix.spec import Spec

try:
    import onnx
except ImportError:
    raise missing_extra("Export", "onnx", "onnx") from None

from netapix.onnx import marks
from netapix.onnx.ops import Writer

OPSET = 17
IR_VERSION = 8
DESCRIBED = ("resize", "kinds", "fast_decoding", "shrink", "mask", "series")  # of `Task.summary`, in the metadata

DType: TypeAlias = np.dtype[Any]


def _traced(model: Model, batch: int) -> tuple[list[Array], list[Op], Array]:
    """The encoded inputs, the ops that the output needs, and the output."""
    network = model.network
    assert network.device == "reference"  # which fuses nothing
    vertices = network.graph.input_parts(model.task.input_sizes)
    if vertices is None:
        raise RecordingError("this network cannot be exported: its layers do not take its inputs apart")
    specs = [feature.spec for feature in model.task.inputs.values()]
    with no_grad(), tracing() as ops:
        inputs = [Tensor.wrap(np.empty((batch, *spec.shape), np.float32), network.backend) for spec in specs]
        given = {vertex: x.reshape(batch, *vertex.shape) for vertex, x in zip(vertices, inputs, strict=True)}
        (y,), _ = network.compute(given, [network.graph.output], False)
        y = y.reshape(batch, *model.task.target.spec.shape)
    needed = {id(y.buffer)}
    kept = []
    for op in reversed(ops):
        if id(op.output) in needed and not any(op.output is buffer for buffer in op.inputs):
            needed.update(map(id, op.inputs))
            kept.append(op)
    return [x.buffer for x in inputs], kept[::-1], y.buffer


def _input_types(task: Task) -> dict[str, tuple[DType, Spec]]:
    """The file's inputs."""
    if task.exports_by_name:
        return {name: (feature.dtype, feature.spec) for name, feature in task.inputs.items()}
    return {"input": (task.input_dtype, task.input_spec)}


def _write_inputs(out: Writer, task: Task) -> Iterator[str]:
    """Nodes from the file's inputs to each of the task's, in the network's units."""
    start = 0
    for name, feature in task.inputs.items():
        if feature.has_own_encoding:
            raise RecordingError(f"this model cannot be exported: its input '{name}' is encoded by Python code")
        dtype = feature.dtype if task.exports_by_name else task.input_dtype
        x = name if task.exports_by_name else "input"
        if len(task.inputs) > 1 and not task.exports_by_name:
            x = out.node("Slice", x, *(np.array([bound], np.int64) for bound in (start, start + feature.spec.size, 1)))
            start += feature.spec.size
        if feature.scaling:
            mean, std = _constants(feature, dtype)
            x = out.node("Div", out.node("Sub", x, mean), std)
        if dtype != np.float32:
            x = out.node("Cast", x, to=onnx.TensorProto.FLOAT)
        if feature.fills_gaps:
            x = out.node("Where", out.node("IsNaN", x), np.zeros((), np.float32), x)
        yield x


def _write_decoding(out: Writer, y: str, target: Target) -> str:
    if target.has_own_decoding or not target.scaling:
        return y
    if target.dtype != np.float32:
        y = out.node("Cast", y, to=onnx.TensorProto.DOUBLE)
    mean, std = _constants(target, target.dtype)
    return out.node("Add", out.node("Mul", y, std), mean)


def _constants(feature: Feature, dtype: DType) -> list[Array]:
    """Its scaling's mean and deviation, in its shape."""
    assert feature.scaling
    shape = feature.spec.shape if len(feature.scaling.mean) > 1 else ()
    return [values.reshape(shape).astype(dtype) for values in feature.scaling.arrays]


def _written(model: Model) -> Writer:
    """Two traces with different batches show which sizes follow the batch, and must agree in all else."""
    buffers, ops, y = _traced(model, 2)
    _, others, _ = _traced(model, 3)
    out = Writer({name: slot.value.buffer for name, slot in model.slots.items()}, next(iter(_input_types(model.task))))
    if [op.name for op in ops] != [op.name for op in others]:
        raise RecordingError("this network cannot be exported: what its layers do depends on the size of the batch")
    names = dict(zip(map(id, buffers), _write_inputs(out, model.task), strict=True))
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
    output = _write_decoding(out, out.named(names.get(id(y), y)), model.task.target)
    out.nodes.append(onnx.helper.make_node("Identity", [output], ["output"]))
    return out


def export(model: Model, path: Path) -> None:
    if 4 * sum(slot.size for slot in model.slots.values()) > 2**31 - 2**24:
        raise WeightsError(f"{path}: one ONNX file holds at most 2 GiB of weights")
    task = model.task
    out = _written(model)
    output_dtype = np.dtype(np.float32) if task.target.has_own_decoding else task.target.dtype
    types = _input_types(task) | {"output": (output_dtype, task.target.spec)}
    *inputs, output = (
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(dtype), ["batch", *spec.shape])
        for name, (dtype, spec) in types.items()
    )
    written = onnx.helper.make_model(
        onnx.helper.make_graph(
            out.nodes, "netapix", inputs, [output], [constant for _, constant in out.constants.values()]
        ),
        producer_name="netapix",
        producer_version=__version__,
        ir_version=IR_VERSION,
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
    )
    summary = task.summary()
    facts = {"classes": model.classes, "columns": model.columns} | {name: summary.get(name) for name in DESCRIBED}
    # A byte of a folder's name that is no UTF-8 becomes the JSON escape that stands for it.
    texts = {
        name: json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
        for name, value in facts.items()
        if value
    }
    onnx.helper.set_model_props(written, texts | {marks.KEY: marks.marked(model.metadata(), out.nodes)})
    onnx.checker.check_model(written)
    write_whole(path, written.SerializeToString())
    for name in (name for name, (dtype, _) in types.items() if dtype != np.float32):
        notices.note(f"{path}: '{name}' is float64, since float32 cannot tell its values apart")
    if task.target.has_own_decoding:
        notices.warn(f"{path}: 'output' is the network's own, which the target '{task.target.kind}' has yet to decode")
