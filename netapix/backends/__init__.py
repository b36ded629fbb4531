"""Kernels on raw buffers. `reference` defines them all in NumPy; `cpu` and `gpu` override them."""

import functools

from netapix.backends.reference import Backend
from netapix.errors import ConfigError, suggestion

DEVICES = ("cpu", "gpu", "reference")


@functools.cache
def get_backend(device: str = "cpu", threads: int | None = None) -> Backend:
    """The backend of a device. `threads` matters to the CPU only, and defaults to every usable core."""
    if device == "reference":
        return Backend()
    if device == "cpu":
        from netapix.backends.cpu.backend import CpuBackend

        return CpuBackend(threads)
    raise ConfigError(f"unknown device '{device}'; {suggestion(device, DEVICES)}")
