"""Kernels on raw buffers. `reference` defines them all in NumPy; `cpu` and `gpu` override them."""

import functools

from netapix.backends.reference import Backend
from netapix.errors import ConfigError, suggestion

DEVICES = ("cpu", "gpu", "reference")


def get_backend(device: str = "cpu", threads: int | None = None, bf16: bool = False) -> Backend:
    """The backend of a device. `threads`, by default every usable core, and `bf16` matter only to the CPU."""
    if device != "cpu":
        return _backend(device, threads=None, bf16=False)
    return _backend(device, threads, bf16)


@functools.cache
def _backend(device: str, threads: int | None, bf16: bool) -> Backend:
    if device == "reference":
        return Backend()
    if device == "cpu":
        from netapix.backends.cpu.backend import CpuBackend

        return CpuBackend(threads, bf16)
    if device == "gpu":
        from netapix.backends.gpu.backend import GpuBackend

        return GpuBackend()
    raise ConfigError(f"unknown device '{device}'; {suggestion(device, DEVICES)}")
