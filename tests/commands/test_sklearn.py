import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks

import netapix as nx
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


def test_a_feature_that_counts_up_is_used_and_one_that_is_left_out_is_named():
    noise = np.random.default_rng(0).normal(size=(120, 4))
    x = pd.DataFrame(noise, columns=list("abcd")).assign(step=range(120), code=[f"k{row}" for row in range(120)])
    with pytest.warns(nx.DataWarning) as caught:
        regressor = Regressor(epochs=25, folds=2).fit(x, 2.5 * x["step"])
    assert regressor.score(x, 2.5 * x["step"]) > 0.9
    assert any("left out code" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(("names", "settings"), [(("fraud", "ok"), {}), ((0, 7), {"positive": 0})])
def test_predict_follows_a_threshold(names, settings):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(4000, 2))
    y = np.where(generator.random(4000) < 1 / (1 + np.exp(2.7 - 1.2 * x[:, 0])), *names)
    classifier = Classifier(epochs=4, folds=3, settings={"threshold": "recall:0.8"} | settings).fit(x[:2000], y[:2000])
    assert 0.7 < np.mean(classifier.predict(x[2000:])[y[2000:] == names[0]] == names[0]) < 0.9
