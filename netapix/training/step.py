"""One update, recorded once as a *tape* of kernel calls and then replayed, as a CUDA graph is.

All that differs between updates is a row of a small table, through which the recorded calls move a cursor. So a
*burst* of many updates runs in one call, and its losses are read together afterwards.

A *rank* is one MPI process of the run, and its *shard* is its part of each batch.
"""

import contextlib
import math
import time
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from netapix import limits
from netapix.autograd import versioning
from netapix.autograd.graph import no_grad, set_grad_enabled
from netapix.autograd.tensor import Tensor
from netapix.backends import replay
from netapix.backends.memory import Pool
from netapix.backends.types import Array, Shape
from netapix.optim import Optimizer
from netapix.training.averaging import MovingAverage
from netapix.training.batches import Batch
from netapix.training.job import Job

MAX_BURST = 256  # updates
MAX_BURST_SAMPLES = 2**18  # bounds the size of the table
MIN_PROFILE_ROUNDS = 3

# The layout of a row of the table, in 4-byte words. The fields of a `Batch` follow these.
OPTIMIZER_COEFFICIENTS = slice(0, 3)
BLEND_FACTOR = slice(3, 4)  # for the moving average of the weights
DROPOUT_KEY = slice(4, 6)  # the seed and the offset together
DROPOUT_SEED = 4
DROPOUT_OFFSET = 5  # this rank's first sample in the batch, so that dropout does not depend on the ranks
HEADER_WORDS = 6


class StepShape(NamedTuple):
    """What a step is recorded for."""

    batch_size: int
    length: int | None  # in tokens, if a text encoder runs


class _FieldLayout(NamedTuple):
    """Where one field of a `Batch` lies in a row of the table."""

    words: slice
    dtype: np.dtype[Any]
    shape: Shape  # [fold, sample, ...], for this rank's samples


class TrainingStep:
    """The recorded update for one shape of batch: fetch, forward, backward, all-reduce and the optimizer's step."""

    def __init__(
        self, job: Job, optimizer: Optimizer, average: MovingAverage | None, example: Batch, pool: Pool
    ) -> None:
        """`example` has batches as [update, fold, sample]. Steps that never run at once may share a buffer `pool`."""
        backend = job.training_objective.backend
        self._backend = backend
        self._job = job
        self._objective = job.training_objective
        self._ranks = job.ranks
        self._optimizer = optimizer
        self._average = average
        self._length = example.length
        _, _, batch_size = example.rows.shape
        self._shard = job.ranks.shard(batch_size)
        self._shard_size = self._shard.stop - self._shard.start
        self._shard_share = self._shard_size / batch_size
        self._loss_scale, self._penalty_scale = self._gradient_scales(batch_size)

        self._layout, row_words = _lay_out(example, self._shard_size)
        self.max_burst = max(1, min(MAX_BURST, MAX_BURST_SAMPLES // batch_size))
        self._host_table = np.zeros((self.max_burst, row_words), np.int32)
        self._host_table[:, DROPOUT_OFFSET] = self._shard.start
        self._table = backend.from_numpy(self._host_table)
        self._row = backend.from_numpy(self._host_table[0])  # the current update's
        self._cursor = backend.from_numpy(np.zeros(1, np.int32))
        self._losses = backend.from_numpy(np.zeros(self.max_burst, np.float32))

        graph = job.model.network.graph
        can_record = all(layer.replayable for layer in graph.layers.values())
        if can_record:
            with replay.recording(pool) as self._tape:
                self._update()
            weight_bytes = 16 * graph.parameter_count()  # four floats for each weight
            job.require_memory(pool.size + weight_bytes, batch_size)
            self._replay = backend.compile(self._tape)
        else:  # a layer has Python that must run each time, so every update runs eagerly and the tape stays empty
            self._tape = replay.Tape(pool)
            self._replay = replay.in_sequence([self._update])

    def run(self, batches: Batch, seeds: Array, rates: Array, first_iteration: int) -> list[float]:
        """Make one update for each of the learning `rates`, taking the `batches` in order, and return the losses."""
        count = len(rates)
        update_numbers = first_iteration + 1 + np.arange(count)
        rows = self._host_table[:count]
        float_rows = rows.view(np.float32)
        coefficients = self._optimizer.coefficients(rates, update_numbers)
        float_rows[:, OPTIMIZER_COEFFICIENTS] = coefficients.clip(max=limits.LARGEST_FLOAT)
        if self._average:
            float_rows[:, BLEND_FACTOR.start] = self._average.blend_factors(update_numbers)
        rows[:, DROPOUT_SEED] = seeds[:count]
        for name, field in self._layout.items():
            values = getattr(batches, name)[:count, :, self._shard]
            rows.view(field.dtype)[:, field.words] = values.reshape(count, -1)

        versioning.bump_trained_version()  # the replay writes to the buffers that were named as it was recorded
        self._backend.write(rows, self._table[:count])
        self._rewind()
        with np.errstate(all="ignore"):
            self._replay(count)
        return self._backend.to_numpy(self._losses[:count]).tolist()

    def profile(self, seconds: float = 1.0) -> dict[str, float]:
        """The seconds of one update, by layer. It trains on the latest batch again, so it changes the weights."""
        nanoseconds = Counter[str]()
        rounds = 0
        start = time.perf_counter()
        while rounds < MIN_PROFILE_ROUNDS or self._ranks.broadcast(time.perf_counter() - start < seconds):
            self._rewind()
            for call, label in zip(self._tape.calls, self._tape.labels, strict=True):
                call_start = time.perf_counter_ns()
                call()
                self._backend.synchronize()
                nanoseconds[label] += time.perf_counter_ns() - call_start
            rounds += 1
        return {label: total / rounds / 1e9 for label, total in nanoseconds.items()}

    def _gradient_scales(self, batch_size: int) -> tuple[float, float]:
        """The factors on the gradients of this rank's mean loss, and of its penalties."""
        job = self._job
        if job.settings.learning != "gradient":
            return self._shard_share, self._shard_share
        # `gradient` is the original C program's rule. Its loss sums over samples and outputs, and halves the squares.
        output_size = job.model.task.target.spec.size
        # Cross-entropy is a sum over the classes already. The other losses are means over the outputs.
        per_sample = {"entropy": 1, "msqe": output_size / 2}.get(job.model.loss.kind, output_size)
        return self._shard_share * (batch_size * per_sample), self._shard_share * batch_size

    def _rewind(self) -> None:
        self._backend.write(np.zeros(1, np.int32), self._cursor)

    def _scalar(self, value: float) -> Array:
        return self._backend.from_numpy(np.array(value, np.float32))

    @set_grad_enabled(True)
    def _update(self) -> None:
        """One update, from the table's row at the cursor. This is what is recorded."""
        backend = self._backend
        optimizer = self._optimizer
        is_alone = self._ranks.size == 1
        float_row = self._row.view(np.float32)
        # An all-reduce needs dense gradients.
        with optimizer.sparse_updates() if is_alone else contextlib.nullcontext():
            replay.state.label = "fetching the batch"
            backend.take_row(self._table, self._cursor, self._row)
            optimizer.zero_grad()
            loss = self._forward_and_backward() if self._shard_size else None
            if not is_alone:
                replay.state.label = "adding up the ranks"
                loss = self._all_reduce(loss)
            assert loss is not None

            replay.state.label = "the update"
            optimizer.apply(float_row[OPTIMIZER_COEFFICIENTS])
            if self._average:
                self._average.update(float_row[BLEND_FACTOR])
            backend.append(loss.buffer, self._cursor, self._losses)  # this also advances the cursor
            optimizer.zero_grad()

    def _forward_and_backward(self) -> Tensor:
        """Compute the gradients, and return the loss. With folds, each fold's network learns as it would alone."""
        fields = {}
        for name, field in self._layout.items():
            fields[name] = self._row.view(field.dtype)[field.words].reshape(field.shape)
        losses = []
        # A member is one fold's output in the graph. Without folds, None stands for the whole network.
        for fold, member in enumerate(self._job.members or [None]):
            batch = Batch(**{name: values[fold] for name, values in fields.items()}, length=self._length)
            batch_loss = self._objective.forward(batch, training=True, rng_key=self._row[DROPOUT_KEY], member=member)
            losses.append(batch_loss.total())
            batch_loss.backward(self._scalar(self._loss_scale), self._scalar(self._penalty_scale))
            del batch_loss  # so that its buffers can serve the next member
        if len(losses) == 1:
            return losses[0]
        with no_grad():
            return sum(losses[1:], losses[0]) / len(losses)

    def _all_reduce(self, loss: Tensor | None) -> Tensor:
        """Sum the gradients over the ranks, and average the loss and batch norm's statistics, all in one message.

        A rank whose shard is empty has no `loss` and no gradients, and adds zeros.
        """
        backend = self._backend
        parameters = self._optimizer.parameters
        statistics = self._objective.network.running_statistics()
        sizes = [tensor.size for tensor in (*parameters, *statistics)] + [1]  # the last is the loss
        message = backend.from_numpy(np.zeros(sum(sizes), np.float32))
        stops = np.cumsum(sizes).tolist()
        segments = [message[stop - size : stop] for size, stop in zip(sizes, stops, strict=True)]
        gradient_segments = segments[: len(parameters)]
        mean_segments = segments[len(parameters) :]

        for parameter, segment in zip(parameters, gradient_segments, strict=True):
            if parameter.grad is None:
                backend.fill(0, segment)
            else:
                backend.unary(parameter.grad.buffer.reshape(-1), "linear", segment)  # a copy
        for tensor, segment in zip([*statistics, loss], mean_segments, strict=True):
            if tensor is None:
                backend.fill(0, segment)
            else:
                share = self._scalar(self._shard_share)
                backend.binary(tensor.buffer.reshape(-1), share, "multiply", "linear", segment)

        def exchange() -> None:
            is_on_host = backend.xp is np
            if is_on_host:
                self._ranks.all_reduce(message)
            else:
                backend.write(self._ranks.all_reduce(backend.to_numpy(message)), message)

        replay.submit(exchange)
        for parameter, segment in zip(parameters, gradient_segments, strict=True):
            parameter.grad = Tensor.wrap(segment.reshape(parameter.shape), backend)
        *statistic_segments, loss_segment = mean_segments
        for statistic, segment in zip(statistics, statistic_segments, strict=True):
            backend.unary(segment, "linear", statistic.buffer)
        return Tensor.wrap(loss_segment.reshape(()), backend)


def _lay_out(example: Batch, shard_size: int) -> tuple[dict[str, _FieldLayout], int]:
    """Where each field of batches like `example` lies in a row of the table, and the row's length in words."""
    _, fold_count, _ = example.rows.shape
    layout = {}
    offset = HEADER_WORDS
    for name, values in example.arrays().items():
        shape = fold_count, shard_size, *values.shape[3:]
        layout[name] = _FieldLayout(slice(offset, offset + math.prod(shape)), values.dtype, shape)
        offset += math.prod(shape)
    return layout, offset
