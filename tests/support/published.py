"""A very small ResNet and BERT with random weights, in the files that their libraries would publish."""

import json
import string
from pathlib import Path

import numpy as np
import safetensors.numpy


def small_resnet(folder="tiny", architecture="resnet10"):
    generator = np.random.default_rng(0)
    state = {}

    def unit(convolution, norm, inputs, outputs, side):
        state[f"{convolution}.weight"] = generator.normal(0, (2 / inputs) ** 0.5 / side, (outputs, inputs, side, side))
        for role, centre in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1)):
            state[f"{norm}.{role}"] = centre + generator.uniform(-0.2, 0.2, outputs)

    unit("conv1", "bn1", 3, 8, 7)
    for stage, (inputs, outputs) in enumerate([(8, 8), (8, 12), (12, 16)], 1):
        unit(f"layer{stage}.0.conv1", f"layer{stage}.0.bn1", inputs, outputs, 3)
        unit(f"layer{stage}.0.conv2", f"layer{stage}.0.bn2", outputs, outputs, 3)
        if stage > 1:
            unit(f"layer{stage}.0.downsample.0", f"layer{stage}.0.downsample.1", inputs, outputs, 1)
    state |= {"fc.weight": generator.normal(size=(3, 16)), "fc.bias": np.zeros(3)}
    Path(folder).mkdir(parents=True)
    safetensors.numpy.save_file(
        {name: array.astype("f4") for name, array in state.items()}, f"{folder}/model.safetensors"
    )
    settings = {
        "architecture": architecture,
        "label_names": ["crane", "ant", "crane"],
        "pretrained_cfg": {"input_size": [3, 32, 32]},
    }
    Path(folder, "config.json").write_text(json.dumps(settings))
    return folder


TOPICS = {
    "money": ["card", "cash", "bank", "refund", "fee"],
    "travel": ["train", "hotel", "flight", "ticket", "seat"],
    "food": ["soup", "bread", "pizza", "salad", "cake"],
}
FILLERS = ["the", "my", "is", "a", "please", "where", "what", "was", "query"]
WORD_PIECES = [
    "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *FILLERS, *(word for words in TOPICS.values() for word in words),
    *string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase), *".,?:",
]  # fmt: skip


def small_bert(folder="bert", max_tokens=24, width=16, depth=2):
    """A sentence encoder as sentence-transformers publishes one, whose words differ more than its blocks mix them."""
    generator = np.random.default_rng(0)
    state = {
        "embeddings.word_embeddings.weight": generator.normal(size=(len(WORD_PIECES), width)),
        "embeddings.position_embeddings.weight": generator.normal(0, 0.1, (2 * max_tokens, width)),
        "embeddings.token_type_embeddings.weight": generator.normal(0, 0.1, (2, width)),
    }
    shapes = {"attention.output.dense": (width, width), "intermediate.dense": (24, width), "output.dense": (width, 24)}
    shapes |= {f"attention.self.{role}": (width, width) for role in ("query", "key", "value")}
    norms = ["embeddings.LayerNorm"]
    for index in range(depth):
        norms += [f"encoder.layer.{index}.attention.output.LayerNorm", f"encoder.layer.{index}.output.LayerNorm"]
        for name, shape in shapes.items():
            state[f"encoder.layer.{index}.{name}.weight"] = generator.normal(0, 0.15, shape)
            state[f"encoder.layer.{index}.{name}.bias"] = generator.normal(0, 0.1, shape[0])
    for name in norms:
        state[f"{name}.weight"] = generator.uniform(0.8, 1.2, width)
        state[f"{name}.bias"] = generator.uniform(-0.2, 0.2, width)

    Path(folder, "1_Pooling").mkdir(parents=True)
    safetensors.numpy.save_file(
        {name: array.astype("f4") for name, array in state.items()}, f"{folder}/model.safetensors"
    )
    modules = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    files = {
        "config.json": {
            "model_type": "bert", "hidden_size": width, "intermediate_size": 24, "num_hidden_layers": depth,
            "num_attention_heads": 4, "max_position_embeddings": 2 * max_tokens, "vocab_size": len(WORD_PIECES),
        },
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{name}"}
            for index, (name, path) in enumerate(modules.items())
        ],
        "sentence_bert_config.json": {"max_seq_length": max_tokens},
        "1_Pooling/config.json": {"word_embedding_dimension": width, "pooling_mode_mean_tokens": True},
    }  # fmt: skip
    for name, content in files.items():
        Path(folder, name).write_text(json.dumps(content))
    Path(folder, "vocab.txt").write_bytes("\n".join(WORD_PIECES).encode())
    return folder


def questions(count=120, seed=0):
    """Texts of 3 to 14 words that `small_bert` knows, and their topics, as columns."""
    generator = np.random.default_rng(seed)
    topics = [list(TOPICS)[row % len(TOPICS)] for row in range(count)]
    texts = []
    for topic in topics:
        length = generator.integers(2, 8)
        words = [
            *generator.choice(TOPICS[topic], length),
            *generator.choice(FILLERS[:-1], generator.integers(1, length + 1)),
        ]
        texts.append(" ".join(generator.permutation(words)))
    return {"text": texts, "topic": topics}
