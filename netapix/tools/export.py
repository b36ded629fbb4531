"""A model as ONNX. Tensors keep our order throughout, and runtimes cancel the transposes around each window op."""

import functools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from netapix import __version__
from netapix.autograd.pooling import pooled
from netapix.autograd.products import slide
from netapix.backends.types import LEAK, NORM_EPSILON, Array, Shape
from netapix.errors import WeightsError, missing_extra
from netapix.formats.files import write_whole
from netapix.model.model import Model

try:
    import onnx
except ImportError:
    raise missing_extra("Export", "onnx", "onnx") from None

OPSET, IR_VERSION = 17, 8


class _Writer:
    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: dict[int, tuple[Array, Any]] = {}  # by identity, so that shared weights are stored once

    def op(self, kind: str, *inputs: str | Array, outputs: int = 1, **attributes: Any) -> str:
        """Add a node, and return the name of its last output."""
        names = [f"{kind.lower()}{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(
            onnx.helper.make_node(
                kind, [x if isinstance(x, str) else self._constant(x) for x in inputs], names, **attributes
            )
        )
        return names[-1]

    def reshape(self, x: str, shape: Shape) -> str:
        return self.op("Reshape", x, np.array([0, *shape], np.int64))

    def channels_first(self, x: str, apply: Callable[[str], str]) -> str:
        return self.op("Transpose", apply(self.op("Transpose", x, perm=[0, 3, 1, 2])), perm=[0, 2, 3, 1])

    def activate(self, x: str, activation: str, shape: Shape) -> str:
        if activation == "softmax":
            return self.reshape(self.op("Softmax", self.op("Flatten", x)), shape)
        if activation == "gelu":
            cdf = self.op("Add", self.op("Erf", self.op("Mul", x, _floats(0.5**0.5))), _floats(1))
            return self.op("Mul", x, self.op("Mul", cdf, _floats(0.5)))
        if activation == "leaky":
            return self.op("LeakyRelu", x, alpha=LEAK)
        return (
            x
            if activation == "linear"
            else self.op({"relu": "Relu", "logistic": "Sigmoid", "th": "Tanh", "softplus": "Softplus"}[activation], x)
        )

    def _constant(self, array: Array) -> str:
        if id(array) not in self.constants:
            self.constants[id(array)] = array, onnx.numpy_helper.from_array(array, f"constant{len(self.constants)}")
        return self.constants[id(array)][1].name


def _floats(values: Any) -> Array:
    return np.array(values, np.float32)


class _Site(NamedTuple):
    """A layer's place in the graph."""

    inputs: list[str]
    shapes: list[Shape]
    shape: Shape
    weights: Mapping[str, Array]


def _connected(out: _Writer, layer: Any, site: _Site) -> str:
    return out.op("Gemm", out.op("Flatten", site.inputs[0]), *site.weights.values(), transB=int(layer.transpose))


def _convolutional(out: _Writer, layer: Any, site: _Site) -> str:
    window, _, _ = slide(
        site.shapes[0][0], site.shapes[0][1], layer.filter[0], layer.filter[1], layer.stride, layer.padding
    )
    after = [side // 2 if layer.padding == "same" else layer.padding for side in layer.filter]
    filters, *bias = site.weights.values()
    turned = out.op("Transpose", filters, perm=[0, 3, 1, 2])
    settings = {"kernel_shape": layer.filter, "strides": [layer.stride] * 2, "pads": [window.top, window.left, *after]}
    return out.channels_first(site.inputs[0], lambda x: out.op("Conv", x, turned, *bias, **settings))


def _pool(out: _Writer, layer: Any, site: _Site) -> str:
    window, _ = pooled(site.shapes[0], layer.size, layer.stride)
    kind = "MaxPool" if layer.section == "maxpool" else "AveragePool"
    return out.channels_first(
        site.inputs[0], lambda x: out.op(kind, x, kernel_shape=window[:2], strides=[window.stride] * 2)
    )


def _upsample(out: _Writer, layer: Any, site: _Site) -> str:
    height, width, channels = site.shapes[0]
    spread = out.op(
        "Expand",
        out.reshape(site.inputs[0], (height, 1, width, 1, channels)),
        np.array([layer.size, 1, layer.size, 1], np.int64),
    )
    return out.reshape(spread, site.shape)


def _batch_norm(out: _Writer, layer: Any, site: _Site) -> str:
    def apply(x: str) -> str:
        return out.op("BatchNormalization", x, *site.weights.values(), epsilon=NORM_EPSILON)

    return out.channels_first(site.inputs[0], apply) if len(site.shape) == 3 else apply(site.inputs[0])


def _top_k(out: _Writer, layer: Any, site: _Site) -> str:
    flat = out.op("Flatten", site.inputs[0])
    places = out.op("TopK", flat, np.array([layer.keep], np.int64), outputs=2)
    kept = out.op(
        "ScatterElements",
        out.op("Mul", flat, _floats(0)),
        places,
        out.op("GatherElements", flat, places, axis=1),
        axis=1,
    )
    return out.reshape(kept, site.shape)


def _slice(out: _Writer, layer: Any, site: _Site) -> str:
    x = site.inputs[0] if layer.along == "channels" else out.op("Flatten", site.inputs[0])
    return out.op(
        "Slice", x, *(np.array([bound], np.int64) for bound in (layer.start, layer.start + site.shape[-1], -1))
    )


def _fold(kind: str) -> Callable[[_Writer, Any, _Site], str]:
    return lambda out, _, site: functools.reduce(
        functools.partial(out.op, kind), (out.reshape(x, site.shape) for x in site.inputs)
    )


def _outer(out: _Writer, layer: Any, site: _Site) -> str:
    a, b = (int(np.prod(shape)) for shape in site.shapes)
    return out.reshape(
        out.op("Mul", out.reshape(site.inputs[0], (1, a)), out.reshape(site.inputs[1], (b, 1))), site.shape
    )


EXPORTERS: dict[str, Callable[[_Writer, Any, _Site], str]] = {
    "connected": _connected,
    "convolutional": _convolutional,
    "maxpool": _pool,
    "avgpool": _pool,
    "upsample": _upsample,
    "batchnorm": _batch_norm,
    "normalize": lambda out, _, site: out.op(
        "Div", out.op("Sub", site.inputs[0], site.weights["mean"]), site.weights["std"]
    ),
    "maxout": lambda out, layer, site: out.op(
        "ReduceMax", out.reshape(site.inputs[0], (*site.shape, layer.pieces)), axes=[-1], keepdims=0
    ),
    "topk": _top_k,
    "reshape": lambda out, _, site: out.reshape(site.inputs[0], site.shape),
    "slice": _slice,
    "add": _fold("Add"),
    "multiply": _fold("Mul"),
    "concat": lambda out, _, site: out.op(
        "Concat", *(x if len(site.shape) == 3 else out.op("Flatten", x) for x in site.inputs), axis=-1
    ),
    "outer": _outer,
    **dict.fromkeys(("dropout", "sparsity", "reconstruct"), lambda out, _, site: site.inputs[0]),
}


def export(model: Model, path: Path) -> None:
    out, graph, description = _Writer(), model.network._wiring, model._description
    if 4 * sum(slot.size for slot in graph.owners()) > 2**31 - 2**24:
        raise WeightsError(f"{path}: one ONNX file holds at most 2 GiB of weights")
    names, shapes = {graph.input: "input"}, (graph.input.shape, model.network.output_shape)
    if scaling := description.input_scaling:
        mean, std = (_floats(figure).reshape(shapes[0]) for figure in scaling)
        names[graph.input] = out.op("Div", out.op("Sub", "input", mean), std)
    for vertex, layer in graph.layers.items():
        weights = {role: slot.value.data for role, slot in vertex.slots.items()}
        site = _Site(
            [names[source] for source in vertex.sources],
            [source.shape for source in vertex.sources],
            vertex.shape,
            weights,
        )
        names[vertex] = out.activate(EXPORTERS[layer.section](out, layer, site), layer.activation, vertex.shape)
    y = out.reshape(names[graph.output], shapes[1])
    if scaling := description.target_scaling:
        mean, std = (_floats(figure).reshape(shapes[1]) for figure in scaling)
        y = out.op("Add", out.op("Mul", y, std), mean)
    out.nodes.append(onnx.helper.make_node("Identity", [y], ["output"]))

    ends = (
        [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *shape])]
        for name, shape in zip(("input", "output"), shapes, strict=True)
    )
    written = onnx.helper.make_model(
        onnx.helper.make_graph(out.nodes, "netapix", *ends, [constant for _, constant in out.constants.values()]),
        producer_name="netapix",
        producer_version=__version__,
        ir_version=IR_VERSION,
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
    )
    facts = {"classes": model.classes, "columns": model.columns, "resize": description.resize}
    onnx.helper.set_model_props(
        written, {name: json.dumps(value, ensure_ascii=False) for name, value in facts.items() if value}
    )
    onnx.checker.check_model(written)
    write_whole(path, written.SerializeToString())
