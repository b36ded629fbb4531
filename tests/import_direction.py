"""Checks the package's imports and names. `make lint` runs it.

Imports point only down LAYERS, never in a circle, and never to another package's underscored name. Each heavy
dependency has one home, and no two classes share a name.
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
    "python_calamine": ["formats"], "sklearn": ["sklearn"], "optuna": ["tuning"], "starlette": ["web/server"],
    "uvicorn": ["web/server"], "jinja2": ["web/pages"], "huggingface_hub": ["pretrained/hub"],
    "tokenizers": ["formats/tokenizer"], "py3langid": ["recipes/languages"],
    "defusedxml": ["formats/annotations/voc"], "yaml": ["formats/annotations/yolo"], "pycocotools": [],
    "transformers": [], "sentence_transformers": [],
    "nncf": [], "openvino": [], "catboost": [], "lightgbm": [], "pandas": [], "torch": [], "jax": [], "pickle": [],
}  # fmt: skip


LIBRARY_NAMES = {"_replace", "_asdict", "_fields", "_exit", "_GeneratorContextManager"}


def imported(source):
    """Every dotted name that a module imports, also inside functions and for the type checker."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def violations(module, source):
    """Imports that point up or sideways, or take a library out of its home. `module` is a path like `nn/graph`."""
    level = {name: index for index, names in enumerate(LAYERS) for name in names}
    package = module.split("/")[0]
    for name in imported(source):
        library, imported_package, *_ = f"{name}.__init__".split(".")
        is_upward = library == "netapix" and imported_package != package and level[imported_package] <= level[package]
        is_away_from_home = library in HOMES and not module.startswith(tuple(HOMES[library]))
        if is_upward or is_away_from_home:
            yield f"netapix/{module}.py must not import {name}"


def circle(modules):
    """A message about some modules that import each other in a circle, if any do."""
    dependencies = defaultdict(set)
    for module, source in modules.items():
        for name in imported(source):
            path = name.removeprefix("netapix.").replace(".", "/")
            parent, _, _ = path.rpartition("/")
            dependencies[module] |= {path, parent} & modules.keys()
    try:
        graphlib.TopologicalSorter(dependencies).prepare()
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
        for name in sorted(used - defined[module.split("/")[0]] - LIBRARY_NAMES):
            if name.startswith("_") and not name.endswith("__"):
                yield f"netapix/{module}.py uses {name}, which belongs to another package"


def shared_class_names(modules):
    """Names that several modules give to a class, so that a reader of a traceback could not tell which is meant."""
    homes = defaultdict(list)
    for module, source in modules.items():
        for node in ast.parse(source).body:
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(module)
    for name, defining_modules in homes.items():
        if len(defining_modules) > 1:
            yield f"{name} names a class in each of {', '.join(defining_modules)}"


if __name__ == "__main__":
    modules = {
        path.relative_to(PACKAGE).with_suffix("").as_posix(): path.read_text("utf-8") for path in PACKAGE.rglob("*.py")
    }
    problems = [violation for module, source in modules.items() for violation in violations(module, source)]
    problems += [*circle(modules), *borrowed_names(modules), *shared_class_names(modules)]
    if problems:
        sys.exit("\n".join(problems))
    print(f"Imports point down in all {len(modules)} modules.")
