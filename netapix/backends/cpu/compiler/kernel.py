"""`Kernel`, whose machine code comes from a cache on disk, or else is compiled in the background.

A plan calls a kernel through its *entry*, a word that holds the code's address once that is loaded. So planning never
waits for the compiler, and all the kernels that a recording lacks are compiled side by side.

numba's own cache needs numba imported, misses changes in a kernel's helpers, and fails on a damaged file. This cache
holds bare object code under a hash of all the backend's sources and the processor. A file that is missing, damaged
or cannot be written only costs a compilation.
"""

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from netapix import notices
from netapix.backends.cpu.compiler import codegen
from netapix.formats import cache

if TYPE_CHECKING:
    from concurrent.futures import Future

    from netapix.backends.cpu.compiler.compile_pool import CompilePool

compile_lock = threading.RLock()


class Kernel:
    """Decorates a function that is written with `simd`, to compile it on first use. Its annotations give its types."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.name = f"{function.__module__.rpartition('.')[2]}_{function.__name__}"
        self.annotations = tuple(
            annotation for name, annotation in function.__annotations__.items() if name != "return"
        )

    def entry(self, *constants: int) -> int:
        """The address of the entry for these values of the arguments that are annotated `Constant`.

        Those are compiled in, as template parameters are, so each combination is a function of its own. Call
        `load_pending` before the entry is used.
        """
        variant = Variant(self, constants)
        if variant not in _entries:
            _add_entry(variant)
        return ctypes.addressof(_entries[variant])

    def address(self, *constants: int) -> int:
        """The address of the machine code itself, which this waits for."""
        entry = self.entry(*constants)
        load_pending()
        return ctypes.c_int64.from_address(entry).value

    def generate_ir(self, symbol: str, constants: Sequence[int]) -> list[str]:
        """The LLVM modules of a function named `symbol`."""
        from netapix.backends.cpu.compiler import lowering

        return lowering.kernel_ir(symbol, self.function, self.annotations, constants)


class IrKernel(Kernel):
    """Decorates a function that takes a symbol and the constants, and writes a kernel's LLVM modules itself."""

    def generate_ir(self, symbol: str, constants: Sequence[int]) -> list[str]:
        return self.function(symbol, constants)


class Variant(NamedTuple):
    """A kernel with the values of its constants: one function of machine code."""

    kernel: Kernel
    constants: tuple[int, ...]

    @property
    def symbol(self) -> str:
        return "_".join(map(str, ("netapix", self.kernel.name, *self.constants)))

    @property
    def cache_name(self) -> str:
        return f"{codegen.version()}/{self.symbol}.o"

    def compile(self) -> bytes:
        """Its object code."""
        return codegen.compile_object(self.symbol, self.kernel.generate_ir(self.symbol, self.constants))


_entries: dict[Variant, ctypes.c_int64] = {}
_pending: "dict[Variant, Future[bytes | None] | None]" = {}  # those whose entries are still empty


def load_pending() -> None:
    """Wait for the kernels that are being compiled, and fill in their entries.

    One that fails stays pending, and raises again each time, since a call through an empty entry would crash.
    """
    if not _pending:
        return
    _announce_once()
    with compile_lock:
        for variant, future in list(_pending.items()):
            # What another process could not compile is compiled here, which also raises any error in the kernel.
            code = (future and future.result()) or variant.compile()
            _entries[variant].value = codegen.load_object(variant.symbol, code)
            cache.write(variant.cache_name, code)
            del _pending[variant]


def _add_entry(variant: Variant) -> None:
    with compile_lock:
        if variant in _entries:  # another thread was first
            return
        code = cache.read(variant.cache_name)
        if code is None:
            function = variant.kernel.function
            _pending[variant] = _compile_pool().submit(function.__module__, function.__name__, variant.constants)
        _entries[variant] = ctypes.c_int64(0 if code is None else codegen.load_object(variant.symbol, code))


@functools.cache
def _compile_pool() -> "CompilePool":
    from netapix.backends.cpu.compiler.compile_pool import CompilePool

    return CompilePool()


@functools.cache
def _announce_once() -> None:
    notices.note("Compiling kernels for this processor; later runs start at once.")


def _after_fork_in_child() -> None:
    """A child inherits no threads, so nothing would finish its parent's compilations."""
    _compile_pool.cache_clear()
    _pending.update(dict.fromkeys(_pending))
    compile_lock.release()


if hasattr(os, "register_at_fork"):  # a fork during a compilation would leave LLVM's locks taken in the child
    os.register_at_fork(
        before=compile_lock.acquire, after_in_parent=compile_lock.release, after_in_child=_after_fork_in_child
    )
