"""The README's figures, held to the pages that they come from."""

import re
import statistics

import pytest

from tests.support.networks import ROOT


def read(page):
    return (ROOT / page).read_text("utf-8")


def cells(line):
    return [cell.strip() for cell in line.strip("|").split("|")]


def column(page, title, beside=None):
    """Each row's first cell and its cell under `title`, in the first table that has this column and `beside`."""
    for table in re.findall(r"(?:^\|.*\n)+", read(f"docs/{page}.md"), re.MULTILINE):
        header, _, *rows = map(cells, table.splitlines())
        if title in header and beside in (None, *header):
            return [(row[0], row[header.index(title)]) for row in rows]
    raise LookupError(f"{page} has no column {title!r}")


def cell(page, title, row, beside=None):
    """The cell of the first row whose first cell contains `row`."""
    return next(text for name, text in column(page, title, beside) if row in name)


def numbers(text):
    return [float(number) for number in re.findall(r"\d+(?:\.\d+)?", text)]


def mean(text):
    return statistics.mean(numbers(text))


def job_phrases():
    photos = mean(cell("photos", "Test accuracy, by seed", "Pretrained"))
    yield f"| {photos:.1f}% | {cell('photos', 'Seconds', 'Pretrained')} |"
    boxes = mean(cell("boxes", "mAP50, by seed", "BCCD"))
    yield f"| mAP50 {boxes:.2f} | {cell('boxes', 'Seconds', 'BCCD')} |"
    masks = mean(cell("masks", "Test IoU, by seed", "tiles"))
    yield f"| IoU {masks:.2f} | {cell('masks', 'Seconds', 'tiles')} |"
    ratio = float(cell("tables", "Ratio", "All five"))
    seconds = [float(text) for _, text in column("tables", "netapix, s")[:5]]
    yield f"| {ratio:.2f} times the error"
    yield f"| {min(seconds):.0f} to {max(seconds):.0f} |"
    texts = mean(cell("texts", "`init` unedited, by seed", "ten of each"))
    yield f"| {texts:.1f}% | {cell('texts', 'Seconds', 'ten of each')} |"
    ours, ets, seconds = (float(cell("series", title, "M3, monthly")) for title in ("MASE", "ETS", "Seconds"))
    yield f"| MASE {ours:.2f}, where ETS has {ets:.2f} | {seconds:.0f} |"


def speed_phrases():
    steps = [float(text) for _, text in column("performance", "Ratio", beside="JAX, ms")]
    yield f"A training step is {min(steps):.1f} to {max(steps):.1f} times as fast"
    yield f"with a median of {statistics.median(steps):.1f}"
    answers = [float(text) for _, text in column("performance", "Ratio", beside="Samples")]
    yield f"Answers are {min(answers):.1f} to {max(answers):.1f} times as fast"
    shares = [mean(text) for _, text in column("performance", "Share")]
    yield f"{min(shares):.0f}% to {max(shares):.0f}% of PyTorch's memory"
    warm, cold = (float(text) for _, text in column("performance", "Ratio", beside="The three commands"))
    yield f"{warm:.1f} times as fast as the same recipe in PyTorch"
    yield f"{cold:.1f} times on a first run"
    warm, cold = (float(cell("performance", "Ratio on Zen 3", row)) for row in ("kernels compiled", "empty cache"))
    yield f"that is {warm:.1f} and {cold:.1f} times"


def example_phrases():
    accuracy = cell("examples", "On Fashion-MNIST's test set", "classic-mlp")
    yield f"That reaches {accuracy} in seconds"
    accuracy, minutes = re.search(r"\*\*(\S+%)\*\*.*?in (\d+) minutes", read("docs/examples.md"), re.DOTALL).groups()
    yield f"{accuracy} in {minutes} minutes"


@pytest.fixture
def phrases():
    return [*job_phrases(), *speed_phrases(), *example_phrases()]


@pytest.fixture
def readme():
    """Its text before the limits, on one line."""
    return " ".join(read("README.md").partition("## Limits")[0].split())


def test_the_readme_has_the_figures_of_the_pages(readme, phrases):
    assert [phrase for phrase in phrases if phrase not in readme] == []


def test_the_readme_has_no_other_figures(readme, phrases):
    for phrase in phrases:
        readme = readme.replace(phrase, "")
    assert re.findall(r"\d+\.\d+|\d+(?:%| times| seconds| minutes)", readme) == []
