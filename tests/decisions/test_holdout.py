"""No validation sample has been learnt, as a copy or by the starting weights; or else a warning says so."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import netapix as nx
from netapix.data import leakage
from netapix.formats import npw, resume
from netapix.model.model import read_score
from netapix.training.job import Job
from netapix.training.ranks import Ranks
from netapix.training.request import Request
from tests.stress.killing import results
from tests.support import tasks
from tests.support.networks import config
from tests.support.photos import COLOURS, CONFIG, photos

LAYERS = "[connected] output=32 activation=relu [connected] activation=softmax"
NETWORK = f"[config] target=y learning=adam eta=0.02 epochs=3 {LAYERS}"
REFERENCE = "--device", "reference"


def noise_table(path, rows, classes="ab"):
    """These rows, by their numbers, of one table of pure noise."""
    generator = np.random.default_rng(0)
    x = generator.normal(size=(1000, 10)).round(3)
    y = generator.choice(list(classes), 1000)
    return tasks.table(path, {f"x{index}": column for index, column in enumerate(x[rows].T)} | {"y": y[rows]})


def job_for(data, weights=None, **settings):
    return Job(Request(Path(config(NETWORK)), data, weights=weights, overrides=settings, device="reference"), Ranks())


def stored_score(path="weights/best.npw"):
    return read_score(npw.read(Path(path)), Path(path))


@pytest.mark.parametrize("settings", [{"folds": 5}, {"validation": 0.2}])
def test_copies_are_held_out_together(settings):
    rows = np.random.default_rng(0).integers(150, size=450)
    job = job_for(noise_table("noise.csv", rows), **settings)
    for fold in range(job.settings.folds):
        train, validation = job.batches.split.indices(fold=fold)
        assert not set(rows[train]) & set(rows[validation]) and len(train) + len(validation) == 450
        assert len(validation) == pytest.approx(90, abs=6)


def test_repeated_noise_validates_as_noise(netapix):
    data = noise_table("noise.csv", np.tile(np.arange(150), 3))
    netapix("init", data, "--set", "epochs=15", "--set", "folds=3", "--set", "threshold=recall:0.9")
    assert "300 of 450 samples repeat" in netapix("train", "net.npx", data, *REFERENCE).stderr
    assert json.loads(netapix("compare", "weights", "--json").stdout)["accuracy"] < 0.65
    assert stored_score().value < 0.65 and stored_score().seen_in_training == 0


def test_rows_that_meet_by_chance_are_no_copies():
    generator = np.random.default_rng(0)
    a, b = generator.integers(8, size=(2, 600))
    job = job_for(tasks.table("cells.csv", {"a": a, "b": b, "y": np.where(a > b, "p", "q")}), folds=3)
    assert len(np.unique(job.holdout.groups)) == 600


@pytest.mark.parametrize(("column_count", "value_count"), [(2, 10**6), (7, 5), (3, 10)])
def test_copies_are_found_in_narrow_and_in_coarse_tables(column_count, value_count):
    generator = np.random.default_rng(0)
    columns = {f"x{index}": generator.integers(value_count, size=300) for index in range(column_count)}
    columns["y"] = generator.choice(["a", "b"], 300)
    groups = job_for(tasks.table("t.csv", {name: np.tile(cells, 3) for name, cells in columns.items()})).holdout.groups
    assert (groups.reshape(3, 300) == groups[:300]).all()


def test_copies_across_the_users_own_groups_are_warned_of(netapix):
    rows = tasks.rows_in(noise_table("t.csv", np.tile(np.arange(100), 3)))
    tasks.table("t.csv", {name: [row[name] for row in rows] for name in rows[0]} | {"batch": np.arange(300) // 10})
    said = netapix("train", config(NETWORK), "t.csv", "--set", "split_group=batch", "--set", "ignore=batch", *REFERENCE)
    assert "were trained on as exact copies" in said.stderr


def test_a_few_new_rows_do_not_decide_everything():
    nx.train(config(NETWORK), noise_table("old.csv", np.arange(900)), out="first", device="reference")
    job = job_for(noise_table("all.csv", np.arange(940)), Path("first/best.npw"))
    assert job.validation_size == 94 and job.holdout.may_be_learnt


def test_rows_that_match_nothing_may_be_the_old_ones_saved_anew(netapix):
    netapix("train", config(NETWORK), noise_table("old.csv", np.arange(100)), "--out", "first", *REFERENCE)
    rows = tasks.rows_in("old.csv")
    rounded = tasks.table("new.csv", {name: [row[name][:4] for row in rows] for name in rows[0]})
    said = netapix("train", config(NETWORK), rounded, "first/best.npw", "--out", "weights", *REFERENCE).stderr
    assert "if these weights were trained on any of this data" in said and stored_score() is None


def test_a_run_from_before_copies_were_kept_together_resumes_on_its_own_split(netapix, monkeypatch):
    data = noise_table("noise.csv", np.tile(np.arange(50), 2))
    arguments = "train", config(NETWORK), data, *REFERENCE
    with monkeypatch.context() as patch:
        patch.setattr("netapix.training.holdout.Holdout._split_honestly", lambda holdout: None)
        netapix(*arguments, "--out", "whole")
        netapix(*arguments, "--set", "epochs=1")
    arrays, metadata, _ = resume.read(Path("weights/resume.state"))
    del metadata["learnt"]
    resume.write(Path("weights/resume.state"), arrays, metadata)
    netapix(*arguments, "--set", "epochs=2", "--resume")
    netapix(*arguments, "--resume")
    assert results("weights") == results("whole")


@pytest.mark.parametrize("settings", [{"folds": 3}, {}])
def test_going_on_from_weights_holds_out_only_new_rows(settings):
    nx.train(config(NETWORK), noise_table("old.csv", np.arange(200)), out="first", device="reference", **settings)
    rows = np.random.default_rng(0).permutation(300)
    job = job_for(noise_table("all.csv", rows), Path("first/best.npw"), **settings)
    for fold in range(job.settings.folds):
        train, validation = job.batches.split.indices(fold=fold)
        assert rows[validation].min() >= 200 and sorted([*train, *validation]) == list(range(300))


def test_what_was_learnt_is_remembered_through_several_runs_and_a_resume(netapix, refusal):
    network = config(NETWORK)
    netapix("train", network, noise_table("a.csv", np.arange(100)), "--out", "a", *REFERENCE)
    netapix("train", network, noise_table("b.csv", np.arange(100, 200)), "a/best.npw", "--out", "b", *REFERENCE)
    arguments = "train", network, noise_table("all.csv", np.arange(300))
    said = netapix(*arguments, "b/best.npw", "--out", "whole", *REFERENCE).stderr
    assert "Only the 100 samples that are new" in said and "flatters" not in said and stored_score("whole/best.npw")

    netapix(*arguments, "b/best.npw", "--out", "weights", "--set", "epochs=1", *REFERENCE)
    shutil.rmtree("b")
    netapix(*arguments, "--resume", *REFERENCE)
    assert results("weights") == results("whole")
    Path("weights", leakage.LEARNT_FILE).unlink()
    assert "learnt.crc missing" in refusal(*arguments, "--resume", *REFERENCE)


def test_learnt_rows_that_must_be_held_out_are_warned_of(netapix):
    arguments = "train", config(NETWORK), noise_table("old.csv", np.arange(200))
    netapix(*arguments, "--out", "first", *REFERENCE)
    said = netapix(*arguments, "first/best.npw", "--out", "weights", *REFERENCE).stderr
    assert "have already seen 20 of the 20 held-out samples" in said and stored_score() is None
    moved = shutil.copy("first/best.npw", "moved.npw")
    assert "if these weights were trained on any of this data" in netapix(*arguments, moved, *REFERENCE).stderr
    fresh = noise_table("fresh.csv", np.arange(200, 250))
    assert "flatters" not in netapix(*arguments, moved, "--validation", fresh, *REFERENCE).stderr


def test_a_folders_record_counts_only_for_weights_whose_whole_history_it_has(netapix):
    network = config(NETWORK)
    netapix("train", network, noise_table("a.csv", np.arange(200)), "--out", "a", *REFERENCE)
    moved = shutil.copy("a/best.npw", "moved.npw")
    netapix("train", network, noise_table("b.csv", np.arange(200, 400)), moved, "--out", "b", *REFERENCE)
    netapix("train", network, "b.csv", "--out", "other", *REFERENCE)
    data = noise_table("all.csv", np.arange(400))
    for weights in ("b/best.npw", shutil.copy(moved, "other/mine.npw")):
        assert job_for(data, Path(weights)).holdout.may_be_learnt
    assert not job_for("a.csv", Path("a/0.npw")).holdout.may_be_learnt


def test_a_search_from_before_copies_were_kept_together_goes_on_with_its_own_split(netapix, monkeypatch):
    pytest.importorskip("optuna")
    arguments = "tune", config(NETWORK), noise_table("t.csv", np.tile(np.arange(50), 2)), "--try", "eta=0.01,0.03"
    with monkeypatch.context() as patch:
        patch.setattr("netapix.training.holdout.Holdout._split_honestly", lambda holdout: None)
        patch.setattr("netapix.tuning.search._GROUPS_COPIES", "absent")
        whole = netapix(*arguments, "--out", "whole", *REFERENCE).stdout
        netapix(*arguments, "--trials", 1, *REFERENCE)
    losses = [re.findall(r"\d\.\d{4,}", text) for text in (whole, netapix(*arguments, *REFERENCE).stdout)]
    assert losses[1] and losses[1] == losses[0][1:]


def test_a_new_class_alone_is_not_validated_on(netapix):
    Path("net.npx").write_text(CONFIG)
    netapix("train", "net.npx", photos(count=25), "--out", "first", *REFERENCE)
    photos(colours={"white": (220, 220, 220)}, count=25)
    said = netapix("train", "net.npx", "photos", "first/best.npw", "--partial", "--out", "weights", *REFERENCE).stderr
    assert "flatters" in said and nx.load("weights/best.npw").classes == [*COLOURS, "white"]
    assert json.loads(netapix("evaluate", "photos", "weights/best.npw", "--json").stdout)["accuracy"] == 1


def test_a_threshold_that_the_starting_weights_had_is_not_dropped_silently(netapix):
    arguments = "train", config(NETWORK), noise_table("t.csv", np.arange(100))
    netapix(*arguments, "--set", "threshold=0.3", *REFERENCE)
    assert "have threshold=0.3" in netapix(*arguments, "weights/best.npw", *REFERENCE).stderr


def test_classes_that_the_new_data_lacks_are_warned_of(netapix):
    Path("net.npx").write_text(CONFIG)
    netapix("train", "net.npx", photos(), "--out", "first", *REFERENCE)
    data = photos("more", colours={name: COLOURS[name] for name in ("blue", "red")})
    said = netapix("train", "net.npx", data, "first/best.npw", "--out", "weights", *REFERENCE).stderr
    assert "no sample of green" in said


@pytest.mark.parametrize(
    ("name", "is_shuffled", "outcome"),
    [("PolicyNumber", True, "left out: an id"), ("policy", False, "counts up"), ("policy", True, "counts up")],
)
def test_an_id_is_still_noticed_after_a_random_split(netapix, name, is_shuffled, outcome):
    generator = np.random.default_rng(0)
    ids = generator.choice(np.arange(5000, 5800), 600, replace=False)
    columns = {name: ids if is_shuffled else np.sort(ids), "salary": generator.integers(10**7, size=600)}
    said = netapix("init", tasks.table("t.csv", columns | {"y": generator.normal(size=600)})).stderr
    assert outcome in said and "'salary'" not in said
