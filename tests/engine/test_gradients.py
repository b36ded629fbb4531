"""Every op against finite differences, in float64."""

import numpy as np
import pytest

import netapix as nx
from netapix import functional as F
from netapix.autograd.operands import ACTIVATIONS
from netapix.config.parsing import parse_config
from netapix.model.building import build
from tests.support.networks import EVERYTHING

IMAGES, ROWS = (2, 5, 6, 4), (3, 6)
WEIGHTS = np.array([0.5, 1, 2])

OPS = {
    **{f"activate {name}": (lambda x, name=name: F.activate(x, name), IMAGES) for name in ACTIVATIONS},
    **{
        f"connected {name}": (lambda x, w, b, name=name: F.connected(x, w, b, name), ROWS, (6, 4), (4,))
        for name in ACTIVATIONS
    },
    **{
        name: (getattr(F, name), ROWS)
        for name in (
            "relu",
            "leaky",
            "logistic",
            "sigmoid",
            "tanh",
            "softplus",
            "gelu",
            "softmax",
            "silu",
            "relu6",
            "hardsigmoid",
            "hardswish",
        )
    },
    "convolve": (lambda x, w, b: F.convolve(x, w, b, "th", stride=2, padding=1), IMAGES, (3, 3, 2, 4), (3,)),
    "convolve same": (lambda x, w: F.convolve(x, w, None, "gelu", padding="same", pool=2), IMAGES, (2, 2, 4, 4)),
    "convolve pooled": (lambda x, w, b: F.convolve(x, w, b, "leaky", padding=2, pool=2), IMAGES, (3, 3, 3, 4), (3,)),
    "convolve grouped": (
        lambda x, w: F.convolve(x, w, groups=2, dilation=2, padding=(1, 0, 2, 1)),
        IMAGES,
        (6, 2, 3, 2),
    ),
    "convolve depthwise": (lambda x, w: F.convolve(x, w, groups=4, stride=2, padding="same"), IMAGES, (4, 3, 3, 1)),
    "connected_channels": (lambda x, w, b: F.connected_channels(x, w, b, "silu"), IMAGES, (4, 3), (3,)),
    "softmax along an axis": (lambda x: F.softmax(x, 1), IMAGES),
    "max_pool padded": (lambda x: F.max_pool(x, 3, 2, padding=1), IMAGES),
    "avg_pool padded": (lambda x: F.avg_pool(x, 3, 2, padding=(2, 1), count_padding=False), IMAGES),
    "upsample bilinear": (lambda x: F.upsample(x, 3, mode="bilinear"), IMAGES),
    "layer_norm": (lambda x, g, b: F.layer_norm(x, g, b, 0.1), IMAGES, (4,), (4,)),
    "attention": (lambda q, k, v: F.attention(q, k, v, 2, causal=True), (2, 3, 4), (2, 5, 4), (2, 5, 6)),
    "embedding": (lambda table: F.embedding([[0, 2, 2], [1, 2, 0]], table), ROWS),
    "embedding_bag": (lambda shares, table: F.embedding_bag([[0, 2, 2], [1, 2, 0]], shares, table), (2, 3), ROWS),
    "lstm": (lambda *own: F.lstm(*own, lengths=[4, 2]), (2, 4, 3), (3, 8), (2, 8), (8,), (8,)),
    "gru": (lambda *own: F.gru(*own, lengths=[1, 4], reverse=True), (2, 4, 3), (3, 6), (2, 6), (6,), (6,)),
    "attention padded": (lambda q, k, v: F.attention(q, k, v, 2, lengths=[2, 5]), (2, 5, 4), (2, 5, 4), (2, 5, 6)),
    "attention fused": (lambda q, k, v: F.attention(q, k, v, 2, lengths=[2, 5]), (2, 5, 4), (2, 5, 4), (2, 5, 4)),
    "dice": (lambda y, t: F.dice(F.softmax(y), F.logistic(t)), ROWS, ROWS),
    "one_hot": (lambda x: x * F.one_hot([5, 0, 2], 6), ROWS),
    "add broadcast": (lambda a, b: F.add(a, b, "th"), IMAGES, (2, 1, 1, 4)),
    "choosing": (lambda a, b: nx.where(a > b, a * b, b) + nx.maximum(a, b) * nx.minimum(a, 0.3).clip(-1), ROWS, (6,)),
    "broadcasting": (lambda x: x.broadcast_to(2, 3, 6)[:, ::-1].take([[1, 1], [-1, 0]], 2), ROWS),
    "max_pool": (lambda x: F.max_pool(x, 3, 1), IMAGES),
    "max_pool global": (lambda x: F.max_pool(x, "global"), IMAGES),
    "avg_pool": (lambda x: F.avg_pool(x, 3, 2), IMAGES),
    "upsample": (lambda x: F.upsample(x, 3), IMAGES),
    "maxout": (lambda x: F.maxout(x, 2), IMAGES),
    "top_k": (lambda x: F.top_k(x, 2), ROWS),
    "dropout": (lambda x: F.dropout(x, 0.4, seed=1), IMAGES),
    "batch_norm": (lambda x, g, b: F.batch_norm(x, g, b, np.zeros(4), np.ones(4), "softplus"), IMAGES, (4,), (4,)),
    "batch_norm fixed": (
        lambda x, g, b: F.batch_norm(x, g, b, np.ones(6), np.full(6, 2), training=False),
        ROWS,
        (6,),
        (6,),
    ),
    "normalize": (lambda x: F.normalize(x, [1, 2, 3, 4], 0.5), IMAGES),
    "add": (lambda a, b: F.add(a, b, "relu"), ROWS, ROWS),
    "add to itself": (lambda a: F.add(F.add(a, a), a), ROWS),
    "multiply": (F.multiply, ROWS, ROWS),
    "concat": (lambda a, b: F.concat([a, b, a]), ROWS, (3, 2)),
    "take_slice": (lambda x: F.take_slice(x, 1, 2), IMAGES),
    "outer": (F.outer, ROWS, (3, 2)),
    "softmax_cross_entropy": (lambda y, t: F.softmax_cross_entropy(y, t, smoothing=0.1, weights=WEIGHTS), ROWS, ROWS),
    "softmax_cross_entropy labels": (lambda y: F.softmax_cross_entropy(y, [5, 0, 2]), ROWS),
    "binary_cross_entropy": (lambda y, t: F.binary_cross_entropy(y, t, smoothing=0.2), ROWS, ROWS),
    "mse": (lambda y, t: F.mse(y, t, weights=WEIGHTS), ROWS, ROWS),
    "mae": (F.mae, ROWS, ROWS),
    "reconstruction": (lambda a, b: F.reconstruction(a, b, 0.3), IMAGES, IMAGES),
    "sparsity": (lambda x: F.sparsity(F.logistic(x), 0.1, 2), ROWS),
    "shared weights": (lambda x, w: F.connected(F.connected(x, w, None, "th"), w) * x, ROWS, (6, 6)),
    "arithmetic": (lambda a, b: (a + b) * (2 - a) / (b * b + 1) - 3 / (a * a + 1), (3, 1, 4), (2, 4)),
    "powers": (lambda a, b: (a * a + 1) ** b + 2**a + a**3, ROWS, (6,)),
    "functions": (lambda a: (-a).exp() + (a.abs() + 1).log().sqrt() + a.sin() * a.cos().tanh(), ROWS),
    "matrices": (lambda a, b: a @ b, (2, 1, 3, 4), (5, 4, 2)),
    "vectors": (lambda a, m, b: a @ m @ b + (m @ b) @ a, (3,), (3, 4), (4,)),
    "reductions": (lambda x: x.sum((0, 2)) + x.mean(0).max(1) + x.min(axis=(0, -2), keepdims=True), IMAGES),
    "rearranging": (lambda x: x.transpose(2, 0, -1, 1).reshape(6, -1).T.flatten(), IMAGES),
    "indexing": (lambda x: x[[0, 0, 2], 1:4] + x[-1, ::2] + x[:, None, 0] + x[np.eye(3, 6, dtype=bool)], ROWS),
    "joining": (lambda a, b: nx.stack([nx.concatenate([a, b], -1), nx.concatenate([b, a], 1)], 1), ROWS, (3, 2)),
}


@pytest.mark.parametrize("name", OPS)
def test_op(name):
    function, *shapes = OPS[name]
    generator = np.random.default_rng(0)
    assert nx.check_gradients(function, *map(generator.standard_normal, shapes)) < 1e-6


def test_every_function_is_among_them():
    assert set(F.__all__) <= {name.split()[0] for name in OPS}


def test_a_network_of_every_layer_with_fan_out_and_shared_weights():
    graph, _, *_ = build(parse_config(EVERYTHING, "everything"))
    network = nx.nn.Network.from_graph(graph, 0, "auto", "reference")
    slots, generator = [slot for slot in graph.owner_by_slot() if slot.descriptor.trained], np.random.default_rng(1)
    starts, key = (
        [slot.parameter.numpy() + 0.1 * generator.standard_normal(slot.descriptor.shape) for slot in slots],
        np.array([5, 0], np.int32),
    )
    directions = [generator.standard_normal((3, start.size)) for start in starts]

    def loss(x, *steps):
        """Each weight moves along three random directions, which spares a pass for each of its values."""
        for slot, start, direction, step in zip(slots, starts, directions, steps, strict=True):
            slot.tensor = start + (step @ direction).reshape(start.shape)
            slot.tensor.requires_grad = True
        output, penalties = network.run(x * np.ones((1, 6, 8, 1)) + image, True, key, logits=True)
        return F.softmax_cross_entropy(output, [0, 1, 3]) + sum(penalties)

    image = generator.random((3, 6, 8, 3))
    for slot in graph.owner_by_slot():
        slot.tensor = nx.Tensor(slot.parameter.numpy().astype(np.float64))
    assert (
        nx.check_gradients(loss, np.zeros((3, 1, 1, 3)), *[np.zeros(3)] * len(slots), step=1e-7, tolerance=1e-5) < 1e-5
    )


def test_an_op_of_ones_own_passes_and_a_wrong_one_fails():
    @nx.operation
    def power(x, scale, exponent=2, slip=0):
        return scale * x**exponent, lambda dy: (
            dy * scale * (exponent + slip) * x ** (exponent - 1),
            (dy * x**exponent).sum(),
        )

    assert nx.check_gradients(lambda x, scale: power(x, scale, exponent=3), [1.0, -2.0], 0.5) < 1e-6
    with pytest.raises(nx.GradientError, match=r"input 0 at \(1,\)"):
        nx.check_gradients(lambda x, scale: power(x, scale, slip=0.01), [1.0, -2.0], 0.5)
    with pytest.raises(nx.ShapeError, match="gave gradients of shapes"):
        power(nx.Tensor([1.0, 2.0], True), [1.0, 2.0]).sum().backward()
