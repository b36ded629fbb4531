import datetime
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import netapix as nx
from netapix.data.source import ReadOptions
from netapix.data.table_rows import open_table
from netapix.features.decimals import infer_decimals
from netapix.features.diagnostics import TableDiagnostics
from netapix.features.table.category import Category
from netapix.features.table.column import ColumnOptions
from netapix.features.table.date import Date
from netapix.features.table.guessing import guess_kind, reason_to_drop
from netapix.features.table.number import Boolean, Number
from netapix.features.table.spelling import read_labels
from netapix.formats.tables import LayoutHints, blocks
from netapix.formats.tables.reading import read_table
from tests.support.networks import write

TABLE = "Größe,rooms,price\n1.5,2,300000\n-2.25,3,1250.5\n0.125,4,7\n"
VALUES = [[1.5, 2, 300000], [-2.25, 3, 1250.5], [0.125, 4, 7]]
EUROPEAN = TABLE.replace(",", ";").replace(".", ",")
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


def read(text):
    return open_table(write("table.csv", text), ReadOptions())


def values(column, table):
    diagnostics = TableDiagnostics(table)
    found = column.transform(table, diagnostics)
    diagnostics.raise_if_errors()
    return found[:, 0] if column.width == 1 else found


def fit(kind, table, name="c", day_first=None):
    return kind.fit(table, name, ColumnOptions(day_first))


def numbers(table):
    table = infer_decimals(table, table.names)
    return np.stack([values(fit(Number, table, name), table) for name in table.names], axis=1).tolist()


def column(*cells):
    return read("c\tother\n" + "".join(f"{cell}\t{row % 7}.5\n" for row, cell in enumerate(cells)))


@pytest.mark.parametrize("name", SAVED)
def test_a_table_as_people_save_it(name):
    Path("table.csv").write_bytes(SAVED[name])
    found = read_table(Path("table.csv"))
    assert found.names == ["Größe", "rooms", "price"] and numbers(found) == VALUES


def test_a_large_file_is_read_as_a_small_one_is(monkeypatch):
    """Its numbers drop their text, its repeated words are stored once, and its blocks wait on disk."""
    late = {"whole": "70000.5", "codes": "A7", "marks": "2,5", "words": "new"}
    rows = [f"{row};00{row % 9};{row}.25;{'ab'[row % 2]};id{row}\n" for row in range(3000)]
    rows[1000:1000] = ["\n"] * 2000
    path = write("t.csv", "whole;codes;marks;words;id\n" + "".join(rows) + ";".join(late.values()) + ';"a\nb"\n')
    small = read_table(path)
    monkeypatch.setattr(blocks, "BLOCK_SIZE", 500)
    monkeypatch.setattr(blocks, "COLUMN_SIZE", 1)
    large = read_table(path)
    for expected, found in ((small, large), (small.filter(small.lines % 3 > 0), large.filter(large.lines % 3 > 0))):
        np.testing.assert_array_equal(found.lines, expected.lines)
        for name in expected.names:
            np.testing.assert_equal(found[name].to_numbers("."), expected[name].to_numbers("."))
            np.testing.assert_equal(found[name].distinct("."), expected[name].distinct("."))
            assert found[name].cell(7) == expected[name].cell(7)
            assert guess_kind(found, name) is guess_kind(expected, name)
    assert type(large["words"]) is not type(small["words"])


def test_parquet_and_workbooks_give_what_the_text_does():
    import openpyxl

    rows = [("Größe", "day", "sold"), (1.5, datetime.datetime(2024, 2, 1), True), (None, None, False)]
    rows.append((2500, datetime.datetime(2024, 3, 1, 12), True))
    pl.DataFrame(rows[1:], rows[0], orient="row").write_parquet("t.parquet")
    book = openpyxl.Workbook()
    for row in [("A title",), (), *rows]:
        book.active.append(row)
    book.save("t.xlsx")
    write("t.csv", "Größe,day,sold\n1.5,2024-02-01,TRUE\n,,FALSE\n2500,2024-03-01 12:00,TRUE\n")
    wanted, *others = (read_table(Path(f"t.{suffix}")) for suffix in ("csv", "parquet", "xlsx"))
    for table in others:
        for name, kind in zip(rows[0], (Number, Date, Boolean), strict=True):
            assert guess_kind(table, name) is kind
            np.testing.assert_array_equal(
                values(fit(kind, table, name), table), values(fit(kind, wanted, name), wanted)
            )
    for suffix in ("parquet", "xlsx"):
        with pytest.raises(nx.DataError, match=f"bad.{suffix}: this is no"):
            read_table(write(f"bad.{suffix}", TABLE))


def test_tables_without_a_header_or_with_one_column():
    assert read("1,2,cat\n3,4,dog\n")["column3"].text.to_list() == ["cat", "dog"]
    assert len(read("red,round\ngreen,long\n" * 15)) == 30
    assert numbers(read("x\n1,5\n2,5\n3\n")) == numbers(read("x\n1.5\n2.5\n3\n")) == [[1.5], [2.5], [3]]


def test_a_header_of_numbers_is_known_by_the_target_or_a_key():
    path = write("t.csv", "400,410,species\n1,2,oak\n3,4,elm\n")
    for layout in (LayoutHints(expected=["species"]), LayoutHints(header=True)):
        assert read_table(path, layout).names == ["400", "410", "species"]


@pytest.mark.parametrize("gap", ["", "n/a", "NaN", "?", "NA", "#DIV/0!"])
def test_gaps_among_numbers(gap):
    np.testing.assert_array_equal(values(Number(name="c"), column(1, gap, 2.5, 3)), [1, np.nan, 2.5, 3])


def test_among_categories_only_the_empty_cell_is_a_gap():
    table = column(*["NA", "EU", "None", ""] * 2, "once")
    category = fit(guess_kind(table, "c"), table)
    assert category.values == ("", "EU", "NA", "None")
    assert values(category, column("NA", "new", "once", "eu")).tolist() == [3, 0, 0, 2]


def test_codes_stay_as_written():
    codes = ["01", "007", "4006381333931", "4006381333932"]
    indices, labels = read_labels(column(*codes, "1.0", "2")["c"], ".")
    assert [labels[index] for index in indices] == [*codes, "1", "2"]


@pytest.mark.parametrize(
    "form", ["%Y-%m-%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%y", "%d %B %Y", "%b %d, %Y", "%Y-%m-%dT%H:%M:%S+02:00"]
)
def test_dates_in_their_usual_spellings(form):
    days = [datetime.datetime(2024, 2, day, tzinfo=datetime.UTC) for day in (1, 13, 25)]
    table = column(*(day.strftime(form) for day in days))
    assert guess_kind(table, "c") is Date
    wanted = [[day.timestamp(), 30 + day.day, day.weekday()] for day in days]
    assert values(fit(Date, table), table).tolist() == wanted


def test_dates_that_read_both_ways_need_a_key():
    table = column("01/02/2024", "03/04/2024")
    with pytest.raises(nx.DataError, match="day_first"):
        fit(Date, table)
    assert [values(fit(Date, table, day_first=first), table)[0, 1] for first in (True, False)] == [31, 1]
    unproven = fit(Date, column("2024-02-01"))
    assert values(unproven, column("01/02/2024", "13/02/2024"))[:, 1].tolist() == [31, 43]
    with pytest.raises(nx.DataError, match="write it like"):
        values(unproven, table)


@pytest.mark.parametrize(
    ("cells", "kind", "reason"),
    [
        (["0", "1", "2", "3+"] * 5, Category, None), (["yes", "No", ""] * 5, Boolean, None),
        ([7] * 20, Number, "constant"), ([f"A-{row}x" for row in range(20)], Category, "an id"),
    ],
)  # fmt: skip
def test_what_a_column_is_taken_for(cells, kind, reason):
    table = column(*cells)
    assert guess_kind(table, "c") is kind and reason_to_drop(table, "c", kind) == reason


ROWS = "".join(f"row {row},{row},{row % 3}\n" for row in range(1, 21))


def test_totals_are_left_out_and_stray_quotes_lose_no_row():
    assert len(read(f"name,a,b\n{ROWS}Total,210,21\n")) == len(read(f"name,a,b\n{ROWS},210,21\n")) == 20
    stray = ROWS.replace("row 3", '"row 3').replace("row 17", 'row 17"')
    assert len(read(f"name,a,b\n{stray}".replace(",", "\t"))) == 20
    assert read(f'name,a,b\n"two\nlines, one cell",1,2\n{ROWS}')["name"].text[0] == "two\nlines, one cell"


def test_an_average_in_whole_numbers_is_left_out():
    rows = "".join(f"row {number},{10 * number}\n" for number in range(9))
    assert len(read(f"name,a\n{rows}Average,40\n")) == len(read(f"name,a\n{rows}Total,360\nAverage,40\n")) == 9
    assert len(read(f"name,a\n{rows}Average,20\n")) == 10  # a grade, say


def test_a_date_of_infinity_is_refused_by_its_column():
    days = pl.Series([0, 2**31 - 1], dtype=pl.Int32).cast(pl.Date)
    pl.DataFrame({"until": days, "y": [1, 2]}).write_parquet("table.parquet")
    with pytest.raises(nx.DataError, match="'until' holds a date that is over"):
        guess_kind(read_table(Path("table.parquet")), "until")


@pytest.mark.parametrize("last_text", ["bad day", "404"])
def test_a_table_of_words_keeps_a_header_that_leaves_its_index_unnamed(last_text):
    table = read(f",text,label\na,hello there,x\nb,good day,y\nc,{last_text},x\n")
    assert (table.names, len(table)) == (["text", "label"], 3)
    assert read(",Sales,Costs\nshop,north,south\na,1,2\nb,3,4\n").names == ["shop", "north", "south"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TABLE.replace(",4,", ",1e39,"), "line 4, column 'rooms': '1e39' is not a finite number"),
        (TABLE.replace(",3,", ",3,3,"), "line 3: this row has 4 cells"),
        ('a,b\n"1,234",2\n"5,678",3\n', "line 2, column 'a': '1,234' has a comma"),
        ("a,b\nkg,m\n1,2\n3,4\n5,6\n", "line 2, column 'a': 'kg' is not a number"),
        ('name,a,b\n"a, b",1,2\n' + ROWS.replace("row 3", '"row 3'), "line 5: a quote opens here"),
        ("a,a\n1,2\n", "several columns"),
        ("a,b\n", "no rows"),
    ],
)
def test_a_table_that_is_refused(text, message):
    with pytest.raises(nx.DataError, match=message):
        numbers(read(text))
