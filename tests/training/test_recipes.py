"""Augmentation, averaged weights, folds, and the choice of the best epoch."""

import numpy as np
import pytest

import netapix as nx
from netapix import nn
from netapix.backends import get_backend
from netapix.config.settings import Settings
from netapix.formats import log
from netapix.training.augmentation import draw_augmentations
from netapix.training.job import Job
from netapix.training.ranks import Ranks
from netapix.training.request import Request
from tests.stress.killing import results
from tests.support.networks import EVERYTHING, SMALL, classified, config, errors_in, write
from tests.support.photos import CONFIG, noise, photos, save

DATA = classified(60, (6,), 3)


def augmented(image, count=200, **settings):
    images = np.repeat(image[None].astype(np.float32), count, 0)
    out = np.empty_like(images)
    get_backend().augment(images, draw_augmentations(Settings(**settings), image.shape, 0, count), True, False, out)
    return out


def test_flips_are_exact_and_all_occur():
    image = noise(5, 8, 3) / np.float32(255)
    expected = {image[::rows, ::columns].tobytes() for rows in (1, -1) for columns in (1, -1)}
    assert {result.tobytes() for result in augmented(image, flip=True, flip_vertical=True)} == expected


def test_zoom_stays_inside_the_image_and_rotation_within_its_angle():
    ramp = 1 + np.indices((40, 60))[1, ..., None]
    spans = np.ptp(results := augmented(ramp, zoom=0.4), axis=(1, 2, 3)) / 59
    assert results.min() >= 1 and 0.59 < spans.min() < 0.65 and 0.95 < spans.max() <= 1
    turned = augmented(ramp, rotate=20)[:, 19:21, 29:31, 0]
    angles = np.degrees(np.arctan2(turned[:, 1, 0] - turned[:, 0, 0], turned[:, 0, 1] - turned[:, 0, 0]))
    assert -20.01 < angles.min() < -18 and 18 < angles.max() < 20.01


def test_colour_keeps_grey_grey_and_erasing_takes_its_share():
    results = augmented(np.full((8, 8, 3), 0.5), colour=0.3)
    assert np.ptp(results, axis=(1, 2, 3)).max() < 1e-6 and 0.29 < results.min() < 0.4 < 0.6 < results.max() < 0.71
    assert 0.2 < (augmented(np.ones((8, 8, 1)), erase=0.3) == 0.5).any(axis=(1, 2, 3)).mean() < 0.4


def test_mixup_blends_inputs_and_targets_alike():
    job = Job(
        Request(
            nn.Input(3) >> nn.Connected(3, "softmax"),
            (np.eye(3)[np.arange(30) % 3], np.arange(30) % 3),
            overrides={"mixup": 1},
        ),
        Ranks(),
    )
    batches, _ = job.batches.take(0, 0, 1)
    batch = batches._replace(rows=batches.rows[0, 0], mixup_weights=batches.mixup_weights[0, 0])
    (x,) = job.training_objective.feed.inputs(batch).values()
    targets = job.training_objective.feed.targets(batch).numpy()
    np.testing.assert_array_equal(x, targets)
    assert ((targets > 0) & (targets < 1)).any()


@pytest.mark.parametrize(("rule", "seen"), [("crop", False), ("pad", True), ("stretch", True)])
def test_only_cropping_loses_the_edge_of_a_long_image_and_says_so(netapix, rule, seen):
    for index in range(12):
        strip = np.full((10, 80), 100 + index // 2)
        strip[:, :8] = 255 if index % 2 else strip[:, :8]
        save(f"strips/{'ab'[index % 2]}/{index}.png", strip)
    network = config(
        f"[config] width=10 height=10 resize={rule} learning=adam eta=0.05 epochs=80 [connected] activation=softmax"
    )
    assert ("cuts away 88%" in netapix("train", network, "strips").stderr) != seen
    assert ("100.00%" in netapix("evaluate", "strips", "weights/last.npw").stdout) == seen


def test_photos_are_held_as_bytes_and_large_ones_decode_small():
    save(f"{photos()}/red/large.jpg", np.kron(noise(6, 9, 3), np.ones((100, 100, 1))))
    jobs = [
        Job(Request(write("net.npx", CONFIG), "photos", overrides={"fast_decoding": fast}), Ranks()) for fast in (0, 1)
    ]
    full, fast = (job.training_objective.samples.first_input for job in jobs)
    assert full.dtype == np.uint8 and 0 < abs(full.astype(int) - fast).max() < 12


def test_the_saved_weights_are_the_moving_average():
    network = write("net.npx", SMALL)
    nx.train(network, DATA, iterations=30, backup=1, validation=0, out="plain")
    ours = nx.train(network, DATA, iterations=30, validation=0, average=0.7, out="averaged")
    assert errors_in("plain/train.log") == errors_in("averaged/train.log")
    average = nx.train(network, DATA, iterations=1, validation=0).network.flat_weights()
    for update in range(2, 31):
        average += max(0.3, 9 / (8 + update)) * (nx.load(f"plain/{update - 1}.npw").network.flat_weights() - average)
    for model in (ours, nx.load("averaged/last.npw")):
        np.testing.assert_allclose(model.network.flat_weights(), average, atol=1e-5)


def test_biases_and_gains_can_be_spared_the_decay():
    template = nn.Input(2) >> nn.Connected(2, bias=False) >> nn.Scale()
    zeros = np.zeros((8, 2))
    for spared in (False, True):
        matrix, gain = nx.train(
            template, (zeros, zeros), learning="adamw", eta=0.1, decay=1, epochs=60, decay_biases=not spared
        ).network.parameters()
        assert abs(matrix.numpy()).max() < 0.01 and (gain.numpy() == 1).all() == spared


@pytest.mark.parametrize("rule", ["loss", "accuracy", "last"])
def test_what_chooses_the_best_epoch(tmp_path, rule):
    x = np.random.default_rng(0).normal(size=(200, 6))
    y = np.arange(200) % 3
    arguments = write("net.npx", SMALL), (x + np.eye(6)[y], y)
    best = nx.train(*arguments, epochs=25, eta=0.03, validation=0.3, best=rule, out="run").network.flat_weights()
    keys = {
        "loss": lambda epoch: epoch.loss,
        "accuracy": lambda epoch: (-epoch.accuracy, epoch.loss),
        "last": lambda epoch: -epoch.number,
    }
    chosen = min(log.read(tmp_path / "run/train.log").epochs, key=keys[rule]).number
    np.testing.assert_array_equal(
        best, nx.train(*arguments, epochs=chosen, eta=0.03, validation=0.3, best="last").network.flat_weights()
    )


def test_each_fold_is_judged_by_the_copy_that_has_not_seen_it(tmp_path):
    x, y = np.random.default_rng(0).normal(size=(120, 60)), np.arange(120) % 2  # there is nothing to learn but by heart
    model = nx.train(
        nn.Input(60) >> nn.Connected(32, "relu") >> nn.Connected(2, "softmax"),
        (x, y),
        folds=4,
        learning="adam",
        eta=0.01,
        epochs=40,
        best="last",
        out="run",
    )
    assert (
        log.read(tmp_path / "run/train.log").epochs[-1].accuracy < 0.65
        and np.mean(model.predict(x).argmax(1) == y) > 0.95
    )
    assert len(model.network.parameters()) == 16
    np.testing.assert_array_equal(nx.load("run/best.npw").predict(x), model.predict(x))


def test_folds_resume_bit_for_bit():
    text = (
        EVERYTHING.replace("[sparsity]", "[identity]")
        .replace("rho=0.3\nweight=0.01", "")
        .replace("[reconstruct]", "[add]")
        .replace("weight=0.01", "")
    )
    arguments = (write("net.npx", text), classified(23, (6, 8, 3), 4))
    settings = {"folds": 2, "zoom": 0.2, "epochs": 3}
    nx.train(*arguments, out="run", iterations=3, **settings)
    nx.train(*arguments, out="run", resume=True, **settings)
    nx.train(*arguments, out="unbroken", **settings)
    assert results("run") == results("unbroken")
