"""What `.ci/arm` runs on the emulated processor."""

import platform
import tempfile
from pathlib import Path

import numpy as np

import netapix as nx
from netapix import nn
from netapix.backends.cpu.compiler import target
from tests.support import integer_checks

assert (platform.machine(), target.NAME) == ("aarch64", "neon")

labels = np.arange(96) % 3
images = np.random.default_rng(0).random((96, 12, 12, 8), np.float32) + 0.3 * np.eye(8)[labels, None, None]
network = (
    nn.Input(12, 12, 8)
    >> nn.Convolutional(16, 3, padding="same")
    >> nn.BatchNorm("relu")
    >> nn.MaxPool()
    >> nn.Connected(3, "softmax")
)
settings = {"epochs": 4, "learning": "sgd", "eta": 0.02, "batch": 16}  # Adam would magnify the rounding
with tempfile.TemporaryDirectory() as folder:
    nx.train(network, (images, labels), out=folder, **settings)
    outputs = nx.load(Path(folder, "best.npw")).predict(images)
expected = nx.train(network, (images, labels), device="reference", **settings).predict(images)
np.testing.assert_allclose(outputs, expected, atol=2e-3)
assert (outputs.argmax(1) == labels).mean() > 0.95
print(f"Trained on aarch64: the outputs are within {abs(outputs - expected).max():.1g} of the reference's.")

integer_checks.check_all(seed_count=6)
print("The int8 tile is exact, and its layers agree with the reference's.")
