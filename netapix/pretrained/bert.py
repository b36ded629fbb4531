"""BERT (Devlin et al., 2018), DistilBERT and RoBERTa, from Hugging Face `transformers` checkpoints.

MiniLM, E5 and most other sentence encoders are BERTs with a pooling on top. A `Backbone` is the network that is being
built, and a `Vertex` is the output of one of its layers.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from netapix.errors import WeightsError
from netapix.model.backbone import Backbone
from netapix.nn import Add, Attention, AvgPool, Concat, Connected, LayerNorm, MaxPool, Reshape, Slice
from netapix.nn.graph import Vertex
from netapix.nn.layers.normalization import UnitNorm
from netapix.nn.layers.sequences import TokenEmbedding
from netapix.pretrained.common import StateDict, add_classifier, read_activation

POOLINGS = ("cls", "max", "mean")  # in the order in which sentence-transformers joins several


class _PostNormModules(NamedTuple):
    """The names of a block's modules in a state dict."""

    block: str  # before its number, and all the others
    query: str
    key: str
    value: str
    output: str
    norm1: str
    expand: str
    contract: str
    norm2: str


class _HeadModules(NamedTuple):
    """A sequence classifier: a hidden layer on the class token, and then the logits."""

    hidden: str
    activation: str
    logits: str


class Family(NamedTuple):
    """How one `model_type` names its weights and its settings."""

    prefix: str  # of its weights within a model that has a head
    modules: _PostNormModules
    head: _HeadModules
    depth_key: str = "num_hidden_layers"
    heads_key: str = "num_attention_heads"
    activation_key: str = "hidden_act"
    default_depth: int = 12
    skips_positions: bool = False  # RoBERTa counts positions from one past its padding token's id


_BERT_MODULES = _PostNormModules(
    block="encoder.layer",
    query="attention.self.query",
    key="attention.self.key",
    value="attention.self.value",
    output="attention.output.dense",
    norm1="attention.output.LayerNorm",
    expand="intermediate.dense",
    contract="output.dense",
    norm2="output.LayerNorm",
)
_DISTILBERT_MODULES = _PostNormModules(
    block="transformer.layer",
    query="attention.q_lin",
    key="attention.k_lin",
    value="attention.v_lin",
    output="attention.out_lin",
    norm1="sa_layer_norm",
    expand="ffn.lin1",
    contract="ffn.lin2",
    norm2="output_layer_norm",
)
_ROBERTA = Family(
    "roberta.", _BERT_MODULES, _HeadModules("classifier.dense", "tanh", "classifier.out_proj"), skips_positions=True
)
FAMILIES = {
    "bert": Family("bert.", _BERT_MODULES, _HeadModules("pooler.dense", "tanh", "classifier")),
    "distilbert": Family(
        "distilbert.", _DISTILBERT_MODULES, _HeadModules("pre_classifier", "relu", "classifier"),
        depth_key="n_layers", heads_key="n_heads", activation_key="activation", default_depth=6,
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
}  # fmt: skip
# The library's defaults, for a `config.json` that leaves them out.
_EPSILON = 1e-12
_HEAD_COUNT = 12
_POSITIONS = 512
_ROBERTA_PADDING_ID = 1


def check_config(config: Mapping[str, Any]) -> None:
    """Raise for a variant whose layers differ from those that are built here."""
    read_activation(config, FAMILIES[config["model_type"]].activation_key)
    if config.get("is_decoder"):
        raise WeightsError("it is a decoder, which is not supported")
    if config.get("position_embedding_type", "absolute") != "absolute":
        raise WeightsError(f"its position_embedding_type, {config['position_embedding_type']}, is not supported")


def max_positions(config: Mapping[str, Any]) -> int:
    """The most tokens that its position embeddings allow."""
    return config.get("max_position_embeddings", _POSITIONS) - _first_position(config)


def _first_position(config: Mapping[str, Any]) -> int:
    skips_positions = FAMILIES[config["model_type"]].skips_positions
    return config.get("pad_token_id", _ROBERTA_PADDING_ID) + 1 if skips_positions else 0


def add_encoder(backbone: Backbone, state_dict: StateDict, config: Mapping[str, Any]) -> None:
    """Add the embeddings and the blocks, with the outputs that a config can name: `blockN`, `tokens` and poolings."""
    family = FAMILIES[config["model_type"]]
    norm = LayerNorm(epsilon=config.get("layer_norm_eps", _EPSILON))

    words = state_dict["embeddings.word_embeddings.weight"]
    positions = state_dict["embeddings.position_embeddings.weight"][_first_position(config) :]
    segment_key = "embeddings.token_type_embeddings.weight"
    segment = state_dict[segment_key][0] if segment_key in state_dict else None
    vocabulary_size, hidden_size = words.shape
    embedding = TokenEmbedding(vocabulary_size, len(positions), hidden_size)
    backbone.add("embeddings", embedding, weight=words, position=positions, segment=segment)
    x = backbone.add("embeddings.norm", norm, **state_dict.layer_norm("embeddings.LayerNorm"))

    attention = Attention(config.get(family.heads_key, _HEAD_COUNT))
    activation = read_activation(config, family.activation_key)
    for index in range(config.get(family.depth_key, family.default_depth)):
        backbone.begin_block()
        x = _add_block(backbone, state_dict, family.modules, index, x, attention, activation, norm)

    backbone.aliases["tokens"] = x
    backbone.add("mean", AvgPool("global"), x)
    backbone.add("max", MaxPool("global"), x)
    backbone.add(None, Slice(0, 1, along="positions"), x)
    backbone.add("cls", Reshape())


def _add_block(
    backbone: Backbone, state_dict: StateDict, modules: _PostNormModules, index: int, x: Vertex,
    attention: Attention, activation: str, norm: LayerNorm,
) -> Vertex:  # fmt: skip
    """One post-norm block: x = norm(x + attention(x)), and then norm(x + mlp(x))."""
    name = f"block{index + 1}"
    prefix = f"{modules.block}.{index}."
    projections = (modules.query, modules.key, modules.value, modules.output)
    weights = state_dict.attention(*(prefix + module for module in projections))
    attended = backbone.add(f"{name}.attention", attention, x, **weights)
    backbone.add(None, Add(), attended, x)
    x = backbone.add(f"{name}.norm1", norm, **state_dict.layer_norm(prefix + modules.norm1))

    expand = state_dict.linear(prefix + modules.expand)
    backbone.add(f"{name}.expand", Connected(expand["weight"].shape[1], activation, along="channels"), **expand)
    contract = state_dict.linear(prefix + modules.contract)
    y = backbone.add(f"{name}.contract", Connected(x.spec.channels, along="channels"), **contract)
    backbone.add(None, Add(), y, x)
    return backbone.add(name, norm, **state_dict.layer_norm(prefix + modules.norm2))


def add_features(backbone: Backbone, poolings: Sequence[str], normalizes: bool) -> None:
    """Add the text's embedding, as `features`: these `poolings` side by side, perhaps at a length of 1."""
    pooled = [backbone.find(name) for name in poolings]
    features = pooled[0] if len(pooled) == 1 else backbone.add(None, Concat(), *pooled)
    if normalizes:
        features = backbone.add("features", UnitNorm(), features)
    backbone.aliases["features"] = features


def add_sequence_classifier(backbone: Backbone, state_dict: StateDict, config: Mapping[str, Any]) -> None:
    """Add the head that classifies a whole text, if the model has one."""
    head = FAMILIES[config["model_type"]].head
    classifies_texts = any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ())
    if classifies_texts:
        weights = state_dict.linear(head.hidden)
        layer = Connected(weights["weight"].shape[1], head.activation)
        hidden = backbone.add("pooler", layer, backbone.find("cls"), **weights)
        add_classifier(backbone, hidden, state_dict, head.logits)
