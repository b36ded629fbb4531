"""What a sample holds, and the arithmetic of priors and quantiles."""

import numpy as np
import pandas as pd
import pytest

import netapix as nx
from netapix.backends.types import Loss
from netapix.config.settings import Settings
from netapix.data.source import ReadOptions
from netapix.data.sources import open_source
from netapix.features.series import quantiles
from netapix.features.series.forecast import Forecast
from netapix.features.series.spikes import without_spikes
from netapix.features.series.theta import theta_forecast
from netapix.features.target import Head
from netapix.spec import Spec
from netapix.training.split import DataSplit
from tests.series.support import days, shops

SETTINGS = Settings(
    time="day", series="shop", target="sales,visits", future="price", horizon=5, window=14, season=7,
    scaling="series", prior="theta", holdout="latest", validation=0.2,
)  # fmt: skip


def two_shops():
    generator = np.random.default_rng(0)
    frame = shops({"a": 100, "b": 3}, 60)
    frame = frame.assign(visits=generator.poisson(5, 120), price=generator.random(120), staff=generator.random(120))
    frame.loc[[20, 21, 70], "sales"] = np.nan
    frame.loc[:24, "visits"] = np.nan
    return frame.drop(index=[33, 90]).iloc[:-9]


def samples_of(frame):
    """The samples to train on, by one schema for every frame."""
    task = open_source(two_shops(), ReadOptions(SETTINGS)).task
    return open_source(frame, ReadOptions(SETTINGS, task=task)).load(task)


@pytest.mark.parametrize("cut", [12, 21, 24, 34, 45])
def test_nothing_from_the_predicted_steps_reaches_an_input_but_what_is_known_ahead(cut):
    frame = two_shops()
    before = samples_of(frame)
    is_later = frame.day >= days(1, cut)[0]
    is_unaffected = before.backtest.starts <= cut
    for name in ("sales", "visits", "staff", "price"):
        after = samples_of(frame.assign(**{name: frame[name] + 1000 * is_later}))
        is_equal = np.isclose(before.first_input, after.first_input, rtol=1e-12, equal_nan=True).all(axis=1)
        assert not is_equal[~is_unaffected].all()
        assert is_equal[is_unaffected].all() == (name != "price")


def test_each_series_holds_out_its_own_last_steps_and_no_training_target_lies_there():
    samples = samples_of(two_shops())
    backtest = samples.backtest
    train, validation = DataSplit(samples, SETTINGS).indices()
    assert len(train) + len(validation) == len(samples)
    hidden = backtest.without_held_out(samples.targets, validation)
    np.testing.assert_array_equal(hidden[validation], samples.targets[validation])
    for series in (0, 1):
        in_series = np.flatnonzero(backtest.series_indices == series)
        held_out = np.intersect1d(in_series, validation)
        assert held_out.tolist() == in_series[-len(validation) // 2 :].tolist()
        trained_on = hidden[np.intersect1d(in_series, train), ::2]
        assert not np.isin(trained_on, samples.targets[held_out, ::2]).any()
        assert samples.targets[held_out[0] - 1, 0] in trained_on


def test_the_network_sees_the_same_at_any_scale_and_level():
    frame = shops({"a": 1}, 60)
    frame["sales"] -= 5  # below 0, where the season is additive at any level
    settings = Settings(time="day", target="sales", ignore="shop", horizon=3, season=7, scaling="series", prior="theta")
    encoded = []
    for sales in (frame.sales - 1e3, 1e-9 * (frame.sales - 1e3), frame.sales - 1e9):
        source = open_source(frame.assign(sales=sales), ReadOptions(settings))
        encoded.append(source.task.input.encode(source.load(source.task).first_input))
    np.testing.assert_allclose(encoded[1], encoded[0], atol=1e-4)
    np.testing.assert_allclose(encoded[2], encoded[0], atol=1e-4)


def theta(values, period, horizon):
    return theta_forecast(values[None], np.ones((1, len(values)), bool), period, horizon)[0]


def test_theta_repeats_a_season_and_goes_on_with_half_a_trend():
    pattern = np.array([3.0, 9, 4, 1])
    np.testing.assert_allclose(theta(np.tile(pattern, 10), 4, 6), np.resize(pattern, 6), rtol=1e-6)
    np.testing.assert_allclose(theta(np.tile(pattern - 5, 10), 4, 6), np.resize(pattern - 5, 6), atol=1e-6)
    np.testing.assert_allclose(theta(np.arange(40.0), 1, 3), [39.5, 40, 40.5], atol=0.01)
    np.testing.assert_array_equal(theta(np.zeros(40), 4, 2), 0)


def test_theta_finds_no_season_in_noise_and_keeps_one_through_an_outlier():
    noise = np.random.default_rng(0).normal(size=(200, 120))
    assert theta_forecast(noise, np.ones(noise.shape, bool), 12, 12).std(axis=1).mean() < 0.1
    values = 100 + np.tile([10.0, -10, 0, 0], 10)
    values[-7] = 20
    np.testing.assert_allclose(theta(values, 4, 4), [110, 90, 100, 100], atol=8)


def test_theta_ignores_what_was_filled_in_before_a_series_starts():
    values = np.random.default_rng(0).uniform(5, 9, 48)
    forecasts = []
    for padding in (12, 72):
        padded = np.pad(values, (padding, 0), "edge")[None]
        forecasts.append(theta_forecast(padded, np.arange(padded.size)[None] >= padding, 12, 6))
    np.testing.assert_allclose(*forecasts)


@pytest.mark.parametrize(
    ("period", "noise", "peaks", "cut"),
    [
        (7, 1, {69: 900, 40: 700}, [40, 69]),  # bulk orders
        (7, 0, {69: 900}, [69]),
        (7, 1, {30: -900}, [30]),
        (7, 1, {68: 900, 69: 900}, []),  # a new level
        (35, 1, {30: 200, 65: 500}, []),  # a season's peak
        (70, 1, {65: 500}, []),  # which may be one
    ],
)
def test_only_lone_values_are_spikes(period, noise, peaks, cut):
    values = 100 + noise * np.random.default_rng(0).uniform(-1, 1, (1, 70, 1))
    values[0, list(peaks), 0] = list(peaks.values())
    cleaned = without_spikes(values, np.ones(values.shape, bool), period, np.ones(1))
    assert np.flatnonzero(cleaned != values).tolist() == cut
    assert (abs(cleaned[0, cut] - 100) < 3).all()


LEVELS = 0.05, 0.2, 0.5, 0.7, 0.95
TARGET = Forecast(spec=Spec.of(3 * 6 * 2), columns=("a", "b"), levels=LEVELS, nonnegative=("b",))


def test_quantiles_never_cross_whatever_the_network_gives():
    generator = np.random.default_rng(0)
    target = TARGET.replace(factors=tuple(generator.uniform(0.1, 9, 10)))
    decoded = target.decode_batch(generator.normal(0, 5, (500, 36)).astype(np.float32), {}).reshape(500, 6, 3, 2)
    assert (np.diff(decoded[:, 1:], axis=1) >= 0).all()
    np.testing.assert_array_equal(decoded[:, 0], decoded[:, 3])
    assert decoded[..., 0].min() < 0 == decoded[..., 1].min()


def test_calibration_gives_each_target_its_coverage():
    residuals = np.random.default_rng(0).normal(size=(4000, 3, 1, 2)) * [3, 0.2]
    residuals[::2, 2] = np.nan
    offsets = quantiles.to_offsets(np.zeros((4000, 3, 2, 2)), (0.1, 0.9))
    factors = quantiles.fit_factors(offsets, residuals, (0.1, 0.9), horizon_count=1000)
    np.testing.assert_allclose(factors, [[3, 0.2], [3, 0.2]], rtol=0.03)


def test_the_loss_is_the_mean_error_plus_the_pinball_loss_and_has_its_gradient():
    pinball = pytest.importorskip("sklearn.metrics").mean_pinball_loss
    generator = np.random.default_rng(0)
    outputs = generator.normal(size=(4, 3, 6, 2))
    truth = generator.normal(size=(4, 3, 2))
    truth[1, 2] = np.nan
    present = ~np.isnan(truth)

    def expected(forecast, log_widths):
        bounds = outputs[:, :, :1] + quantiles.to_offsets(log_widths, LEVELS)
        terms = [pinball(truth[present], bounds[:, :, i][present], alpha=level) for i, level in enumerate(LEVELS)]
        return present.mean() * (abs(truth - forecast)[present].mean() + np.mean(terms))

    tensor = nx.Tensor(outputs.reshape(4, -1), requires_grad=True)
    loss = TARGET.loss(tensor, nx.Tensor(truth.reshape(4, -1)), Head(TARGET.spec, "linear", Loss("mae")), None)
    loss.backward()
    assert loss.item() == pytest.approx(expected(outputs[:, :, 0], outputs[:, :, 1:]), rel=1e-5)
    direction = 1e-6 * generator.normal(size=outputs.shape)
    ahead, behind = (expected(moved[:, :, 0], moved[:, :, 1:]) for moved in (outputs + direction, outputs - direction))
    assert tensor.grad.numpy().ravel() @ direction.ravel() == pytest.approx((ahead - behind) / 2, rel=1e-3)


def test_a_static_column_comes_once_and_must_be_constant():
    frame = shops({"a": 1, "b": 2, "c": 3}, 30)
    frame["region"] = frame.shop.map({"a": "east", "b": "west", "c": "east"})
    settings = Settings(time="day", series="shop", target="sales", static="region")
    source = open_source(frame, ReadOptions(settings))
    samples = source.load(source.task)
    one_hot = pd.DataFrame(samples.first_input[:, source.series.part_indices("static")])
    assert one_hot.groupby(samples.backtest.series_indices).mean().to_numpy().tolist() == [[1, 0], [0, 1], [1, 0]]
    frame.loc[5, "region"] = "west"
    with pytest.raises(nx.DataError, match="region changes within a series"):
        open_source(frame, ReadOptions(settings))
