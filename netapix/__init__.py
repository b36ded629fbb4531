"""netapix: a fast neural-network trainer, and the small library under it.

The public names are those listed here and in `nn`, `functional` and `optim`. They are imported on first use, so that
the command line starts quickly.
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "1.0.0"

if TYPE_CHECKING:
    from netapix import functional, nn, optim
    from netapix.api import batches, load, save, split_train_test, train
    from netapix.autograd.custom import check_gradients, operation
    from netapix.autograd.graph import no_grad
    from netapix.autograd.joins import concatenate, maximum, minimum, stack, where
    from netapix.autograd.tensor import Tensor
    from netapix.errors import (
        ConfigError,
        DataError,
        DataWarning,
        GradientError,
        NetapixError,
        RecordingError,
        ShapeError,
        TrainingError,
        UnavailableError,
        WeightsError,
    )
    from netapix.model.model import Model

__all__ = [
    "ConfigError", "DataError", "DataWarning", "GradientError", "Model", "NetapixError", "RecordingError",
    "ShapeError", "Tensor", "TrainingError", "UnavailableError", "WeightsError", "batches", "check_gradients",
    "concatenate", "functional", "load", "maximum", "minimum", "nn", "no_grad", "operation", "optim", "save",
    "split_train_test", "stack", "train", "where",
]  # fmt: skip

if not TYPE_CHECKING:

    def __getattr__(name):
        if name in ("functional", "nn", "optim"):
            return importlib.import_module(f"netapix.{name}")
        if name in __all__:
            # The lightest modules come first.
            for module_name in (
                "errors",
                "autograd.graph",
                "autograd.tensor",
                "autograd.joins",
                "autograd.custom",
                "api",
            ):
                module = importlib.import_module(f"netapix.{module_name}")
                if hasattr(module, name):
                    globals()[name] = getattr(module, name)
                    return globals()[name]
        raise AttributeError(f"module 'netapix' has no attribute '{name}'")

    def __dir__():
        return __all__
