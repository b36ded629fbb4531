"""ONNX's own cases for each operator that we claim. Each is translated rightly, or refused with its cause."""

import importlib
import pkgutil
import warnings
from collections import Counter

import numpy as np
import pytest

import netapix as nx

onnx = pytest.importorskip("onnx")

from netapix.onnx.converters import CONVERTERS  # noqa: E402
from netapix.onnx.evaluator import evaluate  # noqa: E402
from netapix.onnx.import_check import check_import  # noqa: E402
from netapix.onnx.reading import needed_for, opset_of, read_graph  # noqa: E402
from netapix.onnx.translation import translate  # noqa: E402
from tests.support.onnx_graphs import unchecked_answer  # noqa: E402

OPERATORS = sorted(name for name in CONVERTERS if name[0].isupper())  # the others are our fused patterns
# The evaluator, which made this case, counts the padding of ceil_mode. PyTorch and ONNX Runtime do not, and nor do we.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
# ONNX's cases for these all work across the batch, or have settings that we lack. `test_onnx_graphs.py` has others.
ALWAYS_REFUSED = {"Concat", "Flatten", "HardSigmoid", "Pad", "ReduceMean", "Shape", "Squeeze"}


def cases(operator):
    """Importing an operator's module registers its cases. `collect_testcases` would build those of all operators."""
    package = importlib.import_module("onnx.backend.test.case.node")
    for module in pkgutil.iter_modules(package.__path__):
        if module.name.replace("_", "") in (operator.lower(), operator.lower().removesuffix("alization")):
            with warnings.catch_warnings(action="ignore"):
                importlib.import_module(f"{package.__name__}.{module.name}")
    for case in package._NodeTestCases:
        (inputs, outputs), *_ = case.data_sets
        are_arrays = all(isinstance(value, np.ndarray | np.generic) for value in (*inputs, *outputs))
        if (
            [node.op_type for node in case.model.graph.node] == [operator]
            and are_arrays
            and inputs[0].size
            and case.name != DISPUTED
        ):
            yield case.name, with_initializers(case.model, inputs), inputs[0], outputs[0]


def with_initializers(model, inputs):
    """A copy whose inputs but the first are constants, with only the first output."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    del copy.graph.output[1:]
    for value_info, value in zip(copy.graph.input[1:], inputs[1:], strict=True):
        copy.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), value_info.name))
    return copy


def test_each_case_is_right_without_the_check_or_refused():
    passed = Counter()
    for operator in OPERATORS:
        for name, proto, x, expected in cases(operator):
            try:
                actual = unchecked_answer(proto, x)
            except nx.WeightsError as error:
                assert "not supported" in str(error) or "in an order" in str(error), name
                continue
            assert actual.shape == expected.shape, name
            np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=1e-5, err_msg=name)
            check_import(proto, translate(proto))  # which must not refuse what is right
            passed[operator] += 1
    assert set(OPERATORS) - set(passed) <= ALWAYS_REFUSED
    assert passed.total() >= 70


@pytest.mark.parametrize(
    "operator",
    ["AveragePool", "MaxPool", "GlobalMaxPool", "Conv", "Resize", "Softplus", "Softmax", "BatchNormalization"],
)
def test_our_replacements_in_the_evaluator(operator):
    all_cases = list(cases(operator))
    assert all_cases
    for name, proto, x, expected in all_cases:
        nodes, constants = read_graph(proto)
        feeds = constants | {proto.graph.input[0].name: x}
        ((_, actual),) = evaluate(needed_for(proto.graph.output[0].name, nodes), feeds, opset_of(proto))
        np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=1e-5, err_msg=name)
