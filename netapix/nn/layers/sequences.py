"""The layers of a transformer."""

from dataclasses import KW_ONLY
from typing import ClassVar

from netapix.autograd.joins import concatenate
from netapix.autograd.products import connected_channels
from netapix.autograd.sequences import attention, embedding
from netapix.autograd.tensor import Tensor
from netapix.errors import ShapeError
from netapix.nn.keys import Flag, Whole, key
from netapix.nn.layer import Context, Layer, activation_key, layer, require_positions
from netapix.nn.weights import Normal, Weight
from netapix.spec import Spec


@layer
class Embedding(Layer):
    """Looks up a trained vector for each of its inputs, which are whole numbers from 0. It gives a sequence."""

    section: ClassVar[str] = "embedding"

    tokens: int = key(Whole(most=2**24), "How many different inputs there are.")
    channels: int = key(Whole(), "The size of each vector.")
    activation: str = activation_key()

    def output_spec(self, *inputs: Spec) -> Spec:
        return Spec.of(inputs[0].size, self.channels)

    def weights(self, x: Spec) -> dict[str, Weight]:
        return {"weight": Weight((self.tokens, self.channels), Normal(1.0))}

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        return embedding(inputs[0].flatten(), context.weights["weight"])

    def detail(self) -> str:
        return f"of {self.tokens:,}"


@layer
class Positions(Layer):
    """Adds a trained vector to each position, so that attention can tell them apart. An image becomes a sequence."""

    section: ClassVar[str] = "positions"

    activation: str = activation_key()
    _: KW_ONLY
    class_token: bool = key(Flag(), "Put one more position in front, to collect the answer in.", False)

    def output_spec(self, *inputs: Spec) -> Spec:
        x = require_positions(inputs[0])
        return Spec.of(x.size // x.channels + self.class_token, x.channels)

    def weights(self, x: Spec) -> dict[str, Weight]:
        positions = {"weight": Weight(self.output_spec(x).shape, Normal(0.02))}
        return positions | {"token": Weight((x.channels,))} if self.class_token else positions

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        x = inputs[0].reshape(len(inputs[0]), -1, context.output.channels)
        if self.class_token:
            x = concatenate([context.weights["token"].broadcast_to(len(x), 1, x.shape[2]), x], 1)
        return x + context.weights["weight"]


@layer
class Attention(Layer):
    """Multi-head self-attention among a sequence's positions or an image's pixels, with its output projection."""

    section: ClassVar[str] = "attention"
    keeps_size: ClassVar[bool] = True

    heads: int = key(Whole(), "The heads, which share out the channels.", 1)
    activation: str = activation_key()
    _: KW_ONLY
    causal: bool = key(Flag(), "No position sees a later one.", False)

    def output_spec(self, *inputs: Spec) -> Spec:
        x = require_positions(inputs[0])
        if x.channels % self.heads:
            raise ShapeError(f"{x.channels} channels do not divide into {self.heads} heads")
        return x

    def weights(self, x: Spec) -> dict[str, Weight]:
        matrix, bias = Weight.matrix(x.channels, x.channels), Weight((x.channels,))
        roles = "query", "key", "value", "output"
        return dict.fromkeys(roles, matrix) | {f"{role}_bias": bias for role in roles}

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        def project(x: Tensor, role: str) -> Tensor:
            return connected_channels(x, context.weights[role], context.weights[f"{role}_bias"])

        x = inputs[0].reshape(len(inputs[0]), -1, context.output.channels)
        mixed = attention(project(x, "query"), project(x, "key"), project(x, "value"), self.heads, causal=self.causal)
        return project(mixed, "output").reshape(inputs[0].shape)

    def operations(self, x: Spec, output: Spec) -> int:
        return x.size * (8 * x.channels + 4 * x.size // x.channels)

    def working_values(self, x: Spec, output: Spec) -> int:
        return 8 * x.size + self.heads * (x.size // x.channels) ** 2

    def detail(self) -> str:
        return f"{self.heads} heads"
