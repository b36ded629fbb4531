"""The layers of published networks give PyTorch's values and gradients."""

import numpy as np
import pytest

import netapix as nx
from netapix import nn

torch = pytest.importorskip("torch")
T = torch.nn.functional

IMAGES, SEQUENCES = (3, 13, 11, 24), (3, 9, 24)


def nchw(function):
    """Our images and filters both have their channels last."""
    return lambda *tensors: function(*(t.permute(0, 3, 1, 2) if t.ndim == 4 else t for t in tensors)).permute(
        0, 2, 3, 1
    )


def attention(causal):
    def apply(x, q, k, v, out, *biases):
        mask = torch.ones(9, 9, dtype=bool).triu(1) if causal else None
        x, weights = x.transpose(0, 1), (torch.cat([q.T, k.T, v.T]), torch.cat(biases[:3]))
        y, _ = T.multi_head_attention_forward(
            x, x, x, 24, 3, *weights, None, None, False, 0, out.T, biases[3], attn_mask=mask
        )
        return y.transpose(0, 1)

    return apply


def squeeze_and_excite(x, w, b):
    return x * torch.sigmoid(x.mean((1, 2)) @ w + b)[:, None, None]


LAYERS = {
    "grouped": (
        IMAGES,
        nn.Convolutional(36, groups=3, stride=2, padding=1),
        nchw(lambda x, w, b: T.conv2d(x, w, b, 2, 1, 1, 3)),
    ),
    "depthwise": (
        IMAGES,
        nn.Convolutional(24, 5, groups=24, padding="same"),
        nchw(lambda x, w, b: T.conv2d(x, w, b, 1, 2, 1, 24)),
    ),
    "depthwise twice": (
        IMAGES,
        nn.Convolutional(48, groups=24, stride=2),
        nchw(lambda x, w, b: T.conv2d(x, w, b, 2, 0, 1, 24)),
    ),
    "dilated": (
        IMAGES,
        nn.Convolutional(7, dilation=3, padding=(3, 1)),
        nchw(lambda x, w, b: T.conv2d(x, w, b, 1, (3, 1), 3)),
    ),
    "unequal padding": (
        IMAGES,
        nn.Convolutional(7, stride=2, padding=(0, 1, 2, 3)),
        nchw(lambda x, w, b: T.conv2d(T.pad(x, (1, 3, 0, 2)), w, b, 2)),
    ),
    "max pool": (IMAGES, nn.MaxPool(3, 2, padding=1), nchw(lambda x: T.max_pool2d(x, 3, 2, 1))),
    "ceiling pool": (IMAGES, nn.MaxPool(2, padding=(0, 0, 1, 1)), nchw(lambda x: T.max_pool2d(x, 2, ceil_mode=True))),
    "mean pool": (IMAGES, nn.AvgPool(3, 2, padding=1), nchw(lambda x: T.avg_pool2d(x, 3, 2, 1))),
    "inner mean pool": (
        IMAGES,
        nn.AvgPool(3, 1, padding=1, count_padding=False),
        nchw(lambda x: T.avg_pool2d(x, 3, 1, 1, False, False)),
    ),
    "bilinear": (
        IMAGES,
        nn.Upsample(3, mode="bilinear"),
        nchw(lambda x: T.interpolate(x, scale_factor=3, mode="bilinear")),
    ),
    "batch norm": (
        IMAGES,
        nn.BatchNorm("silu", epsilon=0.1),
        nchw(lambda x, g, b: T.silu(T.batch_norm(x, None, None, g, b, True, eps=0.1))),
    ),
    "layer norm": (SEQUENCES, nn.LayerNorm(epsilon=0.1), lambda x, g, b: T.layer_norm(x, (24,), g, b, 0.1)),
    "attention": (SEQUENCES, nn.Attention(3), attention(False)),
    "causal attention": (SEQUENCES, nn.Attention(3, causal=True), attention(True)),
    "embedding": ((3, 9), nn.Embedding(5, 17), lambda x, w: T.embedding(x.long(), w)),
    "last axis": (SEQUENCES, nn.Connected(5, "softmax", along="channels"), lambda x, w, b: T.softmax(x @ w + b, -1)),
    "broadcast": (IMAGES, nn.Identity() * (nn.AvgPool("global") >> nn.Connected(24, "logistic")), squeeze_and_excite),
    **{name: (IMAGES, nn.Identity(name), getattr(T, name)) for name in ("silu", "relu6", "hardswish", "hardsigmoid")},
}


@pytest.mark.parametrize("name", LAYERS)
def test_values_and_gradients(name):
    (shape, layer, theirs), generator = LAYERS[name], np.random.default_rng(0)
    network = (nn.Input(*shape[1:], sequence=shape == SEQUENCES) >> layer).create(seed=0)
    network.set_flat_weights(network.flat_weights() + 0.05 * generator.standard_normal(network.flat_weights().size))
    x = generator.integers(5, size=shape) if name == "embedding" else 3 * generator.standard_normal(shape)
    leaves = [nx.Tensor(x, name != "embedding", dtype=np.float32), *network.parameters()]
    twins = [torch.tensor(leaf.numpy(), dtype=torch.float64, requires_grad=True) for leaf in leaves]
    y, expected = network(leaves[0]), theirs(*twins)
    probe = generator.standard_normal(y.shape)
    y.backward(probe), expected.backward(torch.tensor(probe))
    pairs = [(y, expected.detach()), *((a.grad, b.grad) for a, b in zip(leaves, twins, strict=True) if a.requires_grad)]
    for ours, wanted in pairs:
        np.testing.assert_allclose(ours.numpy(), wanted.numpy(), atol=2e-5 * max(wanted.abs().max().item(), 1))
