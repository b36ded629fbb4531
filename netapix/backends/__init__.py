"""Kernels on raw buffers. `reference` defines them all in NumPy; `cpu` and `gpu` override them."""

import functools

from netapix.backends.reference import Backend
from netapix.errors import ConfigError, suggestion

DEVICES = ("cpu", "gpu", "reference")


def get_backend(device: str = "cpu", threads: int | None = None) -> Backend:
    """The backend of a device. `threads` matters to the CPU only, and defaults to every usable core."""
    return _backend(device, threads if device == "cpu" else None)


@functools.cache
def _backend(device: str, threads: int | None) -> Backend:
    if device == "reference":
        return Backend()
    if device == "cpu":
        from netapix.backends.cpu.backend import CpuBackend

        return CpuBackend(threads)
    if device == "gpu":
        from netapix.backends.gpu.backend import GpuBackend

        return GpuBackend()
    raise ConfigError(f"unknown device '{device}'; {suggestion(device, DEVICES)}")
