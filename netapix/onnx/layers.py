"""Translates an ONNX graph into our layers.

ONNX keeps channels first, and we keep them last. So each of its values is one of our vertices, with an array that says
where every element lies in ours. A transposition or a reshape then only changes that array, and each operator that
computes checks that its elements lie as our layer needs them.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from netapix import nn
from netapix.backends.functions import LEAK
from netapix.backends.types import Array
from netapix.errors import ConfigError, ShapeError, WeightsError
from netapix.model.backbone import Backbone
from netapix.nn.graph import Graph, Vertex
from netapix.nn.layer import Layer
from netapix.nn.placement import reshaped
from netapix.onnx.files import Node, evaluated, initializers, is_our_hardsigmoid, simplified
from netapix.spec import Spec

_ACTIVATIONS = {
    "Relu": "relu", "Sigmoid": "logistic", "Tanh": "th", "Softplus": "softplus", "HardSwish": "hardswish",
    "silu": "silu",
    "Gelu": "gelu", "LeakyRelu": "leaky", "HardSigmoid": "hardsigmoid", "Clip": "relu6",
}  # fmt: skip


class _UnsupportedError(Exception):
    """This use of an operator; the message goes on from its name."""


class Value(NamedTuple):
    vertex: Vertex
    places: Array  # in ONNX's shape, with a batch of one
    exclusive: bool = True  # nothing else uses the vertex, so an activation or a bias may be folded into it
    padding: tuple[int, ...] = (0, 0, 0, 0)  # zeros that the next convolution has to add


def _natural(vertex: Vertex) -> Array:
    return np.arange(vertex.size).reshape(1, *vertex.shape)


def _channels_first(vertex: Vertex) -> Value:
    return Value(vertex, _natural(vertex).transpose(0, 3, 1, 2))


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise _UnsupportedError(otherwise)


def _both(numbers: Sequence[int], what: str) -> int:
    _require(len(numbers) == 2 and numbers[0] == numbers[1], f"with unequal {what}")
    return int(numbers[0])


def translated(proto: Any, spec: Spec | None) -> Backbone:
    constants = initializers(proto)
    inputs = [value for value in proto.graph.input if value.name not in constants]
    if len(inputs) != 1 or len(proto.graph.output) < 1:
        raise WeightsError(f"it has {len(inputs)} inputs, and a network of ours has one")
    batch, *shape = (axis.dim_value for axis in inputs[0].type.tensor_type.shape.dim)
    channels_first = len(shape) == 3 and proto.producer_name != "netapix" and not 0 < shape[2] <= 4 < shape[0]
    shape = [*shape[1:], shape[0]] if channels_first else shape
    if spec is None and not all(shape):
        raise WeightsError("the size of its input is open; give it with --size WxH")
    model = Backbone(Graph(spec or Spec.of(*shape)))
    x = model.graph.input
    if x.spec.is_image and x.spec.channels == 1 < shape[-1]:
        x = model.add(None, nn.Concat(), *[x] * shape[-1])
    opset = max((own.version for own in proto.opset_import if own.domain in ("", "ai.onnx")), default=17)
    translator = _Translator(model, opset, batch or 1)
    values: dict[str, Any] = {inputs[0].name: _channels_first(x) if channels_first else Value(x, _natural(x))}
    result = translator.run(simplified(proto, constants), values | constants)[proto.graph.output[0].name]
    in_order = isinstance(result, Value) and (
        result.places.ndim == 4 or (result.places.ravel() == np.arange(result.places.size)).all()
    )
    if not in_order or any(result.padding) or not model.graph.layers:
        raise WeightsError("its output is in an order that no layer of ours gives")
    model.graph.output = (
        result.vertex
        if result.places.ndim == 4
        else reshaped(model.graph, result.vertex, Spec.of(*result.places.shape[1:]))
    )
    return model


class _Translator:
    def __init__(self, model: Backbone, opset: int, batch: int) -> None:
        self.model = model
        self.graph = model.graph
        self.opset = opset
        self.batch = batch
        self.operators: dict[str, Callable[..., Any]] = {
            **dict.fromkeys(_ACTIVATIONS, self.activation),
            **dict.fromkeys(("Identity", "Dropout", "Flatten", "Reshape"), self.rearrange),
            **dict.fromkeys(("Squeeze", "Unsqueeze", "Transpose"), self.rearrange),
            **dict.fromkeys(("Add", "Sub", "Mul", "Div"), self.arithmetic),
            **dict.fromkeys(("MaxPool", "AveragePool"), self.pool),
            **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool", "ReduceMean"), self.global_pool),
            **dict.fromkeys(("Gemm", "MatMul"), self.connected),
            **dict.fromkeys(("LayerNormalization", "standardise"), self.layer_norm),
            "Conv": self.convolution, "BatchNormalization": self.batch_norm, "Concat": self.concat, "Pad": self.pad,
            "Softmax": self.softmax, "Resize": self.resize, "Shape": self.shape, "as_strided": self.as_strided,
        }  # fmt: skip

    def run(self, nodes: list[Node], values: dict[str, Any]) -> dict[str, Any]:
        """Every problem is found before any is reported. What follows a failed node is checked by name alone."""
        uses = Counter(name for node in nodes for name in node.inputs)
        problems = Counter[str]()
        constant = {"", *(name for name, value in values.items() if not isinstance(value, Value))}
        for node in nodes:
            folds = set(node.inputs) <= constant and node.proto is not None
            if folds or node.kind == "Shape":
                constant.add(node.output)
            try:
                _require(folds or node.kind in self.operators, "")
                if all(name in values for name in node.inputs if name):
                    inputs = [values.get(name) for name in node.inputs]
                    if folds:
                        values[node.output] = evaluated(node, inputs, self.opset)
                        continue
                    inputs = [
                        x._replace(exclusive=x.exclusive and uses[name] == 1) if isinstance(x, Value) else x
                        for name, x in zip(node.inputs, inputs, strict=True)
                    ]
                    padded = any(isinstance(x, Value) and any(x.padding) for x in inputs)
                    _require(not padded or node.kind in ("Conv", "Shape", "AveragePool"), "after Pad")
                    values[node.output] = self.operators[node.kind](node, *inputs)
            except (_UnsupportedError, ConfigError, ShapeError) as error:
                problems[
                    f"{node.kind} {error}" if isinstance(error, _UnsupportedError) else f"{node.kind} ({error})"
                ] += 1
        if problems:
            listed = ", ".join(
                f"{problem.strip()} (x{count})" if count > 1 else problem.strip() for problem, count in problems.items()
            )
            raise WeightsError(f"it has operators that are not supported: {listed}")
        return values

    # Where elements lie

    def as_laid_out(self, x: Value, order: Sequence[int]) -> Vertex:
        """The vertex whose axes are ONNX's in this order."""
        places = x.places.transpose(order)
        _require(
            isinstance(x, Value) and (places.ravel() == np.arange(places.size)).all(), "on values in another order"
        )
        return reshaped(self.graph, x.vertex, Spec.of(*places.shape[1:]))

    def image(self, x: Value) -> Vertex:
        _require(x.places.ndim == 4, "on something other than an image")
        return self.as_laid_out(x, (0, 2, 3, 1))

    def along(self, x: Value, axis: int, layer: Layer, **weights: Array | None) -> Value:
        """A layer that works on the last of our axes, applied to one of ONNX's."""
        order = [*(own for own in range(x.places.ndim) if own != axis % x.places.ndim), axis % x.places.ndim]
        vertex = self.model.add(None, layer, self.as_laid_out(x, order), **weights)
        return Value(vertex, _natural(vertex).transpose(np.argsort(order)))

    def rearrange(self, node: Node, x: Value, argument: Array | None = None, *_: Any) -> Value:
        own = node.attributes
        places = x.places
        axes: Any = own.get("axes") if argument is None else argument.tolist()
        if node.kind == "Transpose":
            _require(own.get("perm", [1])[0] == 0, "of the batch")
            places = places.transpose(own["perm"])
        elif node.kind == "Flatten":
            _require(own.get("axis", 1) == 1, "of the batch")
            places = places.reshape(1, -1)
        elif node.kind == "Reshape":
            shape = [places.shape[axis] if length == 0 else length for axis, length in enumerate(axes)]
            _require(
                axes[0] in (0, -1, self.batch) and (-1 in shape[1:] or math.prod(shape[1:]) == places.size),
                "of the batch, or to a fixed size",
            )
            places = places.reshape(1, *shape[1:])
        elif node.kind == "Squeeze":
            places = places.squeeze(tuple(axes)) if axes else places.squeeze()[None]
        elif node.kind == "Unsqueeze":
            places = np.expand_dims(places, axes)
        return x._replace(places=places)

    def as_strided(self, node: Node, x: Value, indices: Array) -> Value:
        """PyTorch's own, which it writes as a gather from the flattened batch."""
        _require(np.array_equal(np.sort(indices[0], None), np.arange(x.places.size)), "that drops or repeats values")
        return x._replace(places=x.places.ravel()[indices[:1]])

    def shape(self, node: Node, x: Value) -> Array:
        top, left, bottom, right = x.padding
        shape = np.array([self.batch, *x.places.shape[1:]]) + (
            [0, 0, top + bottom, left + right] if any(x.padding) else 0
        )
        return shape[node.attributes.get("start", 0) : node.attributes.get("end")]

    # Layers

    def activation(self, node: Node, x: Value, *bounds: Array | None) -> Value:
        name = _ACTIVATIONS[node.kind]
        own = node.attributes
        if node.kind == "Clip":
            least, most = (
                float(bound) if bound is not None else own.get(key)
                for bound, key in zip([*bounds, None, None], ("min", "max"), strict=False)
            )
            _require(least == 0 and (most in (6, None) or most > 1e30), f"from {least} to {most}")
            name = "relu6" if most == 6 else "relu"
        _require(
            node.kind != "LeakyRelu" or math.isclose(own.get("alpha", LEAK), LEAK, rel_tol=1e-5),
            f"with a slope other than {LEAK}",
        )
        _require(node.kind != "HardSigmoid" or is_our_hardsigmoid(node), "with a slope other than 1/6")
        _require(own.get("approximate", b"none") == b"none", "approximated by tanh")
        if layer := self.open_layer(x):
            self.graph.layers[x.vertex] = dataclasses.replace(layer, activation=name)  # type: ignore[call-arg]
            return x
        return Value(self.model.add(None, nn.Identity(name), x.vertex), x.places)

    def open_layer(self, x: Value) -> Layer | None:
        layer = self.graph.layers.get(x.vertex)
        return layer if layer and x.exclusive and layer.activation == "linear" else None

    def padding(self, node: Node, x: Vertex, spans: Sequence[int], stride: int) -> list[int]:
        own = node.attributes
        if (rule := own.get("auto_pad", b"NOTSET")).startswith(b"SAME"):
            totals = [
                max(0, (-(-side // stride) - 1) * stride + span - side)
                for side, span in zip(x.shape, spans, strict=False)
            ]
            less = [total // 2 for total in totals]
            more = [total - total // 2 for total in totals]
            return less + more if rule == b"SAME_UPPER" else more + less
        return list(own.get("pads", [0] * 4))

    def convolution(self, node: Node, x: Value, weight: Any, bias: Array | None = None) -> Value:
        _require(isinstance(weight, np.ndarray), "with computed weights")
        image = self.image(x)
        own = node.attributes
        filters, _, tall, wide = weight.shape
        stride = _both(own.get("strides", [1, 1]), "strides")
        dilation = _both(own.get("dilations", [1, 1]), "dilations")
        pads = np.add(
            self.padding(node, image, [(side - 1) * dilation + 1 for side in (tall, wide)], stride), x.padding
        ).tolist()
        layer = nn.Convolutional(
            filters, height=tall, width=wide, stride=stride, padding=pads[0] if len(set(pads)) == 1 else tuple(pads),
            dilation=dilation, groups=own.get("group", 1), bias=bias is not None,
        )  # fmt: skip
        return _channels_first(self.model.add(None, layer, image, weight=weight.transpose(0, 2, 3, 1), bias=bias))

    def pad(
        self, node: Node, x: Value, pads: Array | None = None, value: Array | None = None, axes: Array | None = None
    ) -> Value:
        amounts = np.array(node.attributes.get("pads", pads)).reshape(2, -1)
        plain = node.attributes.get("mode", b"constant") == b"constant" and not (node.attributes.get("value") or value)
        _require(
            plain and axes is None and amounts.shape[1] == 4 and not amounts[:, :2].any(),
            "with anything but zeros around an image",
        )
        return x._replace(padding=tuple(amounts[:, 2:].ravel().tolist()))

    def pool(self, node: Node, x: Value) -> Value:
        image = self.image(x)
        own = node.attributes
        _require(set(own.get("dilations", [1])) == {1}, "with dilation")
        pads = np.add(self.padding(node, image, own["kernel_shape"], own.get("strides", [1])[0]), x.padding).tolist()
        kind = nn.MaxPool if node.kind == "MaxPool" else nn.AvgPool
        if not any(pads) and all(span >= side for span, side in zip(own["kernel_shape"], image.shape, strict=False)):
            return _channels_first(self.model.add(None, kind("global"), image))
        size = _both(own["kernel_shape"], "sides")
        stride = _both(own.get("strides", [1, 1]), "strides")
        counted = bool(own.get("count_include_pad") or any(x.padding))
        plain = list(pads)
        for axis in (0, 1) if own.get("ceil_mode") else ():
            reach = image.shape[axis] + pads[axis] + pads[axis + 2] - size
            if -(-reach // stride) * stride < image.shape[axis] + pads[axis]:  # a last window must start inside
                pads[axis + 2] += -reach % stride
        _require(
            kind is nn.MaxPool or pads == plain or not (counted and any(plain)), "with ceil_mode and counted padding"
        )
        settings: dict[str, Any] = {} if kind is nn.MaxPool else {"count_padding": counted and pads == plain}
        return _channels_first(
            self.model.add(None, kind(size, stride, padding=tuple(pads) if any(pads) else 0, **settings), image)
        )

    def global_pool(self, node: Node, x: Value, axes: Array | None = None) -> Value:
        over = sorted(axis % 4 for axis in (node.attributes.get("axes", (2, 3)) if axes is None else axes.tolist()))
        _require(x.places.ndim == 4 and over in ([2, 3], [1, 2]), "over anything but an image's pixels")
        image = self.image(x) if over == [2, 3] else self.as_laid_out(x, range(4))
        vertex = self.model.add(None, (nn.MaxPool if node.kind == "GlobalMaxPool" else nn.AvgPool)("global"), image)
        y = _channels_first(vertex) if over == [2, 3] else Value(vertex, _natural(vertex))
        return y if node.attributes.get("keepdims", 1) else y._replace(places=y.places.reshape(1, -1))

    def connected(self, node: Node, x: Any, weight: Any, bias: Array | None = None) -> Value:
        own = node.attributes
        _require(
            isinstance(weight, np.ndarray) and weight.ndim == 2 and not own.get("transA"), "of two computed values"
        )
        weight = own.get("alpha", 1) * (weight.T if own.get("transB") else weight)
        outputs = weight.shape[1]
        bias = own.get("beta", 1) * np.broadcast_to(0 if bias is None else bias.ravel(), outputs)
        if x.places.ndim > 2:
            return self.along(x, -1, nn.Connected(outputs, along="channels"), weight=weight, bias=bias)
        _require(len(weight) == x.places.size, "at another size of input")
        vertex = self.model.add(
            None, nn.Connected(outputs), x.vertex, weight=weight[np.argsort(x.places[0])], bias=bias
        )
        return Value(vertex, _natural(vertex))

    def batch_norm(self, node: Node, x: Value, *figures: Array) -> Value:
        weights = dict(zip(("gain", "bias", "mean", "variance"), figures, strict=True))
        return self.along(x, 1, nn.BatchNorm(epsilon=node.attributes.get("epsilon", 1e-5)), **weights)

    def layer_norm(self, node: Node, x: Value, *rest: Any) -> Value:
        own = node.attributes
        last = x.places.ndim - 1
        if node.kind == "standardise":
            axes = own.get("axes") or rest[1].tolist()
            _require(len(axes) == 1, "over several axes")
            ones = np.ones(x.places.shape[axes[0]])
            return self.along(x, axes[0], nn.LayerNorm(epsilon=rest[0].item()), gain=ones, bias=0 * ones)
        _require(own.get("axis", -1) in (-1, last), "over several axes")
        return self.along(
            x, last, nn.LayerNorm(epsilon=own.get("epsilon", 1e-5)), **dict(zip(("gain", "bias"), rest, strict=False))
        )

    def softmax(self, node: Node, x: Value) -> Value:
        axis = node.attributes.get("axis", -1 if self.opset >= 13 else 1)
        if x.places.ndim == 2 or (self.opset < 13 and axis == 1):
            return Value(self.model.add(None, nn.Identity("softmax"), x.vertex), x.places)
        return self.along(x, axis, nn.Identity("channel_softmax"))

    def concat(self, node: Node, *parts: Any) -> Value:
        _require(all(isinstance(part, Value) for part in parts), "with a constant")
        ndim = parts[0].places.ndim
        order = [*(own for own in range(ndim) if own != node.attributes["axis"] % ndim), node.attributes["axis"] % ndim]
        vertices = [self.as_laid_out(part, order) for part in parts]
        if len(parts) == 1:
            return parts[0]
        vertex = self.model.add(None, nn.Concat(), *vertices)
        return Value(vertex, _natural(vertex).transpose(np.argsort(order)))

    def resize(self, node: Node, x: Value, _: Any = None, scales: Any = None, sizes: Any = None) -> Value:
        image = self.image(x)
        own = node.attributes
        factors = scales[2:] if scales is not None and scales.size else np.divide(sizes[2:], image.shape[:2])
        mode = own.get("mode", b"nearest")
        corners = own.get("coordinate_transformation_mode", b"half_pixel")
        nearest = mode == b"nearest" and (corners, own.get("nearest_mode") == b"floor") in (
            (b"asymmetric", True),
            (b"half_pixel", False),
        )
        _require(
            nearest or (mode == b"linear" and corners.endswith(b"half_pixel")),
            "other than nearest or bilinear without aligned corners",
        )
        _require(not (factors % 1).any(), "by a fraction")
        return _channels_first(
            self.model.add(
                None, nn.Upsample(_both(factors, "factors"), mode="nearest" if nearest else "bilinear"), image
            )
        )

    def arithmetic(self, node: Node, a: Any, b: Any) -> Value:
        if not isinstance(b, Value):
            gain, bias = {"Add": (1, b), "Sub": (1, -b), "Mul": (b, 0)}.get(node.kind) or (1 / b, 0)
            return self.affine(a, gain, bias)
        if not isinstance(a, Value):
            _require(node.kind != "Div", "by a computed value")
            return self.affine(b, *{"Add": (1, a), "Sub": (-1, a), "Mul": (a, 0)}[node.kind])
        _require(node.kind != "Div", "by a computed value")
        b = self.affine(b._replace(exclusive=False), -1, 0) if node.kind == "Sub" else b
        large, small = sorted((a, b), key=lambda x: -x.places.size)
        vertex = self.model.add(None, nn.Multiply() if node.kind == "Mul" else nn.Add(), large.vertex, small.vertex)
        partners = (
            np.arange(vertex.size)
            if small.vertex.size == vertex.size
            else np.broadcast_to(_natural(small.vertex)[0], vertex.shape).ravel()
        )
        _require(
            vertex.size == large.vertex.size and (partners[large.places] == small.places).all(),
            "of values in different orders",
        )
        return Value(vertex, large.places)

    def affine(self, x: Value, gain: Any, bias: Any) -> Value:
        """x·gain + bias, for constants. One that has a value for each channel is taken to be trained."""
        figures = []
        for constant in (gain, bias):
            ours = np.empty(x.vertex.size, np.float32)
            _require(
                np.broadcast_shapes(np.shape(constant), x.places.shape) == x.places.shape, "with a larger constant"
            )
            ours[x.places] = constant
            rows = ours.reshape(-1, x.vertex.spec.channels)
            _require((rows == rows[0]).all(), "with a constant that differs between pixels")
            figures.append(rows[0])
        layer = self.open_layer(x)
        slots = x.vertex.slots
        values = self.model.values
        scales = isinstance(layer, nn.LayerNorm | nn.Scale) and slots["gain"] in values
        if layer and slots.get("bias") in values and (scales or (figures[0] == 1).all()):
            values[slots["bias"]] = values[slots["bias"]] * figures[0] + figures[1]
            if scales:
                values[slots["gain"]] = values[slots["gain"]] * figures[0]
            return x
        # Constants that meet the input itself are its normalisation.
        fixed = max(np.size(gain), np.size(bias)) == 1 or x.vertex is self.graph.input
        shifts = bool(figures[1].any())
        vertex = self.model.add(
            None, nn.Scale(bias=shifts, frozen=fixed), x.vertex, gain=figures[0], bias=figures[1] if shifts else None
        )
        return Value(vertex, x.places)
