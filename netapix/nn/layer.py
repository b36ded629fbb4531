"""`Layer`, the base class of every layer, with the `Context` of its forward pass and helpers for its subclasses.

A `Spec` is one sample's shape: a vector, a sequence or an image. A key is a setting that a config can give, declared as
`key(type, documentation, default)`. A *replay* repeats a step's recorded kernel calls without running its Python.
"""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar, dataclass_transform

import numpy as np

from netapix.autograd.activations import dropout_with_key
from netapix.autograd.operands import ACTIVATION_SPELLINGS, ACTIVATIONS
from netapix.autograd.tensor import Tensor
from netapix.backends.types import Array
from netapix.errors import RecordingError, ShapeError
from netapix.nn.keys import Choice, Flag, Keyed, Real, key
from netapix.nn.template import Template
from netapix.nn.weights import Parameter, Weight
from netapix.spec import Spec

T = TypeVar("T")

SECTIONS: dict[str, type[Layer]] = {}  # the registry of layers, by the name of their config section

_GOLDEN_RATIO_HASH = 0x9E3779B1  # spreads consecutive integers over 32 bits


class Context(NamedTuple):
    """Everything but its inputs that a layer gets for one forward pass."""

    weights: Mapping[str, Tensor]  # by role, such as "weight" or "bias"
    activation: str  # for the layer to apply, if it `activates`
    training: bool
    rng_key: Array | None  # only for a layer that is `random`
    vertex_index: int  # the layer's number in the graph
    output: Spec
    penalties: list[Tensor]  # terms of the loss, which a layer may append to
    mask: Tensor | None = None  # [sample, position] of a padded input: 0 on the padding, whose values are 0 too

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        """Dropout that can be replayed, and that does nothing outside training."""
        if not self.training or rate == 0:
            return x
        if self.rng_key is None:
            raise RecordingError("a layer that drops values needs `random = True`")
        salt = self.vertex_index * _GOLDEN_RATIO_HASH % 2**32
        return dropout_with_key(x, rate, self.rng_key, salt)


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def layer(cls: type[T]) -> type[T]:
    """Class decorator for a layer that declares keys: makes it a frozen dataclass."""
    return dataclass(frozen=True, repr=False, eq=False)(cls)


def activation_key() -> Any:
    """The `activation` field, which every layer declares as its last positional one."""
    return key(Choice(*ACTIVATIONS, spellings=ACTIVATION_SPELLINGS), "Applied to the layer's output.", "linear")


@layer
class Layer(Keyed, Template, abc.ABC):
    """An immutable description of a layer: its settings, shapes and forward pass. Its weights live in the graph.

    A subclass's docstring and fields are its entry in the config reference.
    """

    section: ClassVar[str]  # its name in a config
    arity: ClassVar[tuple[int, float]] = 1, 1  # the minimum and the maximum number of inputs
    activates: ClassVar[bool] = False  # `forward` applies the activation itself, fused into its op
    keeps_size: ClassVar[bool] = False  # its output is as large as its input, so a later `input=` sizes both
    is_passthrough: ClassVar[bool] = False  # its output has the values of its first input
    penalises: ClassVar[bool] = False  # it adds to the loss, so it need not feed another layer
    random: ClassVar[bool] = False  # it calls `context.dropout`
    needs_mirrored_input: ClassVar[bool] = False  # in inference, it also gets its input for the flipped image
    reads: ClassVar[str | None] = None  # the part of a multi-part input that it gets, such as "table" or "text"
    replayable: ClassVar[bool] = True  # its kernel calls can be recorded; else every step runs through Python

    _: KW_ONLY
    frozen: bool = key(Flag(), "Do not train this layer's weights.", False)
    eta_factor: float = key(Real(), "This layer's learning rate is `eta` times this.", 1.0)

    if TYPE_CHECKING:

        @property
        def activation(self) -> str: ...

    def __init_subclass__(cls) -> None:
        if "section" in vars(cls):
            SECTIONS[cls.section] = cls

    def output_spec(self, *inputs: Spec) -> Spec:
        """The spec of one sample's output. Raises `ShapeError` for inputs that do not fit."""
        return inputs[0]

    def weights(self, x: Spec) -> dict[str, Weight]:
        """The weights that it needs when its first input is `x`, by role."""
        return {}

    @abc.abstractmethod
    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        """The output for a batch. Unless the layer `activates`, the network applies the activation afterwards."""

    @property
    def any_length(self) -> bool:
        """True if its inputs may come without their padding. If it keeps their positions, it needs no zeros there."""
        return False

    @property
    def finds_padding(self) -> bool:
        """True if `output_mask` creates a padding mask, where other layers only pass one on."""
        return False

    def output_mask(self, mask: Tensor | None, x: Tensor, output: Spec) -> Tensor | None:
        """The padding mask of its output, given the `mask` of its first input `x`.

        By default the mask passes through if the output is a sequence of the same length, and is otherwise dropped.
        """
        keeps_positions = mask is not None and output.is_sequence and output.shape[0] == mask.shape[1]
        return mask if keeps_positions else None

    def flops(self, x: Spec, output: Spec) -> int:
        """The FLOPs of one sample's forward pass."""
        return 0 if self.is_passthrough else max(x.size, output.size)

    def activation_count(self, x: Spec, output: Spec) -> int:
        """About how many values one sample's forward pass holds in memory here."""
        return output.size

    def detail(self) -> str:
        """A short description of its settings, for the table of layers."""
        return ""

    def configure(self, parameter: Parameter) -> None:
        """Apply this layer's training settings to one of its new parameters."""
        if self.frozen:
            parameter.requires_grad = False
        if self.eta_factor != 1:
            parameter.lr_factor = self.eta_factor


def require_image(x: Spec) -> Spec:
    if not x.is_image:
        actual = f"a vector of {x} values" if x.is_vector else f"a sequence of {x}"
        raise ShapeError(
            f"it needs an image, but gets {actual}; put [reshape] before it, or set width, "
            "height and channels in [config]"
        )
    return x


def require_positions(x: Spec) -> Spec:
    """`x` itself, if it is a sequence or an image."""
    if x.is_vector:
        raise ShapeError(
            f"it needs a sequence or an image, but gets a vector of {x} values; put [embedding] or [reshape] before it"
        )
    return x


def require_sequence(x: Spec) -> Spec:
    if not x.is_sequence:
        actual = f"a vector of {x} values" if x.is_vector else f"an image of {x}"
        raise ShapeError(
            f"it needs a sequence, but gets {actual}; put [embedding] or [reshape] before it, or set length in [config]"
        )
    return x


def mask_after_window(
    mask: Tensor | None, output: Spec, span: int, stride: int, padding: tuple[int, int, int, int]
) -> Tensor | None:
    """The padding mask after a convolution or a pool along a sequence, whose window covers `span` positions.

    An output position is unmasked if the sequence would also produce it without its padding to the batch's length.
    """
    if mask is None or not output.is_sequence:
        return None
    _, left, _, right = padding
    window_ends = stride * np.arange(output.shape[0]) - left + span - 1  # as input positions
    last_required_positions = window_ends - right  # a window may end in the layer's own padding
    return mask.take(last_required_positions.clip(0), axis=1)
