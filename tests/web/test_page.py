"""What the served page shows belongs to what it was asked, and is clear to someone who did not train the model."""

import shutil
import time
from urllib.parse import urlsplit

import numpy as np
import pytest

import netapix as nx
from tests.support import tasks
from tests.support.networks import write
from tests.support.photos import COLOURS, CONFIG, photos, save
from tests.support.processes import serving

expect = pytest.importorskip("playwright.sync_api").expect
LINEAR = "[config]\ntarget=price\nlearning=adam\neta=0.05\nepochs=20\nbatch=8\n[connected]\n"
MASKS = (
    "[config]\nwidth=48\nheight=32\nchannels=3\nlearning=adam\neta=0.2\niterations=60\n"
    "[convolutional]\nsize=1\nchannels=3\nactivation=channel_softmax\n"
)


@pytest.fixture
def train(netapix):
    """Trains a config's text on some data, and returns the weights."""

    def run(config, data, out="weights"):
        netapix("train", write("net.npx", config), data, "--out", out, "--device", "reference")
        return f"{out}/best.npw"

    return run


def houses(scale=1.0, extra_columns=0):
    generator = np.random.default_rng(0)
    area = generator.integers(20, 200, 60)
    extras = {f"extra {number}": generator.normal(size=60).round(2) for number in range(extra_columns)}
    towns = generator.choice(["north", "south"], 60)
    return tasks.table("houses.csv", {"town": towns, "area": area, **extras, "price": scale * (area + 0.5)})


def choose(page, path):
    page.locator("input[type=file]").set_input_files(path)


def submit(page, **cells):
    for column, cell in cells.items():
        page.get_by_label(column).fill(cell)
    page.get_by_role("button", name="Answer").click()


def picture_sizes(page):
    return page.locator("#answer img").evaluate_all(
        "images => Promise.all(images.map(image => image.decode().then(() => image.naturalWidth)))"
    )


def hold_requests(page):
    """The requests for answers, which reach the server only when the test lets them."""
    held = []
    page.route("**/predict*", lambda route: held.append(route))
    return held


def wait_for_requests(page, held, count):
    deadline = time.monotonic() + 60
    while len(held) < count:
        assert time.monotonic() < deadline
        page.wait_for_timeout(10)


def test_a_late_reply_never_puts_its_mask_beside_the_next_image(page, train):
    weights = train(MASKS, tasks.masks(count=6))
    first = save("first.png", tasks.scene(0, width=48)[0])
    second = save("second.png", tasks.scene(1, width=80)[0])
    with serving(weights) as address:
        page.goto(address)
        held = hold_requests(page)
        choose(page, first)
        wait_for_requests(page, held, 1)
        choose(page, second)
        wait_for_requests(page, held, 2)
        held[1].continue_()
        expect(page.locator("#answer")).to_contain_text("second.png")
        held[0].continue_()
        page.wait_for_timeout(500)
        expect(page.locator("#answer")).to_contain_text("80 x 32")
        assert picture_sizes(page) == [80, 80] and page.locator("img").count() == 2

        # The legend has the colours that the mask is drawn in.
        swatch = page.locator("tr", has=page.locator("th", has_text="1")).locator(".swatch")
        expect(swatch).to_have_css("background-color", "rgb(255, 45, 45)")
        expect(page.locator("#answer")).to_contain_text("0 (not tinted)")


def test_a_file_that_is_chosen_again_is_answered_again(page, train):
    weights = train(CONFIG, photos())
    with serving(weights) as address:
        page.goto(address)
        for name in ("red", "green"):
            choose(page, shutil.copy(f"photos/{name}/0.png", "photo.png"))
            expect(page.locator("#answer h2")).to_contain_text(name)
            assert page.locator("input[type=file]").input_value() == ""  # else a browser reports no change
        choose(page, write("notes.png", "no image"))
        expect(page.locator("#answer")).to_contain_text("notes.png: this is not an image")
        assert not page.locator("img").count()


def test_a_later_model_answers_under_its_own_names(page, train):
    renamed = {f"other {name}": COLOURS[name] for name in ("red", "green")}
    earlier = train(CONFIG, photos())
    later = train(CONFIG, photos("renamed", renamed, count=12), out="later")
    with serving(earlier) as address:
        page.goto(address)
    choose(page, "photos/red/0.png")
    expect(page.locator("#answer")).to_contain_text("No reply came")
    with serving(later, "--port", str(urlsplit(address).port)):
        choose(page, "photos/red/0.png")
        expect(page.locator("#answer th")).to_have_text(["other red", "other green"])
        expect(page.locator(".lead")).to_be_hidden()  # it is the earlier model's
        page.get_by_role("link", name="Reload").click()
        expect(page.locator(".lead")).to_be_visible()
        expect(page.locator("#replaced")).to_be_hidden()


def test_editing_a_field_withdraws_the_answer_and_any_reply_to_come(page, train):
    with serving(train(LINEAR, houses())) as address:
        page.goto(address)
        submit(page, area="50", town="north")
        expect(page.locator("#answer h2")).to_contain_text("price: ")
        page.get_by_label("area").fill("60")
        expect(page.locator("#answer")).to_be_empty()

        held = hold_requests(page)
        submit(page)
        wait_for_requests(page, held, 1)
        page.get_by_label("town").fill("south")
        held[0].continue_()
        page.wait_for_timeout(500)
        expect(page.locator("#answer")).to_be_empty()


@pytest.mark.parametrize("scale", [10_007, 1_000_003])
def test_a_large_number_keeps_its_digits(page, train, scale):
    weights = train(LINEAR, houses(scale))
    ((price,),) = nx.load(weights, "reference").predict({"town": "north", "area": 150})
    with serving(weights, "--device", "reference") as address:
        page.goto(address)
        submit(page, area="150", town="north")
        expect(page.locator("#answer h2")).to_have_text(f"price: {price:,.0f}")


@pytest.mark.parametrize("width", [390, 1280])
def test_a_long_form_is_in_the_files_order_and_its_answer_is_in_sight(page, train, width):
    data = houses(extra_columns=60)
    page.set_viewport_size({"width": width, "height": 600})
    with serving(train(LINEAR, data)) as address:
        page.goto(address)
        labels = page.locator(".fields label > span").evaluate_all("spans => spans.map(s => s.firstChild.data.trim())")
        assert labels == list(tasks.rows_in(data)[0])[:-1]
        for ask in (lambda: submit(page), lambda: page.get_by_label("town").press("Enter"), lambda: choose(page, data)):
            page.get_by_label("town").fill("north")
            ask()
            expect(page.locator("#answer h2")).to_be_in_viewport(ratio=1)


def test_a_csv_goes_in_and_comes_out_as_run_writes_it(netapix, page, train):
    weights = train(LINEAR, houses())
    write("new.csv", "house_id;town;area\n" + "".join(f"h{number};east;{50 + number},5\n" for number in range(120)))
    netapix("run", "new.csv", weights, "--csv", "expected.csv", "--device", "reference")
    with serving(weights, "--device", "reference") as address:
        page.goto(address)
        choose(page, "new.csv")
        for text in ("price, for 120 rows", "The first 100 of 120", "120 of 120 rows have a category that training"):
            expect(page.locator("#answer")).to_contain_text(text)
        with page.expect_download() as download:
            page.get_by_role("link", name="Download as CSV").click()
        assert download.value.suggested_filename == "new-answers.csv"
        rows = tasks.rows_in(download.value.path())
        assert all("east" in row.pop("warnings") for row in rows)
        assert rows == tasks.rows_in("expected.csv")

        choose(page, write("bad.csv", "town,area\nnorth,5\nnorth,large\n"))
        expect(page.locator("#answer")).to_contain_text("bad.csv, line 3, column 'area': 'large' is not a number")


def test_an_empty_list_of_values_is_not_taken_for_a_zero(page):
    nx.save((nx.nn.Input(1) >> nx.nn.Connected(1)).create(), "one.npw")
    with serving("one.npw") as address:
        page.goto(address)
        expect(page.locator("header")).to_contain_text("does not say how good it is")
        submit(page)
        expect(page.locator("#answer .warning")).to_contain_text("numbers")
        submit(page, inputs="2.5")
        expect(page.locator("#answer h2")).to_contain_text("Output: ")
