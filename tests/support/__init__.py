import pytest

pytest.register_assert_rewrite("tests.support.kernel_cases", "tests.support.cupy_double")
