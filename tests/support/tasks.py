"""Small data for each kind of task, with names that would do harm if they were taken for anything but text."""

import csv
import re
from pathlib import Path

import numpy as np
from PIL import Image

from tests.support.photos import save

MARKUP = '<img src=x onerror="document.title=1">'
FORMULA = "=1+1"
TOPICS = {MARKUP: "goal match team coach", FORMULA: "bank rate loan debt", "雨": "雨 雪 風 雲"}


def table(path, columns):
    with Path(path).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return Path(path)


def rows_in(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def iterations_in(printed):
    """The updates that `train` says it has made."""
    return [int(number) for number in re.findall(r"^Iteration:(\d+)", printed, re.MULTILINE)]


def scene(seed, height=32, width=48):
    """Noise with a red block and a green one, and each pixel's class."""
    generator = np.random.default_rng(seed)
    pixels = generator.integers(40, 100, (height, width, 3))
    classes = np.zeros((height, width), np.uint8)
    for number in (1, 2):
        top = generator.integers(height - 10)
        left = generator.integers(width - 12)
        classes[top : top + 10, left : left + 12] = number
    return pixels + 140 * np.eye(3, k=-1)[classes], classes


def with_palette(classes):
    image = Image.fromarray(classes)
    image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0, *[224] * 759])
    return image


def masks(
    folder="scenes", count=24, first=0, drawn=lambda classes: classes, mask="masks/{}.png", image="images/{}.png"
):
    for number in range(first, first + count):
        pixels, classes = scene(number)
        save(f"{folder}/{image.format(number)}", pixels)
        save(f"{folder}/{mask.format(number)}", drawn(classes))
    return folder


def pairs(folder="pairs", count=12, first=0):
    for number in range(first, first + count):
        clean = 40 + 70 * scene(number)[1]
        save(f"{folder}/clean/{number}.png", clean)
        save(f"{folder}/noisy/{number}.png", np.random.default_rng(number).normal(clean, 20).clip(0, 255))
    return folder


def listed(path="listed.csv", count=120, seed=0):
    """Images that may have a red bar and a green dot, whose table says so, and how far along the bar lies."""
    generator = np.random.default_rng(seed)
    bars, dots = generator.random((2, count)) < 0.5
    positions = generator.integers(2, 14, count)
    names = [f"pictures/{seed}-{number}.png" for number in range(count)]
    for name, bar, dot, position in zip(names, bars, dots, positions, strict=True):
        pixels = generator.integers(0, 60, (16, 16, 3))
        pixels[:, position, 0 if bar else 2] = 250
        pixels[6:10, 6:10, 1] += 190 * dot
        save(name, pixels)
    tags = [
        ";".join(name for name, has in zip((MARKUP, FORMULA), flags, strict=True) if has)
        for flags in zip(bars, dots, strict=True)
    ]
    return table(path, {"file": names, "bar": 1 * bars, "dot": 1 * dots, "tags": tags, "left mm": 2.5 * positions})


def listings(path="listings.csv", count=120, seed=0):
    """Flats whose price follows in equal parts from a photo, a number, a category and a text."""
    generator = np.random.default_rng(seed)
    has_view, is_north, needs_repair = generator.random((3, count)) < 0.5
    areas = generator.integers(20, 90, count)
    photos = [f"pictures/{seed}-{number}.png" for number in range(count)]
    for photo, view in zip(photos, has_view, strict=True):
        pixels = generator.integers(0, 60, (16, 16, 3))
        pixels[:, generator.integers(2, 14), 0 if view else 2] = 250
        save(photo, pixels)
    fillers = (" ".join(generator.choice(list("abcdefgh"), 5)) for _ in range(count))
    remarks = [f"{'needs a new roof' if bad else 'just done up'} {next(fillers)}" for bad in needs_repair]
    prices = 100 + areas + 40.5 * has_view + 40 * is_north - 40 * needs_repair
    towns = np.where(is_north, "north", "south")
    return table(path, {"photo": photos, "area": areas, "town": towns, "remark": remarks, "price": prices})


def messages(path="messages.csv", count=150, seed=0):
    """One of the topics is in a script without spaces."""
    generator = np.random.default_rng(seed)
    topics = generator.choice(list(TOPICS), count)

    def text(topic):
        words = [
            *generator.choice(TOPICS[topic].split(), 2),
            *generator.choice(list("abcdefgh"), generator.integers(3, 9)),
        ]
        return ("" if topic == "雨" else " ").join(generator.permutation(words))

    return table(path, {"message": [text(topic) for topic in topics], "topic": topics})


def plots(path="plots.csv", count=200, seed=0):
    """Only the column with the hostile name tells the class."""
    generator = np.random.default_rng(seed)
    size, noise = generator.normal(size=(2, count)).round(3)
    kind = np.where(size + 0.3 * generator.normal(size=count) > 0, MARKUP, FORMULA)
    ids = [f"@{seed}-{number}" for number in range(count)]
    return table(path, {"plot_id": ids, "<b>size</b>": size, "noise": noise, "kind": kind})


def load(hours=24 * 40, first=0, seed=0):
    """An hourly series with a daily wave, and less of it at weekends."""
    steps = np.arange(first, first + hours)
    values = 50 + 20 * np.sin(steps * 2 * np.pi / 24) - 15 * (steps // 24 % 7 > 4)
    times = (np.datetime64("2024-01-01T00:00") + 60 * steps).astype(str)
    return {"time": times, "load": (values + np.random.default_rng(seed).normal(size=hours)).round(2)}


def claims(path="claims.csv", count=1500, seed=0, names=("fraud", "honest")):
    """About a tenth are of the first class, which is seldom likelier than not."""
    generator = np.random.default_rng(seed)
    amount, age = generator.normal(size=(2, count)).round(3)
    is_first = generator.random(count) < 1 / (1 + np.exp(2.7 - 1.2 * amount))
    return table(path, {"amount": amount, "age": age, "verdict": np.where(is_first, *names)})


def twins(path="twins.csv", count=600, seed=0):
    """The price has a part that only the same few sites share, and a jump at single values of `code`."""
    fixed = np.random.default_rng(100)
    places, site_effects = fixed.uniform(size=(150, 3)), fixed.normal(size=150)
    code_effects = fixed.normal(size=40)
    generator = np.random.default_rng(seed)
    site, code = generator.integers(150, size=count), generator.integers(40, size=count)
    x, y, z = (places[site] + generator.normal(0, 0.003, (count, 3))).T.round(5)
    price = x + site_effects[site] + code_effects[code] + generator.normal(0, 0.1, count)
    return table(path, {"x": x, "y": y, "z": z, "code": code * 0.1 + 5, "price": price.round(3)})
