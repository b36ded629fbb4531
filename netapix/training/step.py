"""One update, recorded once and then replayed.

All that differs between updates is a row of a small table, which the recording itself moves through. So a whole
burst of updates runs on one call, and its losses are read together afterwards.
"""

import contextlib
import math
import time
from collections import Counter

import numpy as np

from netapix import limits
from netapix.autograd import changes
from netapix.autograd.graph import no_grad, tracking
from netapix.autograd.tensor import Tensor
from netapix.backends import replay
from netapix.backends.memory import Pool
from netapix.backends.types import Array
from netapix.optim import Optimizer
from netapix.training.averaging import Average
from netapix.training.batches import Batch
from netapix.training.job import Job

LONGEST_BURST = 256
# A row of the table, in 4-byte words: the optimizer's coefficients, the average's, dropout's key, and then the batch.
COEFFICIENTS = slice(0, 3)
AVERAGING = slice(3, 4)
KEY = slice(4, 6)
BATCH = 6


class Step:
    def __init__(self, job: Job, optimizer: Optimizer, average: Average | None, like: Batch, pool: Pool) -> None:
        """It takes batches `like` this one. Steps that never run at once may share a `pool`."""
        self._job = job
        self._objective = job.training
        self._ranks = job.ranks
        self._optimizer = optimizer
        self._average = average
        backend = self._backend = job.training.backend
        _, folds, batch = like.rows.shape
        self._mine = job.ranks.share(batch)
        self._count = self._mine.stop - self._mine.start
        self._share = self._count / batch

        self._fields, width = {}, BATCH  # each one's words in a row, its type, and its shape for this rank
        for name, values in like._asdict().items():
            if values is not None:
                shape = folds, self._count, *values.shape[3:]
                self._fields[name] = slice(width, width + math.prod(shape)), values.dtype, shape
                width += math.prod(shape)
        self._rows = np.zeros((max(1, min(LONGEST_BURST, 2**18 // batch)), width), np.int32)
        self._rows[:, KEY] = 0, self._mine.start
        self._table, self._row = backend.from_numpy(self._rows), backend.from_numpy(self._rows[0])
        self._cursor = backend.from_numpy(np.zeros(1, np.int32))
        self._losses = backend.from_numpy(np.zeros(len(self._rows), np.float32))

        self._factors = self._share * np.ones(2)  # on the gradients of the loss and of the penalties
        if (
            job.settings.learning == "gradient"
        ):  # that of a sum over samples and outputs, with a half before the squares
            outputs = job.model.task.target.spec.size
            self._factors *= batch * {"entropy": 1, "msqe": outputs / 2}.get(job.model.loss.kind, outputs), batch
        self._replay = replay.in_sequence([self._update])
        self._tape = replay.Tape(pool)
        if all(layer.replayable for layer in job.model.network.graph.layers.values()):
            with replay.recording(pool) as self._tape:
                self._update()
            job.require_memory(pool.size + 16 * job.model.network.graph.parameter_count(), batch)
            self._replay = backend.compile(self._tape)

    @property
    def longest(self) -> int:
        return len(self._rows)

    def run(self, batches: Batch, seeds: Array, rates: Array, first: int) -> list[float]:
        """Make an update for each of the `rates`, counting from `first`, and return their losses."""
        count = len(rates)
        numbers = first + 1 + np.arange(len(rates))
        rows = self._rows[:count]
        floats = self._rows[:count].view(np.float32)
        floats[:, COEFFICIENTS] = self._optimizer.coefficients(rates, numbers).clip(max=limits.LARGEST_FLOAT)
        floats[:, AVERAGING.start] = self._average.shares(numbers) if self._average else 0
        rows[:, KEY.start] = seeds[:count]
        for name, (words, dtype, _) in self._fields.items():
            rows.view(dtype)[:, words] = getattr(batches, name)[:count, :, self._mine].reshape(count, -1)
        changes.note()
        self._backend.write(rows, self._table[:count])
        self._rewind()
        with np.errstate(all="ignore"):
            self._replay(count)
        return self._backend.to_numpy(self._losses[:count]).tolist()

    def profile(self, seconds: float = 1.0) -> dict[str, float]:
        """The time of one update, by layer. It repeats the latest batch, so it does change the weights."""
        spent = Counter[str]()
        rounds = 0
        start = time.perf_counter()
        while rounds < 3 or self._ranks.from_leader(time.perf_counter() - start < seconds):
            self._rewind()
            for call, label in zip(self._tape.calls, self._tape.labels, strict=True):
                before = time.perf_counter_ns()
                call()
                self._backend.synchronize()
                spent[label] += time.perf_counter_ns() - before
            rounds += 1
        return {label: total / rounds / 1e9 for label, total in spent.items()}

    def _rewind(self) -> None:
        self._backend.write(np.zeros(1, np.int32), self._cursor)

    @tracking(True)
    def _update(self) -> None:
        with self._optimizer.by_rows() if self._ranks.size == 1 else contextlib.nullcontext():  # ranks add up all rows
            self._learn()

    def _learn(self) -> None:
        backend = self._backend
        optimizer = self._optimizer
        floats = self._row.view(np.float32)
        replay.state.label = "fetching the batch"
        backend.take_row(self._table, self._cursor, self._row)
        optimizer.zero_grad()
        loss = self._gradients() if self._count else None
        if self._ranks.size > 1:
            replay.state.label = "adding up the ranks"
            loss = self._add_up_ranks(loss)
        assert loss is not None
        replay.state.label = "the update"
        optimizer.apply(floats[COEFFICIENTS])
        if self._average:
            self._average.follow(floats[AVERAGING])
        backend.append(loss.buffer, self._cursor, self._losses)
        optimizer.zero_grad()

    def _gradients(self) -> Tensor:
        """Each fold's copy learns as it would alone. Returns their mean loss."""
        fields = {
            name: self._row.view(dtype)[words].reshape(shape) for name, (words, dtype, shape) in self._fields.items()
        }
        losses = []
        for fold, member in enumerate(self._job.members or [None]):
            result = self._objective.forward(
                Batch(**{name: own[fold] for name, own in fields.items()}), True, self._row[KEY], member
            )
            losses.append(result.total())
            result.backward(*(self._backend.from_numpy(np.array(factor, np.float32)) for factor in self._factors))
            del result  # its buffers can serve the next copy
        with no_grad():
            return sum(losses[1:], losses[0]) / len(losses) if len(losses) > 1 else losses[0]

    def _add_up_ranks(self, loss: Tensor | None) -> Tensor:
        """One all-reduce carries the gradients, and the means of the loss and of batch norm's running figures."""
        backend = self._backend
        parameters = self._optimizer.parameters
        figures = self._objective.network.running_statistics()
        values = [*(parameter.grad for parameter in parameters), *figures, loss]
        sizes = [*(tensor.size for tensor in (*parameters, *figures)), 1]
        flat = backend.from_numpy(np.zeros(sum(sizes), np.float32))
        places = [flat[start - size : start] for size, start in zip(sizes, np.cumsum(sizes).tolist(), strict=True)]
        for index, (tensor, place) in enumerate(zip(values, places, strict=True)):
            if tensor is None:
                backend.fill(0, place)
            elif index < len(parameters):
                backend.unary(tensor.buffer.reshape(-1), "linear", place)
            else:
                backend.binary(
                    tensor.buffer.reshape(-1),
                    backend.from_numpy(np.array(self._share, np.float32)),
                    "multiply",
                    "linear",
                    place,
                )

        def add_up() -> None:
            if backend.xp is np:
                self._ranks.add_up(flat)
            else:
                backend.write(self._ranks.add_up(backend.to_numpy(flat)), flat)

        replay.submit(add_up)
        for parameter, place in zip(parameters, places, strict=False):
            parameter.grad = Tensor.wrap(place.reshape(parameter.shape), backend)
        for figure, place in zip(figures, places[len(parameters) :], strict=False):
            backend.unary(place, "linear", figure.buffer)
        return Tensor.wrap(places[-1].reshape(()), backend)
