"""The loss that a model gives on a batch. Training and validation share this."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from netapix.autograd.activations import activate
from netapix.autograd.graph import no_grad, walk
from netapix.autograd.tensor import Tensor
from netapix.backends import replay
from netapix.backends.types import Array
from netapix.data.samples import Samples
from netapix.model.model import Model
from netapix.nn.graph import Vertex
from netapix.training.batches import Batch
from netapix.training.feed import Feed


class Result(NamedTuple):
    """The terms of one batch's loss."""

    output: Tensor  # before the last activation, if the loss takes logits
    target: Tensor
    error: Tensor
    penalties: list[Tensor]

    def total(self) -> Tensor:
        total = self.error
        with no_grad():
            for penalty in self.penalties:
                total = total + penalty
        return total

    def backward(self, error_factor: Array, penalty_factor: Array) -> None:
        terms = [(self.error, error_factor), *((penalty, penalty_factor) for penalty in self.penalties)]
        walk([(edge, factor) for term, factor in terms if (edge := term.edge()) is not None])


class Answers(NamedTuple):
    outputs: Array
    targets: Array
    loss: float  # the sum over the samples


class Objective:
    def __init__(self, model: Model, samples: Samples) -> None:
        self.model = model
        self.samples = samples
        self.loss = model.loss
        self.feed = Feed(model, samples)
        self.network = model.network
        self.backend = model.network.backend
        self._head = model.head

    def forward(self, batch: Batch, training: bool, key: Array | None = None, member: Vertex | None = None) -> Result:
        """Of the whole network or, with folds, of one `member`."""
        replay.state.label = "fetching the batch"
        given = self.feed.inputs(batch)
        target = self.feed.targets(batch)
        if member is None:
            output, penalties = self.network.run(given, training, key, self._head.takes_logits)
        else:
            (output,), penalties = self.network.compute(given, [member], training, key)
            output = output if self._head.takes_logits else activate(output, self._head.activation)
        replay.state.label = "the loss"
        weights = None if batch.weights is None else Tensor.wrap(batch.weights, self.backend)
        error = self.model.task.target.loss(output, target, self._head._replace(loss=self.loss), weights)
        return Result(output, target, error, penalties)

    def answers(self, numbers: Array, member: Vertex | None = None) -> Iterator[Answers]:
        """Batch by batch."""
        for batch in self.feed.batches(numbers):
            with no_grad(), np.errstate(all="ignore"):
                result = self.forward(batch, False, member=member)
                output = activate(result.output, self._head.activation) if self._head.takes_logits else result.output
                loss = result.total().item() * len(batch.rows)
            yield Answers(output.flatten().numpy(), result.target.flatten().numpy(), loss)
