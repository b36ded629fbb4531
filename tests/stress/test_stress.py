"""Quick, seeded forms of the stress tests."""

import os
import sys

import pytest

from tests.stress import fuzzing, killing, readers

SHORT_RUN_DIVISOR = 50 if os.environ.get("NETAPIX_LONG") else 400
MIN_INPUTS = 12


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
@pytest.mark.parametrize("name", fuzzing.BY_NAME)
def test_any_input_loads_or_gets_our_error(name):
    if name == "onnx_model":
        pytest.importorskip("onnx")
    count = max(MIN_INPUTS, readers.READERS[fuzzing.BY_NAME[name]] // SHORT_RUN_DIVISOR)
    outcomes = fuzzing.fuzz(name, count)
    if not outcomes["loaded"]:  # only one checkpoint in twenty survives its damage
        outcomes = fuzzing.fuzz(name, 8 * count)
    assert outcomes["loaded"] and outcomes["refused"]  # else the damage would test nothing


def test_a_run_killed_at_any_moment_ends_as_an_unbroken_one():
    assert killing.survive("every-layer", 6) >= 6
