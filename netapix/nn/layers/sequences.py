"""Layers that turn tokens into vectors, and those of a transformer."""

from dataclasses import KW_ONLY
from typing import ClassVar

from netapix.autograd.joins import concatenate
from netapix.autograd.products import connected_channels
from netapix.autograd.sequences import attention, embedding, embedding_bag, padding_mask
from netapix.autograd.tensor import Tensor
from netapix.errors import ShapeError
from netapix.nn.keys import Flag, Real, Whole, key
from netapix.nn.layer import Context, Layer, activation_key, layer, require_positions, require_sequence
from netapix.nn.weights import Normal, Parameter, Weight
from netapix.spec import Spec

LARGE = 10_000  # tokens


@layer
class _Lookup(Layer):
    reads: ClassVar[str] = "text"

    tokens: int | None = key(
        Whole(most=2**24), "How many different tokens there are. A table's texts supply this.", None
    )
    channels: int = key(Whole(), "The size of each vector.", 16)
    activation: str = activation_key()
    _: KW_ONLY
    sparse: bool | None = key(
        Flag(),
        "An update touches only the rows that its batch used, and their momentum. By default, "
        f"from {LARGE:,} tokens on.",
        None,
    )

    def _table(self, std: float) -> dict[str, Weight]:
        if self.tokens is None:
            raise ShapeError("its number of tokens is unknown; give it tokens=N")
        return {"weight": Weight((self.tokens, self.channels), Normal(std))}

    def configure(self, parameter: Parameter) -> None:
        super().configure(parameter)
        parameter.sparse = len(parameter) >= LARGE if self.sparse is None else self.sparse

    def detail(self) -> str:
        return f"of {self.tokens:,}"


@layer
class Embedding(_Lookup):
    """Looks up a trained vector for each of its inputs, which are whole numbers from 0. It gives a sequence."""

    section: ClassVar[str] = "embedding"

    _: KW_ONLY
    masking: bool = key(
        Flag(), "The zeros at the end are padding, as for `[masking]`. A table's texts turn this on.", False
    )
    spread: float = key(Real(), "The deviation of the vectors' values before training.", 1.0)

    @property
    def finds_padding(self) -> bool:
        return self.masking

    def output_spec(self, *inputs: Spec) -> Spec:
        return Spec.of(inputs[0].size, self.channels)

    def weights(self, x: Spec) -> dict[str, Weight]:
        return self._table(self.spread)

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        return embedding(inputs[0].flatten(), context.weights["weight"])

    def mask_after(self, mask: Tensor | None, x: Tensor, output: Spec) -> Tensor | None:
        return padding_mask(x.flatten()) if self.masking else super().mask_after(mask, x, output)


class Bag(_Lookup):
    """A weighted sum of trained vectors, which start at 0. It takes pairs of a token and its weight, as a text is."""

    section: ClassVar[str] = "bag"
    any_length: ClassVar[bool] = True

    def output_spec(self, *inputs: Spec) -> Spec:
        if inputs[0].size % 2:
            raise ShapeError(f"it takes pairs, not {inputs[0].size} values")
        return Spec.of(self.channels)

    def weights(self, x: Spec) -> dict[str, Weight]:
        return self._table(0.0)

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        pairs = inputs[0].flatten()
        return embedding_bag(pairs[:, ::2], pairs[:, 1::2], context.weights["weight"])

    def operations(self, x: Spec, output: Spec) -> int:
        return x.size * self.channels

    def working_values(self, x: Spec, output: Spec) -> int:
        return x.size * (self.channels + 3) // 2


@layer
class Masking(Layer):
    """Takes the positions of nothing but zeros at a sequence's end as padding, which changes no later layer's answer.

    Only the figures that `[batchnorm]` measures in training include it.
    """

    section: ClassVar[str] = "masking"
    keeps_size: ClassVar[bool] = True

    activation: str = activation_key()

    @property
    def finds_padding(self) -> bool:
        return True

    def output_spec(self, *inputs: Spec) -> Spec:
        return require_sequence(inputs[0])

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        return inputs[0]

    def mask_after(self, mask: Tensor | None, x: Tensor, output: Spec) -> Tensor | None:
        return padding_mask(x)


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

    def mask_after(self, mask: Tensor | None, x: Tensor, output: Spec) -> Tensor | None:
        return concatenate([mask[:, :1] * 0 + 1, mask], 1) if mask is not None and self.class_token else mask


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
        matrix = Weight.matrix(x.channels, x.channels)
        bias = Weight((x.channels,))
        roles = "query", "key", "value", "output"
        return dict.fromkeys(roles, matrix) | {f"{role}_bias": bias for role in roles}

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        def project(x: Tensor, role: str) -> Tensor:
            return connected_channels(x, context.weights[role], context.weights[f"{role}_bias"])

        x = inputs[0].reshape(len(inputs[0]), -1, context.output.channels)
        lengths = None if context.mask is None else context.mask.sum(1)
        mixed = attention(
            project(x, "query"), project(x, "key"), project(x, "value"), self.heads, causal=self.causal, lengths=lengths
        )
        return project(mixed, "output").reshape(inputs[0].shape)

    def operations(self, x: Spec, output: Spec) -> int:
        return x.size * (8 * x.channels + 4 * x.size // x.channels)

    def working_values(self, x: Spec, output: Spec) -> int:
        return 8 * x.size + self.heads * (x.size // x.channels) ** 2

    def detail(self) -> str:
        return f"{self.heads} heads"
