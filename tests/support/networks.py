"""Configs and data that several tests share."""

from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
CONFIGS = [path for path in sorted(ROOT.glob("configs/*.npx")) if path.stem != "text-gru"]  # it needs texts

# Every section and every activation, with fan-out, and shared and tied weights.
EVERYTHING = """
[config]
width=8
height=6
channels=3
batch=8
learning=adam
eta=0.002
validation=0.2

[block]
name=residual
[convolutional]
channels=6
padding=same
bias=0
[batchnorm]
activation=leaky
[add]
from=input
activation=th
[end]

[normalize]
[convolutional]
name=stem
channels=6
size=4
padding=same
activation=gelu
[use]
name=first
block=residual
[use]
block=residual
share=first
[convolutional]
channels=8
padding=1
activation=softplus
[maxpool]
[upsample]
[concat]
from=stem
[slice]
along=channels
start=1
size=12
[maxout]
[convolutional]
channels=6
groups=6
padding=1,0,1,2
activation=silu
[batchnorm]
name=wide
epsilon=0.01
activation=hardswish
[avgpool]
size=global
[connected]
output=6
activation=hardsigmoid
[multiply]
from=wide
[convolutional]
channels=4
groups=2
dilation=2
padding=same
activation=relu6
[avgpool]
size=3
stride=2
padding=1
count_padding=0
[maxpool]
size=3
stride=1
padding=same
[positions]
name=tokens
class_token=1
[layernorm]
[attention]
heads=2
causal=1
[scale]
start=0.5
bias=1
[average]
from=tokens
[connected]
along=channels
output=6
activation=softmax
[slice]
along=positions
start=1
[reshape]
width=4
height=3
[upsample]
mode=bilinear
[identity]
activation=th
[add]
from=wide
[maxpool]
size=3
stride=1
[avgpool]
name=features
[connected]
name=code
output=8
activation=logistic
[sparsity]
name=sparse
rho=0.3
weight=0.01
[connected]
share=code
transpose=1
[reconstruct]
from=features
weight=0.01
[slice]
name=few
size=3
[dropout]
from=sparse
rate=0.2
[topk]
keep=6
[multiply]
from=code
[outer]
from=few
[reshape]
width=2
height=2
[connected]
output=12
activation=relu
[connected]
output=4
[mirror]
activation=softmax
[loss]
smoothing=0.1
"""

SMALL = """
[config]
batch=8
learning=adam
eta=0.01

[connected]
input=6
output=16
activation=relu

[connected]
output=3
activation=softmax
"""


def classified(count, shape, classes, seed=0):
    """Inputs whose class shows in their first values, and one-hot targets."""
    generator = np.random.default_rng(seed)
    labels = np.arange(count) % classes
    x = generator.random((count, int(np.prod(shape))), np.float32)
    x[np.arange(count), labels] += 1
    return x.reshape(count, *shape), np.eye(classes, dtype=np.float32)[labels]


def pack(path, x, y):
    """Write samples as an `.npt` file."""
    np.concatenate([x.reshape(len(x), -1), y.reshape(len(y), -1)], axis=1).astype("<f4").tofile(path)
    return path


def write(path, text):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")
    return path


def errors_in(log):
    """The error of each iteration in a training log."""
    return [
        float(line.partition("Error:")[2])
        for line in Path(log).read_text().splitlines()
        if line.startswith("Iteration")
    ]


def all_weights(model):
    return [slot.parameter.numpy() for slot in model.slots.values()]


def config(words, path="net.npx"):
    """Write a config from its sections and keys on one line, and return its path."""
    return write(path, words.replace(" ", "\n") + "\n")
