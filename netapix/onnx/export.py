"""Exports a model to ONNX. It converts the ops of a traced forward pass, so a layer needs no exporter of its own."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx

from netapix import __version__, notices
from netapix.autograd.graph import no_grad
from netapix.autograd.tensor import Tensor
from netapix.autograd.trace import Op, tracing
from netapix.backends.types import Array
from netapix.errors import RecordingError, WeightsError
from netapix.features.base import Feature
from netapix.features.series.forecast import Forecast
from netapix.features.target import Target
from netapix.features.task import Task
from netapix.features.text import TextInput
from netapix.features.tokens import TokenInput
from netapix.formats.atomic import atomic_write
from netapix.model.model import Model
from netapix.onnx import metadata
from netapix.onnx.export_check import check_export
from netapix.onnx.forecasts import write_forecast, write_sample_scaling
from netapix.onnx.ops import GraphWriter, int_array
from netapix.spec import Spec

OPSET = 17
IR_VERSION = 8
# The keys of `Task.summary` that are stored as ONNX metadata.
SUMMARY_KEYS = (
    "resize", "framing", "kinds", "fast_decoding", "shrink", "mask", "series", "quantiles", "threshold", "positive",
)  # fmt: skip
MAX_WEIGHT_BYTES = 2**31 - 2**24  # protobuf's limit of 2 GiB, less room for the graph

DType: TypeAlias = np.dtype[Any]


class _Trace(NamedTuple):
    """One forward pass. Its buffers are told apart by identity."""

    inputs: list[Array]  # the buffer of each encoded input
    ops: list[Op]  # those that the output depends on
    output: Array


def _trace(model: Model, batch_size: int) -> _Trace:
    network = model.network
    assert network.device == "reference"  # which fuses nothing
    vertices = network.graph.input_parts(model.task.input_sizes)  # where each input can be fed by itself
    if vertices is None:
        raise RecordingError("this network cannot be exported: its layers do not take its inputs apart")

    specs = [feature.spec for feature in model.task.inputs.values()]
    with no_grad(), tracing() as ops:
        inputs = [Tensor.wrap(np.empty((batch_size, *spec.shape), np.float32), network.backend) for spec in specs]
        feeds = {vertex: x.reshape(batch_size, *vertex.shape) for vertex, x in zip(vertices, inputs, strict=True)}
        (output,), _ = network.compute(feeds, [network.graph.output], training=False)
        output = output.reshape(batch_size, *model.task.target.spec.shape)
    return _Trace([x.buffer for x in inputs], _prune(ops, output.buffer), output.buffer)


def _prune(ops: list[Op], output: Array) -> list[Op]:
    """The ops that the output depends on, without those whose output is one of their inputs."""
    needed_buffers = {id(output)}
    needed_ops = []
    for op in reversed(ops):
        if id(op.output) in needed_buffers and not any(op.output is buffer for buffer in op.inputs):
            needed_buffers.update(map(id, op.inputs))
            needed_ops.append(op)
    return needed_ops[::-1]


def _input_types(task: Task) -> dict[str, tuple[DType, Spec]]:
    """The dtype and spec of each of the ONNX graph's inputs, by name.

    If there is an image and other inputs, each keeps its name. Otherwise one `input` holds them all side by side.
    """
    if task.exports_by_name:
        return {name: (feature.dtype, feature.spec) for name, feature in task.inputs.items()}
    return {"input": (task.input_dtype, task.input_spec)}


def _write_inputs(writer: GraphWriter, task: Task) -> Iterator[str]:
    """Write the preprocessing from the ONNX graph's inputs, and yield the name of each encoded task input."""
    start = 0
    for name, feature in task.inputs.items():
        if feature.has_custom_encoding:
            raise RecordingError(f"this model cannot be exported: its input '{name}' is encoded by Python code")
        dtype = feature.dtype if task.exports_by_name else task.input_dtype
        x = name if task.exports_by_name else "input"
        if len(task.inputs) > 1 and not task.exports_by_name:
            stop = start + feature.spec.size
            axes = int_array([1])
            x = writer.node("Slice", x, int_array([start]), int_array([stop]), axes)
            start = stop
        sample_scaling = feature.get_sample_scaling()
        if sample_scaling:
            x = write_sample_scaling(writer, x, sample_scaling, feature.spec.size)
        if feature.scaling:
            mean, std = _scaling_constants(feature, dtype)
            x = writer.node("Div", writer.node("Sub", x, mean), std)
        if dtype != np.float32:
            x = writer.node("Cast", x, to=onnx.TensorProto.FLOAT)
        if feature.imputes_missing:  # with 0, the centre of a scaled column
            x = writer.node("Where", writer.node("IsNaN", x), np.zeros((), np.float32), x)
        yield x


def _write_decoding(writer: GraphWriter, y: str, target: Target) -> str:
    """Write the nodes that undo the target's scaling, and return the name of the result.

    A target that is decoded by Python code is left in the network's units.
    """
    if target.has_custom_decoding or not target.scaling:
        return y
    if target.dtype != np.float32:
        y = writer.node("Cast", y, to=onnx.TensorProto.DOUBLE)
    mean, std = _scaling_constants(target, target.dtype)
    return writer.node("Add", writer.node("Mul", y, std), mean)


def _scaling_constants(feature: Feature, dtype: DType) -> list[Array]:
    """A feature's mean and standard deviation, shaped to broadcast against its values."""
    assert feature.scaling
    shape = feature.spec.shape if len(feature.scaling.mean) > 1 else ()
    return [values.reshape(shape).astype(dtype) for values in feature.scaling.arrays]


def _write_graph(model: Model, with_quantiles: bool) -> GraphWriter:
    """Write all the nodes of a model.

    It is traced at two batch sizes, which shows the dimensions that follow the batch. All else must be the same.
    """
    trace = _trace(model, batch_size=2)
    larger_trace = _trace(model, batch_size=3)
    weights = {name: slot.parameter.buffer for name, slot in model.slots.items()}
    writer = GraphWriter(weights, first_input=next(iter(_input_types(model.task))))
    if [op.name for op in trace.ops] != [op.name for op in larger_trace.ops]:
        raise RecordingError("this network cannot be exported: what its layers do depends on the size of the batch")

    # The ONNX name of each computed buffer, by its id. Any other buffer is a constant.
    names = dict(zip(map(id, trace.inputs), _write_inputs(writer, model.task), strict=True))
    for op, larger_op in zip(trace.ops, larger_trace.ops, strict=True):
        names[id(op.output)] = writer.write(op, larger_op, *_operands(op, larger_op, names))

    output = writer.name_of(names.get(id(trace.output), trace.output))
    target = model.task.target
    if isinstance(target, Forecast) and target.decodes_by_sample:
        output, quantiles = write_forecast(writer, output, "input", target, with_quantiles)
        if quantiles:
            writer.nodes.append(onnx.helper.make_node("Identity", [quantiles], ["quantiles"]))
    else:
        output = _write_decoding(writer, output, target)
    writer.nodes.append(onnx.helper.make_node("Identity", [output], ["output"]))
    return writer


def _operands(op: Op, larger_op: Op, names: dict[int, str]) -> list[str | Array]:
    """An op's inputs, each as the name of a computed value or as a constant. Absent ones are left out."""
    operands: list[str | Array] = []
    for buffer, larger_buffer in zip(op.inputs, larger_op.inputs, strict=True):
        if buffer is None:
            continue
        if id(buffer) in names:
            operands.append(names[id(buffer)])
        elif buffer is larger_buffer or np.array_equal(buffer, larger_buffer, equal_nan=True):  # type: ignore[arg-type]
            operands.append(buffer)
        else:
            raise RecordingError(
                f"{op.label} cannot be exported: it uses an array that changes with the batch or from call to call"
            )
    return operands


def _value_info(name: str, dtype: DType, spec: Spec) -> Any:
    return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(dtype), ["batch", *spec.shape])


def _properties(model: Model) -> dict[str, str]:
    """What another program needs to use the export, such as the class names, each as JSON."""
    summary = model.task.summary()
    values = {"classes": model.classes, "columns": model.columns}
    values |= {name: summary.get(name) for name in SUMMARY_KEYS}
    if model.task.text_columns:
        values |= _text_properties(model.task)
    # A class name from a folder whose name is not valid UTF-8 holds lone surrogates, which are written as JSON escapes.
    return {
        name: json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
        for name, value in values.items()
        if value is not None
    }


def _text_properties(task: Task) -> dict[str, Any]:
    """What another program needs to tokenize, beside a bag's vocabulary in `kinds`."""
    from netapix.formats.ngrams import WORD

    properties: dict[str, Any] = {"inputs": {name: feature.spec.size for name, feature in task.inputs.items()}}
    for feature in task.inputs.values():
        if isinstance(feature, TextInput):
            properties["word_pattern"] = WORD
        elif isinstance(feature, TokenInput):
            properties |= {"tokens": feature.summary()["tokens"], "tokenizer": json.loads(feature.definition)}
    return properties


def export(model: Model, path: Path, with_quantiles: bool = False) -> None:
    """Write a model as an ONNX file, with its input scaling and output unscaling as part of the graph.

    Nothing is written unless the graph agrees with the model, which must be on the "reference" device. The
    export is float32, whatever the model's precision.
    """
    model = model.with_precision("float32")
    weight_count = sum(slot.size for slot in model.slots.values())
    if weight_count * np.dtype(np.float32).itemsize > MAX_WEIGHT_BYTES:
        raise WeightsError(f"{path}: one ONNX file holds at most 2 GiB of weights")
    task = model.task
    levels = task.target.levels if isinstance(task.target, Forecast) else ()
    if with_quantiles and not levels:
        raise WeightsError(f"{path}: this model has no quantiles; train one with quantiles= in [config]")
    writer = _write_graph(model, with_quantiles)

    output_dtype = np.dtype(np.float32) if task.target.has_custom_decoding else task.target.dtype
    output_spec = task.target.answer_spec if levels else task.target.spec
    output_types = {"output": (output_dtype, output_spec)}
    if with_quantiles:
        output_types["quantiles"] = output_dtype, Spec.of(len(levels), output_spec.size)
    types = _input_types(task) | output_types
    value_infos = [_value_info(name, dtype, spec) for name, (dtype, spec) in types.items()]
    inputs = value_infos[: -len(output_types)]
    outputs = value_infos[-len(output_types) :]
    proto = onnx.helper.make_model(
        onnx.helper.make_graph(writer.nodes, "netapix", inputs, outputs, writer.initializers()),
        producer_name="netapix",
        producer_version=__version__,
        ir_version=IR_VERSION,
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
    )
    properties = _properties(model)
    properties[metadata.KEY] = metadata.serialize(model.metadata(), writer.nodes)
    onnx.helper.set_model_props(proto, properties)
    onnx.checker.check_model(proto)
    try:
        warning = check_export(proto, model)
    except WeightsError as error:
        raise WeightsError(
            f"{path}: it was not written, since it would not answer as the model does: {error}"
        ) from None
    atomic_write(path, proto.SerializeToString())

    if warning:
        notices.warn(f"{path}: {warning}")
    for name, (dtype, _) in types.items():
        if dtype != np.float32:
            notices.note(f"{path}: '{name}' is float64, since float32 cannot tell its values apart")
    if levels and not with_quantiles:
        notices.note(f"{path}: it gives the forecast alone; --quantiles adds a second output")
    if task.finds_boxes:
        notices.note(f"{path}: it gives a grid of cells, which examples/onnx_boxes.py turns into boxes")
    elif task.target.describe_threshold():
        given = f"the probability of '{task.classes[1]}'" if task.classes and output_spec.size == 1 else "probabilities"
        notices.note(f"{path}: it gives {given}, and leaves the `threshold` in its metadata to you")
    if model.detector:
        notices.note(f"{path}: it does not tell unfamiliar inputs; `run`, `serve` and Python do")
    if task.target.has_custom_decoding:
        notices.warn(f"{path}: 'output' is the network's own, which the target '{task.target.kind}' has yet to decode")
