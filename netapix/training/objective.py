"""`Objective`: a model's loss on batches of some samples. Training and validation share it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from netapix.autograd.activations import activate
from netapix.autograd.graph import backpropagate, no_grad
from netapix.autograd.tensor import Tensor
from netapix.backends import replay
from netapix.backends.types import Array
from netapix.data.samples import Samples
from netapix.model.model import Model
from netapix.nn.graph import Vertex
from netapix.training.batches import Batch
from netapix.training.feed import Feed


class BatchLoss(NamedTuple):
    """The terms of one batch's loss, and the tensors that they were computed from."""

    output: Tensor  # before the last activation, if the loss takes logits
    target: Tensor
    data_loss: Tensor
    penalties: list[Tensor]  # regularisation terms that layers add, such as for sparsity

    def total(self) -> Tensor:
        """The sum of the terms, for reporting. `backward` starts from each term, so the sum needs no gradient."""
        total = self.data_loss
        with no_grad():
            for penalty in self.penalties:
                total = total + penalty
        return total

    def backward(self, loss_scale: Array, penalty_scale: Array) -> None:
        """Backpropagate loss_scale·data_loss + penalty_scale·sum(penalties). The scales are buffers on the device."""
        terms = [(self.data_loss, loss_scale), *((penalty, penalty_scale) for penalty in self.penalties)]
        roots = []
        for term, scale in terms:
            edge = term.edge()  # its node in the autograd graph; None if it needs no gradient
            if edge is not None:
                roots.append((edge, scale))
        backpropagate(roots)


class EvaluatedBatch(NamedTuple):
    """One batch's outputs and targets on the host, as [sample, value], still scaled and encoded."""

    outputs: Array
    targets: Array
    weights: Array  # how much each sample counts
    loss: float  # the weighted sum over the samples


class Objective:
    """A model's loss on one set of samples, which are already scaled and encoded for the network."""

    def __init__(self, model: Model, samples: Samples) -> None:
        self.model = model
        self.samples = samples
        self.loss = model.loss  # callers may replace it, as L-BFGS does to remove the limit on -ln(p)
        self.feed = Feed(model, samples)
        self.network = model.network
        self.backend = model.network.backend
        self._head = model.head  # the final activation and the loss

    def forward(
        self, batch: Batch, training: bool, rng_key: Array | None = None, member: Vertex | None = None
    ) -> BatchLoss:
        """A batch's loss. `rng_key` seeds dropout.

        With k folds the network is an ensemble of k copies, and `member`, one copy's output vertex, selects that copy.
        """
        replay.state.label = "fetching the batch"  # names the calls that follow, for `--profile`
        inputs = self.feed.inputs(batch)
        target = self.feed.targets(batch)
        if member is None:
            output, penalties = self.network.run(inputs, training, rng_key, logits=self._head.takes_logits)
        else:
            (output,), penalties = self.network.compute(inputs, [member], training, rng_key)
            if not self._head.takes_logits:
                output = activate(output, self._head.activation)
        replay.state.label = "the loss"
        weights = None if batch.weights is None else Tensor.wrap(batch.weights, self.backend)
        data_loss = self.model.task.target.loss(output, target, self._head._replace(loss=self.loss), weights)
        return BatchLoss(output, target, data_loss, penalties)

    def evaluate(self, rows: Array, member: Vertex | None = None) -> Iterator[EvaluatedBatch]:
        """Run these samples batch by batch, in evaluation mode."""
        for batch in self.feed.batches(rows, weights=self.samples.weights):
            with no_grad(), np.errstate(all="ignore"):
                losses = self.forward(batch, training=False, member=member)
                output = activate(losses.output, self._head.activation) if self._head.takes_logits else losses.output
                loss = losses.total().item() * len(batch.rows)
            weights = np.ones(len(batch.rows)) if batch.weights is None else self.backend.to_numpy(batch.weights)
            yield EvaluatedBatch(output.flatten().numpy(), losses.target.flatten().numpy(), weights, loss)

    def values_at(self, vertex: Vertex, rows: Array) -> Iterator[Array]:
        """Yield the output of the layer at `vertex` for these samples, batch by batch, in evaluation mode."""
        for batch in self.feed.batches(rows):
            with no_grad():
                (x,), _penalties = self.network.compute(self.feed.inputs(batch), [vertex], training=False)
            yield x.numpy()
