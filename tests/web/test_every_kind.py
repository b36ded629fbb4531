"""The report and the served page of every kind of task, in a real browser, on a phone and on a wide screen.

With NETAPIX_SCREENSHOTS set to a folder, pictures of them all are left there.
"""

import os
import shlex
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from tests.support import tasks
from tests.support.photos import photos
from tests.support.processes import serving
from tests.support.tasks import FORMULA, MARKUP

expect = pytest.importorskip("playwright.sync_api").expect
WIDTHS = (1280, 390)


def mislabelled():
    folder = photos(colours={MARKUP: (30, 40, 220), FORMULA: (220, 40, 30)}, count=12)
    Path(folder, MARKUP, "0.png").rename(Path(folder, FORMULA, "wrong.png"))
    return folder


def two_targets():
    """Its inputs all differ, since a page gives no score where every held-out row has a copy in training."""
    depth, noise = np.random.default_rng(0).normal(size=(2, 200)).round(4)
    kind = np.where(depth > 0, MARKUP, FORMULA)
    return tasks.table("plots.csv", {"depth": depth, "kind": kind, "<b>size</b>": depth**2, "noise": noise})


class Kind(NamedTuple):
    make_data: object
    options: str  # of `init`
    question: str | dict  # a file for the page, or what its form is filled with
    title: str
    verdict: str
    reported: str
    answered: str


KINDS = {
    "classes": Kind(
        mislabelled, "--set epochs=15", f"photos/{MARKUP}/1.png", "the class", "of the time", "wrong.png", MARKUP
    ),
    "labels": Kind(
        tasks.listed, "--target tags --ignore 'bar,dot,left mm' --set epochs=3", "pictures/0-0.png", "tags",
        "at finding the labels", MARKUP, FORMULA,
    ),
    "numbers": Kind(
        tasks.listed, "--target 'left mm' --ignore bar,dot,tags --set epochs=5", "pictures/0-0.png", "left mm",
        "is off by", "left mm: said", "left mm: ",
    ),
    "masks": Kind(
        tasks.masks, "--scratch --set iterations=30", "scenes/images/0.png", "the mask", "overlaps the true regions",
        "0 (not tinted)", "0 (not tinted)",
    ),
    "images": Kind(tasks.pairs, "--set iterations=30", "pairs/noisy/0.png", "the image", "dB", "PSNR", "48 x 32"),
    "table": Kind(
        tasks.plots, "--set folds=2 --set epochs=10", {"<b>size</b>": "2"}, "kind", "of the time", "<b>size</b>",
        f"kind: {MARKUP}",
    ),
    "two-targets": Kind(
        two_targets, "--target '<b>size</b>,noise' --set folds=2 --set epochs=3", "plots.csv", "<b>size</b>, noise",
        "over all targets together", "noise: said", "The first 100 of 200",
    ),
    "text": Kind(
        tasks.messages, "--set folds=2", {"message": "a goal for the team"}, "topic", "of the time", MARKUP,
        f"topic: {MARKUP}",
    ),
    "mixed": Kind(
        tasks.listings, "--target price --scratch --set epochs=3",
        {"photo": Path("pictures/0-0.png"), "area": "9000", "town": "north", "remark": "needs a new roof"},
        "price", "is off by", "what it went by", "column 'area' has a number far outside",
    ),
    "series": Kind(
        lambda: tasks.table("load.csv", tasks.load()), "--time time --horizon 3 --set epochs=5", "load.csv", "load",
        "168 steps before", "ahead: said", "2024-02-10 02:00:00",
    ),
}  # fmt: skip


def check(page, kind, text, name):
    expect(page.locator("h1")).to_contain_text(kind.title)
    expect(page.locator(".lead")).to_contain_text(kind.verdict)
    expect(page.locator("body")).to_contain_text(text)
    assert page.title() != "1" and not page.locator("img[onerror], b").count()
    for image in page.locator("img").all():
        assert image.evaluate("image => image.decode().then(() => image.naturalWidth)")
    for width in WIDTHS:
        page.set_viewport_size({"width": width, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        if folder := os.environ.get("NETAPIX_SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{name}-{width}.png"), full_page=True)


@pytest.mark.parametrize("name", KINDS)
def test_the_report_and_the_page(netapix, page, name):
    kind = KINDS[name]
    data = kind.make_data()
    netapix("init", data, *shlex.split(kind.options))
    netapix("train", "net.npx", data)
    netapix("evaluate", data, "weights/best.npw", "--report", "report.html")
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    report = Path("report.html").resolve().as_uri()
    page.goto(report)
    check(page, kind, kind.reported, f"{name}-report")
    assert [url for url in fetched if not url.startswith("data:")] == [report]

    with serving("weights/best.npw") as address:
        page.goto(address)
        if isinstance(kind.question, dict):
            for column, value in kind.question.items():
                field = page.get_by_label(column)
                field.set_input_files(value) if isinstance(value, Path) else field.fill(value)
            page.get_by_role("button", name="Answer").click()
        else:
            page.locator("input[type=file]").set_input_files(kind.question)
        expect(page.locator("#answer h2")).to_be_visible()
        check(page, kind, kind.answered, f"{name}-page")
