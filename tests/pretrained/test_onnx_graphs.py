"""Graphs that are easy to translate wrongly, beside ONNX Runtime; and the check that `import` makes of itself."""

from pathlib import Path

import numpy as np
import pytest

import netapix as nx
from tests.support.networks import config

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")

from netapix.onnx import converters, evaluator  # noqa: E402
from tests.support.onnx_graphs import graph, node, unchecked_answer  # noqa: E402

IMAGE = ["n", 2, 5, 6]
VECTOR = ["n", 4]
WINDOW = {"kernel_shape": [3, 3], "strides": [2, 2]}
PAD = node("Pad", "x,p", "z")
SIDES = [0, 0, 1, 0, 0, 0, 2, 1]
DOUBLE = np.float32([1, 1, 2, 2])
CONV = node("Conv", "x,w", "z")
FILTERS = (3, 2, 3, 3)
DENSE = node("MatMul", "x,w", "z")

# Each is the nodes, the input's shape, and the opset and constants.
RIGHT = {
    "split constant": (
        [node("Split", "c", "a,b"), node("Mul", "x,a", "z"), node("Add", "z,b")], VECTOR, {"c": (8,)}
    ),
    "constant of an old opset": (
        [node("Unsqueeze", "c", "a", axes=[1, 2]), node("Mul", "x,a")], IMAGE, {"c": (2,), "opset": 11}
    ),
    "reshape to a grey image": ([DENSE, node("Reshape", "z,s")], VECTOR, {"w": (4, 6), "s": [0, 1, 2, 3]}),
    "pad, same convolution": (
        [PAD, node("Conv", "z,w", auto_pad="SAME_LOWER", strides=[2, 2])], IMAGE, {"p": SIDES, "w": FILTERS}
    ),
    "pad by axes, mean": (
        [node("Pad", "x,p,,a", "z"), node("AveragePool", "z", **WINDOW)], IMAGE, {"p": [1, 2], "a": [-1], "opset": 18}
    ),
    "pad, counted mean": (
        [PAD, node("AveragePool", "z", pads=[1, 1, 0, 0], count_include_pad=1, **WINDOW)], IMAGE, {"p": SIDES}
    ),
    "ceil, counted": ([node("AveragePool", "x", ceil_mode=1, count_include_pad=1, **WINDOW)], IMAGE, {}),
    "ceil, padded": ([node("MaxPool", "x", ceil_mode=1, pads=[1] * 4, **WINDOW)], IMAGE, {}),
    "dilated and same": ([node("Conv", "x,w", auto_pad="SAME_UPPER", dilations=[1, 1])], IMAGE, {"w": (3, 2, 2, 4)}),
    "resize of opset 10": ([node("Resize", "x,s")], IMAGE, {"s": DOUBLE, "opset": 10}),
    "resize by axes": ([node("Resize", "x,,s", mode="linear", axes=[3, 2])], IMAGE, {"s": DOUBLE[2:], "opset": 18}),
    "old softmax": ([CONV, node("Softmax", "z")], IMAGE, {"w": FILTERS, "opset": 11}),
    "softmax of channels": ([CONV, node("Softmax", "z", axis=1)], IMAGE, {"w": FILTERS}),
    "old batch norm": (
        [node("BatchNormalization", "x,g,b,m,v", momentum=0.9)], IMAGE,
        {"g": (2,), "b": (2,), "m": (2,), "v": np.float32([0.5, 2]), "opset": 11},
    ),
    "gemm": ([node("Gemm", "x,w,b", alpha=0.5, beta=-2.0, transB=1)], VECTOR, {"w": (3, 4), "b": (1, 3)}),
    "mean of pixels": ([node("ReduceMean", "x", "z", axes=[-1, -2]), node("Flatten", "z")], IMAGE, {}),
    "one number": ([DENSE, node("Squeeze", "z,a")], VECTOR, {"w": (4, 1), "a": [1]}),
    "concat": ([node("HardSigmoid", "x", "z", alpha=1 / 6), node("Concat", "z,x", axis=1)], IMAGE, {}),
    "many channels, few pixels": ([node("Conv", "x,w")], [5, 8, 3, 3], {"w": (2, 8, 2, 2)}),
    "half precision": ([DENSE, node("Tanh", "z")], VECTOR, {"w": (4, 3), "dtype": np.float16}),
}  # fmt: skip
# And here, first, what the refusal must say.
REFUSED = {
    "in an order": ([DENSE, node("Reshape", "z,s")], VECTOR, {"w": (4, 12), "s": [0, 3, 2, 2]}),
    "after a Transpose": ([CONV, node("Transpose", "z", perm=[0, 1, 3, 2])], IMAGE, {"w": FILTERS}),
    "is in an order": ([CONV, node("Transpose", "z", perm=[0, 2, 3, 1])], IMAGE, {"w": FILTERS}),
    "Pad with negative pads": (
        [PAD, node("Conv", "z,w", pads=[1] * 4)], IMAGE, {"p": [0, 0, -1, -1] * 2, "w": FILTERS}
    ),
    "MaxPool after Pad": ([PAD, node("MaxPool", "z", **WINDOW)], IMAGE, {"p": SIDES}),
    "Pad at the end": ([node("Pad", "x,p")], IMAGE, {"p": SIDES}),
    "count_include_pad=0": ([PAD, node("AveragePool", "z", pads=[1] * 4, **WINDOW)], IMAGE, {"p": SIDES}),
    "MaxPool for any output but its first": ([node("MaxPool", "x", "z,y", **WINDOW)], IMAGE, {}),
    "ReduceMean without axes": ([node("ReduceMean", "x")], IMAGE, {}),
    "nearest_mode=ceil": ([node("Resize", "x,,s", nearest_mode="ceil")], IMAGE, {"s": DOUBLE}),
    "coordinate_transformation_mode=asymmetric": (
        [node("Resize", "x,s", mode="linear")], IMAGE, {"s": DOUBLE, "opset": 10}
    ),
    "Resize of the batch or the channels": ([node("Resize", "x,,s")], IMAGE, {"s": np.float32([1, 2, 2, 2])}),
    "Softmax with axis=2, in opset 11": ([node("Softmax", "x", axis=2)], IMAGE, {"opset": 11}),
    "Softmax with the batch": ([node("Softmax", "x", axis=0)], VECTOR, {}),
    "Concat with the batch": ([node("Concat", "x,x", axis=0)], VECTOR, {}),
    "differs between samples": ([node("Gemm", "x,w,b")], [3, 4], {"w": (4, 3), "b": (3, 1)}),
    "differs between pixels": ([node("Add", "x,c")], IMAGE, {"c": (6,)}),
    "RandomNormal": ([node("RandomNormal", "", "z", shape=[4]), node("Add", "x,z")], VECTOR, {}),
    "2 inputs (x, z)": ([node("Add", "x,z")], VECTOR, {"inputs": "x,z"}),
    "of type int64": ([node("Div", "x,c")], VECTOR, {"c": 2, "dtype": np.int64}),
    "damaged": ([node("Add", "x,absent")], VECTOR, {}),
    # Only the check finds these.
    "the shape [23, 4], where ONNX gives [1, 92]": ([node("Reshape", "x,s")], VECTOR, {"s": [1, -1]}),
    "its Div 'y'": (
        [node("Shape", "x", "s", end=1), node("Cast", "s", "n", to=1), node("Div", "x,n")], VECTOR, {}
    ),
    "not a finite number": ([node("Mul", "x,c")], VECTOR, {"c": np.float32(np.inf)}),
}  # fmt: skip


@pytest.mark.parametrize("name", RIGHT)
def test_translated_as_onnx_runtime_computes_it(netapix, name):
    nodes, shape, options = RIGHT[name]
    proto = graph(nodes, shape, **options)
    dtype = options.get("dtype", np.float32)
    x = np.random.default_rng(1).normal(size=(5, *shape[1:])).astype(dtype)
    (expected,) = onnxruntime.InferenceSession("model.onnx").run(None, {"x": x})
    tolerance = 50 * np.finfo(dtype).eps
    np.testing.assert_allclose(unchecked_answer(proto, x).astype(dtype), expected, atol=tolerance, strict=True)

    netapix("import", "model.onnx", "model.npw")
    x, expected = (values.transpose(0, 2, 3, 1) if values.ndim == 4 else values for values in (x, expected))
    actual = nx.load("model.npw", "reference").predict(x)
    np.testing.assert_allclose(actual.squeeze(), expected.squeeze(), atol=tolerance)


@pytest.mark.parametrize("cause", REFUSED)
def test_refused_by_name(refusal, cause):
    nodes, shape, options = REFUSED[cause]
    graph(nodes, shape, **options)
    (line,) = refusal("import", "model.onnx", "model.npw").splitlines()
    assert cause in line and "model.onnx" in line
    assert not Path("model.npw").exists()


@pytest.mark.parametrize("channels", [1, 2, 3, 6])
def test_size_keeps_the_models_channels(netapix, refusal, channels):
    graph([node("Conv", "x,w")], ["n", channels, "h", "w"], w=(2, channels, 3, 3))
    assert "--size" in refusal("import", "model.onnx", "model.npw")
    netapix("import", "model.onnx", "model.npw", "--size", "8x6")
    assert nx.load("model.npw", "reference").network.input_shape == (6, 8, channels)


def test_size_is_only_for_images(refusal):
    graph([node("Relu", "x")], VECTOR)
    assert "leave out --size" in refusal("import", "model.onnx", "model.npw", "--size", "2x2")


def break_converter(monkeypatch, op_type, **attributes):
    """Have a converter read other attributes than its node has."""
    convert = converters.CONVERTERS[op_type]

    def broken(context, node, *inputs):
        return convert(context, node._replace(attributes=node.attributes | attributes), *inputs)

    monkeypatch.setitem(converters.CONVERTERS, op_type, broken)


@pytest.mark.parametrize(
    ("activation", "bias"),
    [("Softmax", [3e3, 0, 0]), ("Sigmoid", [3e3, -3e3, 3e3]), ("Relu", [-3e3] * 3), ("Identity", [0, 0, 1e4])],
    ids=["saturated softmax", "saturated sigmoid", "dead relu", "one large output"],
)
def test_the_check_finds_a_hidden_mistake(netapix, refusal, monkeypatch, activation, bias):
    graph([node("Gemm", "x,w,b", "z"), node(activation, "z")], VECTOR, w=(4, 3), b=np.float32(bias))
    netapix("import", "model.onnx", "good.npw")
    break_converter(monkeypatch, "Gemm", alpha=1.02)
    assert "where ONNX gives" in refusal("import", "model.onnx", "model.npw")
    assert not Path("model.npw").exists()


@pytest.mark.parametrize(("op_type", "mistaken"), [("Relu", "linear"), ("Relu", "relu6"), ("Softplus", "relu")])
def test_the_check_tries_negative_large_and_small_inputs(refusal, monkeypatch, op_type, mistaken):
    graph([node(op_type, "x")], [1, 4])
    monkeypatch.setitem(converters._ACTIVATIONS, op_type, mistaken)
    assert f"its {op_type} 'y'" in refusal("import", "model.onnx", "model.npw")


def test_of_several_outputs_the_first_is_taken_with_a_warning(netapix):
    graph([node("Relu", "x", "z"), node("Tanh", "x")], VECTOR, outputs="z,y")
    assert "only its first output, 'z', is taken, and not y" in netapix("import", "model.onnx", "model.npw").stderr
    assert nx.load("model.npw", "reference").predict([-1, 0, 2, 3]).tolist() == [0, 0, 2, 3]


def test_pretrained_is_checked_too(netapix, refusal, monkeypatch):
    graph([CONV, node("Relu", "z")], IMAGE, w=FILTERS, outputs="y,z")
    network = config("[config] width=9 height=7 channels=1 [pretrained] model=model.onnx [connected] output=2")
    netapix("inspect", network)
    break_converter(monkeypatch, "Conv", pads=[0, 0, 1, 1])
    assert "where ONNX gives" in refusal("inspect", network)


def test_what_cannot_be_evaluated_is_refused(refusal, monkeypatch):
    graph([node("Relu", "x")], VECTOR)
    monkeypatch.setitem(evaluator._REPLACEMENTS, "Relu", lambda *_: 1 / 0)
    assert "cannot be checked: ONNX's own evaluator fails at Relu" in refusal("import", "model.onnx", "model.npw")
    assert not Path("model.npw").exists()
