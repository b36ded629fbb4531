"""Layers that bring each channel to a standard scale. Each value of a vector counts as a channel."""

from typing import ClassVar

from netapix.autograd import normalization
from netapix.autograd.tensor import Tensor
from netapix.backends.types import Shape
from netapix.errors import ShapeError
from netapix.nn.keys import Reals, key
from netapix.nn.layers.base import Call, Layer, activation_key, layer
from netapix.nn.weights import Weight


@layer
class BatchNorm(Layer):
    """Normalises each channel over the batch, then applies a trained gain and bias.

    Outside training, and when frozen, it uses running figures (momentum 0.1, epsilon 1e-5).
    """

    section: ClassVar[str] = "batchnorm"
    activates: ClassVar[bool] = True
    keeps_size: ClassVar[bool] = True

    activation: str = activation_key()

    def weights(self, shape: Shape) -> dict[str, Weight]:
        channels = shape[-1:]
        return {
            "gain": Weight(channels, 1.0),
            "bias": Weight(channels),
            "mean": Weight(channels, trained=False),
            "variance": Weight(channels, 1.0, trained=False),
        }

    def forward(self, call: Call, *inputs: Tensor) -> Tensor:
        gain, bias, mean, variance = call.weights.values()
        training = call.training and gain.requires_grad
        return normalization.batch_norm(inputs[0], gain, bias, mean, variance, call.activation, training=training)


@layer
class Normalize(Layer):
    """(x - mean) / std in each channel. Figures that are left out are measured on the training part."""

    section: ClassVar[str] = "normalize"
    activates: ClassVar[bool] = True
    keeps_size: ClassVar[bool] = True

    mean: tuple[float, ...] | None = key(Reals(), "One for each channel, or one for all.", None)
    std: tuple[float, ...] | None = key(Reals(positive=True), "One for each channel, or one for all.", None)
    activation: str = activation_key()

    def weights(self, shape: Shape) -> dict[str, Weight]:
        for name, figures in (("mean", self.mean), ("std", self.std)):
            if figures and len(figures) not in (1, shape[-1]):
                raise ShapeError(f"{name} has {len(figures)} values, but the input has {shape[-1]} channels")
        return {
            "mean": Weight(shape[-1:], self.mean or 0.0, trained=False),
            "std": Weight(shape[-1:], self.std or 1.0, trained=False),
        }

    def forward(self, call: Call, *inputs: Tensor) -> Tensor:
        return normalization.normalize(inputs[0], call.weights["mean"], call.weights["std"], call.activation)
