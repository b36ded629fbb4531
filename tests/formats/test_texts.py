from pathlib import Path

import numpy as np
import pytest

import netapix as nx
from netapix.formats import log, table
from netapix.formats.text import read_numbers, read_text
from tests.support.networks import write

TABLE = "Größe,rooms,price\n1.5,2,300000\n-2.25,3,1250.5\n0.125,4,7\n"
VALUES = [[1.5, 2, 300000], [-2.25, 3, 1250.5], [0.125, 4, 7]]
EUROPEAN = TABLE.replace(",", ";").replace(".", ",")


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


SAVED = {
    "clean": TABLE.encode(),
    "excel": TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
    "cp1252": EUROPEAN.encode("cp1252"),
    "unicode text": TABLE.replace(",", "\t").encode("utf-16"),
    "title and blank rows": ("Houses, 2024;;\n\n" + EUROPEAN.replace("\n", "\n;;\n")).encode(),
    "two titles": ("Houses\nExported on,Monday\n" + TABLE).encode(),
    "sep line": ("sep=;\n" + EUROPEAN).encode(),
    "quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in TABLE.split()).encode(),
    "quoted decimal commas": "".join('"' + line.replace(";", '","') + '"\n' for line in EUROPEAN.split()).encode(),
    "row index": "".join(f"{index or ''},{line}\n" for index, line in enumerate(TABLE.split())).encode(),
    "padded": TABLE.replace(",", " , ").encode(),
    "empty last column": TABLE.replace("\n", ",\n").encode(),
    "thousands": TABLE.replace("300000", '"$300,000"').replace("1250.5", '"$1,250.50"').encode(),
    "european thousands": EUROPEAN.replace("300000", "300.000 €")
    .replace("1250,5", "1.250,50 €")
    .replace("-", "−")
    .encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_as_people_save_it(name):
    Path("table.csv").write_bytes(SAVED[name])
    found = table.read(Path("table.csv"))
    assert found.names == ["Größe", "rooms", "price"]
    assert found.numbers(found.names).tolist() == VALUES


def test_tables_without_a_header_or_with_one_column():
    assert table.read(write("a.csv", "1,2,cat\n3,4,dog\n")).cells("column3") == ("cat", "dog")
    assert table.read(write("b.csv", "x\n1,5\n2,5\n3\n")).numbers(["x"]).tolist() == [[1.5], [2.5], [3]]
    assert table.read(write("c.csv", "x\n1.5\n2.5\n")).numbers(["X"]).tolist() == [[1.5], [2.5]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TABLE.replace(",3,", ",,"), "line 3, column 'rooms': the cell is empty"),
        (TABLE.replace(",2,", ",,"), "line 2, column 'rooms': the cell is empty"),
        (TABLE.replace(",2,", ",n/a,"), "line 2, column 'rooms': 'n/a' is not a number"),
        (TABLE.replace(",4,", ",NaN,"), "line 4, column 'rooms': 'NaN' is not a finite number"),
        (TABLE.replace(",3,", ",3,3,"), "line 3: this row has 4 cells"),
        ('a,b\n"1,234",2\n"5,678",3\n', "line 2, column 'a': '1,234' has a comma"),
        ("a,b\nkg,m\n1,2\n3,4\n5,6\n", "line 2, column 'a': 'kg' is not a number"),
        ("a,a\n1,2\n", "several columns"),
        ("a,b\n", "no rows"),
    ],
)
def test_a_table_that_is_refused(text, message):
    with pytest.raises(nx.DataError, match=message):
        found = table.read(write("table.csv", text))
        found.numbers(found.names)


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
    np.testing.assert_array_equal(found.errors, [2.307516, np.nan, 0.5])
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
