"""`[pretrained]` in a run. The model is made here, so nothing is downloaded."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import netapix as nx
from netapix.formats import resume
from netapix.training import frozen, writer
from tests.stress.killing import results
from tests.support.networks import classified, config, errors_in, write
from tests.support.photos import noise, photos, save
from tests.support.published import small_resnet

START = "[config] width=16 height=16 channels=3 learning=adam eta=0.02 batch=8 epochs=4"
HEAD = "[connected] activation=softmax"
DATA = classified(30, (16, 16, 3), 3)


@pytest.fixture(autouse=True)
def tiny(in_temporary_folder):
    return small_resnet()


@pytest.fixture
def computed(monkeypatch):
    """Counts the passes through a frozen start, with an empty cache of features."""
    passes, compute, kept = [], frozen._compute_outputs, {}
    monkeypatch.setattr(frozen, "_compute_outputs", lambda *arguments: passes.append(1) or compute(*arguments))
    store = type(
        "Cache", (), {"read": kept.get, "write": staticmethod(lambda name, rows, _: kept.update({name: bytes(rows)}))}
    )
    monkeypatch.setattr(frozen, "cache", store)
    return passes


def changed_layers(run):
    first, last = (nx.load(f"{run}/{name}.npw").slots for name in ("0", "last"))
    return {
        name.rpartition(".")[0] for name in first if not np.array_equal(first[name].parameter, last[name].parameter)
    }


def test_the_trained_file_stands_alone(netapix):
    netapix(
        "train", config(f"{START} epochs=30 [pretrained] model=tiny frozen=1 {HEAD}".replace("epochs=4 ", "")), photos()
    )
    shutil.rmtree("tiny")
    assert json.loads(netapix("evaluate", "photos", "weights/best.npw", "--json").stdout)["accuracy"] == 1
    assert "pretrained.stage2.1.conv1" in netapix("inspect", "weights/best.npw").stdout


def test_a_frozen_start_is_computed_once_and_changes_no_result(monkeypatch, computed):
    network = config(f"{START} [pretrained] model=tiny frozen=1 [normalize] [dropout] rate=0.1 {HEAD}")
    nx.train(network, DATA, out="cached")
    nx.train(network, DATA, eta=0.1)
    assert len(computed) == 1
    nx.train(network, (DATA[0] / 2, DATA[1]))
    assert len(computed) == 2
    monkeypatch.setattr(frozen, "MAX_RUN_BYTES", 0)
    nx.train(network, DATA, out="plain")
    np.testing.assert_allclose(errors_in("cached/train.log"), errors_in("plain/train.log"), atol=1e-4)


def test_augmentation_is_cached_only_as_views(computed):
    network = config(f"{START} flip=1 zoom=0.3 [pretrained] model=tiny frozen=1 {HEAD}")
    nx.train(network, DATA, out="fresh")
    assert not computed
    nx.train(network, DATA, views=3, out="views")
    nx.train(network, DATA, flip=0, zoom=0, out="plain")
    assert len(computed) == 2 and errors_in("views/train.log") != errors_in("plain/train.log")
    with pytest.raises(nx.ConfigError, match="views needs"):
        nx.train(config(f"{START} flip=1 views=2 {HEAD}"), DATA)


def test_the_last_blocks_train_at_their_own_rate():
    nx.train(
        config(f"{START} [pretrained] name=body model=tiny unfreeze=1 eta_factor=0.1 {HEAD} name=head"),
        DATA,
        out="run",
        iterations=1,
    )
    assert {name.split(".")[1] for name in changed_layers("run") - {"head"}} == {"stage3"}
    first, last = (nx.load(f"run/{name}.npw").slots for name in ("0", "last"))
    steps = [
        abs(last[name].parameter.numpy() - first[name].parameter.numpy()).max()
        for name in ("body.stage3.1.conv1.weight", "head.weight")
    ]
    np.testing.assert_allclose(steps, [0.002, 0.02], rtol=0.01)


def test_later_layers_take_from_inner_ones(refusal):
    layers = "[pretrained] name=body model=tiny end=stage2 frozen=1 [upsample] [concat] from=body.stage1 name=both"
    graph = nx.train(config(f"{START} {layers} {HEAD}"), DATA).network.graph
    named = {vertex.name: vertex.shape for vertex in graph.layers}
    assert named["both"] == (4, 4, 20) and "body.stage3.1" not in named
    assert "did you mean 'stage1'" in refusal(
        "inspect", config(f"{START} {layers.replace('stage1', 'stag1')} {HEAD} output=2")
    )


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"flip": 1, "views": 2, "folds": 3},
        {"rotate": 10, "colour": 0.2, "erase": 0.5, "mixup": 0.3, "average": 0.8},
    ],
    ids=str,
)
def test_heavy_frozen_weights_are_left_out_of_checkpoints_and_resume_exactly(monkeypatch, settings):
    saved, save_model = [], nx.Model.save
    monkeypatch.setattr(writer, "HEAVY_BYTES", 0)
    monkeypatch.setattr(
        nx.Model,
        "save",
        lambda model, path, *rest, **named: saved.append(path.name) or save_model(model, path, *rest, **named),
    )
    network = config(f"{START} [pretrained] name=body model=tiny unfreeze=1 {HEAD}")
    nx.train(network, DATA, out="unbroken", **settings)
    assert saved == ["0.npw", "last.npw", "best.npw"]
    assert not any("stage2" in name for name in resume.read(Path("unbroken/resume.state"))[0])
    nx.train(network, DATA, out="run", iterations=5, **settings)
    nx.train(network, DATA, out="run", resume=True, **settings)
    assert results("run") == results("unbroken")


@pytest.mark.parametrize("stage", ["Run._warn_of_dead_outputs", "finish_model", "RunWriter.save_digests"])
def test_a_heavy_model_keeps_its_best_weights_if_finishing_is_cut_short(monkeypatch, stage):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(writer, "HEAVY_BYTES", 0)
    network = config(f"{START} [pretrained] name=body model=tiny unfreeze=1 {HEAD}")
    nx.train(network, DATA, out="unbroken")
    monkeypatch.setattr(f"netapix.training.loop.{stage}", interrupt)
    with pytest.raises(KeyboardInterrupt):
        nx.train(network, DATA, out="run")
    saved, expected = (nx.load(f"{folder}/best.npw").network.flat_weights() for folder in ("run", "unbroken"))
    np.testing.assert_array_equal(saved, expected)


def test_import_gives_a_model_that_answers_and_is_a_start_itself(netapix):
    netapix("import", "tiny", "whole.npw")
    answer = json.loads(netapix("run", save("a.png", noise(40, 50, 3)), "whole.npw", "--json").stdout)
    assert nx.load("whole.npw").classes == ["crane", "ant", "crane (2)"]
    assert answer["probability"] == pytest.approx(max(np.exp(answer["output"])) / sum(np.exp(answer["output"])))
    for model in ("tiny", "whole.npw"):
        nx.train(config(f"{START} [pretrained] model={model} frozen=1 {HEAD}"), DATA, out=f"from-{model}")
    assert errors_in("from-tiny/train.log") == errors_in("from-whole.npw/train.log")


def test_grey_images_serve_as_all_three_colours():
    grey = np.random.default_rng(0).random((8, 16, 16, 1), np.float32)
    network, labels = config(f"{START} [pretrained] model=tiny frozen=1 {HEAD}"), np.arange(8) % 2
    answers = [nx.train(network, (x, labels), channels=x.shape[3]).predict(x) for x in (grey, grey.repeat(3, 3))]
    np.testing.assert_allclose(*answers, atol=1e-5)


def test_each_way_to_fail_is_one_line_with_its_remedy(refusal):
    def message(source):
        (line,) = refusal("import", source, "model.npw").splitlines()
        return line

    assert "swin_tiny, is not one of ResNet, ViT and DINOv2" in message(small_resnet("swin", "swin_tiny"))
    assert "no such file or folder" in message("missing.onnx")
    Path("tiny/model.safetensors").rename("tiny/pytorch_model.bin")
    assert "a pickle is never read" in message("tiny")
    assert "damaged" in message(write("tiny/model.safetensors", "junk").parent)


def test_a_stored_file_cannot_ask_for_a_download():
    model = (nx.nn.Input(2) >> nx.nn.Identity() >> nx.nn.Connected(1)).create()
    model = nx.Model(model)
    model.config_text = model.config_text.replace("[identity]", "[pretrained]\nmodel=some/model")
    nx.save(model, "net.npw")
    with pytest.raises(nx.WeightsError, match="cannot be used here"):
        nx.load("net.npw")
