"""What `init`, unedited, makes of real data, beside the best other tool. Each part yields a table's rows."""

import json
import re
import shlex
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import netapix as nx
from benchmarks.commands import NETAPIX, scratch, timed
from netapix.machine import cache_folder


def netapix(*arguments):
    return timed(NETAPIX, *map(str, arguments))


def photos(options):
    """`--data` has `train/` and `test/`. Only the first seed computes the frozen outputs, so only it is timed."""
    yield "Start", "Test accuracy, by seed", "Seconds", "PyTorch, seconds"
    for data in map(Path.resolve, map(Path, options.data)):
        photo = next(data.glob("test/*/*"))
        for title, flags in {"Pretrained": [], "`--scratch`": ["--scratch"]}.items():
            with scratch():
                for path in (cache_folder() / "features").glob("*"):
                    path.unlink()
                seconds = [netapix("init", data, *flags)]
                accuracies = []
                for seed in range(options.seeds):
                    seconds.append(netapix("train", "net.npx", data, "--set", f"seed={seed}", "--quiet"))
                    accuracies.append(f"{figures(data)['accuracy']:.1%}")
                ours = sum(seconds[:2]) + netapix("run", photo, "weights/best.npw")
                theirs = ""
                if not flags:
                    side = re.search(r"width=(\d+)", Path("net.npx").read_text())[1]
                    script = Path(__file__).with_name("frozen_torch.py")
                    theirs = f"{timed(sys.executable, script, data / 'train', side, photo):.0f}"
                yield title, ", ".join(accuracies), f"{ours:.0f}", theirs


def figures(data, weights="weights/best.npw"):
    return json.loads(
        subprocess.check_output([NETAPIX, "evaluate", data, weights, "--json"], stderr=subprocess.DEVNULL)
    )


def parts_of(entry):
    """An entry of `--data` is a folder with `train` and `test` in it, and then any options for `init`."""
    folder, *flags = shlex.split(entry)
    return *(next(Path(folder).resolve().glob(f"{part}*")) for part in ("train", "test")), flags


def recipes(options):
    """Any kind of task, by its main figure."""
    yield "Data", "Figure", "By seed", "Trivial answer", "Seconds"
    for train, test, flags in map(parts_of, options.data):
        with scratch():
            setup = netapix("init", train, *flags)
            seconds = []
            found = []
            for seed in range(options.seeds):
                seconds.append(setup + netapix("train", "net.npx", train, "--set", f"seed={seed}", "--quiet"))
                found.append(figures(test))
        (main,) = found[0]["interval"]
        shown = ", ".join(f"{own[main]:.5g}" for own in found), f"{found[0]['baseline'][main]:.5g}"
        yield train.parent.name, main, *shown, f"{statistics.median(seconds):.0f}"


def tuning(options):
    """From `init`'s config with a rate that is far too low."""
    yield "Data", "Figure", "Before", "After", "Seconds"
    for train, test, flags in map(parts_of, options.data):
        with scratch():
            netapix("init", train, *flags, "--set", "eta=0.00001")
            netapix("train", "net.npx", train, "--quiet")
            seconds = netapix("tune", "net.npx", train)
            before = figures(test)
            after = figures(test, "tuned/best.npw")
        (main,) = before["interval"]
        yield train.parent.name, main, f"{before[main]:.5g}", f"{after[main]:.5g}", f"{seconds:.0f}"


def error(answers, truth):
    """Log loss for probabilities, else the root of the mean square."""
    if answers.ndim == 2:
        return -np.log(answers[np.arange(len(truth)), truth]).mean()
    return np.sqrt(np.mean((answers - truth) ** 2))


def tables(options):
    """Each `--data` is FOLDER:TARGET or FOLDER:TARGET:IGNORED, where the folder has `train.csv` and `test.csv`."""
    import pandas as pd

    from benchmarks import trees

    yield "Table", "netapix", "CatBoost", "LightGBM", "Ratio", "netapix, s", "CatBoost, s"
    ratios = []
    times = []
    for entry in options.data:
        folder, target, *ignored = entry.split(":")
        train, test = (Path(folder, f"{part}.csv").resolve() for part in ("train", "test"))
        x, new = (pd.read_csv(path).drop(columns=ignored) for path in (train, test))
        y = x.pop(target)
        truth = new.pop(target)
        with scratch():
            setup = netapix("init", train, "--target", target, *(f"--ignore={name}" for name in ignored))
            seconds = []
            answers = []
            for seed in range(options.seeds):
                seconds.append(setup + netapix("train", "net.npx", train, "--set", f"seed={seed}", "--quiet"))
                model = nx.load("weights/best.npw")
                answers.append(model.predict(test) if model.classes else model.predict(test)[:, 0])
        y, truth = (np.array(own.astype(str).map(model.classes.index) if model.classes else own) for own in (y, truth))
        x, new = trees.prepared(x, new)
        began = time.perf_counter()
        errors = [statistics.mean(float(error(own, truth)) for own in answers)]
        errors.append(error(trees.catboost(x, y, new, bool(model.classes)), truth))
        times.append((statistics.median(seconds), time.perf_counter() - began))
        errors.append(error(trees.lightgbm(x, y, new, bool(model.classes)), truth))
        ratios.append(errors[0] / min(errors[1:]))
        shown = (f"{own:,.0f}" if own > 100 else f"{own:.3f}" for own in errors)
        yield Path(folder).name, *shown, f"{ratios[-1]:.3f}", *(f"{own:.1f}" for own in times[-1])
    yield "All", "", "", "", f"{statistics.geometric_mean(ratios):.3f}", *(f"{own:.1f}" for own in np.sum(times, 0))
