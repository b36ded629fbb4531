"""Quick, seeded forms of the stress tests."""

import ast
import sys

import pytest

from tests.stress import fuzzing, killing
from tests.support.processes import python


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
@pytest.mark.parametrize("reader", fuzzing.READERS)
def test_any_input_loads_or_gets_our_error(reader):
    count = 200 if reader == "csv" else 800  # a table takes far longer than the others
    code = f"from tests.stress.fuzzing import *; cap_resources(); print(fuzz('{reader}', {count}))"
    outcomes = ast.literal_eval(python(code, OPENBLAS_NUM_THREADS=1, POLARS_MAX_THREADS=1).stdout)
    assert outcomes["loaded"] > 10
    assert outcomes["loaded"] + outcomes.get("refused", 0) == count


def test_a_run_killed_at_any_moment_ends_as_an_unbroken_one():
    assert killing.survive(6) >= 6
