"""A text encoder in a config: its padding, its cache, its limits, and what it refuses."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import netapix as nx
from netapix.errors import ConfigError
from netapix.nn.layers.sequences import TokenEmbedding
from netapix.nn.padding import batches_by_length, round_lengths
from netapix.training import preparation
from netapix.training.request import Request
from netapix.training.session import open_run
from tests.support import tasks
from tests.support.networks import all_weights, config
from tests.support.published import questions, small_bert

KEYS = "[config] target=topic learning=adam eta=0.03 batch=16 epochs=4"
HEAD = "[connected] activation=softmax"
FROZEN = f"{KEYS} [pretrained] model=bert frozen=1 {HEAD}"
BOTH = f"{KEYS} [pretrained] model=bert frozen=1 name=encoded [bag] from=input [concat] from=encoded {HEAD}"
TEXTS = questions(9, seed=1)["text"]


@pytest.fixture(autouse=True)
def encoder_and_data(in_temporary_folder):
    small_bert()
    tasks.table("data.csv", questions())


@pytest.fixture
def fed_shapes(monkeypatch):
    """The shape of each batch of tokens that the encoder is run or recorded on."""
    shapes = []
    forward = TokenEmbedding.forward

    def recording_forward(self, context, tokens):
        shapes.append(tokens.shape)
        return forward(self, context, tokens)

    monkeypatch.setattr(TokenEmbedding, "forward", recording_forward)
    return shapes


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def test_lengths_are_rounded_and_cut_into_batches():
    assert round_lengths(np.array([1, 8, 9, 17, 21, 99]), bits=3, max_length=100).tolist() == [1, 8, 10, 20, 24, 100]
    batches = batches_by_length(np.array([2, 2, 2, 3, 6, 1, 20]), batch_size=lambda length: max(1, 12 // length))
    assert list(batches) == [(slice(0, 4), 3), (slice(4, 6), 6), (slice(6, 7), 20)]


@pytest.mark.parametrize("end", ["features", "cls", "max", "tokens", "tokens [layernorm] activation=softmax"])
def test_an_answer_depends_on_no_other_text_and_on_no_padding(end):
    model = nx.train(config(f"{KEYS} [pretrained] model=bert frozen=1 end={end} {HEAD}"), "data.csv", epochs=1)
    together = model.predict(TEXTS)
    np.testing.assert_allclose(together, [model.predict(text) for text in TEXTS], atol=1e-5)
    np.testing.assert_allclose(together, model.network.to("reference").predict(model.prepare(TEXTS)), atol=1e-5)


@pytest.mark.parametrize(
    "layers",
    [
        "frozen=1",
        "unfreeze=1",
        "unfreeze=1 end=cls",
        "name=encoded [bag] from=input frozen=1 [concat] from=encoded",
        "frozen=1 end=tokens [gru] output=3",
        "frozen=1 end=block1 [scale] frozen=1 [attention] [maxpool] size=global",
        "frozen=1 end=tokens name=body [add] from=body.block1 [avgpool] size=global",
    ],
)
def test_caching_and_trimming_change_no_weight(monkeypatch, layers):
    path = config(f"{KEYS} [pretrained] model=bert {layers} {HEAD}")
    settings = {"learning": "sgd", "eta": 0.1, "shuffle": 0, "epochs": 1}
    cached = nx.train(path, "data.csv", **settings)
    monkeypatch.setattr(preparation, "_can_cache", lambda *arguments: False)
    monkeypatch.setattr("netapix.features.task.Task.token_lengths", lambda *arguments: None)
    plain = nx.train(path, "data.csv", device="reference", **settings)
    for ours, expected in zip(all_weights(cached), all_weights(plain), strict=True):
        np.testing.assert_allclose(ours, expected, atol=2e-5)


@pytest.mark.parametrize("start", ["frozen=1", "unfreeze=1"])
def test_frozen_layers_read_each_text_once(monkeypatch, fed_shapes, start):
    monkeypatch.setattr("netapix.training.frozen._MAX_ENTRY_BYTES", 0)
    nx.train(config(f"{KEYS} folds=3 [pretrained] model=bert {start} {HEAD}"), "data.csv")
    assert sum(count for count, _ in fed_shapes) == 120
    assert max(length for _, length in fed_shapes) < 20


def test_fine_tuning_batches_texts_by_length_and_still_sees_each_once_an_epoch():
    with open_run(Request(config(f"{KEYS} validation=0 [pretrained] model=bert {HEAD}"), "data.csv")) as run:
        sampler = run.job.batches
        batches = [sampler.take(epoch=0, first=index, count=1)[0] for index in range(sampler.per_epoch)]
    assert sorted(np.concatenate([batch.rows.ravel() for batch in batches])) == list(range(120))
    assert all(batch.length == sampler.lengths[batch.rows].max() for batch in batches)
    assert sum(batch.length * batch.rows.size for batch in batches) < 1.15 * sampler.lengths.sum()


def test_everything_trains_on_the_gpu_as_on_the_cpu(gpu):
    path = config(f"{KEYS} [pretrained] model=bert unfreeze=1 {HEAD}")
    models = [nx.train(path, "data.csv", learning="sgd", epochs=1, device=device) for device in ("gpu", "cpu")]
    np.testing.assert_allclose(*(model.predict(TEXTS) for model in models), atol=1e-4)


def test_a_model_needs_only_its_own_file(netapix):
    model = nx.train(config(BOTH), "data.csv", out="run")
    shutil.rmtree("bert")
    loaded = nx.load("run/best.npw")
    assert loaded.columns == ["text"]
    np.testing.assert_allclose(loaded.predict(TEXTS), model.predict(TEXTS), atol=1e-6)
    np.testing.assert_allclose(copy.deepcopy(loaded).predict(TEXTS), model.predict(TEXTS), atol=1e-6)
    tasks.table("test.csv", questions(30, seed=2))
    assert json.loads(netapix("evaluate", "test.csv", "run/best.npw", "--json").stdout)["accuracy"] > 0.9


def test_a_text_is_never_cut_without_a_word(netapix):
    fits = " ".join(["card"] * 22)
    data = questions()
    data["text"][5] = fits + " soup"
    tasks.table("data.csv", data)
    assert "1 of 120 rows has a text of over 24 tokens" in netapix("train", config(FROZEN), "data.csv").stderr
    assert "over 24 tokens" in netapix("evaluate", "data.csv", "weights/best.npw").stderr
    answers = nx.load("weights/best.npw").answers([fits, fits + " soup", "card" + " " * 5000 + "soup", "☃ ☃ ☃ card"])
    warnings = [" ".join(answer.get("warnings", ())) for answer in answers]
    assert not warnings[0] and "over 24 tokens" in warnings[1] and "over 24 tokens" in warnings[2]
    assert "mostly cannot read" in warnings[3]


def test_the_keys_set_the_limit_and_the_prefix():
    model = nx.train(config(FROZEN), "data.csv", epochs=1, max_tokens=40, text_prefix="query:")
    plain = nx.train(config(FROZEN), "data.csv", epochs=1, max_tokens=40)
    assert model.prepare("soup").shape == (1, 40) and model.task.input.prefix == "query: "
    np.testing.assert_array_equal(model.prepare("soup"), plain.prepare("query: soup"))
    with pytest.raises(ConfigError, match="up to 48 tokens"):
        nx.train(config(FROZEN), "data.csv", max_tokens=49)


def test_e5_is_told_by_its_card_and_gets_its_prefix(netapix):
    netapix("import", "bert", "plain.npw")
    Path("bert/README.md").write_text("---\nlicense: mit\n---\n# E5-small-v2\n")
    netapix("import", "bert", "e5.npw")
    np.testing.assert_allclose(nx.load("e5.npw").predict("soup"), nx.load("plain.npw").predict("query: soup"))


def test_an_imported_encoder_serves_as_the_original_does(netapix):
    netapix("import", "bert", "bert.npw")
    models = [
        nx.train(config(f"{KEYS} [pretrained] model={name} unfreeze=1 {HEAD}"), "data.csv", epochs=1)
        for name in ("bert", "bert.npw")
    ]
    np.testing.assert_allclose(*(model.predict(TEXTS) for model in models), atol=1e-5)


def test_several_columns_are_read_joined_and_by_name():
    data = questions()
    data["title"] = ["" if row % 2 else "my card" for row in range(120)]
    tasks.table("data.csv", data)
    model = nx.train(config(FROZEN), "data.csv", texts="text,title", epochs=1)
    rows = [{"title": "soup", "text": "my card"}, {"text": "my card soup", "title": ""}]
    np.testing.assert_array_equal(*model.prepare(rows))


def test_a_search_reads_the_texts_anew_for_each_limit(netapix):
    printed = netapix("tune", config(FROZEN), "data.csv", "--trials", 3, "--try", "max_tokens=3,24").stdout
    scores = {line.split()[2] for line in printed.splitlines() if line.startswith("Trial")}
    assert len(scores) == 2, printed


def test_fine_tuning_resumes_to_the_same_bits(netapix):
    config(f"{KEYS} folds=2 [pretrained] model=bert unfreeze=1 [dropout] {HEAD}")
    netapix("train", "net.npx", "data.csv", "--out", "whole", "--set", "iterations=9")
    netapix("train", "net.npx", "data.csv", "--set", "iterations=3")
    netapix("train", "net.npx", "data.csv", "--set", "iterations=9", "--resume")
    assert Path("weights/last.npw").read_bytes() == Path("whole/last.npw").read_bytes()


def test_recordings_of_many_lengths_follow_the_weights():
    model = nx.train(config(FROZEN), "data.csv", epochs=1)
    texts = [" ".join(["soup", "card"] * count) for count in (*range(1, 10), *range(9, 0, -1))]
    for factor in (1, 2):
        weight = model.slots["pretrained.block2.expand.weight"].parameter
        weight.data = factor * weight.numpy()
        expected = copy.deepcopy(model.network).to("reference").predict(model.prepare(texts))
        np.testing.assert_allclose([model.predict(text) for text in texts], expected, atol=1e-5)


def test_a_bag_can_gain_an_encoder(netapix):
    nx.train(config(f"{KEYS} [bag] name=words {HEAD}"), "data.csv", out="first", epochs=1)
    config(BOTH.replace("[bag]", "[bag] name=words"))
    netapix("train", "net.npx", "data.csv", "first/best.npw", "--partial", "--out", "weights")
    weights = [nx.load(path).slots["words.weight"].parameter.numpy() for path in ("first/best.npw", "weights/0.npw")]
    np.testing.assert_array_equal(*weights)


def test_a_start_from_another_encoder_is_named_or_refused(netapix, refusal):
    nx.train(config(FROZEN), "data.csv", out="first", epochs=1)
    changes = "--set", f"pretrained.model={small_bert('other')}", "--set", "text_prefix=query:"
    printed = netapix("train", "net.npx", "data.csv", "first/best.npw", *changes).stderr
    assert "replace those of other" in printed and "now after 'query: '" in printed
    vocabulary = Path("bert/vocab.txt")
    vocabulary.write_bytes(vocabulary.read_bytes().replace(b"soup", b"stew"))
    assert "are for the tokens of" in refusal("train", "net.npx", "data.csv", "first/best.npw")


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ("[connected] output=3 [pretrained] model=bert", "cannot take a text's tokens"),
        ("[bag] [pretrained] model=bert", "give it from=input"),
        ("[pretrained] model=bert [pretrained] model=./bert from=input", "one text encoder"),
        ("ignore=text numbers=size [pretrained] model=bert", "the data has none"),
    ],
)
def test_a_config_that_misplaces_the_encoder_is_refused(refusal, layers, cause):
    tasks.table("data.csv", questions() | ({"size": range(120)} if "size" in layers else {}))
    assert cause in refusal("train", config(f"{KEYS} {layers} {HEAD}"), "data.csv")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda: edit_json("bert/config.json", position_embedding_type="relative_key"), "relative_key"),
        (lambda: edit_json("bert/config.json", hidden_act="gelu_new"), "gelu_new"),
        (lambda: edit_json("bert/config.json", model_type="mpnet"), "not one of BERT"),
        (lambda: edit_json("bert/config.json", num_hidden_layers=1), "no place for"),
        (lambda: edit_json("bert/1_Pooling/config.json", pooling_mode_lasttoken=True), "lasttoken"),
        (lambda: Path("bert/1_Pooling/config.json").unlink(), "how its tokens are pooled"),
        (lambda: Path("bert/vocab.txt").unlink(), "no tokenizer.json"),
        (lambda: Path("bert/tokenizer.json").write_text("{}"), "tokenizer is damaged"),
        (lambda: Path("bert/modules.json").write_text('[{"type": "x.Dense", "path": "2"}]'), "Dense"),
        (lambda: Path("bert/tokenizer_config.json").write_text('{"truncation_side": "left"}'), "truncation_side"),
        (lambda: Path("bert/config_sentence_transformers.json").write_text('{"truncate_dim": 4}'), "truncate_dim"),
    ],
)
def test_a_model_that_would_answer_otherwise_is_not_imported(refusal, damage, cause):
    damage()
    assert cause in refusal("import", "bert", "bert.npw")
    assert not Path("bert.npw").exists()
