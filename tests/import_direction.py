"""Holds that imports point only down the list of packages, never in a circle, and never to an underscored name;
and that each heavy dependency has one home.
"""

import ast
import graphlib
import sys
from collections import defaultdict
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "netapix"
LAYERS = [
    {"__init__", "__main__"}, {"cli", "sklearn"}, {"api", "web", "tuning", "recipes", "datasets", "inspection"},
    {"tools", "evaluation", "training"}, {"data", "pretrained"}, {"onnx"}, {"model"}, {"inference", "config"},
    {"features"}, {"optim", "plotting", "streams"}, {"nn", "functional"}, {"autograd"}, {"backends"}, {"formats"},
    {"limits", "spec"}, {"errors", "machine", "notices", "__version__"},
]  # fmt: skip
HOMES = {
    "click": ["cli"], "rich": ["cli"], "matplotlib": ["plotting", "tools/loss_plot"], "onnx": ["onnx"],
    "mpi4py": ["training"], "scipy": ["optim"], "numba": ["backends/cpu/compiler/lowering"],
    "llvmlite": ["backends/cpu"], "cupy": ["backends/gpu"], "PIL": ["formats"], "bs4": ["formats"],
    "pillow_heif": ["formats"], "safetensors": ["formats"], "platformdirs": ["machine"], "polars": ["formats"],
    "python_calamine": ["formats"], "sklearn": ["sklearn"], "optuna": ["tuning/search"], "starlette": ["web/server"],
    "uvicorn": ["web/server"], "jinja2": ["web/pages"], "huggingface_hub": ["pretrained/hub"],
    "transformers": [], "catboost": [], "lightgbm": [], "pandas": [], "torch": [], "jax": [], "pickle": [],
}  # fmt: skip


LIBRARIES_OWN = {"_replace", "_asdict", "_fields", "_exit", "_GeneratorContextManager"}


def imported(source, with_hints=True):
    tree = ast.parse(source)
    if not with_hints:
        tree.body = [node for node in tree.body if getattr(getattr(node, "test", None), "id", "") != "TYPE_CHECKING"]
    for node in ast.walk(tree):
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


def circle(modules):
    """Some modules that import each other in a circle, if any do."""
    needs = {}
    for module, source in modules.items():
        names = [name.removeprefix("netapix.").replace(".", "/") for name in imported(source, with_hints=False)]
        needs[module] = {own for name in names for own in (name, name.rpartition("/")[0]) if own in modules}
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        return [f"these import each other in a circle: {', '.join(error.args[1])}"]
    return []


def borrowed_names(modules):
    """Uses of an underscored attribute or name that the module's own package does not define."""
    trees = {module: ast.parse(source) for module, source in modules.items()}
    defined = defaultdict(set)
    for module, tree in trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) or isinstance(getattr(node, "ctx", None), ast.Store):
                defined[module.split("/")[0]].update(getattr(node, field, "") for field in ("name", "attr", "id"))
    for module, tree in trees.items():
        used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        used |= {name.rpartition(".")[2] for name in imported(modules[module])}
        for name in sorted(used - defined[module.split("/")[0]] - LIBRARIES_OWN):
            if name.startswith("_") and not name.endswith("__"):
                yield f"netapix/{module}.py uses {name}, which belongs to another package"


if __name__ == "__main__":
    modules = {
        path.relative_to(PACKAGE).with_suffix("").as_posix(): path.read_text("utf-8") for path in PACKAGE.rglob("*.py")
    }
    found = [violation for module, source in modules.items() for violation in violations(module, source)]
    found += [*circle(modules), *borrowed_names(modules)]
    sys.exit("\n".join(found) or print(f"Imports point down in all {len(modules)} modules."))
