"""What the report says, and the validation score that the served page quotes."""

import html
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import netapix as nx
from netapix.features.metrics import MainScore
from netapix.features.numbers import RegressionMetrics
from netapix.formats import npw
from netapix.model.model import read_score
from netapix.plotting.colours import class_colours
from netapix.web.service import Service
from tests.support import tasks
from tests.support.networks import write
from tests.support.photos import CONFIG, photos

TABLE = "[config]\ntarget=kind\nignore=plot_id\nlearning=adam\neta=0.05\nepochs=4\n[connected]\nactivation=softmax\n"
REFERENCE = "--device", "reference"


def report_text(netapix, data, *options):
    netapix("evaluate", data, "weights/best.npw", "--report", "report.html", *REFERENCE, *options)
    markup = Path("report.html").read_text("utf-8").partition("</style>")[2]
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", markup)).split())


def stored_score(path="weights/best.npw"):
    return read_score(npw.read(Path(path)), Path(path))


def sparse_masks(name, seed):
    """Scenes whose masks leave the red block unmarked on the left, so that a model raises false alarms there."""
    return tasks.masks(Path(name).stem, count=6, first=10 * seed, drawn=lambda mask: mask * (np.arange(48) > 24))


def test_every_row_that_was_left_out_is_mentioned(netapix):
    netapix("train", write("net.npx", TABLE), tasks.plots(), *REFERENCE)
    rows = [f"p{number},{number % 5 - 2},1,{tasks.FORMULA}" for number in range(40)]
    odd_rows = ["p40,1,1,", f"p41,big,1,{tasks.FORMULA}", "Total,1,42,"]
    write("test.csv", "\n".join(["plot_id,<b>size</b>,noise,kind", *rows, *odd_rows]))
    text = report_text(netapix, "test.csv", "--skip-bad")
    assert "On 40 samples" in text and "skipped 1 row that cannot be read: test.csv:43" in text
    assert "without a value for kind" in text and "total" in text
    assert "So the model is no better than that." in text  # all rows have one class


def test_it_says_how_many_mistakes_and_images_it_leaves_out(netapix):
    netapix("train", write("net.npx", CONFIG), photos(count=13), *REFERENCE)
    for old, new in (("red", "other"), ("green", "red"), ("other", "green")):
        Path("photos", old).rename(Path("photos", new))
    write("photos/blue/broken.png", "no image")
    text = report_text(netapix, "photos", "--skip-bad")
    assert "the worst 12 of 26" in text and "broken.png" in text


@pytest.mark.parametrize(
    ("value", "interval", "ending"),
    [
        (1.0, [0.9, 1.1], "on average."),
        (1.0, None, "could be chance."),
        (1.9, [1.5, 2.3], "could be chance."),
        (2.0, [1.9, 2.1], "better than that."),
    ],
)
def test_the_verdict_does_not_flatter(value, interval, ending):
    assert RegressionMetrics(("y",)).verdict(MainScore(10, value, 2.0, "the mean"), interval).endswith(ending)


def test_no_two_classes_of_a_mask_share_a_colour():
    colours = class_colours(255, background=3)
    assert colours.pop(3) is None
    assert len({tuple(np.rint(255 * colour)) for colour in colours}) == 254


@pytest.mark.parametrize(
    ("config", "make_data", "metric"),
    [
        (TABLE.replace("epochs=4", "epochs=4\naverage=0.9\ncalibrate=1"), tasks.plots, "accuracy"),
        ("[config]\ntarget=noise\nignore=plot_id\neta=0.9\nlearning=adam\nepochs=6\n[connected]\n", tasks.plots, "mae"),
        (
            "[config]\nwidth=48\nheight=32\nchannels=3\nlearning=adam\neta=0.1\niterations=9\nbatch=4\n"
            "[convolutional]\nsize=1\nchannels=3\nactivation=channel_softmax\n",
            lambda name, seed: tasks.masks(Path(name).stem, count=6, first=10 * seed),
            "mean_iou",
        ),
        (  # Most tiles are empty, so training repeats the others. A 1x1 filter answers alike in any tiling.
            "[config]\nwidth=4\nheight=4\nchannels=3\nresize=tiles\nlearning=adam\neta=0.3\niterations=40\n"
            "[convolutional]\nsize=1\nchannels=3\nactivation=channel_softmax\n",
            sparse_masks,
            "mean_iou",
        ),
    ],
    ids=["classes", "numbers", "masks", "tiles"],
)
def test_the_stored_score_is_what_evaluate_measures_on_the_validation_data(netapix, config, make_data, metric):
    training = make_data("a.csv", seed=0)
    validation = make_data("b.csv", seed=1)
    netapix("train", write("net.npx", config), training, "--validation", validation, *REFERENCE)
    results = json.loads(netapix("evaluate", validation, "weights/best.npw", "--json", *REFERENCE).stdout)
    score = stored_score()
    assert score.samples == results["samples"] and score.baseline_name == results["baseline"]["answer"]
    assert [score.value, score.baseline_value] == pytest.approx([results[metric], results["baseline"][metric]], 1e-5)
    assert stored_score("weights/last.npw") is None


@pytest.mark.parametrize("setting", ["validation=0", "holdout=rotate"])
def test_no_score_is_stored_from_samples_that_were_trained_on(netapix, setting):
    netapix("train", write("net.npx", TABLE), tasks.plots(), "--set", setting, *REFERENCE)
    assert stored_score() is None


def test_no_score_is_stored_from_rows_that_the_starting_weights_may_have_learnt(netapix):
    arguments = "train", write("net.npx", TABLE), tasks.plots()
    netapix(*arguments, "--out", "first", *REFERENCE)
    start = shutil.copy("first/best.npw", "START.NPW")
    netapix(*arguments, start, "--set", "epochs=1", "--out", "weights", *REFERENCE)
    assert stored_score(start) and stored_score() is None
    netapix(*arguments, "--resume", *REFERENCE)
    assert stored_score() is None


def test_no_score_is_stored_from_images_that_a_pretrained_start_may_have_learnt(netapix):
    netapix("train", write("net.npx", CONFIG), photos(count=10), "--out", "first", *REFERENCE)
    write("net.npx", CONFIG.replace("[connected]", "[pretrained]\nmodel=first/best.npw\n[connected]"))
    netapix("train", "net.npx", "photos", "--set", "seed=7", *REFERENCE)
    assert stored_score("first/best.npw") and stored_score() is None


def test_no_score_is_stored_if_every_held_out_sample_has_a_copy_in_training(netapix):
    netapix("train", write("net.npx", TABLE), tasks.plots(), "--validation", "plots.csv", *REFERENCE)
    assert stored_score() is None


def test_the_page_counts_the_held_out_samples_that_have_a_copy_in_training(netapix):
    header, *rows = tasks.plots().read_text("utf-8").splitlines()
    others = tasks.plots("others.csv", count=10, seed=1).read_text("utf-8").splitlines()[1:]
    validation = write("validation.csv", "\n".join([header, *rows[:7], *others]))
    netapix("train", write("net.npx", TABLE), "plots.csv", "--validation", validation, *REFERENCE)
    assert (stored_score().samples, stored_score().seen_in_training) == (17, 7)
    service = Service(nx.load("weights/best.npw", "reference"), "best.npw", stored_score())
    assert b"7 of them also occur" in service.page.html
    netapix("train", "net.npx", "plots.csv", "--set", "folds=2", *REFERENCE)
    assert (stored_score().samples, stored_score().seen_in_training) == (200, 0)
    write("copies.csv", "\n".join([header, *rows, *[rows[0]] * 19]))
    netapix("train", "net.npx", "copies.csv", "--set", "folds=2", *REFERENCE)
    assert (stored_score().samples, stored_score().seen_in_training) == (219, 20)
