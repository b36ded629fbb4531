"""Recurrent layers against PyTorch, and padding that changes no answer."""

import numpy as np
import pytest

import netapix as nx
from netapix import nn

LENGTHS = [7, 1, 4, 7, 3]


def padded(length, channels=5):
    x = np.zeros((len(LENGTHS), length, channels), np.float32)
    for sample, own in enumerate(LENGTHS):
        x[sample, :own] = np.random.default_rng(sample).normal(size=(own, channels))
    return x


@pytest.mark.parametrize("steps", ["last", "all"])
@pytest.mark.parametrize(("layers", "both"), [(1, False), (2, True)])
@pytest.mark.parametrize("cell", ["LSTM", "GRU"])
@pytest.mark.parametrize("device", ["cpu", "reference", "gpu"])
def test_values_gradients_and_ten_steps_are_pytorchs(request, device, cell, layers, both, steps):
    torch = pytest.importorskip("torch")
    if device == "gpu":
        request.getfixturevalue("gpu")
    layer = getattr(nn, cell)(19, layers=layers, bidirectional=both, steps=steps)
    network = (nn.Input(7, 5, sequence=True) >> nn.Masking() >> layer).create(seed=0, device=device)
    twin = getattr(torch.nn, cell)(5, 19, layers, batch_first=True, bidirectional=both).double()
    pairs = list(zip(network.parameters(), twin.parameters(), strict=True))
    for ours, theirs in pairs:
        theirs.data = torch.tensor(ours.numpy().T, dtype=torch.float64)
    optimizers = nx.optim.SGD(network.parameters(), 0.01), torch.optim.SGD(twin.parameters(), 0.01)
    for _ in range(10):
        x, twin_x = nx.Tensor(padded(7), True, device=device), torch.tensor(padded(7)).double().requires_grad_()
        every, last = twin(torch.nn.utils.rnn.pack_padded_sequence(twin_x, LENGTHS, True, enforce_sorted=False))
        wanted = torch.nn.utils.rnn.pad_packed_sequence(every, True)[0]
        if steps == "last":
            wanted = torch.cat(list((last[0] if cell == "LSTM" else last)[-1 - both :]), 1)
        y, probe = network(x), np.random.default_rng(0).normal(size=wanted.shape)
        y.backward(probe), wanted.backward(torch.tensor(probe))
        np.testing.assert_allclose(y.numpy(), wanted.detach(), atol=2e-5)
        np.testing.assert_allclose(x.grad.numpy(), twin_x.grad, atol=1e-4)
        for ours, theirs in pairs:
            np.testing.assert_allclose(ours.grad.numpy().T, theirs.grad, atol=2e-4)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


BODIES = {
    "lstm": nn.LSTM(6, bidirectional=True),
    "gru": nn.GRU(6, steps="all", layers=2) >> nn.AvgPool("global"),
    "convolution": nn.Convolutional(6, padding="same", activation="th") >> nn.MaxPool("global"),
    "strided": nn.Convolutional(6, padding=1, stride=2) >> nn.Convolutional(6, padding=1) >> nn.AvgPool("global"),
    "pools": nn.MaxPool(2) >> nn.AvgPool(2) >> nn.GRU(4),
    "attention": nn.Attention() >> nn.LayerNorm() >> nn.AvgPool("global"),
}


@pytest.mark.parametrize("name", BODIES)
def test_padding_changes_no_answer_also_in_onnx(netapix, name):
    short, long = (
        (nn.Input(length, 5, sequence=True) >> nn.Masking() >> BODIES[name]).create(seed=0) for length in (8, 20)
    )
    weights = short.flat_weights() + np.random.default_rng(0).normal(0, 0.2, short.flat_weights().size)
    short.set_flat_weights(weights), long.set_flat_weights(weights)
    np.testing.assert_allclose(long.predict(padded(20)), wanted := short.predict(padded(8)), atol=1e-5)
    runtime = pytest.importorskip("onnxruntime")
    nx.save(long, "net.npw")
    netapix("export", "net.npw", "model.onnx")
    np.testing.assert_allclose(
        runtime.InferenceSession("model.onnx").run(None, {"input": padded(20)})[0], wanted, atol=1e-5
    )
