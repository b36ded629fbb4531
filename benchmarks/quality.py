"""What `init`, unedited, makes of real data, beside the best other tool. Each part yields a table's rows."""

import json
import re
import shlex
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import netapix as nx
from benchmarks.commands import NETAPIX, scratch, timed
from benchmarks.race import TUNED_ALLOCATOR
from netapix.machine import cache_folder


def netapix(*arguments):
    """Run a command, and return its seconds."""
    return timed(NETAPIX, *map(str, arguments))


def photos(options):
    """The three commands on `--data`, which has `train/` and `test/`, in turns with the same recipe in PyTorch."""
    script = Path(__file__).with_name("frozen_torch.py")
    yield "The three commands", "Seconds", "PyTorch, seconds", "Ratio"
    for data in map(Path.resolve, map(Path, options.data)):
        photo = next(data.glob("test/*/*"))
        rounds = []
        for _ in range(options.rounds):
            with scratch():
                cold = _time_three_commands(data, photo)
                shutil.rmtree("cache/features")  # which would save the whole pass through the frozen layers
                shutil.rmtree("weights")
                warm = _time_three_commands(data, photo)
                side = re.search(r"width=(\d+)", Path("net.npx").read_text())[1]
                peer = timed(sys.executable, script, data / "train", side, photo, **TUNED_ALLOCATOR)
            rounds.append((warm, cold, peer))
        warm, cold, peer = map(statistics.median, zip(*rounds, strict=True))
        for title, seconds in {"With the kernels compiled": warm, "With an empty cache": cold}.items():
            yield title, f"{seconds:.1f}", f"{peer:.1f}", f"{peer / seconds:.2f}"


def _time_three_commands(data, photo):
    commands = ("init", data), ("train", "net.npx", data, "--quiet"), ("run", photo, "weights/best.npw")
    return sum(timed(NETAPIX, *command, NETAPIX_CACHE="cache") for command in commands)


def evaluate(data, weights="weights/best.npw", *options):
    """The metrics of `evaluate --json`."""
    return json.loads(
        subprocess.check_output([NETAPIX, "evaluate", data, weights, "--json", *options], stderr=subprocess.DEVNULL)
    )


def parse_entry(entry):
    """An entry of `--data` is a folder with `train` and `test` in it, and then any options for `init`."""
    folder, *flags = shlex.split(entry)
    folder = Path(folder).resolve()
    return next(folder.glob("train*")), next(folder.glob("test*")), flags


def train_each_seed(train, flags, seed_count):
    """Train `init`'s config into `weights/` for each seed in turn, and yield the seconds of both commands."""
    init_seconds = netapix("init", train, *flags)
    for seed in range(seed_count):
        shutil.rmtree(cache_folder() / "features", ignore_errors=True)  # so that every run computes them
        yield init_seconds + netapix("train", "net.npx", train, "--set", f"seed={seed}", "--quiet")


def recipes(options):
    """The main metric of `init`'s config, for any kind of task."""
    yield "Data", "Figure", "By seed", "Trivial answer", "Seconds"
    for train, test, flags in map(parse_entry, options.data):
        with scratch():
            seconds = []
            results = []
            for run_seconds in train_each_seed(train, flags, options.seeds):
                seconds.append(run_seconds)
                results.append(evaluate(test))
        (main,) = results[0]["interval"]
        by_seed = ", ".join(f"{metrics[main]:.5g}" for metrics in results)
        baseline = results[0]["baseline"][main]
        yield train.parent.name, main, by_seed, f"{baseline:.5g}", f"{statistics.median(seconds):.0f}"


def forecasts(options):
    """Backtests of `init`'s config on `test.csv`, after `train.csv`. A test of one horizon gets a single forecast."""
    yield "Data", "MASE, by seed", "Naive", "Mean error, by seed", "Naive", "Within the band", "Seconds"
    for train, test, flags in map(parse_entry, options.data):
        with scratch():
            seconds = []
            results = []
            for run_seconds in train_each_seed(train, flags, options.seeds):
                seconds.append(run_seconds)
                metrics = evaluate(test, "weights/best.npw", "--history", train, "--once")
                is_longer = any("beyond" in warning for warning in metrics.get("warnings", ()))
                results.append(evaluate(test, "weights/best.npw", "--history", train) if is_longer else metrics)
        baseline = results[0]["baseline"]
        yield (
            train.parent.name,
            ", ".join(f"{metrics['mase']:.3f}" for metrics in results),
            f"{baseline['mase']:.3f}",
            ", ".join(f"{metrics['mae']:,.1f}" for metrics in results),
            f"{baseline['mae']:,.1f}",
            ", ".join(f"{metrics['coverage']:.1%}" for metrics in results),
            f"{statistics.median(seconds):.0f}",
        )


def tuning(options):
    """The main metric of `init`'s config on the test part, before and after `tune`, for each seed."""
    yield "Data", "Figure", "`init`, by seed", "After `tune`", "Seconds"
    for train, test, flags in map(parse_entry, options.data):
        before = []
        after = []
        seconds = []
        for seed in range(options.seeds):
            with scratch():
                netapix("init", train, *flags, f"--set=seed={seed}")
                netapix("train", "net.npx", train, "--quiet")
                seconds.append(netapix("tune", "net.npx", train))
                before.append(evaluate(test))
                after.append(evaluate(test, "tuned/best.npw"))
        (main,) = before[0]["interval"]
        cells = (", ".join(f"{metrics[main]:.5g}" for metrics in results) for results in (before, after))
        yield train.parent.name, main, *cells, f"{statistics.median(seconds):.0f}"


def error(predictions, truth):
    """The log loss of probabilities, or the RMSE of numbers."""
    if predictions.ndim == 2:
        return -np.log(predictions[np.arange(len(truth)), truth]).mean()
    return np.sqrt(np.mean((predictions - truth) ** 2))


def tables(options):
    """Each `--data` is FOLDER:TARGET or FOLDER:TARGET:IGNORED, where the folder has `train.csv` and `test.csv`."""
    import pandas as pd

    from benchmarks import trees

    yield "Table", "netapix", "CatBoost", "LightGBM", "Ratio", "netapix, s", "CatBoost, s"
    ratios = []
    netapix_total = catboost_total = 0
    for entry in options.data:
        folder, target, *ignored = entry.split(":")
        train = Path(folder, "train.csv").resolve()
        test = Path(folder, "test.csv").resolve()
        with scratch():
            init_seconds = netapix("init", train, "--target", target, *(f"--ignore={name}" for name in ignored))
            seconds = []
            predictions = []
            for seed in range(options.seeds):
                seconds.append(init_seconds + netapix("train", "net.npx", train, "--set", f"seed={seed}", "--quiet"))
                model = nx.load("weights/best.npw")
                predictions.append(model.predict(test) if model.classes else model.predict(test)[:, 0])
        netapix_seconds = statistics.median(seconds)

        x_train = pd.read_csv(train).drop(columns=ignored)
        x_test = pd.read_csv(test).drop(columns=ignored)
        y_train = encode_target(x_train.pop(target), model.classes)
        y_test = encode_target(x_test.pop(target), model.classes)
        x_train, x_test = trees.preprocess(x_train, x_test)
        netapix_error = statistics.mean(float(error(prediction, y_test)) for prediction in predictions)
        started = time.perf_counter()
        catboost_error = error(trees.catboost(x_train, y_train, x_test, bool(model.classes)), y_test)
        catboost_seconds = time.perf_counter() - started
        lightgbm_error = error(trees.lightgbm(x_train, y_train, x_test, bool(model.classes)), y_test)

        ratio = netapix_error / min(catboost_error, lightgbm_error)
        ratios.append(ratio)
        netapix_total += netapix_seconds
        catboost_total += catboost_seconds
        errors = map(format_error, (netapix_error, catboost_error, lightgbm_error))
        yield Path(folder).name, *errors, f"{ratio:.3f}", f"{netapix_seconds:.1f}", f"{catboost_seconds:.1f}"
    mean_ratio = statistics.geometric_mean(ratios)
    yield "All", "", "", "", f"{mean_ratio:.3f}", f"{netapix_total:.1f}", f"{catboost_total:.1f}"


def thresholds(options):
    """What a goal for recall gives on the test part. `--data` is as for `recipes`, and has two classes."""
    yield "Data", "Share of cases", "Recall without", "Recall with `recall:0.8`, by seed", "Precision with it"
    for train, test, flags in map(parse_entry, options.data):
        with scratch():
            seeds = train_each_seed(train, [*flags, "--set", "threshold=recall:0.8"], options.seeds)
            results = [(evaluate(test), evaluate(test, "weights/best.npw", "--threshold", "0.5")) for _ in seeds]
        first, _ = results[0]
        index = first["classes"].index(first["positive"])
        yield (
            train.parent.name,
            f"{first['support'][index]:,} of {first['samples']:,}",
            f"{statistics.mean(plain['recall'][index] for _, plain in results):.0%}",
            ", ".join(f"{fitted['recall'][index]:.0%}" for fitted, _ in results),
            f"{statistics.mean(fitted['precision'][index] for fitted, _ in results):.0%}",
        )


def encode_target(column, classes):
    return np.array(column.astype(str).map(classes.index) if classes else column)


def format_error(value):
    return f"{value:,.0f}" if value > 100 else f"{value:.3f}"
