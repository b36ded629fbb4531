"""What every kind of target does. The defaults suit plain numbers, so a new kind overrides only what differs."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from netapix.autograd.losses import mean_loss
from netapix.autograd.tensor import Tensor
from netapix.backends.types import Array, Loss
from netapix.errors import ConfigError, DataError, listing
from netapix.features.base import Feature, Input
from netapix.features.decimals import NumberFormat
from netapix.features.findings import Findings
from netapix.features.metrics import Example, Metrics
from netapix.features.table.number import read_numbers
from netapix.formats.raw import as_floats
from netapix.nn.graph import Graph
from netapix.spec import Spec
from netapix.streams import blocks

if TYPE_CHECKING:
    from netapix.formats.tables.table import Table

MAX_SHOWN = 12  # of an output's values


class Head(NamedTuple):
    """The end of a network."""

    spec: Spec
    activation: str
    loss: Loss

    @staticmethod
    def of(graph: Graph, loss: Loss) -> Head:
        return Head(graph.head().spec, graph.final_activation(), loss)

    @property
    def takes_logits(self) -> bool:
        """True if the loss is computed from the values before the activation."""
        return self.loss.kind in ("entropy", "binary")


class Baseline(NamedTuple):
    """The simplest way to answer, which a model must beat."""

    name: str
    predict: Callable[[Array], Array]  # from a batch of the first input


class Augmentation(Protocol):
    """How one batch's inputs were changed, for the targets to follow."""

    @property
    def image_spec(self) -> Spec | None: ...

    def warp(self, images: Tensor, nearest: bool = False) -> Tensor: ...

    def mix(self, values: Tensor) -> Tensor: ...


@dataclass(frozen=True, kw_only=True)
class Target(Feature, abc.ABC):
    """A subclass that names a `kind` can be chosen with `task=` and `init --task`."""

    kinds: ClassVar[dict[str, type[Target]]] = {}
    is_selectable: ClassVar[bool] = True  # by `task=`
    activation: ClassVar[str] = "linear"  # that `init` gives the last layer
    loss_name: ClassVar[str] = "msqe"  # that `init` writes

    columns: tuple[str, ...] = ()  # of a table, if it comes from one
    decimal: str | None = None
    grouped: bool | None = None  # see `NumberFormat`

    @property
    def names(self) -> tuple[str, ...] | None:
        """Of its classes or labels."""
        return None

    @property
    def is_generic(self) -> bool:
        """True if it says no more than the network's shape does, so that the network or the data may refine it."""
        return False

    @property
    def number_formats(self) -> dict[str, NumberFormat]:
        return dict.fromkeys(self.columns, NumberFormat(self.decimal, self.grouped))

    def describe(self) -> str:
        """What is predicted, for `init` to say."""
        return listing(self.columns)

    def summary(self) -> dict[str, Any]:
        return {"target_columns": self.columns, "target_scaling": self.scaling and self.scaling.to_lists()}

    # Reading

    @classmethod
    def from_table(cls, table: Table, columns: tuple[str, ...]) -> Self:
        """The target that these columns hold."""
        decimal, grouped = NumberFormat.of(table, columns)
        return cls(spec=Spec.of(len(columns)), columns=columns, decimal=decimal, grouped=grouped)

    @classmethod
    def has_value(cls, table: Table, columns: tuple[str, ...]) -> Array:
        """A mask of the training rows that have a target. Among words, `None` may be a class and so is a value."""
        has_value = np.ones(len(table), bool)
        for name in columns:
            if table[name].is_numeric:
                parsed = table[name].to_numbers(table.decimals.get(name, "."))
                has_value &= parsed.invalid | ~np.isnan(parsed.values)
            else:
                has_value &= (table[name].text != "").to_numpy()
        return has_value

    def labelled_rows(self, table: Table) -> Array:
        """`has_value` for a later table, in which a kind can go by its schema."""
        return self.has_value(table, self.columns)

    def read_table(self, table: Table, findings: Findings) -> Array:
        """[row, value] in the user's units."""
        if len(self.columns) != self.answer_spec.size:
            raise DataError(
                f"{table.source}: the network has {self.spec.size} outputs, but the target is {len(self.columns)}: "
                f"{listing(self.columns)}"
            )
        trained = NumberFormat(self.decimal, self.grouped)
        values = np.stack([read_numbers(table, name, trained, findings) for name in self.columns], axis=1)
        for name, column in zip(self.columns, values.T, strict=True):
            findings.reject(name, np.isnan(column) & ~findings.failed, "is not a number")
        return values

    # Training

    def fit(self, values: Array, rows: Array, inputs: Mapping[str, Input]) -> Self:
        """With what it learns from the training `rows`. It is asked only if the network's last layer is linear."""
        return self

    def reuse_schema(self, earlier: Target) -> Target:
        """The target to size the network by, given that of starting weights."""
        return self

    def warm_start(self, earlier: Target) -> Target:
        """With what it must keep of the target of starting weights, which has the same size and columns."""
        return self

    def output_size(self, loss_name: str | None) -> int:
        """For a last layer that leaves its size to the data."""
        return self.spec.size

    def check_head(self, head: Head, mixup: bool) -> None:
        """Raises ConfigError for a network that would train without a complaint, and learn nothing."""
        if head.loss.dice:
            raise ConfigError("dice needs masks as the target")

    def expand(self, targets: Tensor) -> Tensor:
        """A batch of encoded targets in the form that `loss` takes, if they are kept in a smaller one."""
        return targets

    def aligned_spec(self, image: Spec | None) -> Spec | None:
        """Its shape as an image that moves with the input, also where a connected layer gives it as a vector."""
        if image is None:
            return None
        if self.spec.size == image.size and self.names is None:
            return image
        return self.spec if self.spec.is_image and self.spec.shape[:2] == image.shape[:2] else None

    def augment(self, targets: Tensor, augmentation: Augmentation) -> Tensor:
        if spec := self.aligned_spec(augmentation.image_spec):
            targets = augmentation.warp(targets.reshape(-1, *spec.shape))
        return augmentation.mix(targets)

    def loss(self, outputs: Tensor, targets: Tensor, head: Head, weights: Tensor | None) -> Tensor:
        """A batch's mean loss. For the entropy and binary losses, `outputs` are logits."""
        if head.activation == "channel_softmax":  # each pixel or position is a sample to the loss
            targets = targets.reshape(-1, outputs.shape[-1])
            outputs = outputs.reshape(targets.shape)
        return mean_loss(head.loss, outputs, targets, weights)

    # Evaluation

    @abc.abstractmethod
    def metrics(self) -> Metrics:
        """A new accumulator."""

    def check_packed_evaluation(self, source: str) -> None:
        """Raises DataError if it cannot be measured on samples of the network's own size."""

    def baseline(self, targets: Array, source: Input, autoencoder: bool) -> Baseline:
        """For these samples. `source` is the task's first input."""
        sums = [as_floats(targets[block]).sum(0, np.float64) for block in blocks(*targets.shape)]
        return constant_baseline("the mean", np.sum(sums, axis=0) / len(targets))

    def panels(self, example: Example) -> dict[str, Array]:
        """One sample's pictures by their captions, if its answer is one."""
        return {}

    def saliency_weights(self, output: Array) -> Array:
        """The weights of the sum of logits that speaks for an answer."""
        return np.ones(self.spec.shape)

    # Answers

    @property
    def answer_spec(self) -> Spec:
        """That of one decoded output."""
        return self.spec

    def decode(self, outputs: Array) -> Array:
        """From [sample, value] in the network's units to the user's."""
        return self.scaling.inverse_transform(outputs) if self.scaling else outputs

    @property
    def has_own_decoding(self) -> bool:
        return type(self).decode is not Target.decode

    def list_output(self, output: Array) -> list[float] | None:
        """The field `output` of `run --json`."""
        return output.ravel().tolist()

    def to_json(self, output: Array) -> dict[str, Any]:
        """The other fields of `run --json`."""
        if len(self.columns) != output.size:
            return {}
        return {"values": dict(zip(self.columns, output.ravel().tolist(), strict=True))}

    def to_text(self, output: Array, file: object) -> str:
        """What `run` prints. `file` holds the whole output."""
        values = list(map(format_number, output.ravel()[:MAX_SHOWN]))
        if output.size > MAX_SHOWN:
            return f"{' '.join(values)} ... ({output.size:,} values, in {file})"
        if len(self.columns) == output.size:
            return ", ".join(f"{name} {value}" for name, value in zip(self.columns, values, strict=True))
        return " ".join(values)

    def csv_header(self) -> list[str]:
        return prediction_header(self.columns, self.answer_spec.size)

    def csv_rows(self, output: Array) -> list[list[object]]:
        """One answer's rows. An array stands for a cell for each of its numbers."""
        return [[output]]

    @property
    def can_draw(self) -> bool:
        return False

    def to_png(self, output: Array) -> bytes:
        raise NotImplementedError

    def overlay_png(self, image: Array, output: Array) -> bytes | None:
        """The answer drawn on its input, if it is hard to see alone."""
        return None


def task_names() -> list[str]:
    return [name for name, target in Target.kinds.items() if target.is_selectable]


def constant_baseline(name: str, output: Array) -> Baseline:
    return Baseline(name, lambda inputs: np.broadcast_to(output, (len(inputs), len(output))))


def prediction_header(columns: Sequence[str], size: int) -> list[str]:
    names = columns if len(columns) == size else range(1, size + 1)
    return ["prediction"] if size == 1 else [f"prediction_{name}" for name in names]


def format_number(value: np.floating[Any]) -> str:
    """With the digits that its type holds."""
    return f"{value:.7g}" if value.dtype == np.float32 else f"{value:.14g}"
