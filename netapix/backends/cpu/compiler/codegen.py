"""Optimizes LLVM IR into object code, and loads that into this process."""

import functools
import hashlib
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from netapix.backends.cpu.compiler import target


def load_object(symbol: str, code: bytes) -> int:
    """Link object code into this process, and return the address of its function `symbol`."""
    _jit_engine().add_object_file(llvm.ObjectFileRef.from_data(code))
    _jit_engine().finalize_object()
    return _jit_engine().get_function_address(symbol)


@functools.cache
def version() -> str:
    """The cache's key: a hash of the compiler's version, the processor and the backend's sources."""
    digest = hashlib.sha256(repr((llvmlite.__version__, target.TRIPLE, target.CPU, target.FEATURES)).encode())
    backends = Path(__file__).parents[2]
    for source in sorted([*backends.glob("*.py"), *backends.glob("cpu/**/*.py")]):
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


def compile_object(symbol: str, sources: list[str]) -> bytes:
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
