"""Quick, seeded forms of the stress tests."""

import ast
import os
import sys

import pytest

from tests.stress import fuzzing, killing, readers
from tests.support.processes import python

SHORT_RUN_DIVISOR = 50 if os.environ.get("NETAPIX_LONG") else 400
MIN_INPUTS = 12


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
@pytest.mark.parametrize("name", fuzzing.BY_NAME)
def test_any_input_loads_or_gets_our_error(name):
    if name == "onnx_model":
        pytest.importorskip("onnx")
    count = max(MIN_INPUTS, readers.READERS[fuzzing.BY_NAME[name]] // SHORT_RUN_DIVISOR)
    code = f"from tests.stress.fuzzing import *; cap_resources(); print(fuzz('{name}', range({count})))"
    outcomes = ast.literal_eval(python(code, OPENBLAS_NUM_THREADS=1, POLARS_MAX_THREADS=1).stdout)
    assert outcomes["loaded"] and outcomes["refused"]  # else the damage would test nothing


def test_a_run_killed_at_any_moment_ends_as_an_unbroken_one():
    assert killing.survive("every-layer", 6) >= 6
