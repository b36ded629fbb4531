"""scikit-learn estimators. `fit` generates a config for the table, as `netapix init` does, and trains it."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.config.parsing import parse_config
from netapix.errors import DataWarning, format_list, missing_extra
from netapix.features.classes import Classes, default_positive
from netapix.formats.tables.frames import from_frame
from netapix.recipes import tables
from netapix.recipes.recipe import InitOptions
from netapix.training.request import Request
from netapix.training.session import open_run

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils import check_consistent_length, check_random_state, column_or_1d
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_array, check_is_fitted, validate_data
except ImportError:
    raise missing_extra("netapix.sklearn", "scikit-learn", "sklearn") from None

__all__ = ["Classifier", "Regressor"]

_TARGET = "netapix target"  # the name of y's column
_WEIGHT = "netapix weight"
_GLOSSARY = "An estimator takes options and keys in `settings`, and a class is named here by its index in `classes_`."
_BATCH_SIZE = 64  # every batch is padded to this, since a prediction's last bits depend on the size of its batch


def _validate_sample_weight(sample_weight: Any, count: int) -> Array:
    if np.isscalar(sample_weight):
        sample_weight = np.full(count, sample_weight)
    weights = check_array(sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (count,):
        raise ValueError(f"sample_weight has the shape {weights.shape}, but there are {count} samples")
    if (weights < 0).any() or not weights.any():
        raise ValueError("sample_weight must have no negative number, and at least one non-zero")
    return np.asarray(weights)


@contextlib.contextmanager
def _reporting_warnings() -> Iterator[None]:
    """Raise the warnings of the block as `DataWarning`, since nobody reads an estimator's log."""
    with notices.recorded(warnings_only=True) as texts:
        yield
    for text in texts:
        warnings.warn(f"{text}. ({_GLOSSARY})", DataWarning, stacklevel=5)  # at the caller of `fit`


class _Estimator(BaseEstimator):  # type: ignore[misc]
    """What the classifier and the regressor share: validation, and training through the table recipe."""

    def __init__(
        self,
        *,
        epochs: int | None = None,
        folds: int | None = None,
        random_state: Any = 0,
        settings: dict[str, Any] | None = None,
    ) -> None:
        self.epochs = epochs
        self.folds = folds
        self.random_state = random_state
        self.settings = settings

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _validate_x(self, X: Any, reset: bool) -> dict[str, Any]:
        """The columns of X by name. A DataFrame's columns keep their dtypes, and any other X must be numeric."""
        if hasattr(type(X), "collect"):  # a LazyFrame
            X = X.collect()
        if hasattr(X, "columns") and len(X) and len(X.columns):
            validate_data(self, X, reset=reset, skip_check_array=True)
            columns = [column for _, column in X.items()] if hasattr(X, "items") else X.get_columns()
        else:
            columns = list(validate_data(self, X, reset=reset, ensure_all_finite="allow-nan", dtype=np.float64).T)
        names = getattr(self, "feature_names_in_", [f"x{index}" for index in range(len(columns))])
        return dict(zip(names, columns, strict=True))

    def _validate_y(self, y: Any, **options: Any) -> Array:
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        return column_or_1d(check_array(y, ensure_2d=False, input_name="y", **options), warn=True)

    def _fit(self, columns: dict[str, Any], y: Array, sample_weight: Any, task: str, **keys: Any) -> Self:
        """Write the recipe for these columns and train it, with `keys` in place of any such `settings`."""
        check_consistent_length(next(iter(columns.values())), y)
        seed = check_random_state(self.random_state).randint(2**31 - 1)
        settings = {"seed": seed, "epochs": self.epochs, "folds": self.folds} | (self.settings or {}) | keys
        extra_columns = {_TARGET: y}
        if sample_weight is not None:
            extra_columns[_WEIGHT] = _validate_sample_weight(sample_weight, len(y))
            settings["weight"] = _WEIGHT
        ignore = settings.pop("ignore", None)
        texts = {name: str(value) for name, value in settings.items() if value is not None}
        options = InitOptions(
            target=_TARGET, ignore=ignore, task=task, keys=texts, keeps_numbers=True, no_text_encoder=True
        )
        table = from_frame(columns | extra_columns, "X")
        with _reporting_warnings():
            self.config_ = tables.recipe(table, options).to_config("X", options.keys)
            with open_run(Request(parse_config(self.config_, "the recipe"), table)) as run:
                run.train()
        self.model_ = run.final_model()

        excluded = {*table.resolve_list(ignore), settings.get("split_group"), settings.get("weight")}
        unused = [name for name in columns if name not in {*excluded, *(self.model_.columns or ())}]
        if unused:
            message = f"left out {format_list(unused)}, since a constant or a different word in each row says nothing"
            warnings.warn(message, DataWarning, stacklevel=3)
        return self

    def _predict_outputs(self, X: Any) -> Array:
        check_is_fitted(self)
        return self.model_.predictor.predict(self._validate_x(X, reset=False), _BATCH_SIZE).astype(np.float64)


class Classifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """A classifier that takes a DataFrame as it is, with strings, dates and missing values.

    `folds=k` trains k copies of the network, each holding out one fold, and averages them. None leaves `epochs` or
    `folds` to the table recipe, and `settings` are further `[config]` keys. After `fit`, `config_` is the generated
    config's text and `model_` the `nx.Model`, whose classes are the indices into `classes_`.

    `sample_weight` is the config's `weight`. With `settings={"threshold": "recall:0.8"}`, `predict` follows that
    threshold, and a `positive` among the settings is one of the classes of y.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        columns = self._validate_x(X, reset=True)
        y = self._validate_y(y, dtype=None)
        check_classification_targets(y)
        self.classes_, class_indices = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("y has only one class, so there is nothing to learn")
        positive = self._positive_index(class_indices)
        return self._fit(columns, class_indices, sample_weight, "classes", positive=positive)

    def _positive_index(self, class_indices: Array) -> int | None:
        """The index of the positive class, if there are two. The recipe sees only indices, and so cannot choose."""
        names = [str(name) for name in self.classes_]
        positive = (self.settings or {}).get("positive")
        if positive is None:
            return names.index(default_positive(names, np.bincount(class_indices))) if len(names) == 2 else None
        for index, value in enumerate(self.classes_.tolist()):
            if positive in (value, names[index]):
                return index
        raise ValueError(f"positive={positive} is none of the classes {format_list(names)}")

    def predict_proba(self, X: Any) -> Array:
        outputs = self._predict_outputs(X)
        probabilities = np.zeros((len(outputs), len(self.classes_)))  # a class with no weight at all has no output
        probabilities[:, self._output_classes] = outputs / outputs.sum(axis=1, keepdims=True)
        return probabilities

    def predict(self, X: Any) -> Array:
        outputs = self._predict_outputs(X)
        target = self.model_.task.target
        assert isinstance(target, Classes)
        return self.classes_[self._output_classes[target.decide(outputs)]]

    @property
    def _output_classes(self) -> Array:
        """The index into `classes_` of each of the model's outputs."""
        return np.array(self.model_.classes, int)


class Regressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """A regressor for one number, which is otherwise like `Classifier`."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        columns = self._validate_x(X, reset=True)
        return self._fit(columns, self._validate_y(y, dtype=np.float64), sample_weight, "numbers")

    def predict(self, X: Any) -> Array:
        return self._predict_outputs(X)[:, 0]
