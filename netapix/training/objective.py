"""A model on its data: fetching a batch, and the loss that it gives. Training, validation and `evaluate` share this."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from netapix.autograd import wiring
from netapix.autograd.activations import activate
from netapix.autograd.graph import no_grad, walk
from netapix.autograd.losses import mean_loss
from netapix.autograd.tensor import Tensor
from netapix.backends import get_backend, replay
from netapix.backends.types import Array, Shape
from netapix.data.samples import Samples, classes_of
from netapix.model.model import Model
from netapix.training.batches import unmoved
from netapix.training.ranks import Ranks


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
                total = wiring.add(total, penalty)
        return total

    def backward(self, error_factor: Array, penalty_factor: Array) -> None:
        terms = [(self.error, error_factor), *((penalty, penalty_factor) for penalty in self.penalties)]
        walk([(edge, factor) for term, factor in terms if (edge := term._edge()) is not None])


class Score(NamedTuple):
    error: float
    accuracy: float | None


def are_classes(samples: Samples, model: Model) -> bool:
    """Whether targets that come without class names are classes all the same."""
    shape = model.network.output_shape
    return samples.labels is not None and len(shape) == 1 and (shape[0] > 1 or model._loss.kind == "binary")


class Objective:
    def __init__(self, model: Model, samples: Samples) -> None:
        self.model, self.samples, self.loss = model, samples, model._loss
        self.network = model.network
        self.backend = self.network._current_backend()
        self._takes_logits = self.loss.kind in ("entropy", "binary")
        self._inputs = self.backend.reachable(samples.inputs)
        self._targets = self._inputs if samples.targets is samples.inputs else self.backend.reachable(samples.targets)
        # An image target moves with its input. Any other is fetched as a vector, which never moves.
        shape = self.network.input_shape
        output = (
            shape
            if samples.targets.shape[1] == samples.inputs.shape[1] and model.classes is None
            else self.network.output_shape
        )
        self._target_shape = (
            output if len(shape) == len(output) == 3 and shape[:2] == output[:2] else samples.targets.shape[1:]
        )

    @property
    def target_moves(self) -> bool:
        return len(self._target_shape) == 3

    def inputs(self, picks: Array) -> Tensor:
        return self._fetch(self._inputs, self.samples.inputs, picks, self.network.input_shape)

    def forward(self, picks: Array, training: bool, key: Array | None = None, weights: Array | None = None) -> Result:
        replay.state.label = "fetching the batch"
        x, target = self.inputs(picks), self._fetch(self._targets, self.samples.targets, picks, self._target_shape)
        output, penalties = self.network._run(x, training, key, self._takes_logits)
        replay.state.label = "the loss"
        row_weights = None if weights is None else Tensor._wrap(weights, self.backend)
        return Result(output, target, mean_loss(self.loss, output, target, row_weights), penalties)

    def picks(self, numbers: Array, step: int | None = None) -> Iterator[Array]:
        """These samples in batches, ready for `forward`."""
        step = step or self.network._batch_size()
        return (
            self.backend.from_numpy(unmoved(numbers[start : start + step])) for start in range(0, len(numbers), step)
        )

    def answers(self, numbers: Array) -> Iterator[tuple[Array, Array, float]]:
        """Batch by batch: the outputs, the targets, and the sum of the samples' losses."""
        for picks in self.picks(numbers):
            with no_grad(), np.errstate(all="ignore"):
                result = self.forward(picks, training=False)
                output = (
                    activate(result.output, self.network._wiring.final_activation())
                    if self._takes_logits
                    else result.output
                )
                answer = output.flatten().numpy(), result.target.flatten().numpy(), result.total().item() * len(picks)
            yield answer

    def score(self, numbers: Array, ranks: Ranks) -> Score:
        sums = np.zeros(2)
        for outputs, targets, loss in self.answers(numbers[ranks.share(len(numbers))]):
            sums += loss, (classes_of(outputs) == classes_of(targets)).sum()
        error, accuracy = (ranks.add_up(sums) / len(numbers)).tolist()
        return Score(error, accuracy if self.model.classes else None)

    def _fetch(self, reachable: Array | None, on_host: Array, picks: Array, shape: Shape) -> Tensor:
        backend, out = self.backend, self.backend.empty((len(picks), *shape))

        def through_host() -> None:
            batch = np.empty(out.shape, np.float32)
            get_backend("cpu").gather(on_host, backend.to_numpy(picks), batch)
            backend.write(batch, out)

        if reachable is None:
            replay.submit(through_host)
        else:
            backend.gather(reachable, picks, out)
        return Tensor._wrap(out, backend)
