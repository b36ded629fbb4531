"""Normalisation layers, and a trained scale. Each value of a vector counts as a channel.

A layer that `activates` applies its activation in `forward`; for the others, the network does so afterwards. One that
`keeps_size` has an output as large as its input. `section` is its name in a config.
"""

from dataclasses import KW_ONLY
from typing import ClassVar

from netapix.autograd import normalization
from netapix.autograd.tensor import Tensor
from netapix.backends.types import NORM_EPSILON
from netapix.errors import ShapeError
from netapix.nn.keys import Flag, Real, RealList, key
from netapix.nn.layer import Context, Layer, activation_key, layer
from netapix.nn.weights import Weight
from netapix.spec import Spec

MIN_NORM = 1e-12  # as in PyTorch's `normalize`


@layer
class BatchNorm(Layer):
    """Normalises each channel over the batch, then applies a trained gain and bias.

    Outside training, and when frozen, it uses running statistics (momentum 0.1).
    """

    section: ClassVar[str] = "batchnorm"
    activates: ClassVar[bool] = True
    keeps_size: ClassVar[bool] = True

    activation: str = activation_key()
    _: KW_ONLY
    epsilon: float = key(Real(positive=True), "Added to the variance.", NORM_EPSILON)

    def weights(self, x: Spec) -> dict[str, Weight]:
        shape = (x.channels,)
        return {
            "gain": Weight(shape, start=1.0),
            "bias": Weight(shape),
            "mean": Weight(shape, trained=False),
            "variance": Weight(shape, start=1.0, trained=False),
        }

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        gain, bias, mean, variance = context.weights.values()
        is_frozen = not gain.requires_grad
        training = context.training and not is_frozen
        return normalization.batch_norm(
            inputs[0], gain, bias, mean, variance, context.activation, training=training, epsilon=self.epsilon
        )


@layer
class LayerNorm(Layer):
    """Normalises each pixel, position or vector over its own channels, then applies a trained gain and bias."""

    section: ClassVar[str] = "layernorm"
    keeps_size: ClassVar[bool] = True

    activation: str = activation_key()
    _: KW_ONLY
    epsilon: float = key(Real(positive=True), "Added to the variance.", NORM_EPSILON)

    @property
    def any_length(self) -> bool:
        return True

    def weights(self, x: Spec) -> dict[str, Weight]:
        return {"gain": Weight((x.channels,), start=1.0), "bias": Weight((x.channels,))}

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        return normalization.layer_norm(inputs[0], context.weights["gain"], context.weights["bias"], self.epsilon)


@layer
class UnitNorm(Layer):
    """Scales each pixel, position or vector to a Euclidean length of 1. Zeros stay zeros."""

    section: ClassVar[str] = "unitnorm"
    keeps_size: ClassVar[bool] = True

    activation: str = activation_key()

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        squared_norms = (x * x).sum(-1, keepdims=True)
        return x / squared_norms.clip(least=MIN_NORM**2).sqrt()


@layer
class Scale(Layer):
    """Multiplies each channel by a trained gain."""

    section: ClassVar[str] = "scale"
    keeps_size: ClassVar[bool] = True

    start: float = key(Real(), "The gain before training.", 1.0)
    activation: str = activation_key()
    _: KW_ONLY
    bias: bool = key(Flag(), "Add a trained bias to each channel.", False)

    def weights(self, x: Spec) -> dict[str, Weight]:
        weights = {"gain": Weight((x.channels,), start=self.start)}
        if self.bias:
            weights["bias"] = Weight((x.channels,))
        return weights

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        y = inputs[0] * context.weights["gain"]
        return y + context.weights["bias"] if self.bias else y


@layer
class Normalize(Layer):
    """(x - mean) / std in each channel. Any that is left out is measured on the training part."""

    section: ClassVar[str] = "normalize"
    activates: ClassVar[bool] = True
    keeps_size: ClassVar[bool] = True

    mean: tuple[float, ...] | None = key(RealList(), "One for each channel, or one for all.", None)
    std: tuple[float, ...] | None = key(RealList(positive=True), "One for each channel, or one for all.", None)
    activation: str = activation_key()

    def weights(self, x: Spec) -> dict[str, Weight]:
        for name, values in (("mean", self.mean), ("std", self.std)):
            if values and len(values) not in (1, x.channels):
                raise ShapeError(f"{name} has {len(values)} values, but the input has {x.channels} channels")
        return {
            "mean": Weight((x.channels,), start=self.mean or 0.0, trained=False),
            "std": Weight((x.channels,), start=self.std or 1.0, trained=False),
        }

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        return normalization.normalize(inputs[0], context.weights["mean"], context.weights["std"], context.activation)
