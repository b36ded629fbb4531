"""scikit-learn estimators. `fit` generates a config for the table, as `netapix init` does, and trains it."""

from typing import Any, Self

import numpy as np

from netapix.backends.types import Array
from netapix.config.parsing import parse_config
from netapix.errors import missing_extra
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
_BATCH_SIZE = 64  # every batch is padded to this, since a prediction's last bits depend on the size of its batch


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

    def _fit(self, columns: dict[str, Any], y: Array, task: str) -> Self:
        check_consistent_length(next(iter(columns.values())), y)
        seed = check_random_state(self.random_state).randint(2**31 - 1)
        settings = {"seed": seed, "epochs": self.epochs, "folds": self.folds} | (self.settings or {})
        ignore = settings.pop("ignore", None)
        keys = {name: str(value) for name, value in settings.items() if value is not None}
        options = InitOptions(target=_TARGET, ignore=ignore, task=task, keys=keys)
        table = from_frame(columns | {_TARGET: y}, "X")
        self.config_ = tables.recipe(table, options).to_config("X", options.keys)
        request = Request(parse_config(self.config_, "the recipe"), table)
        with open_run(request) as run:
            run.train()
        self.model_ = run.final_model()
        return self

    def _predict_outputs(self, X: Any) -> Array:
        check_is_fitted(self)
        return self.model_.predictor.predict(self._validate_x(X, reset=False), _BATCH_SIZE).astype(np.float64)


class Classifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """A classifier that takes a DataFrame as it is, with strings, dates and missing values.

    `folds=k` trains k copies of the network, each holding out one fold, and averages them. None leaves `epochs` or
    `folds` to the table recipe, and `settings` are further `[config]` keys. After `fit`, `config_` is the generated
    config's text and `model_` the `nx.Model`, whose classes are the indices into `classes_`.
    """

    def fit(self, X: Any, y: Any) -> Self:
        columns = self._validate_x(X, reset=True)
        y = self._validate_y(y, dtype=None)
        check_classification_targets(y)
        self.classes_, class_indices = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("y has only one class, so there is nothing to learn")
        return self._fit(columns, class_indices, "classes")

    def predict_proba(self, X: Any) -> Array:
        outputs = self._predict_outputs(X)
        return outputs / outputs.sum(axis=1, keepdims=True)

    def predict(self, X: Any) -> Array:
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]


class Regressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """A regressor for one number, which is otherwise like `Classifier`."""

    def fit(self, X: Any, y: Any) -> Self:
        return self._fit(self._validate_x(X, reset=True), self._validate_y(y, dtype=np.float64), "numbers")

    def predict(self, X: Any) -> Array:
        return self._predict_outputs(X)[:, 0]
