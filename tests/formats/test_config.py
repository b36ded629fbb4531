import json
from pathlib import Path

import numpy as np
import pytest

import netapix as nx
from netapix.config.parsing import parse_config, read_config
from netapix.config.serialization import graph_to_sections
from netapix.formats import npx
from netapix.model.building import build
from netapix.nn.layer import SECTIONS
from netapix.nn.summary import summarize_layers
from tests.support.networks import EVERYTHING, write

CLEAN = """[config]
width=7
height=7
channels=1
eta=0.01
regularization=L2
lambda=0.5

[convolutional]
width=3
height=3
channels=3
activation=relu

[connected]
input=75
activation=softmax

[loss]
input=4
activation=entropy"""


def meaning(path):
    config = read_config(Path(path))
    return config.settings.non_default_settings(), npx.dump(graph_to_sections(*build(config)[:2]))


def graph_of(layers, head="[config]\nwidth=4\nheight=4\nchannels=2\n"):
    return build(parse_config(head + layers.replace(" ", "\n"), "net.npx")).graph


SAVED = {
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "cp1252": f"# Größe, café\n{CLEAN}".encode("cp1252"),
    "one newline": f"{CLEAN}\n".encode(),
    "two newlines": f"{CLEAN}\n\n".encode(),
    "spaces": CLEAN.replace("=", " = ").replace("\n", " \n\t").encode(),
    "case": CLEAN.replace("config", "Config")
    .replace("relu", "ReLU")
    .replace("L2", "l2")
    .replace("eta", "ETA")
    .encode(),
    "comments": (
        "# a\n; b\n" + CLEAN.replace("channels=3", "channels=3 # try 40").replace("[loss]", "[loss] ; end")
    ).encode(),
    "numbers": CLEAN.replace("0.01", "1E-2").replace("=75", "=75.0").encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_config_as_people_save_it(name):
    Path("saved.npx").write_bytes(SAVED[name])
    assert meaning("saved.npx") == meaning(write("clean.npx", CLEAN))


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("eta=0.01", "eta=0.01\neta=0.02", ["line 6", "line 5"]),
        ("eta=0.01", "eta=0,01", ["line 5", "comma"]),
        ("eta=0.01", "batch=3.5", ["line 5", "whole number"]),
        ("eta=0.01", "eta=nan", ["line 5", "finite"]),
        ("eta=0.01", "eta=-1", ["line 5", "from 0"]),
        ("eta=0.01", "eta", ["line 5", "key=value"]),
        ("eta=0.01", "validation=1", ["line 5", "fraction"]),
        ("eta=0.01", "schedule=cosine", ["line 5", "epochs"]),
        ("eta=0.01", "decay=0.1", ["line 5", "adamw"]),
        ("input=75", "input=72", ["line 16", "72", "5x5x3 = 75", "[convolutional] on line 9"]),
        ("input=75", "eta=1", ["line 16", "belongs in [config]"]),
        ("=softmax", "=relu", ["line 19", "softmax"]),
        ("width=3", "width=9", ["line 9", "9x3", "7x7"]),
        ("channels=3\n", "", ["line 9", "needs channels="]),
        ("input=4\n", "", ["line 15", "output="]),
        ("width=7\nheight=7\n", "", ["width, height and channels"]),
        ("[config]\n", "", ["line 1", "before any section"]),
    ],
)
def test_a_mistake_names_its_line_and_its_cause(refusal, old, new, words):
    message = refusal("inspect", write("net.npx", CLEAN.replace(old, new)))
    assert all(word in message for word in ["net.npx", *words]), message


def test_all_mistakes_come_at_once_with_the_nearest_words(refusal):
    text = CLEAN.replace("eta=0.01", "momentun=0.9").replace("[connected]", "[conected]").replace("relu", "rleu")
    lines = refusal("inspect", write("net.npx", text)).splitlines()
    expected = [("line 5", "'momentum'"), ("line 13", "'relu'"), ("line 15", "'connected'")]
    assert all(place in line and word in line for line, (place, word) in zip(lines, expected, strict=True))


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ("[connected] name=first output=3 [connected] from=frist output=2", r"line 9: from=frist.*'first'"),
        ("[connected] name=a from=b output=3 [connected] name=b output=3", r"line 7: .*cycle"),
        ("[connected] output=3 [connected] from=input output=2", r"line 5: .*feeds nothing"),
        ("[connected] name=a output=3 [connected] share=a output=3", r"line 8: .*\(3, 3\).*\(32, 3\)"),
        ("[connected] name=a output=3 [batchnorm] share=a", r"line 8: .*cannot share"),
        ("[connected] transpose=1", r"needs share="),
        ("[maxpool] [add] from=input", r"line 6: .*2x2x2 and 4x4x2"),
        ("[maxpool] [concat] from=input", r"differ in size"),
        ("[dropout] name=a [dropout] name=a", r"line 8: .*taken"),
        ("[dropout] from=input,input", r"one input, not 2"),
        ("[connected] output=9 [convolutional] channels=1", r"\[reshape\]"),
        ("[reshape] width=3 height=3 channels=3", r"27 values.*32"),
        ("[maxout] pieces=3", r"groups of 3"),
        ("[slice] start=30 size=3", r"do not fit in 32"),
        ("[block] name=b [use] block=b [end] [use] block=b", r"uses itself"),
        ("[block] name=stage [dropout] [end] [use] block=stag", r"'stage'"),
        ("[block] name=b [dropout]", r"no \[end\]"),
    ],
)
def test_wiring_mistakes(layers, message):
    with pytest.raises(nx.ConfigError, match=message):
        graph_of(layers)


def nested(depth, repeat):
    blocks = (f"[block] name=b{level + 1} [use] block=b{level} repeat={repeat} [end] " for level in range(depth))
    return f"[block] name=b0 [dropout] [end] {''.join(blocks)}[use] block=b{depth}"


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (nested(20, 1000), "10,000 layers"),
        (nested(1, 20_000), "10,000 layers"),
        (nested(2000, 1), "32 deep"),
        ("[connected] output=2000000000", "limit"),
        ("[upsample] size=100000", "limit"),
    ],
    ids=["doubling", "long", "deep", "weights", "activations"],
)
def test_limits(layers, message):
    with pytest.raises(nx.ConfigError, match=message):
        graph_of(layers)


def test_a_huge_file_or_a_network_beyond_memory_is_refused(refusal, monkeypatch):
    assert "at most" in refusal("inspect", write("huge.npx", "#" * 2**21))
    monkeypatch.setattr("netapix.limits.usable_memory", lambda: 2**28)
    config = write(
        "net.npx",
        "[config]\nwidth=2\nheight=2\nbatch=64\n[upsample]\nsize=2000\n[avgpool]\nsize=global\n[connected]\noutput=1",
    )
    with pytest.raises(nx.ConfigError, match=r"GiB of memory.*lower batch"):
        nx.train(config, (np.ones((100, 4)), np.ones(100)))
    with pytest.raises(nx.ConfigError, match="GiB of memory"):
        (nx.nn.Input(30_000) >> nx.nn.Connected(30_000)).create()


@pytest.mark.parametrize(
    ("uses", "layers", "copies"),
    [
        ("[use] block=b repeat=3", 3, 3),
        ("[use] block=b name=u [use] block=b share=u repeat=2", 3, 1),
        ("[use] block=b name=u repeat=2 [use] block=b share=u repeat=2", 4, 2),
        ("[use] block=b name=u share=u repeat=4", 4, 1),
    ],
)
def test_blocks_get_fresh_weights_unless_shared(uses, layers, copies):
    graph = graph_of(f"[block] name=b [convolutional] name=c channels=2 size=1 [add] from=c,input [end] {uses}")
    assert (len(graph.layers), graph.parameter_count()) == (2 * layers, 6 * copies)
    assert [source.index for source in graph.output.sources] == [2 * layers - 1, 2 * layers - 2]


def test_sizes_are_inferred_through_layers_that_keep_them():
    graph = graph_of(
        "[connected] [dropout] [connected] input=9 [reshape] width=2 height=2 channels=3 [connected] [loss] input=5"
    )
    assert [vertex.size for vertex in graph.layers] == [9, 9, 12, 12, 5]


def test_a_layer_may_be_written_before_its_input():
    graph = graph_of(
        "[connected] name=late from=early output=2 [connected] name=early from=input output=3 [loss] from=late"
    )
    assert [vertex.size for vertex in graph.layers] == [3, 2]


def test_any_graph_is_written_back_as_itself():
    graph, loss, *_ = build(parse_config(EVERYTHING, "everything"))
    others = {"embedding", "pretrained", "table", "bag", "centre", "restore", "masking", "lstm", "gru"}
    others |= {"lookup", "neighbours", "copies", "token_embedding", "unitnorm"}
    assert {layer.section for layer in graph.layers.values()} == set(SECTIONS) - others
    text = npx.dump(graph_to_sections(graph, loss))
    again = build(parse_config(text, "again"))
    assert npx.dump(graph_to_sections(*again[:2])) == text
    assert [row[:5] for row in summarize_layers(again.graph)] == [row[:5] for row in summarize_layers(graph)]


def test_inspect_counts_parameters_and_operations(netapix):
    facts = json.loads(netapix("inspect", write("net.npx", CLEAN), "--json").stdout)
    assert (facts["parameters"], facts["operations"]) == (30 + 304, 2 * (75 * 9 + 300))
    assert "334" in netapix("inspect", "net.npx").stdout
