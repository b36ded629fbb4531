"""What a layer must define."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar, dataclass_transform

import numpy as np

from netapix.autograd.activations import keyed_dropout
from netapix.autograd.operands import ACTIVATION_SPELLINGS, ACTIVATIONS
from netapix.autograd.tensor import Tensor
from netapix.backends.types import Array
from netapix.errors import RecordingError, ShapeError
from netapix.nn.keys import Choice, Flag, Keyed, Real, key
from netapix.nn.template import Template
from netapix.nn.weights import Parameter, Weight
from netapix.spec import Spec

T = TypeVar("T")

SECTIONS: dict[str, type[Layer]] = {}  # every layer that names a section enters itself


class Context(NamedTuple):
    """What a layer is told for one forward pass."""

    weights: Mapping[str, Tensor]
    activation: str  # to apply, if the layer `activates`
    training: bool
    key: Array | None  # for random choices, if the layer is `random`
    place: int  # in the network
    output: Spec
    penalties: list[Tensor]  # to append to
    mask: Tensor | None = None  # [sample, position] of a padded input: 0 on the padding, whose values are 0 too

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        if not self.training or rate == 0:
            return x
        if self.key is None:
            raise RecordingError("a layer that drops values needs `random = True`")
        return keyed_dropout(x, rate, self.key, self.place * 0x9E3779B1 % 2**32)


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def layer(cls: type[T]) -> type[T]:
    return dataclass(frozen=True, repr=False, eq=False)(cls)


def activation_key() -> Any:
    return key(Choice(*ACTIVATIONS, spellings=ACTIVATION_SPELLINGS), "Applied to the layer's output.", "linear")


@layer
class Layer(Keyed, Template, abc.ABC):
    """Its docstring and fields are its entry in the config reference. The last positional field is `activation`."""

    section: ClassVar[str]
    arity: ClassVar[tuple[int, float]] = 1, 1  # the least and the most inputs
    activates: ClassVar[bool] = False  # its op applies the activation itself
    keeps_size: ClassVar[bool] = False  # so that a later `input=` also sizes the layer before
    passes_on: ClassVar[bool] = False  # its output is its first input's values
    penalises: ClassVar[bool] = False  # it adds to the loss, so it need not feed another layer
    random: ClassVar[bool] = False
    mirrors: ClassVar[bool] = False  # when answering, it also gets its input as it is for the mirror image
    reads: ClassVar[str | None] = None  # the part of a table's or a series' input that it gets from `input`
    any_length: ClassVar[bool] = False  # its input may come without its padding
    replayable: ClassVar[bool] = True  # else every update of its network runs through Python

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
        """Raises `ShapeError` for inputs that do not fit."""
        return inputs[0]

    def weights(self, x: Spec) -> dict[str, Weight]:
        return {}

    @abc.abstractmethod
    def forward(self, context: Context, *inputs: Tensor) -> Tensor: ...

    @property
    def finds_padding(self) -> bool:
        return False

    def mask_after(self, mask: Tensor | None, x: Tensor, output: Spec) -> Tensor | None:
        """Its output's mask, from that of its input `x`."""
        return mask if mask is not None and output.is_sequence and output.shape[0] == mask.shape[1] else None

    def operations(self, x: Spec, output: Spec) -> int:
        return 0 if self.passes_on else max(x.size, output.size)

    def working_values(self, x: Spec, output: Spec) -> int:
        """About how many values one sample's pass holds here."""
        return output.size

    def detail(self) -> str:
        """A few characters for the layer table."""
        return ""

    def configure(self, parameter: Parameter) -> None:
        if self.frozen:
            parameter.requires_grad = False
        if self.eta_factor != 1:
            parameter.lr_factor = self.eta_factor


def require_image(x: Spec) -> Spec:
    if not x.is_image:
        found = f"a vector of {x} values" if x.is_vector else f"a sequence of {x}"
        raise ShapeError(
            f"it needs an image, but gets {found}; put [reshape] before it, or set width, "
            "height and channels in [config]"
        )
    return x


def require_positions(x: Spec) -> Spec:
    if x.is_vector:
        raise ShapeError(
            f"it needs a sequence or an image, but gets a vector of {x} values; put [embedding] or [reshape] before it"
        )
    return x


def require_sequence(x: Spec) -> Spec:
    if not x.is_sequence:
        found = f"a vector of {x} values" if x.is_vector else f"an image of {x}"
        raise ShapeError(
            f"it needs a sequence, but gets {found}; put [embedding] or [reshape] before it, or set length in [config]"
        )
    return x


def slid_mask(mask: Tensor | None, output: Spec, span: int, stride: int, padding: tuple[int, ...]) -> Tensor | None:
    """After a window: a position counts if the sequence would have given it without any of its own padding."""
    if mask is None or not output.is_sequence:
        return None
    return mask.take((stride * np.arange(output.shape[0]) + span - 1 - padding[1] - padding[3]).clip(0), 1)
