"""Small series, and the commands that every test of forecasting runs."""

import json

import numpy as np
import pandas as pd

QUICK = "--set", "epochs=2"
WEEK = np.array([1, 1, 1, 1, 1.2, 1.6, 0.6])


def days(count, first=0):
    return (np.datetime64("2024-01-01") + np.arange(first, first + count).astype("timedelta64[D]")).astype(str)


def shops(levels, count=140, seed=0, noise=0.05):
    """Daily sales with a weekly pattern, for each shop at its level."""
    generator = np.random.default_rng(seed)
    pattern = np.resize(WEEK, count)
    return pd.concat(
        [
            pd.DataFrame(
                {"day": days(count), "shop": shop, "sales": level * pattern * generator.lognormal(0, noise, count)}
            )
            for shop, level in levels.items()
        ],
        ignore_index=True,
    )


def saved(frame, path="data.csv"):
    frame.to_csv(path, index=False)
    return path


def fit(netapix, frame, *options, time="day", target="sales"):
    """`init` and `train`. Returns all that they said."""
    said = netapix("init", saved(frame), "--time", time, "--target", target, "--force", *options).stderr
    return " ".join((said + netapix("train", "net.npx", "data.csv").stderr).split())


def forecasts(netapix, frame, *options):
    lines = netapix("run", saved(frame, "latest.csv"), "weights/best.npw", "--json", *options).stdout.splitlines()
    return [json.loads(line) for line in lines]


def backtest(netapix, frame, *options):
    return json.loads(netapix("evaluate", saved(frame, "test.csv"), "weights/best.npw", "--json", *options).stdout)
