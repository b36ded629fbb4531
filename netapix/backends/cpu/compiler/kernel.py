"""`Kernel`, and the compilation of kernels to machine code through a cache on disk.

numba's own cache needs numba imported, misses changes in a kernel's helpers, and fails on a damaged file. This cache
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

compile_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # a fork during a compilation would leave LLVM's locks taken in the child
    os.register_at_fork(
        before=compile_lock.acquire, after_in_parent=compile_lock.release, after_in_child=compile_lock.release
    )


class Kernel:
    """Decorates a function that is written with `simd`, to compile it on first use. Its annotations give its types."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self.name = f"{function.__module__.rpartition('.')[2]}_{function.__name__}"
        self.annotations = tuple(
            annotation for name, annotation in function.__annotations__.items() if name != "return"
        )

    def address(self, *constants: int) -> int:
        """The address of the machine code for these values of the arguments that are annotated `Constant`.

        Those are compiled in, as template parameters are, so each combination is a function of its own.
        """
        return machine_code(self.name, constants, self._generate_ir)

    def _generate_ir(self, symbol: str, constants: Sequence[int]) -> list[str]:
        _announce_once()
        from netapix.backends.cpu.compiler import lowering

        return lowering.kernel_ir(symbol, self.function, self.annotations, constants)


_addresses: dict[tuple[str, tuple[int, ...]], int] = {}


def machine_code(name: str, constants: tuple[int, ...], generate: Callable[[str, Sequence[int]], list[str]]) -> int:
    """The address of a function. `generate(symbol, constants)` gives its LLVM modules if the cache lacks it."""
    address = _addresses.get((name, constants))
    if address is not None:
        return address
    with compile_lock:
        if (name, constants) not in _addresses:
            symbol = "_".join(map(str, ("netapix", name, *constants)))
            path = f"{version()}/{symbol}.o"
            code = cache.read(path)
            if code is None:
                code = _compile_object(symbol, generate(symbol, constants))
                cache.write(path, code)
            _jit_engine().add_object_file(llvm.ObjectFileRef.from_data(code))
            _jit_engine().finalize_object()
            _addresses[name, constants] = _jit_engine().get_function_address(symbol)
        return _addresses[name, constants]


@functools.cache
def _announce_once() -> None:
    notices.note("Compiling kernels for this processor; later runs start at once.")


@functools.cache
def version() -> str:
    """The cache's key: a hash of the compiler's version, the processor and the backend's sources."""
    digest = hashlib.sha256(repr((llvmlite.__version__, target.TRIPLE, target.CPU, target.FEATURES)).encode())
    backends = Path(__file__).parents[2]
    for source in sorted([*backends.glob("*.py"), *backends.glob("cpu/*/*.py")]):
        digest.update(source.read_bytes())
    return f"{target.NAME}-{digest.hexdigest()[:16]}"


def _new_target_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    return llvm.Target.from_triple(target.TRIPLE).create_target_machine(
        target.CPU, target.FEATURES, opt=3, reloc=_relocation_model(), codemodel="jitdefault", jit=True
    )


def _relocation_model() -> str:
    """The relocation model that numba uses for code that is loaded at run time."""
    if target.IS_X86:
        return "static"
    is_powerpc = target.TRIPLE.startswith("p")
    return "pic" if is_powerpc else "default"


_target_machine = functools.cache(_new_target_machine)


@functools.cache
def _jit_engine() -> Any:
    # An engine takes ownership of its target machine, so it gets one of its own.
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_target_machine())
    # Never dispose of it: threads may be inside its code until the process ends.
    engine.detach = lambda: None
    engine.close = lambda: None
    return engine


def _compile_object(symbol: str, sources: list[str]) -> bytes:
    """Link these LLVM modules, inline everything into the function `symbol`, and return its object code."""
    module, *dependencies = (llvm.parse_assembly(source) for source in sources)
    module.triple = target.TRIPLE
    module.data_layout = str(_target_machine().target_data)
    for dependency in dependencies:
        dependency.triple = module.triple
        dependency.data_layout = module.data_layout
        module.link_in(dependency)

    for function in module.functions:
        if function.name != symbol and not function.is_declaration:
            function.linkage = "internal"
            function.add_function_attribute("alwaysinline")
    for variable in module.global_variables:
        if not variable.is_declaration:
            variable.linkage = "internal"

    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = True
    passes = llvm.create_pass_builder(_target_machine(), options)
    passes.getModulePassManager().run(module, passes)

    for function in module.functions:
        # Only a kernel that can raise an exception calls into numba, which a later process will not have loaded.
        if function.is_declaration and function.name.startswith(("numba", "Py", "NRT")):
            raise RuntimeError(f"kernel {symbol} can raise an exception: it needs {function.name}")
    return _target_machine().emit_object(module)
