import numpy as np
import pandas as pd
import polars as pl
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks

from netapix.sklearn import Classifier, Regressor
from tests.commands.test_mixed_tables import orders


@parametrize_with_checks(
    [Classifier(epochs=10, folds=1), Regressor(epochs=10, folds=1)],
    expected_failed_checks=lambda estimator: {
        "check_sample_weight_equivalence_on_dense_data": "as in any stochastic learner, it holds only on average"
    },
)
def test_estimator_checks(estimator, check):
    check(estimator)


def test_a_frame_of_words_and_gaps_in_a_pipeline_under_cross_validation():
    x = pd.DataFrame(orders())
    y = np.where(x.pop("fee") > 18, "dear", "cheap")
    pipeline = make_pipeline(FunctionTransformer(), Classifier(epochs=15, folds=2))
    assert cross_val_score(pipeline, x, y, cv=2).min() > 0.85


def test_a_lazy_frame_is_collected():
    frame = pl.DataFrame({"a": np.linspace(0, 1, 40), "b": np.arange(40) % 3})
    regressor = Regressor(epochs=2, folds=2).fit(frame.lazy(), frame["a"])
    np.testing.assert_array_equal(regressor.predict(frame.lazy()), regressor.predict(frame))
