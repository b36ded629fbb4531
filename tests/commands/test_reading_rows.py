"""Rows as people really keep them: each is read rightly, answered with a warning, or refused with the true cause."""

import datetime
import gzip
import json
import pickle
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import netapix as nx
from netapix.features.diagnostics import TableDiagnostics
from netapix.features.table.date import Date
from netapix.features.table.guessing import guess_kind
from netapix.features.table.spelling import LabelMatcher
from netapix.formats.tables import LayoutHints
from netapix.formats.tables.frames import from_frame
from netapix.formats.tables.reading import read_table
from netapix.formats.tables.totals import drop_totals
from netapix.web.service import Service
from tests.support import tasks
from tests.support.networks import write
from tests.support.processes import json_reply, python

QUICK = "--set", "folds=2", "--set", "epochs=10"


def train(netapix, data, *options):
    netapix("init", data, *QUICK, *options, "--force")
    netapix("train", "net.npx", data)
    return nx.load("weights/best.npw")


def run(netapix, data, *options):
    result = netapix("run", data, "weights/best.npw", "--json", *options)
    return [json.loads(line) for line in result.stdout.splitlines()], result.stderr


def shops(count=60):
    generator = np.random.default_rng(0)
    area = generator.uniform(10, 90, count).round(1)
    towns = generator.choice(["north", "south"], count)
    days = np.datetime64("2024-01-01") + generator.integers(300, size=count)
    return {"day": days.astype(str), "area": area, "town": towns, "rent": (area + 30 * (towns == "north")).round(1)}


def workbook(path, **sheets):
    import openpyxl

    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


def as_rows(columns):
    return [list(columns), *zip(*(np.asarray(values).tolist() for values in columns.values()), strict=True)]


# Warnings

DOUBTFUL = [
    ("2024-03-01,50,east", "column 'town' has a category that training never saw: 'east'"),
    ("2024-03-01,50000,north", "column 'area' has a number far outside the range of the training data: '50000'"),
    ("2024-03-01,,north", "column 'area' has a gap, which training never saw there"),
    ("1924-03-01,50,north", "column 'day' has a date far outside the range of the training data: '1924-03-01'"),
    ('2024-03-01,"50,5",north', "column 'area' has a number that is read with a decimal comma"),
]


@pytest.mark.parametrize(("row", "warning"), DOUBTFUL)
def test_a_warning_reaches_the_caller_by_every_route(netapix, row, warning):
    model = train(netapix, tasks.table("shops.csv", shops()))
    text = f"day,area,town,rent\n2024-03-01,50.5,north,80\n{row},80\n"
    (clean, doubtful), printed = run(netapix, write("new.csv", text))
    assert "warnings" not in clean and doubtful["warnings"][0].startswith(warning)
    assert "1 of 2 rows has" in printed
    assert json_reply(Service(model, "model"), text.encode(), "text/csv")[1]["warnings"] == doubtful["warnings"]
    with pytest.warns(nx.DataWarning, match="1 of 2 rows has") as caught:
        model.predict("new.csv")
    assert caught[0].filename == __file__
    evaluated = netapix("evaluate", "new.csv", "weights/best.npw", "--json", "--report", "report.html")
    assert "1 of 2 rows has" in json.loads(evaluated.stdout)["warnings"][0]
    assert "1 of 2 rows has" in evaluated.stderr and "1 of 2 rows has" in Path("report.html").read_text("utf-8")


def test_bare_numbers_are_checked_like_rows(netapix):
    columns = shops()
    model = train(netapix, tasks.table("shops.csv", columns))
    values = model.prepare(columns)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.predict(values)
        Service(model, "model")

    swapped = values[:3, ::-1]
    with pytest.warns(nx.DataWarning) as caught:
        model.predict(swapped)
    messages = "\n".join(str(warning.message) for warning in caught)
    assert "column 'day', is far outside the range of the training data (and 2 more samples)" in messages
    assert "column 'town', is far outside" in messages

    swapped[0].astype("<f4").tofile("row.npi")
    (answer,), _ = run(netapix, "row.npi")
    assert any("column 'day'" in warning for warning in answer["warnings"])

    values[0, 0] = np.nan
    with pytest.warns(nx.DataWarning, match="sample 0: value 0, which is taken as column 'area', is a gap"):
        model.predict(values)


def test_categories_that_are_numbers_are_not_taken_for_indices_in_silence(netapix):
    columns = {"area": np.linspace(1, 9, 60), "grade": [3, 3, 3, 2, 2, 1] * 10, "rent": np.linspace(0, 1, 60)}
    model = train(netapix, tasks.table("shops.csv", columns), "--set", "categories=grade")
    with pytest.warns(nx.DataWarning, match="'grade' is taken as the index that `prepare` gives"):
        model.predict(np.array([[5.0, 3]]))


@pytest.mark.filterwarnings("ignore::netapix.DataWarning")
def test_a_series_keeps_its_names_and_a_masked_array_its_gaps(netapix):
    pd = pytest.importorskip("pandas")
    columns = {"area": np.linspace(1, 9, 60), "floor": np.arange(60) % 7, "rent": np.linspace(0, 1, 60)}
    model = train(netapix, tasks.table("shops.csv", columns))
    frame = pd.DataFrame({"Floor": [6.0], "Area": [1.5]})
    np.testing.assert_array_equal(model.predict(frame.iloc[0]), model.predict(frame)[0])
    np.testing.assert_array_equal(model.predict([frame.iloc[0]]), model.predict(frame))
    with pytest.raises(nx.DataError, match="there is no column 'area'"):
        model.predict(frame.iloc[0].rename({"Area": "area_m2"}))
    masked = np.ma.array([[1.5, 6]], mask=[[True, False]])
    np.testing.assert_array_equal(model.predict(masked), model.predict([{"area": None, "floor": 6}]))


def test_a_category_that_starting_weights_cannot_learn_keeps_its_warning(netapix):
    columns = shops()
    train(netapix, tasks.table("shops.csv", columns))
    columns["town"][:10] = "east"
    onward = netapix("train", "net.npx", tasks.table("more.csv", columns), "weights/best.npw", "--out", "onward")
    assert onward.stderr.count("no place for east in 'town'") == 1
    with pytest.warns(nx.DataWarning, match="10 of 60 rows have a category"):
        nx.load("onward/best.npw").predict("more.csv")


@pytest.mark.parametrize("text", ["Hi\nwin a prize, call now", "Hi\nit costs 1,5 now"])
def test_a_quoted_line_break_holds_in_a_row_that_comes_alone(text):
    assert read_table(write("one.csv", f'id,message\n1,"{text}"\n'))["message"].objects == [text]


def test_one_quoted_text_speaks_for_its_file():
    texts = ["red,green\nin all", "great, really\nloved it"]
    table = read_table(write("two.csv", "text,label\n" + "".join(f'"{text}",good\n' for text in texts)))
    assert table["text"].objects == texts


@pytest.mark.parametrize("rows", ['2,",6\n3,",7', '102,",6\nnew one,",7', 'bolt,"M8,6\npipe,5",7'])
def test_quotes_that_would_join_true_rows_are_letters_with_a_note(caplog, rows):
    caplog.set_level("INFO", "netapix")
    table = read_table(write("ditto.csv", f"id,town,area\n1,north,5\n{rows}\n"))
    assert table["area"].objects == ["5", "6", "7"]
    assert "lines 3 to 4 are each read as a row" in caplog.text


def test_a_greeting_s_comma_ends_no_cell():
    table = read_table(write("mail.csv", 'text,label\n"Hi Bob,\nplease call me",good\n'))
    assert table["text"].objects == ["Hi Bob,\nplease call me"]


@pytest.mark.parametrize(
    ("rows", "are_doubted"),
    [('",6\n",7', [False, True, True]), ('"up north, by\nthe sea",6', [False, True])],
)
def test_quotes_that_read_both_ways_are_answered_with_a_warning(netapix, rows, are_doubted):
    train(netapix, tasks.table("shops.csv", shops()), "--ignore", "day")
    write("ditto.csv", f"town,area\nnorth,5\n{rows}\n")
    printed = netapix("run", "ditto.csv", "weights/last.npw", "--json").stdout
    assert ["quotes join" in line for line in printed.splitlines()] == are_doubted


def test_ditto_marks_in_the_last_column_join_no_rows():
    table = read_table(write("ditto.csv", 'text,count,note\ngood item,1,"\nbad item,few,"\n'))
    assert table["count"].objects == ["1", "few"]


def test_training_goes_on_in_the_new_table_s_order_of_day_and_month(netapix):
    def dated(path, pattern):
        days = [datetime.date(2024, month, day).strftime(pattern) for month in range(1, 13) for day in range(1, 6)]
        return tasks.table(path, shops() | {"day": days})

    model = train(netapix, dated("eu.csv", "%d/%m/%Y"), "--set", "day_first=1")
    netapix("train", "net.npx", dated("us.csv", "%m/%d/%Y"), "weights/best.npw", "--set=day_first=0", "--out=onward")
    np.testing.assert_array_equal(nx.load("onward/last.npw").prepare("us.csv"), model.prepare("eu.csv"))


def test_an_array_s_category_that_is_no_index_is_warned_of(netapix):
    columns = shops()
    columns["town"][:10] = ""
    model = train(netapix, tasks.table("shops.csv", columns))
    prepared = model.prepare("shops.csv")[:1]
    for value in (np.nan, 1.5):
        prepared[0, -1] = value
        with pytest.warns(nx.DataWarning, match="'town' is no category's index"):
            model.predict(prepared)


def test_a_category_of_dates_or_durations_matches_whatever_its_type():
    moments = [datetime.datetime(2024, 1, 5), datetime.datetime(2024, 1, 5, 10, 0, 20, 500_000)]
    typed = from_frame(pl.DataFrame({"day": moments}))["day"]
    assert LabelMatcher(["2024-01-05", "2024-01-05T10:00:20.5"]).find(typed, None).tolist() == [0, 1]
    durations = [datetime.timedelta(seconds=seconds) for seconds in (1.5, -60, 200_000)]
    typed = from_frame(pl.DataFrame({"wait": durations}))["wait"]
    assert LabelMatcher(list(map(str, durations)), is_legacy=True).find(typed, None).tolist() == [0, 1, 2]


def test_an_autoencoder_takes_listed_categories_as_their_numbers(netapix):
    write("net.npx", "[config]\nepochs=1\ntarget=input\ncategories=size\n[connected]\n")
    netapix("train", "net.npx", tasks.table("sizes.csv", {"size": [10, 20, 50] * 10, "area": np.arange(30) % 11}))
    assert nx.load("weights/last.npw").prepare([{"area": 1, "size": 50}]).tolist() == [[1, 50]]


def test_training_rows_raise_no_warning(netapix):
    model = train(netapix, tasks.table("shops.csv", shops()))
    with warnings.catch_warnings(action="error"):
        assert model.predict("shops.csv").shape == (60, 1)


def test_rows_without_any_value_and_rows_of_units(netapix, refusal):
    train(netapix, tasks.table("shops.csv", shops()))
    answers, _ = run(netapix, write("new.csv", "id,day,area,town\n1,,,\n,,,\n3,2024-03-01,50,north\n"))
    assert "this row has no value in any column that the model uses" in answers[0]["warnings"]
    assert "a row without any value comes before this one" in answers[1]["warnings"][0]
    units = write("new.csv", "day,area,town\n,m²,\n2024-03-01,50,north\n")
    assert "line 2, column 'area': 'm²' is not a number" in refusal("run", units, "weights/best.npw")
    renamed = write("new.csv", "day,areas,town\n2024-03-01,50,north\n")
    assert "there is no column 'area'; did you mean 'areas'?" in refusal("run", renamed, "weights/best.npw")


# Codes and large numbers


def test_long_codes_stay_apart(netapix):
    codes = [4006381333931, 4006381333932]
    table = tasks.table("t.csv", {"code": codes * 30, "y": [0.5, 100.5] * 30})
    model = train(netapix, table, "--set", "categories=code", "--set", "epochs=60")
    np.testing.assert_allclose(model.predict({"code": np.float64(codes)}), [[0.5], [100.5]], atol=20)
    model = train(netapix, tasks.table("t.csv", {"code": [2**53, 5] * 30, "y": [0.5, 9] * 30}), "--set=categories=code")
    with pytest.warns(nx.DataWarning, match="never saw"):
        model.predict({"code": [2**53 + 1]})


def test_a_large_offset_costs_no_digit(netapix):
    offsets = np.arange(100)
    tasks.table("t.csv", {"reading": 10**9 + offsets, "y": 2 * 10**9 + offsets + 0.5})
    config = write("net.npx", "[config]\ntarget=y\nlearning=lbfgs\nepochs=20\nvalidation=0\n[connected]")
    netapix("train", config, "t.csv")
    model = nx.load("weights/last.npw")
    expected = 2 * 10**9 + offsets[:, None] + 0.5
    np.testing.assert_allclose(model.predict("t.csv"), expected, atol=0.05, rtol=0)
    netapix("run", "t.csv", "weights/last.npw", "--csv", "answers.csv")
    assert float(tasks.rows_in("answers.csv")[3]["prediction"]) == pytest.approx(expected[3, 0], abs=0.05)
    assert json.loads(netapix("evaluate", "t.csv", "weights/last.npw", "--json").stdout)["mae"] < 0.05

    runtime = pytest.importorskip("onnxruntime")
    assert "'input' is float64" in netapix("export", "weights/last.npw", "m.onnx").stderr
    with pytest.warns(nx.DataWarning, match="a gap|no value") as raised:
        rows = model.prepare({"reading": [*(10**9 + offsets), None]})
    assert any("a gap" in str(warning.message) for warning in raised)
    (exported,) = runtime.InferenceSession("m.onnx").run(None, {"input": rows})
    np.testing.assert_allclose(exported, [*expected, [expected.mean()]], atol=0.05, rtol=0)


# Texts


def test_every_line_of_one_column_of_texts_is_answered(netapix):
    model = train(netapix, tasks.messages())
    texts = ["#goal for the team", "bank; loan; debt", *["a rate"] * 8, "Total disaster", "team, coach", "Total"]
    answers, _ = run(netapix, write("new.csv", "message\n" + "\n".join(texts)))
    np.testing.assert_allclose([answer["output"] for answer in answers], model.predict(texts), atol=1e-5)


def test_a_text_model_takes_strings(netapix):
    model = train(netapix, tasks.messages())
    texts = ["goal match", "the bank rate is in loan.csv"]
    expected = model.predict({"message": texts})
    for given in (texts, tuple(texts), np.array(texts), pl.Series(texts)):
        np.testing.assert_array_equal(model.predict(given), expected)
    np.testing.assert_allclose(model.predict(texts[1]), expected[1], atol=1e-6)
    assert len(model.predict("messages.csv")) == 150
    with pytest.raises(FileNotFoundError):
        model.predict("mesages.csv")


def test_a_table_model_refuses_strings(netapix):
    with pytest.raises(nx.DataError, match="takes a frame or dicts with the columns"):
        train(netapix, tasks.table("shops.csv", shops())).predict(["north", "south"])


def test_many_texts_are_answered_in_flat_memory(netapix):
    long_text = " ".join(f"w{number}" for number in range(900))
    data = tasks.table("t.csv", {"text": [long_text, "a b c"] * 20, "y": ["p", "q"] * 20})
    model = train(netapix, data, "--set=texts=text", "--scratch")
    texts = ["a b"] * 20_000
    tracemalloc.start()
    try:
        model.predict(texts)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < len(texts) * model.task.input_spec.size * 4 / 4


# Types


def test_a_workbook_keeps_its_types():
    rows = [
        ["tiny", "took", "group"],
        [2.5e-10, datetime.timedelta(hours=26), "a"],
        [1 / 3, datetime.timedelta(seconds=90)],
    ]
    book = workbook("t.xlsx", data=rows)
    book["data"].merge_cells("C2:C3")
    book.save("t.xlsx")
    table = read_table(Path("t.xlsx"))
    assert table["tiny"].to_numbers(".").values.tolist() == [2.5e-10, pytest.approx(1 / 3, rel=1e-15)]
    assert table["took"].to_numbers(",").values.tolist() == [26 * 3600, 90]
    assert table["group"].text.to_list() == ["a", "a"]


def test_declared_categories_and_durations_keep_their_kinds(netapix):
    numbers = np.arange(90)
    frame = pl.DataFrame({"zone": (numbers % 30).astype(str), "took": numbers * 1500, "y": numbers / 7})
    frame.cast({"zone": pl.Categorical, "took": pl.Duration("ms")}).write_parquet("t.parquet")
    netapix("init", "t.parquet")
    assert "numbers=took\ncategories=zone\n" in Path("net.npx").read_text()


@pytest.mark.parametrize("cell", [[1, 2], b"\x00\x01", {"a": 1}])
def test_a_nested_column_is_refused_by_name_unless_it_is_unused(netapix, refusal, cell):
    pl.DataFrame(shops() | {"odd": [cell] * 60}).write_parquet("t.parquet")
    assert "column 'odd' holds values of type" in refusal("init", "t.parquet", "--target", "rent")
    train(netapix, "t.parquet", "--target", "rent", "--ignore", "odd")
    netapix("run", "t.parquet", "weights/best.npw", "--csv", "answers.csv")


def test_missing_values_of_pandas_and_lazy_frames():
    assert from_frame(pl.LazyFrame({"a": [1, None]}))["a"].text.to_list() == ["1", ""]
    pd = pytest.importorskip("pandas")
    columns = {
        kind: pd.array([value, pd.NA], kind) for kind, value in (("Int64", 1), ("string", "x"), ("boolean", True))
    }
    table = from_frame(pd.DataFrame(columns))
    assert [cells.cell(1) for cells in table.cells.values()] == ["", "", ""]
    zones = from_frame({"zone": pd.Categorical([1, 2, 3]), "level": pd.Categorical([0.5, 1.5, 0.5])})
    assert [cells.declared_kind for cells in zones.filter(np.arange(3) > 0).cells.values()] == ["category"] * 2


def test_a_forked_process_answers_or_names_the_start_method(netapix):
    train(netapix, tasks.table("shops.csv", shops()))
    code = """
import multiprocessing, netapix as nx
model = nx.load("weights/best.npw")
model.predict("shops.csv")
def child():
    try:
        print(len(model.predict("shops.csv")), "answers")
    except nx.UnavailableError as error:
        print(error)
if "fork" in multiprocessing.get_all_start_methods():
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(30)
else:
    child()
"""
    printed = python(code).stdout
    assert "60 answers" in printed or "get_context('spawn')" in printed


# Files


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        (r'"say \"hi\", twice"', 'say "hi", twice'),
        ('"' + "word, " * 30_000 + 'end"', "word, " * 30_000 + "end"),
        ("one\rtwo", "one\rtwo"),
    ],
    ids=["backslashes", "long", "return"],
)
def test_an_awkward_cell_stays_whole(cell, text):
    Path("t.csv").write_bytes(f"a,text,b\n1,x,2\n3,{cell},4\n5,y,6\n".encode())
    assert read_table(Path("t.csv"))["text"].text.to_list() == ["x", text, "y"]


def test_lines_may_end_in_several_ways():
    Path("t.csv").write_bytes(b'area,town\n50,n\r40,"s, e"\r30,w\r\n')
    assert read_table(Path("t.csv"))["town"].text.to_list() == ["n", "s, e", "w"]


def test_an_empty_file_is_called_empty(refusal):
    assert "this file is empty" in refusal("init", write("t.csv", ""))


def test_other_sheets_are_named_and_can_be_chosen(netapix):
    workbook("t.xlsx", Old=as_rows(shops(30)), New=as_rows(shops(50)))
    assert "New" in netapix("init", "t.xlsx").stderr and "30 rows" in Path("net.npx").read_text()
    train(netapix, "t.xlsx", "--sheet", "New")
    assert len(run(netapix, "t.xlsx", "--sheet", "New")[0]) == 50
    assert (
        json.loads(netapix("evaluate", "t.xlsx", "weights/best.npw", "--sheet", "New", "--json").stdout)["samples"]
        == 50
    )


def test_a_total_in_a_column_of_dates_is_left_out(netapix):
    columns = shops()
    text = tasks.table("shops.csv", columns).read_text() + f"Total,{columns['area'].sum()},,{columns['rent'].sum()}\n"
    train(netapix, write("shops.csv", text))
    answers, printed = run(netapix, "shops.csv")
    assert len(answers) == 60 and "left out 1 row of totals, on line 62" in printed


def test_json_lines_gzip_and_a_folder_of_parts_give_the_same_model(netapix):
    expected = train(netapix, tasks.table("shops.csv", shops())).predict("shops.csv")
    Path("shops.csv.gz").write_bytes(gzip.compress(Path("shops.csv").read_bytes()))
    pl.DataFrame(shops()).write_ndjson("shops.jsonl")
    Path("parts").mkdir()
    tasks.table("parts/train.csv", shops())
    tasks.table("parts/test.csv", shops(25))
    for data in ("shops.csv.gz", "shops.jsonl", "parts"):
        np.testing.assert_array_equal(train(netapix, data).predict("shops.csv.gz"), expected)
    assert json.loads(netapix("evaluate", "parts", "weights/best.npw", "--json").stdout)["samples"] == 25


# Options


def test_a_key_that_has_a_flag_acts_as_that_flag(netapix, refusal):
    tasks.table("shops.csv", shops())
    netapix("init", "shops.csv", "--set", "target=town", "--set", "ignore=day", "-o", "keys.npx")
    netapix("init", "shops.csv", "--target", "town", "--ignore", "day", "-o", "flags.npx")
    assert Path("keys.npx").read_text() == Path("flags.npx").read_text()
    assert "disagree" in refusal("init", "shops.csv", "--target", "rent", "--set", "target=town")


@pytest.mark.parametrize("column", ["area", "day", "rent"])
def test_skip_bad_skips_a_bad_cell(netapix, refusal, column):
    train(netapix, tasks.table("shops.csv", shops()))
    columns = {name: values.astype(object) for name, values in shops().items()}
    columns[column][7] = "oops"
    tasks.table("bad.csv", columns)
    for command in (["evaluate", "bad.csv", "weights/best.npw"], ["train", "net.npx", "bad.csv", "--out", "again"]):
        assert f"line 9, column '{column}': 'oops'" in refusal(*command)
        assert "skipped 1 row that cannot be read: bad.csv:9" in netapix(*command, "--skip-bad").stderr


def test_skip_bad_goes_on_past_a_file_with_nothing_to_answer(netapix, refusal):
    train(netapix, tasks.table("shops.csv", shops()))
    bad = write("bad.csv", "day,area,town\n2024-03-01,oops,north\n")
    netapix("run", bad, "shops.csv", "weights/best.npw", "--skip-bad", "--csv", "answers.csv")
    assert ["'oops'" in row["error"] for row in tasks.rows_in("answers.csv")] == [True] + [False] * 60
    assert "'oops' is not a number" in refusal("run", bad, "weights/best.npw", "--skip-bad", "--csv", "none.csv")
    assert not Path("none.csv").exists()


@pytest.mark.parametrize(
    ("task", "trained", "doubtful", "others"),
    [
        ("classes", ["None", "1", "3+", "many"], "None", ["1", "many"]),
        ("labels", ["1;2", "1", "2;3", "", "3"], "", ["1", "2;3"]),
    ],
)
def test_other_rows_do_not_decide_whether_a_row_is_scored(netapix, task, trained, doubtful, others):
    train(
        netapix,
        tasks.table("train.csv", {"x": np.linspace(0, 1, 20 * len(trained)), "y": 20 * trained}),
        "--task",
        task,
    )
    for other in others:
        data = tasks.table("test.csv", {"x": [0.5] * 12, "y": [doubtful] * 2 + [other] * 10})
        assert json.loads(netapix("evaluate", data, "weights/best.npw", "--json").stdout)["samples"] == 12


def test_a_word_among_many_numbered_classes_is_a_bad_cell(netapix, refusal):
    table = tasks.table("t.csv", {"x": np.arange(101) / 7, "y": [*range(25)] * 4 + ["oops"]})
    assert "line 102, column 'y': 'oops' is not a number" in refusal("init", table, "--task", "classes")
    netapix("init", table, "--task", "classes", "--skip-bad")
    assert "one of 25 classes" in Path("net.npx").read_text()


# Cells that could be read in two ways


def test_a_mark_that_training_never_had_is_not_taken_for_thousands_in_silence(netapix):
    model = train(netapix, tasks.table("t.csv", {"w": np.arange(60) * 150.5, "y": np.arange(60) + 0.5}))
    with pytest.warns(nx.DataWarning, match="read with a decimal comma"):
        np.testing.assert_array_equal(model.predict(write("new.csv", "w;z\n3,185;a\n")), model.predict({"w": 3.185}))
    with pytest.warns(nx.DataWarning, match="may have either decimal mark"):
        np.testing.assert_array_equal(model.predict({"w": "3,185"}), model.predict({"w": 3185}))

    rows = "".join(f"{row * 150.5:,.1f};{row}.5\n" for row in range(60))
    model = train(netapix, write("t.csv", "w;y\n" + rows))
    with warnings.catch_warnings(action="error"):
        np.testing.assert_array_equal(model.predict("new.csv"), model.predict({"w": 3185}))


def test_a_point_that_may_mark_thousands(netapix):
    model = train(netapix, tasks.table("t.csv", {"w": 1000 + np.arange(60) * 100, "y": np.arange(60) + 0.5}))
    with pytest.warns(nx.DataWarning, match="may have either decimal mark"):
        model.predict({"w": "2.500"})
    with warnings.catch_warnings(action="error"):
        model.predict({"w": ["2.5", 2.125]})


def test_commas_between_cells_speak_for_decimal_points(netapix):
    model = train(netapix, write("t.csv", "w;y\n" + "".join(f"{row},25;{row},5\n" for row in range(60))))
    with pytest.warns(nx.DataWarning, match="read with a decimal point"):
        np.testing.assert_array_equal(model.predict(write("new.csv", "w,z\n3.125,a\n")), model.predict({"w": 3.125}))


def test_a_first_row_with_gaps_is_no_title(netapix):
    rows = "".join(f"{row},{row % 7},{row % 5},{'ab'[row % 2]},{row}.5\n" for row in range(60))
    train(netapix, write("t.csv", "Shops,2024,,,\n" + rows))
    answers, _ = run(netapix, write("new.csv", "3,,,a\n4,1,2,b\n5,1,2,a\n"))
    assert read_table(write("codes.csv", "1,2,,,A7\n1,2,3,4,77\n5,6,7,8,99\n")).lines.tolist() == [1, 2, 3]
    (alone,), _ = run(netapix, write("one.csv", "3,,,a\n"))
    assert len(answers) == 3
    assert answers[0]["output"] == pytest.approx(alone["output"])


def test_a_misspelled_key_is_not_taken_for_a_gap_in_silence(netapix):
    sizes = ["" if row % 3 == 0 else row for row in range(60)]
    model = train(netapix, tasks.table("t.csv", {"age": np.arange(60) % 7, "size": sizes, "y": np.arange(60) + 0.5}))
    with pytest.warns(nx.DataWarning, match="'size': 1 of 3 rows has no key"):
        model.predict([{"age": 1, "size": 4}, {"age": 1, "Size": None}, {"age": 1, "sise": 4}])


def test_a_file_with_semicolons_may_group_its_target(netapix):
    write("t.csv", "area;price\n" + "".join(f"{area};{area},{area + 500}\n" for area in range(20, 80)))
    netapix("init", "t.csv", "--set", "decimal=point", "--set", "folds=2")
    netapix("train", "net.npx", "t.csv")
    result = netapix("evaluate", "t.csv", "weights/best.npw", "--json")
    assert json.loads(result.stdout)["r2"] > 0.9
    assert "decimal" not in result.stderr


def test_skipped_dates_cast_doubt_on_the_others(netapix):
    days = [f"{day:02}/{day % 12 + 1:02}/2021" for day in range(1, 29)]
    train(netapix, tasks.table("t.csv", {"day": days, "y": np.arange(28) + 0.5}))
    ((answer,), _) = run(netapix, write("new.csv", "day\n03/04/2021\n04/25/2021\n"), "--skip-bad")
    assert "the other way round" in answer["warnings"][0]


def test_a_last_row_of_the_class_total_is_data():
    losses = ["partial"] * 6 + ["total"]
    table = read_table(tasks.table("t.csv", {"age": [4, 8, 1, 9, 3, 7, 2], "loss": losses}))
    assert len(drop_totals(table)) == 7


@pytest.mark.parametrize("total", ["5", "0.71"], ids=["sum", "mean"])
def test_a_total_may_be_smaller_than_its_rows(total):
    columns = {"name": [*"abcdefg", "Total"], "gain": [90, -80, 70, -60, 50, -40, -25, total]}
    assert len(drop_totals(read_table(tasks.table("t.csv", columns)))) == 7


def test_formulas_in_a_row_of_totals_do_no_harm():
    workbook("t.xlsx", data=[["name", "a"], *(["x", row] for row in range(9)), ["Total", "=SUM(B2:B10)"]])
    table = drop_totals(read_table(Path("t.xlsx")))
    assert table["a"].to_numbers(".").values.tolist() == list(range(9))


def test_a_last_row_of_nothing_but_formulas_is_not_lost():
    workbook("t.xlsx", data=[["a", "b"], [1, 2], ["=A2+1", "=B2+1"]])
    with pytest.raises(nx.DataError, match="never calculated"):
        read_table(Path("t.xlsx"))["a"].to_numbers(".")


def test_formulas_without_values_and_hidden_sheets(refusal):
    book = workbook("t.xlsx", old=[["a", "b"], [1, 2]], new=[["a", "b"], [3, "=1+1"]])
    book["old"].sheet_state = "hidden"
    book.active = 1
    book.save("t.xlsx")
    assert read_table(Path("t.xlsx"))["a"].cell(0) == "3"
    book["old"]["C1"] = "c"
    book.save("t.xlsx")
    assert read_table(Path("t.xlsx"), LayoutHints(expected=("a", "c")))["a"].cell(0) == "3"
    assert "column 'b' has formulas that were never calculated" in refusal("init", "t.xlsx")


def test_a_target_whose_name_occurs_twice(refusal):
    rows = [{"a": row, "b": row % 3, " b": row % 2} for row in range(20)]
    write("t.jsonl", "\n".join(map(json.dumps, rows)))
    assert "several columns are called b" in refusal("init", "t.jsonl")


# Python's values


def test_rows_and_columns_as_programs_build_them():
    def texts(data):
        table = from_frame(data)
        return {name: list(map(table[name].cell, range(len(table)))) for name in table.names}

    assert texts([{"Age": 1}, {"age": 2}]) == {"Age": ["1", "2"]}
    assert texts({"a": np.array(1.5), "tags": ["x", "y"]}) == {"a": ["1.5"], "tags": ["['x', 'y']"]}
    assert texts({"a": np.ma.array([1, 2], mask=[True, False])}) == {"a": ["", "2"]}
    days = np.ma.array(np.array(["2020-01-01", "2020-01-02"], "M8[ns]"), mask=[False, True])
    np.testing.assert_array_equal(from_frame({"a": days})["a"].to_seconds(False).values, [1577836800, np.nan])
    with pytest.raises(nx.DataError, match="one row since 'b' is a single value"):
        from_frame({"a": [1, 2], "b": 3})["a"].to_numbers(".")
    with pytest.raises(nx.DataError, match="values of type function"):
        from_frame({"a": [texts]})["a"].to_numbers(".")
    pd = pytest.importorskip("pandas")
    table = from_frame({"band": pd.cut([1, 9], [0, 5, 10]), "month": pd.period_range("2024-01", periods=2, freq="M")})
    assert [guess_kind(table, name).kind for name in table.names] == ["category", "date"]
    with pytest.raises(nx.DataError, match="different indexes"):
        from_frame({"a": pd.Series([1, 2], [0, 1]), "b": pd.Series([2, 1], [1, 0])})


def test_a_model_that_has_answered_can_be_copied(netapix):
    model = train(netapix, tasks.table("shops.csv", shops()))
    expected = model.predict("shops.csv")
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict("shops.csv"), expected)


def test_version_2_knew_typed_dates_and_durations_by_other_spellings():
    table = from_frame(
        {"day": [datetime.date(2020, 1, 2)], "took": [datetime.timedelta(hours=30)], "at": [datetime.time(6)]}
    )
    labels = LabelMatcher(["x", "2020-01-02 00:00:00", "1 day, 6:00:00"], is_legacy=True)
    assert [labels.find(table[name], ".")[0] for name in ("day", "took")] == [1, 2]
    assert LabelMatcher(["1 day, 6:00:00"]).find(table["took"], ".")[0] == -1
    for name, written in (("took", "1900-01-01T06:00"), ("at", "1899-12-31T06:00")):
        seconds = float(np.datetime64(written, "s").astype(int))
        column = Date(name=name, bounds=(seconds - 1e5, seconds + 1e5))
        assert column.transform(table, TableDiagnostics(table))[0, 0] == seconds
