"""The values of losses, metrics and explanations, against figures that are worked out another way."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import special, stats
from sklearn import inspection, metrics
from sklearn.linear_model import LinearRegression

import netapix as nx
from netapix import nn
from netapix.autograd.losses import dice
from netapix.backends.types import Loss
from netapix.evaluation import explaining
from netapix.evaluation.evaluate import evaluate
from netapix.features.mask import Mask, MaskCoding
from netapix.features.metrics import bootstrap_interval, wilson_interval
from netapix.features.series.clock import Clock
from netapix.features.target import Head
from netapix.spec import Spec
from tests.support import tasks
from tests.support.networks import write

REFERENCE = "--device", "reference"


def test_dice_of_a_small_example():
    probabilities = [[0.9, 0.2], [0.5, 0.0], [0.1, 1.0]]
    targets = [[1, 0], [1, 0], [0, 1]]
    first = (2 * 1.4 + 1) / (1.5 + 2 + 1)
    second = (2 * 1.0 + 1) / (1.2 + 1 + 1)
    assert dice(probabilities, targets).item() == pytest.approx(1 - (first + second) / 2)


@pytest.mark.parametrize(("class_count", "channels", "smoothing"), [(3, 3, 0), (3, 3, 0.1), (2, 1, 0)])
def test_the_mask_loss_is_that_of_a_loop_over_the_pixels(class_count, channels, smoothing):
    generator = np.random.default_rng(0)
    logits = generator.normal(size=(2, 3, 4, channels))
    classes = generator.integers(-1, class_count, (2, 3, 4))  # -1 is ignored
    background = 1

    cross_entropy = 0
    overlaps = np.zeros(class_count)
    totals = np.zeros(class_count)
    for pixel_logits, true_class in zip(logits.reshape(-1, channels), classes.ravel(), strict=True):
        if true_class < 0:
            continue
        probabilities = special.softmax(pixel_logits) if channels > 1 else special.expit(pixel_logits * [-1, 1])
        log_probabilities = np.log(probabilities)
        cross_entropy -= (1 - smoothing) * log_probabilities[true_class] + smoothing * log_probabilities.mean()
        overlaps[true_class] += probabilities[true_class]
        totals += probabilities
        totals[true_class] += 1
    dice_loss = 1 - np.delete((2 * overlaps + 1) / (totals + 1), background).mean()

    spec = Spec.of(3, 4, channels)
    target = Mask(spec=spec, coding=MaskCoding(tuple(range(class_count)), background=background))
    head = Head(spec, "channel_softmax", Loss("entropy", smoothing, dice=0.7))
    stored = (classes + 1).astype(np.uint8) / np.float32(255)
    loss = target.loss(nx.Tensor(logits), nx.Tensor(stored), head, weights=None)
    assert loss.item() == pytest.approx(cross_entropy / classes.size + 0.7 * dice_loss, rel=1e-5)


def test_a_masks_metrics_are_scikit_learns(netapix):
    config = "[config]\nwidth=48\nheight=32\nchannels=3\nlearning=adam\neta=0.2\niterations=18\nbatch=4\n"
    write("net.npx", config + "[convolutional]\nsize=1\nchannels=3\nactivation=channel_softmax\n")
    netapix("train", "net.npx", tasks.masks(count=4), *REFERENCE)
    results = json.loads(netapix("evaluate", "scenes", "weights/best.npw", "--json", *REFERENCE).stdout)

    images = sorted(Path("scenes/images").iterdir())
    probabilities = nx.load("weights/best.npw", "reference").predict(images).reshape(-1, 3)
    predicted = probabilities.argmax(axis=1)
    truth = np.ravel([Image.open(f"scenes/masks/{path.name}") for path in images])
    iou = metrics.jaccard_score(truth, predicted, average=None)
    assert 0.05 < iou[1:].mean() < 0.95  # so that errors of both kinds count
    assert results["iou"] == pytest.approx(iou) and results["mean_iou"] == pytest.approx(iou[1:].mean())
    assert results["dice"] == pytest.approx(metrics.f1_score(truth, predicted, average=None))
    assert results["loss"] == pytest.approx(-np.log(probabilities[np.arange(len(truth)), truth]).mean(), rel=1e-4)


@pytest.mark.parametrize(("successes", "count"), [(0, 10), (7, 9), (50, 50), (812, 1000)])
def test_an_accuracys_interval_is_scipys(successes, count):
    expected = stats.binomtest(successes, count).proportion_ci(method="wilson")
    assert wilson_interval(successes / count, count) == pytest.approx(list(expected), abs=1e-4)


@pytest.mark.parametrize("count", [200, 20_000])
def test_a_bootstrap_interval_is_as_wide_as_the_standard_error_says(count):
    errors = np.random.default_rng(0).exponential(size=count)
    margin = 1.96 * stats.sem(errors)
    assert bootstrap_interval(errors) == pytest.approx([errors.mean() - margin, errors.mean() + margin], abs=margin / 6)


def test_a_series_interval_is_widened_by_errors_that_persist():
    independent = np.random.default_rng(0).normal(size=100)
    low, high = bootstrap_interval(independent.repeat(30), in_time_order=True)
    assert high - low == pytest.approx(2 * 1.96 * stats.sem(independent), rel=0.15)


def test_saliency_is_value_times_gradient():
    """With one linear layer behind the last grid, the gradient is that layer's weights."""
    generator = np.random.default_rng(0)
    network = (nn.Input((4, 5, 2)) >> nn.Connected(3)).create(device="reference")
    weights = network.parameters()[0].numpy()
    image = generator.random((4, 5, 2), np.float32)
    logit_weights = np.float32([1, -0.5, -0.5])
    attributions = (image * (weights @ logit_weights).reshape(image.shape)).sum(axis=2)
    expected = (attributions - np.median(attributions)).clip(0)
    saliency = explaining.saliency_map(nx.Model(network), {"image": image.reshape(1, -1)}, logit_weights)
    np.testing.assert_allclose(saliency, expected / expected.max(), atol=1e-5)


def test_column_importance_is_scikit_learns_permutation_importance(netapix):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.normal(size=(2000, 3)), columns=["weak", "useless", "strong"])
    y = frame["weak"] + 3 * frame["strong"]
    frame.assign(y=y).to_csv("table.csv", index=False)
    write("net.npx", "[config]\ntarget=y\nlearning=lbfgs\niterations=20\nvalidation=0\n[connected]\n")
    netapix("train", "net.npx", "table.csv", *REFERENCE)
    model = nx.load("weights/last.npw", "reference")
    samples = evaluate(Path("table.csv"), model, target=None, sheet=None, skip_bad=False).samples
    importances = explaining.column_importance(model, samples)

    # Our loss is on the standardised target, so its rise is the fall of R².
    expected = inspection.permutation_importance(LinearRegression().fit(frame, y), frame, y, random_state=0)
    assert list(importances) == ["strong", "weak", "useless"]
    assert [importances[name] for name in frame] == pytest.approx(expected.importances_mean, rel=0.1, abs=1e-3)


@pytest.mark.parametrize(
    ("start", "frequency"),
    [
        ("2019-11-01", "MS"), ("2019-11-01", "ME"), ("2019-01-01", "QS"), ("2019-01-01", "QE"), ("2001-01-01", "YE"),
        ("2019-11-15", pd.DateOffset(months=1)), ("2023-12-20", "B"), ("2023-12-20", "W-SUN"), ("2023-12-20", "4W"),
        ("2023-12-20", pd.offsets.CustomBusinessDay(weekmask="Sun Mon Tue Wed Thu")), ("2024-02-27", "90min"),
    ],
    ids=str,
)  # fmt: skip
@pytest.mark.parametrize("known", [40, 41, 42, 43, 44])
def test_the_clock_goes_on_as_pandas_does(start, frequency, known):
    times = pd.date_range(start, periods=known + 14, freq=frequency).to_numpy("datetime64[s]").astype(float)
    clock = Clock.infer([np.delete(times[:known], 17)], dated=True)  # with a step missing
    assert clock.step_indices(times, times[0]).tolist() == list(range(len(times)))
    assert clock.times_after(times[known - 1], np.arange(1, 15)).tolist() == times[known:].tolist()
