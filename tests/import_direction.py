"""Holds that imports point only down the list of packages, and that each heavy dependency has one home."""

import ast
import sys
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "netapix"
LAYERS = [
    {"__init__", "__main__"}, {"cli"}, {"tools", "api"}, {"training"}, {"data"}, {"model"},
    {"nn", "optim", "functional"}, {"autograd"}, {"backends"}, {"formats"}, {"limits"},
    {"errors", "machine", "notices", "__version__"},
]  # fmt: skip
HOMES = {
    "click": ["cli"], "rich": ["cli"], "matplotlib": ["tools"], "onnx": ["tools"], "mpi4py": ["training"],
    "scipy": ["optim"], "numba": ["backends/cpu/lowering"], "llvmlite": ["backends/cpu"], "cupy": ["backends/gpu"],
    "PIL": ["formats"], "charset_normalizer": ["formats"], "torch": [], "jax": [], "pickle": [],
}  # fmt: skip


def imported(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def violations(module, source):
    """`module` is a path within the package, without its suffix."""
    level = {name: index for index, names in enumerate(LAYERS) for name in names}
    own = module.split("/")[0]
    for name in imported(source):
        top, second, *_ = f"{name}.__init__".split(".")
        upward = top == "netapix" and second != own and level[second] <= level[own]
        if upward or (top in HOMES and not module.startswith(tuple(HOMES[top]))):
            yield f"netapix/{module}.py must not import {name}"


if __name__ == "__main__":
    modules = {
        path.relative_to(PACKAGE).with_suffix("").as_posix(): path.read_text("utf-8") for path in PACKAGE.rglob("*.py")
    }
    found = [violation for module, source in modules.items() for violation in violations(module, source)]
    sys.exit("\n".join(found) or print(f"Imports point down in all {len(modules)} modules."))
