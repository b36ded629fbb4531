"""Kernels to machine code, through a cache on disk.

numba's own cache needs numba imported, misses changes in a kernel's helpers, and fails on a damaged file. This one
holds bare object code under a hash of all the backend's sources and the processor. A file that is missing, damaged
or cannot be written only costs a compilation.
"""

import functools
import hashlib
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from netapix import notices
from netapix.backends.cpu.compiler import target
from netapix.formats import cache

compiling = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child of a thread that was inside LLVM would find its locks taken for ever
    os.register_at_fork(before=compiling.acquire, after_in_parent=compiling.release, after_in_child=compiling.release)


class Kernel:
    """A function in the language of `simd`, compiled on first use. Its annotations are its machine signature."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self.name = f"{function.__module__.rpartition('.')[2]}_{function.__name__}"
        self.annotations = tuple(kind for name, kind in function.__annotations__.items() if name != "return")

    def address(self, *constants: int) -> int:
        return machine_code(self.name, constants, self._modules)

    def _modules(self, symbol: str, constants: Sequence[int]) -> list[str]:
        _announce()
        from netapix.backends.cpu.compiler import lowering

        return lowering.modules(symbol, self.function, self.annotations, constants)


_addresses: dict[tuple[str, tuple[int, ...]], int] = {}


def machine_code(name: str, constants: tuple[int, ...], generate: Callable[[str, Sequence[int]], list[str]]) -> int:
    """The address of a function. `generate(symbol, constants)` gives its LLVM modules if the cache lacks it."""
    if address := _addresses.get((name, constants)):
        return address
    with compiling:
        if (name, constants) not in _addresses:
            symbol = "_".join(map(str, ("netapix", name, *constants)))
            path = f"{version()}/{symbol}.o"
            code = cache.read(path)
            if code is None:
                code = _assemble(symbol, generate(symbol, constants))
                cache.write(path, code)
            _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
            _engine().finalize_object()
            _addresses[name, constants] = _engine().get_function_address(symbol)
        return _addresses[name, constants]


@functools.cache
def _announce() -> None:
    notices.note("Compiling kernels for this processor; later runs start at once.")


@functools.cache
def version() -> str:
    key = hashlib.sha256(repr((llvmlite.__version__, target.TRIPLE, target.CPU, target.FEATURES)).encode())
    backends = Path(__file__).parents[2]
    for source in sorted([*backends.glob("*.py"), *backends.glob("cpu/*/*.py")]):
        key.update(source.read_bytes())
    return f"{target.NAME}-{key.hexdigest()[:16]}"


def _new_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # These are the relocation models that numba uses for code that is loaded at run time.
    relocation = "static" if target.IS_X86 else "pic" if target.TRIPLE.startswith("p") else "default"
    return llvm.Target.from_triple(target.TRIPLE).create_target_machine(
        target.CPU, target.FEATURES, opt=3, reloc=relocation, codemodel="jitdefault", jit=True
    )


_machine = functools.cache(_new_machine)


@functools.cache
def _engine() -> Any:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine())
    engine.detach = engine.close = lambda: None  # threads may be inside its code until the process ends
    return engine


def _assemble(symbol: str, sources: list[str]) -> bytes:
    module, *others = (llvm.parse_assembly(source) for source in sources)
    module.triple = target.TRIPLE
    module.data_layout = str(_machine().target_data)
    for other in others:
        other.triple = module.triple
        other.data_layout = module.data_layout
        module.link_in(other)
    for function in module.functions:
        if function.name != symbol and not function.is_declaration:
            function.linkage = "internal"
            function.add_function_attribute("alwaysinline")
    for variable in module.global_variables:
        if not variable.is_declaration:
            variable.linkage = "internal"
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = True
    passes = llvm.create_pass_builder(_machine(), options)
    passes.getModulePassManager().run(module, passes)
    for function in module.functions:
        # Only a kernel that can raise an exception calls into numba, which a later process will not have loaded.
        if function.is_declaration and function.name.startswith(("numba", "Py", "NRT")):
            raise RuntimeError(f"kernel {symbol} can raise an exception: it needs {function.name}")
    return _machine().emit_object(module)
