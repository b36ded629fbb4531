"""The report and the server's page, in a real browser."""

import os
import shlex
import shutil
from pathlib import Path

import pytest

from tests.support import tasks
from tests.support.photos import photos
from tests.support.processes import serving
from tests.support.tasks import FORMULA, MARKUP

playwright = pytest.importorskip("playwright.sync_api")
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="there is no chromium on the PATH")


def mislabelled():
    folder = photos(colours={MARKUP: (30, 40, 220), FORMULA: (220, 40, 30)}, count=12)
    Path(folder, MARKUP, "0.png").rename(Path(folder, FORMULA, "wrong.png"))
    return folder


# The data, init's options, what is given to the page, and what the report and the page must then show.
KINDS = {
    "classes": (mislabelled, "--set epochs=15", f"photos/{MARKUP}/1.png", "wrong.png", MARKUP),
    "labels": (
        tasks.listed, "--target tags --ignore 'bar,dot,left mm' --set epochs=3", "pictures/0-0.png", MARKUP, FORMULA,
    ),
    "numbers": (
        tasks.listed, "--target 'left mm' --ignore bar,dot,tags --set epochs=5", "pictures/0-0.png",
        "mean error", "left mm",
    ),
    "masks": (tasks.masks, "--scratch --set iterations=30", "scenes/images/0.png", "IoU", "48 x 32"),
    "images": (tasks.pairs, "--set iterations=30", "pairs/noisy/0.png", "PSNR", "48 x 32"),
    "table": (tasks.plots, "--set folds=2 --set epochs=10", {"<b>size</b>": "2"}, "<b>size</b>", MARKUP),
    "text": (tasks.messages, "--set folds=2", {"message": "a goal for the team"}, MARKUP, MARKUP),
    "mixed": (
        tasks.listings, "--target price --scratch --set epochs=3",
        {"photo": Path("pictures/0-0.png"), "area": "9000", "town": "north", "remark": "needs a new roof"},
        "what it went by", "column 'area' has a number far outside",
    ),
    "series": (
        lambda: tasks.table("load.csv", tasks.load()), "--time time --horizon 3 --set epochs=5", "load.csv",
        "168 steps before", "2024-02-10 02:00:00",
    ),
}  # fmt: skip


@pytest.fixture
def page():
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1000, "height": 500})
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        yield page
        browser.close()
    assert not errors


def check(page, text, name):
    playwright.expect(page.locator("body")).to_contain_text(text)
    page.wait_for_load_state()
    assert page.title() != "1" and not page.locator("img[onerror], b").count()
    assert all(
        image.evaluate("image => image.decode().then(() => image.naturalWidth)") for image in page.locator("img").all()
    )
    if folder := os.environ.get("NETAPIX_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"), full_page=True)


@pytest.mark.parametrize("kind", KINDS)
def test_the_report_and_the_page(netapix, page, kind):
    make, options, given, reported, answered = KINDS[kind]
    netapix("init", data := make(), *shlex.split(options))
    netapix("train", "net.npx", data)
    netapix("evaluate", data, "weights/best.npw", "--report", "report.html")
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(report := Path("report.html").resolve().as_uri())
    check(page, reported, f"{kind}-report")
    assert [url for url in fetched if not url.startswith("data:")] == [report]
    with serving("weights/best.npw") as address:
        page.goto(address)
        if isinstance(given, dict):
            for name, value in given.items():
                field = page.get_by_label(name)
                field.set_input_files(value) if isinstance(value, Path) else field.fill(value)
            page.get_by_role("button", name="Answer").click()
        else:
            page.locator("input[type=file]").set_input_files(given)
        playwright.expect(page.locator("#answer h2")).to_be_visible(timeout=60_000)
        check(page, answered, f"{kind}-page")
