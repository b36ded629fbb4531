from pathlib import Path

import numpy as np
import pytest

import netapix as nx
from netapix.formats import log
from netapix.formats.text import read_numbers, read_text
from tests.support.networks import write


@pytest.mark.parametrize(
    "text", ["0 1 0.5", "0,1,0.5", "0, 1, 0.5,\n", "0\t1\t0.5\t", "0\r\n1\r\n0.5\r\n\r\n", "\ufeff0;1;5e-1  "]
)
def test_label_texts(text):
    assert read_numbers(write("label.txt", text)).tolist() == [0, 1, 0.5]


@pytest.mark.parametrize(
    ("text", "cause"), [("0,5 0,25", "one number or two"), ("1 cat", "'cat'"), ("nan", "finite"), (" \n", "no numbers")]
)
def test_label_texts_that_are_refused(text, cause):
    with pytest.raises(nx.DataError, match=f"label.txt.*{cause}"):
        read_numbers(write("label.txt", text))


LOG = """Iteration:0  Error:2.307516
some other text
Iteration:1  Error:-nan
Iteration:2  Error:0.5
Epoch:1  Iteration:2  Cross Validation Error:0.135019
Updating params: deltaError: -2.189877, learning rate: 0.010100
Epoch:2  Iteration:5  Cross Validation Error:0.100000  Accuracy:0.9000  Rate:1e-05
Iteration:6  Err"""


def test_a_log_with_other_text_and_nan():
    found = log.read(write("train.log", LOG.replace("\n", "\r\n")))
    np.testing.assert_array_equal(found.losses, [2.307516, np.nan, 0.5])
    assert found.epochs == [(1, 2, 0.135019, None, 0.0101), (2, 5, 0.1, 0.9, 1e-5)]


@pytest.mark.parametrize(
    "text", [LOG, LOG.partition("Epoch")[0], "Iteration:0  Error:nan", "Iteration:0  Error:0", LOG.splitlines()[4]]
)
def test_any_log_is_plotted(netapix, text):
    write("weights/train.log", text)
    netapix("plot-loss")
    assert Path("loss.png").read_bytes().startswith(b"\x89PNG")


def test_several_logs_are_listed_and_their_names_stay_text(netapix, refusal):
    result = netapix("plot-loss", write("_a$x^$.log", LOG), write("run/train.log", LOG).parent, "-o", "both.svg")
    assert ">_a$x^$.log<" in Path("both.svg").read_text("utf-8")
    assert result.stdout.index("0.100000") < result.stdout.index("0.135019")
    assert "not a training log" in refusal("plot-loss", write("notes.txt", "hello"))


@pytest.mark.parametrize(
    ("labels", "encoding"),
    [
        ("МЖ", "utf-8"), ("äöü", "utf-8"), ("äöü", "cp1252"), ("€é", "cp1252"), ("男女", "utf-8-sig"), ("МЖ", "utf-16"),
        ("МЖ", "utf-16-le"), ("МЖ", "utf-16-be"), ("ab", "utf-16-le"), ("äö", "utf-32"),
    ],
)  # fmt: skip
def test_short_labels_keep_their_letters(labels, encoding):
    text = f"{labels},x\r\n" + "".join(f"{labels[row % 2]},{row}\r\n" for row in range(9))
    Path("t.csv").write_bytes(text.encode(encoding))
    assert read_text(Path("t.csv")) == text


def test_a_code_page_is_named_since_it_may_be_the_wrong_one(netapix):
    Path("t.csv").write_bytes(("x,kind\n" + "1,М\n2,Ж\n" * 5).encode("cp1251"))
    assert "t.csv is not UTF-8, so it is read as cp1252" in netapix("init", "t.csv").stderr
