"""The loss that a model gives on a batch. Training, validation and `evaluate` share this."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from netapix.autograd.activations import activate
from netapix.autograd.graph import no_grad, walk
from netapix.autograd.joins import concatenate
from netapix.autograd.losses import dice, mean_loss
from netapix.autograd.tensor import Tensor
from netapix.backends import replay
from netapix.backends.types import Array, Loss
from netapix.data.samples import Samples
from netapix.features.mask import Mask
from netapix.formats.raw import as_floats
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
        self.model, self.samples, self.loss, self.feed = model, samples, model.loss, Feed(model, samples)
        self.network, self.backend = model.network, model.network.backend
        self._takes_logits = self.loss.kind in ("entropy", "binary")
        self._activation = self.network.graph.final_activation()

    def forward(self, batch: Batch, training: bool, key: Array | None = None, member: Vertex | None = None) -> Result:
        """Of the whole network or, with folds, of one `member`."""
        replay.state.label = "fetching the batch"
        given, target = self.feed.inputs(batch), self.feed.targets(batch)
        if member is None:
            output, penalties = self.network.run(given, training, key, self._takes_logits)
        else:
            (output,), penalties = self.network.compute(given, [member], training, key)
            output = output if self._takes_logits else activate(output, self._activation)
        replay.state.label = "the loss"
        y, t, weights = output, target, None if batch.weights is None else Tensor.wrap(batch.weights, self.backend)
        if isinstance(mask := self.model.task.target, Mask):
            return Result(output, target, mask_loss(self.loss, output, target, mask.coding.background), penalties)
        if self.samples.target_gaps:
            known = t.binary(t, "equal")
            y, t = y.flatten().binary(known, "mask"), t.binary(known, "mask")
        if self._activation == "channel_softmax":  # each pixel or position is a sample to the loss
            y, t = (values.reshape(-1, output.shape[-1]) for values in (output, target))
        return Result(output, target, mean_loss(self.loss, y, t, weights), penalties)

    def answers(self, numbers: Array, member: Vertex | None = None) -> Iterator[Answers]:
        """Batch by batch."""
        for batch in self.feed.batches(numbers):
            with no_grad(), np.errstate(all="ignore"):
                result = self.forward(batch, False, member=member)
                output = activate(result.output, self._activation) if self._takes_logits else result.output
                loss = result.total().item() * len(batch.rows)
            yield Answers(output.flatten().numpy(), result.target.flatten().numpy(), loss)


def mask_loss(loss: Loss, logits: Tensor, levels: Tensor, background: int) -> Tensor:
    """The pixels' mean entropy, and Dice. It works on [class, pixel], so that the kernels sweep long rows."""
    y, count = logits.reshape(-1, logits.shape[-1]).T, max(2, logits.shape[-1])
    t = levels.reshape(1, -1).binary(as_floats(np.arange(1, count + 1).astype(np.uint8))[:, None], "equal")
    known = t.sum(0)  # 0 for a pixel to ignore, and for one from beyond the edge
    y = concatenate([y.detach() * 0, y]) if len(y) == 1 else y
    shifted = y - y.detach().max(0)
    exponentials = shifted.exp()
    total = exponentials.sum(0)
    wanted = t * (1 - loss.smoothing) + known * (loss.smoothing / count) if loss.smoothing else t
    error = (total.log() * known - (wanted * shifted).sum(0)).mean()
    if not loss.dice:
        return error
    others = [place for place in range(count) if place != background]
    return error + loss.dice * dice(exponentials.take(others) * (known / total), t.take(others), axis=0)
