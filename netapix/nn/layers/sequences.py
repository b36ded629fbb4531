"""Embeddings, padding masks, and the layers of a transformer.

A *padding mask* is [sample, position], with 0 on the padding. `output_mask` gives a layer's mask from its input's, and
a layer that `finds_padding` creates one. `flops` and `activation_count` estimate one sample's work and the number of
values that it holds in memory. A layer that `keeps_size` has an output as large as its input.
"""

from dataclasses import KW_ONLY
from typing import ClassVar

from netapix.autograd.joins import concatenate
from netapix.autograd.products import connected_channels
from netapix.autograd.sequences import attention, embedding, embedding_bag, padding_mask
from netapix.autograd.tensor import Tensor
from netapix.errors import ShapeError
from netapix.nn.keys import Flag, Integer, Real, key
from netapix.nn.layer import Context, Layer, activation_key, layer, require_positions, require_sequence
from netapix.nn.weights import NormalInit, Parameter, Weight
from netapix.spec import Spec

SPARSE_MIN_TOKENS = 10_000  # from this size on, a table is updated sparsely by default
POSITION_INIT_STD = 0.02


@layer
class _EmbeddingTable(Layer):
    reads: ClassVar[str] = "text"  # if the data has several inputs, it gets the text by default

    tokens: int | None = key(
        Integer(maximum=2**24), "How many different tokens there are. A column of texts supplies this.", None
    )
    channels: int = key(Integer(), "The size of each vector.", 16)
    activation: str = activation_key()
    _: KW_ONLY
    sparse: bool | None = key(
        Flag(),
        "An update touches only the rows that its batch used, and their momentum. By default, "
        f"from {SPARSE_MIN_TOKENS:,} tokens on.",
        None,
    )

    def _table_weights(self, std: float) -> dict[str, Weight]:
        if self.tokens is None:
            raise ShapeError("its number of tokens is unknown; give it tokens=N")
        return {"weight": Weight((self.tokens, self.channels), NormalInit(std))}

    def configure(self, parameter: Parameter) -> None:
        super().configure(parameter)
        is_large = len(parameter) >= SPARSE_MIN_TOKENS
        parameter.sparse = is_large if self.sparse is None else self.sparse

    def detail(self) -> str:
        return f"of {self.tokens:,}"


@layer
class Embedding(_EmbeddingTable):
    """Looks up a trained vector for each of its inputs, which are whole numbers from 0. It gives a sequence."""

    section: ClassVar[str] = "embedding"

    _: KW_ONLY
    masking: bool = key(
        Flag(), "The zeros at the end are padding, as for `[masking]`. A column of texts turns this on.", False
    )
    spread: float = key(Real(), "The standard deviation of the vectors' values before training.", 1.0)

    @property
    def finds_padding(self) -> bool:
        return self.masking

    def output_spec(self, *inputs: Spec) -> Spec:
        return Spec.of(inputs[0].size, self.channels)

    def weights(self, x: Spec) -> dict[str, Weight]:
        return self._table_weights(self.spread)

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        return embedding(inputs[0].flatten(), context.weights["weight"])

    def output_mask(self, mask: Tensor | None, x: Tensor, output: Spec) -> Tensor | None:
        return padding_mask(x.flatten()) if self.masking else super().output_mask(mask, x, output)


class Bag(_EmbeddingTable):
    """A weighted sum of trained vectors, which start at 0.

    Its input alternates tokens and their weights, which is how a column of texts is encoded.
    """

    section: ClassVar[str] = "bag"

    @property
    def any_length(self) -> bool:
        return True

    def output_spec(self, *inputs: Spec) -> Spec:
        if inputs[0].size % 2:
            raise ShapeError(f"it takes pairs, not {inputs[0].size} values")
        return Spec.of(self.channels)

    def weights(self, x: Spec) -> dict[str, Weight]:
        return self._table_weights(std=0.0)

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        pairs = inputs[0].flatten()
        tokens = pairs[:, ::2]
        token_weights = pairs[:, 1::2]
        return embedding_bag(tokens, token_weights, context.weights["weight"])

    def flops(self, x: Spec, output: Spec) -> int:
        return x.size * self.channels

    def activation_count(self, x: Spec, output: Spec) -> int:
        values_per_pair = self.channels + 3  # the token's vector, and a few scalars
        return x.size * values_per_pair // 2


@layer
class TokenEmbedding(Layer):
    """The start of a BERT-family encoder: each token's vector, plus its position's, plus one for the whole text.

    Its input is a tokenizer's ids, and the zeros at the end are padding. `[pretrained]` adds it.
    """

    section: ClassVar[str] = "token_embedding"
    reads: ClassVar[str] = "tokens"

    tokens: int = key(Integer(maximum=2**24), "How many different tokens there are.")
    positions: int = key(Integer(), "The most tokens that a text may have.")
    channels: int = key(Integer(), "The size of each vector.")
    activation: str = activation_key()

    @property
    def any_length(self) -> bool:
        return True

    @property
    def finds_padding(self) -> bool:
        return True

    def output_spec(self, *inputs: Spec) -> Spec:
        (x,) = inputs
        if not x.is_vector or x.size > self.positions:
            raise ShapeError(f"it takes up to {self.positions} tokens, not {x}")
        return Spec.of(x.size, self.channels)

    def weights(self, x: Spec) -> dict[str, Weight]:
        start = NormalInit(POSITION_INIT_STD)
        return {
            "weight": Weight((self.tokens, self.channels), start),
            "position": Weight((self.positions, self.channels), start),
            "segment": Weight((self.channels,)),
        }

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        (tokens,) = inputs
        offsets = context.weights["position"][: tokens.shape[1]] + context.weights["segment"]
        return embedding(tokens, context.weights["weight"]) + offsets

    def output_mask(self, mask: Tensor | None, x: Tensor, output: Spec) -> Tensor | None:
        return padding_mask(x)

    def detail(self) -> str:
        return f"of {self.tokens:,}"


@layer
class Masking(Layer):
    """Marks the all-zero positions at a sequence's end as padding, which later layers ignore.

    Only the statistics that `[batchnorm]` measures in training still include them.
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

    def output_mask(self, mask: Tensor | None, x: Tensor, output: Spec) -> Tensor | None:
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
        length = x.size // x.channels
        return Spec.of(length + 1 if self.class_token else length, x.channels)

    def weights(self, x: Spec) -> dict[str, Weight]:
        weights = {"weight": Weight(self.output_spec(x).shape, NormalInit(POSITION_INIT_STD))}
        if self.class_token:
            weights["token"] = Weight((x.channels,))
        return weights

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        batch_size = len(inputs[0])
        channels = context.output.channels
        x = inputs[0].reshape(batch_size, -1, channels)
        if self.class_token:
            class_tokens = context.weights["token"].broadcast_to(batch_size, 1, channels)
            x = concatenate([class_tokens, x], axis=1)
        return x + context.weights["weight"]

    def output_mask(self, mask: Tensor | None, x: Tensor, output: Spec) -> Tensor | None:
        if mask is None or not self.class_token:
            return mask
        ones = mask[:, :1] * 0 + 1  # made from the mask, so that an export keeps its batch size open
        return concatenate([ones, mask], axis=1)


@layer
class Attention(Layer):
    """Multi-head self-attention among a sequence's positions or an image's pixels, with its output projection."""

    section: ClassVar[str] = "attention"
    keeps_size: ClassVar[bool] = True

    heads: int = key(Integer(), "The heads, which share out the channels.", 1)
    activation: str = activation_key()
    _: KW_ONLY
    causal: bool = key(Flag(), "No position sees a later one.", False)

    @property
    def any_length(self) -> bool:
        return True

    def output_spec(self, *inputs: Spec) -> Spec:
        x = require_positions(inputs[0])
        if x.channels % self.heads:
            raise ShapeError(f"{x.channels} channels do not divide into {self.heads} heads")
        return x

    def weights(self, x: Spec) -> dict[str, Weight]:
        projections = ("query", "key", "value", "output")
        matrices = {name: Weight.matrix(x.channels, x.channels) for name in projections}
        biases = {f"{name}_bias": Weight((x.channels,)) for name in projections}
        return matrices | biases

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        def project(x: Tensor, name: str) -> Tensor:
            return connected_channels(x, context.weights[name], context.weights[f"{name}_bias"])

        x = inputs[0].reshape(len(inputs[0]), -1, context.output.channels)
        lengths = None if context.mask is None else context.mask.sum(1)
        attended = attention(
            project(x, "query"), project(x, "key"), project(x, "value"), self.heads, causal=self.causal, lengths=lengths
        )
        return project(attended, "output").reshape(inputs[0].shape)

    def flops(self, x: Spec, output: Spec) -> int:
        length = x.size // x.channels
        projection_flops = 4 * 2 * x.size * x.channels  # four projections, with 2 FLOPs to a multiply-add
        attention_flops = 2 * 2 * x.size * length  # q·kᵀ, and the weighted sum of v
        return projection_flops + attention_flops

    def activation_count(self, x: Spec, output: Spec) -> int:
        length = x.size // x.channels
        score_count = self.heads * length**2
        input_sized_buffers = 8
        return input_sized_buffers * x.size + score_count

    def detail(self) -> str:
        return f"{self.heads} heads"
