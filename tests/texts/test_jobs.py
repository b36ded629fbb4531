"""Texts from `init` to an answer: the recipe's choices, class folders, the report and the export."""

import contextlib
import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from bs4 import BeautifulSoup

import netapix as nx
from netapix.errors import DataError
from netapix.recipes import precision
from netapix.recipes import texts as text_recipe
from tests.support import tasks
from tests.support.networks import config, write
from tests.support.photos import photos
from tests.support.published import TOPICS, questions, small_bert, small_resnet

GERMAN = "Wo bleibt meine neue Karte, und warum wurde die Überweisung Nummer {} nicht gebucht?"
ENGLISH = "Where is my new card, and why was the transfer number {0} not booked?"


@pytest.fixture(autouse=True)
def small_defaults(in_temporary_folder, monkeypatch):
    """Small encoders stand in for the default ones."""
    monkeypatch.setattr(text_recipe, "ENGLISH", text_recipe.ENGLISH._replace(name=small_bert("english")))
    monkeypatch.setattr(text_recipe, "MULTILINGUAL", text_recipe.MULTILINGUAL._replace(name=small_bert("many")))


def sentences(*patterns, count=120):
    texts = [patterns[row % len(patterns)].format(row) for row in range(count)]
    return {"text": texts, "topic": ["a", "b", "c"] * (count // 3)}


def readers(path="net.npx"):
    lines = [line.partition("  #")[0] for line in Path(path).read_text().splitlines()]
    return [line.removeprefix("model=") for line in lines if line.startswith(("model=", "[bag]"))]


@pytest.mark.parametrize(
    ("columns", "flags", "expected"),
    [
        (questions(), [], ["english", "[bag]"]),
        (questions(6), [], ["english"]),
        ({name: cells * 4 for name, cells in questions(30).items()}, [], ["english", "[bag]"]),
        (questions(), ["--scratch"], ["[bag]"]),
        (questions(), ["--start", "many"], ["many", "[bag]"]),
        (sentences(GERMAN), [], ["many", "[bag]"]),
        (sentences("我的新卡在哪里，为什么第{}笔转账没有入账？"), [], ["many", "[bag]"]),
        (sentences(GERMAN, ENGLISH, ENGLISH, ENGLISH), [], ["many", "[bag]"]),
        (sentences(ENGLISH * 20, count=30), [], ["english", "[bag]"]),
    ],
    ids=["both", "few", "repeated", "scratch", "start", "german", "chinese", "mixed", "few-long"],
)
def test_init_chooses_what_reads_the_texts(netapix, columns, flags, expected):
    netapix("init", tasks.table("data.csv", columns), "--target", "topic", *flags)
    assert readers() == expected


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--target", "topic", "--ignore", "price"], "int8"),
        (["--target", "price", "--ignore", "topic"], "int16"),
        (["--target", "topic", "--ignore", "price", "--start", "many"], "int16"),
        (["--target", "topic", "--ignore", "price", "--scratch"], "float32"),
    ],
    ids=["classes", "numbers", "an unmeasured start", "nothing frozen"],
)
def test_init_writes_int8_only_where_it_is_known_to_cost_nothing(netapix, monkeypatch, flags, expected):
    monkeypatch.setattr(precision, "INT8_STARTS", {"english"})
    netapix("init", tasks.table("data.csv", questions() | {"price": np.sqrt(np.arange(120)) % 1}), *flags)
    netapix("train", "net.npx", "data.csv", "--set", "epochs=1")
    assert nx.load("weights/best.npw").precision == expected


def test_init_gives_its_reason_for_the_bag_alone(netapix, monkeypatch):
    tasks.table("long.csv", sentences(ENGLISH * 20, count=600))
    assert "long texts an encoder adds little" in netapix("init", "long.csv", "--force").stderr
    assert readers() == ["[bag]"]

    tasks.table("data.csv", questions())
    monkeypatch.setattr(text_recipe, "ENGLISH", text_recipe.ENGLISH._replace(token_budget=100))
    assert "would take minutes" in netapix("init", "data.csv", "--force").stderr
    assert readers() == ["[bag]"]


def test_offline_init_says_so_and_writes_the_bag(netapix, monkeypatch):
    monkeypatch.setattr(text_recipe, "ENGLISH", text_recipe.ENGLISH._replace(name="nobody/no-such-encoder"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "The texts become a bag" in netapix("init", tasks.table("data.csv", questions())).stderr
    assert readers() == ["[bag]"]


def test_init_refuses_a_start_that_nothing_can_take(refusal):
    tasks.table("numbers.csv", {"x": np.sin(range(40)), "y": np.cos(range(40))})
    assert "a column of texts" in refusal("init", "numbers.csv", "--start", "english")
    tasks.table("data.csv", questions())
    assert "is not a text encoder" in refusal("init", "data.csv", "--start", small_resnet())
    photos()
    assert "reads texts" in refusal("init", "photos", "--start", "english")


def test_a_config_in_another_folder_names_the_same_start(netapix):
    small_bert("other/english", depth=1)
    netapix("init", tasks.table("data.csv", questions(30)), "--start", "english", "-o", "other/net.npx")
    assert "pretrained.block2.gain" in nx.train("other/net.npx", "data.csv", epochs=1).slots


def test_texts_that_are_none_of_the_classes_are_unfamiliar(netapix):
    netapix("init", tasks.table("data.csv", questions()))
    model = nx.train("net.npx", "data.csv")
    familiar = model.answers(questions(60, seed=1)["text"])
    assert np.mean([answer["label"] for answer in familiar] == np.array(questions(60)["topic"])) > 0.95
    assert np.mean([answer["unfamiliar"] for answer in familiar]) < 0.2
    assert all(answer["unfamiliar"] for answer in model.answers(["z z z z z z z", "q q q q q q x x x"]))


def test_an_encoder_stands_beside_columns_and_images(netapix):
    tasks.listings("listings.csv", count=100)
    netapix("init", "listings.csv", "--target", "price", "--start", "english", "--set", "epochs=2")
    assert readers() == ["english", "[bag]"]
    netapix("train", "net.npx", "listings.csv")
    netapix("evaluate", "listings.csv", "weights/best.npw", "--report", "report.html")
    assert "words that mattered" in Path("report.html").read_text("utf-8")
    model = nx.load("weights/best.npw")
    assert list(model.task.inputs) == ["table", "text", "tokens", "image"]
    assert len(set(model.columns)) == len(model.columns) == len(model.task.form_fields())


@pytest.mark.parametrize("flags", [[], ["--scratch"]], ids=["both", "bag"])
@pytest.mark.parametrize("padding", [0, 200], ids=["short", "long"])
def test_the_report_names_the_words_behind_a_mistake(netapix, flags, padding):
    netapix("init", tasks.table("data.csv", questions()), *flags)
    netapix("train", "net.npx", "data.csv")
    tasks.table("test.csv", {"text": ["where is the pizza <b> please" + " the" * padding], "topic": ["money"]})
    netapix("evaluate", "test.csv", "weights/best.npw", "--report", "report.html")
    mistakes = BeautifulSoup(Path("report.html").read_text("utf-8"), "html.parser").find(id="mistakes")
    row = dict(zip(*([cell.text for cell in mistakes.find_all(tag)] for tag in ("th", "td")), strict=True))
    assert row["words that mattered"].split(" · ")[0] == "pizza"
    assert "<b>" in row["text"]


@pytest.mark.parametrize(
    "layers",
    [
        "[pretrained] model=english frozen=1",
        "letter_grams=4 [pretrained] model=english frozen=1 name=encoded [bag] from=input [concat] from=encoded",
        "[bag]",
    ],
    ids=["encoder", "both", "bag"],
)
def test_the_example_answers_from_an_export_alone(netapix, layers):
    pytest.importorskip("onnxruntime")
    data = questions() | {"title": ["Ｃafé’s 北京, ok?", "", "my CARD"] * 40}
    tasks.table("data.csv", data)
    keys = "[config] target=topic texts=text,title text_prefix=query: learning=adam eta=0.05 epochs=3"
    netapix("train", config(f"{keys} {layers} [connected] activation=softmax"), "data.csv")
    netapix("export", "weights/best.npw", "model.onnx")
    rows = [{"text": text, "title": title} for text, title in zip(data["text"][:6], data["title"], strict=False)]
    rows.append({"text": " ".join(data["text"]), "title": "  "})
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/onnx_texts.py"))
    with pytest.warns(nx.DataWarning) if "pretrained" in layers else contextlib.nullcontext():
        expected = nx.load("weights/best.npw").predict(rows)
    np.testing.assert_allclose(example["TextModel"]("model.onnx").predict(rows), expected, atol=1e-5)
    netapix("import", "model.onnx", "back.npw")
    np.testing.assert_allclose(nx.load("back.npw").predict(rows[:6]), expected[:6], atol=1e-5)


# Class folders


def text_folders(root, count=120, seed=0, names=TOPICS):
    data = questions(count, seed)
    folders = dict(zip(TOPICS, names, strict=True))
    return [
        write(f"{root}/{folders[topic]}/{row}.txt", text.replace(" ", "\n", 1))
        for row, (text, topic) in enumerate(zip(*data.values(), strict=True))
    ]


@pytest.mark.parametrize("names", [list(TOPICS), ["1.1", "1.10", "02"], ["null", "none", "NA"], ["a, b", "a", "b"]])
def test_class_folders_of_texts(netapix, names):
    text_folders("set/train", names=names)
    paths = text_folders("set/test", count=9, seed=1, names=names)
    write("set/train/README.txt", "These are questions.")
    netapix("init", "set")
    netapix("train", "net.npx", "set")
    model = nx.load("weights/best.npw")
    assert sorted(model.classes) == sorted(names)
    assert json.loads(netapix("evaluate", "set", "weights/best.npw", "--json").stdout)["accuracy"] == 1

    answers = map(json.loads, netapix("run", "set/test", "weights/best.npw", "--json").stdout.splitlines())
    assert {Path(answer["input"]): answer["label"] for answer in answers} == {path: path.parent.name for path in paths}
    expected = model.predict([path.read_text() for path in paths])
    np.testing.assert_allclose(model.predict(list(map(str, paths))), expected, atol=1e-6)
    np.testing.assert_allclose(model.predict(paths[0]), expected[0], atol=1e-5)
    for doubtful in ("set/test/no such.txt", "nope.txt", [str(paths[0]), "README.md"], "set/test", Path("set")):
        with pytest.raises(DataError, match=r"no \.txt file that exists"):
            model.predict(doubtful)
    assert model.predict(["set", "/help where is my card.txt"]).shape == (2, 3)
    tasks.table("set/test/more.csv", questions(3))
    result = netapix("run", "set/test", "weights/best.npw")
    assert len(result.stdout.splitlines()) == 9 and "more.csv" in result.stderr


def test_a_model_of_a_table_reads_folders_too(netapix):
    netapix("init", tasks.table("data.csv", questions()), "--scratch")
    netapix("train", "net.npx", "data.csv")
    paths = text_folders("test", count=9, seed=1)
    with pytest.raises(DataError, match="not their files"):
        nx.load("weights/best.npw").predict(list(map(str, paths)))
    assert json.loads(netapix("evaluate", "test", "weights/best.npw", "--json").stdout)["accuracy"] == 1
    assert len(netapix("run", "test", "weights/best.npw", "--json").stdout.splitlines()) == 9


def test_files_as_people_save_them_are_read_alike_or_named(netapix, refusal):
    paths = text_folders("set")
    netapix("init", "set")
    netapix("train", "net.npx", "set", "--out", "clean")
    for path, encoding in zip(paths, ["utf-16", "utf-8-sig"], strict=False):
        path.write_bytes((path.read_text().replace("\n", "\r\n") + "\r\n").encode(encoding))
    write("set/food/menu.pdf", "")
    write("set/unsup/1.txt", "soup")
    Path("set/food/broken.txt").write_bytes(bytes(range(256)))
    assert "broken.txt" in refusal("train", "net.npx", "set")
    printed = netapix("train", "net.npx", "set", "--skip-bad").stderr
    assert all(name in printed for name in ("menu.pdf", "unsup", "broken.txt"))
    assert Path("weights/best.npw").read_bytes() == Path("clean/best.npw").read_bytes()

    Path("set/empty").mkdir()
    assert "hold no .txt files: empty" in refusal("init", "set", "--skip-bad")
