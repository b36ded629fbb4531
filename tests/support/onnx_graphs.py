"""Small ONNX files for tests, and our answers to them in ONNX's layout."""

import numpy as np
import onnx

from netapix.errors import WeightsError
from netapix.nn.network import Network
from netapix.onnx.translation import translate


def node(op_type, inputs, outputs="y", **attributes):
    return onnx.helper.make_node(op_type, inputs.split(","), outputs.split(","), **attributes)


def graph(nodes, shape, opset=17, inputs="x", outputs="y", dtype=np.float32, **constants):
    """A model, which is also saved as `model.onnx`. A tuple among the `constants` is the shape of random weights."""
    generator = np.random.default_rng(0)
    element_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    arrays = {
        name: generator.normal(size=value).astype(dtype) if isinstance(value, tuple) else np.asarray(value)
        for name, value in constants.items()
    }
    body = onnx.helper.make_graph(
        nodes,
        "test",
        [onnx.helper.make_tensor_value_info(name, element_type, shape) for name in inputs.split(",")],
        [onnx.helper.make_tensor_value_info(name, element_type, None) for name in outputs.split(",")],
        [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    proto = onnx.helper.make_model(body, opset_imports=[onnx.helper.make_opsetid("", opset)], ir_version=8)
    onnx.save(proto, "model.onnx")
    return proto


def unchecked_answer(proto, x):
    """The output of the bare translation, with images as ONNX has them. No check stands between."""
    translated = translate(proto)
    backbone = translated.backbone
    if backbone.import_error:
        raise WeightsError(backbone.import_error)
    network = Network.from_graph(backbone.graph, 0, "auto", "reference", backbone.values)
    is_as_declared = np.array_equal(translated.input_indices.ravel(), np.arange(x[0].size))
    y = network.predict((x if is_as_declared else x.transpose(0, 2, 3, 1)).reshape(len(x), *network.input_shape))
    y = y.reshape(len(x), *backbone.graph.output.shape[: len(translated.output_order) - 1])
    return y.transpose(np.argsort(translated.output_order))
