import os
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from netapix import backends
from netapix.backends.gpu import launches
from netapix.cli import main
from tests.support import cupy_double


@pytest.fixture(autouse=True)
def in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pytest_configure():
    """The hub's client reads these once, when it is imported. Only the tests of published models may download."""
    if not os.environ.get("NETAPIX_MODELS"):
        os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(Path(__file__).parent / "no-models"))


@pytest.fixture
def netapix():
    """Runs a command line in this process, and checks its exit code."""

    def run(*arguments, code=0):
        result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return run


@pytest.fixture
def refusal(netapix):
    """Runs a command line that must be refused, and returns its message."""
    return lambda *arguments: netapix(*arguments, code=1).stderr


@pytest.fixture(scope="session")
def classic():
    if "NETAPIX_CLASSIC" not in os.environ:
        pytest.skip("NETAPIX_CLASSIC does not name a folder of the original's files")
    return Path(os.environ["NETAPIX_CLASSIC"])


@pytest.fixture(scope="session")
def host_kernels(tmp_path_factory):
    if not shutil.which("c++"):
        pytest.skip("there is no C++ compiler to build the GPU's kernels for the host")
    return cupy_double.build_for_host(launches.source(), tmp_path_factory.mktemp("kernels"))


@pytest.fixture
def cupy(request, monkeypatch):
    """The strict double, with its counters."""
    backends._backend.cache_clear()
    yield cupy_double.install(monkeypatch, request.getfixturevalue("host_kernels"))
    backends._backend.cache_clear()


@pytest.fixture
def gpu(request):
    """The GPU backend: on a real card if NETAPIX_GPU is set, else on the double."""
    if not os.environ.get("NETAPIX_GPU"):
        request.getfixturevalue("cupy")
    return backends.get_backend("gpu")
