"""One update, recorded once and then replayed.

All that differs between updates is a row of a small table, which the recording itself moves through. So a whole
burst of updates runs on one call, and its losses are read together afterwards.
"""

import time
from collections import Counter

import numpy as np

from netapix.autograd.graph import tracking
from netapix.autograd.tensor import Tensor
from netapix.backends import replay
from netapix.backends.memory import Pool
from netapix.backends.types import Array
from netapix.optim import Optimizer
from netapix.training.objective import Objective
from netapix.training.ranks import Ranks

LONGEST_BURST = 256
# A row of the table, in 4-byte words: the optimizer's pace, dropout's key, then the picks and the samples' weights.
PACE, KEY, PICKS = slice(0, 3), slice(3, 5), 5


class Step:
    def __init__(
        self,
        objective: Objective,
        optimizer: Optimizer,
        ranks: Ranks,
        batch: int,
        summed: bool,
        class_weights: Array | None,
        pool: Pool,
    ) -> None:
        """`summed` asks for the classic gradient. Steps that never run at once may share a `pool`."""
        self._objective, self._optimizer, self._ranks, self._class_weights = objective, optimizer, ranks, class_weights
        backend = self._backend = objective.backend
        self._mine = ranks.share(batch)
        self._count = self._mine.stop - self._mine.start
        self._share = self._count / batch
        self._picks = slice(PICKS, PICKS + 4 * self._count)
        self._rows = np.zeros((max(1, min(LONGEST_BURST, 2**18 // batch)), PICKS + 5 * self._count), np.int32)
        self._rows[:, KEY] = 0, self._mine.start
        self._table, self._row = backend.from_numpy(self._rows), backend.from_numpy(self._rows[0])
        self._cursor, self._losses = (
            backend.from_numpy(np.zeros(1, np.int32)),
            backend.from_numpy(np.zeros(len(self._rows), np.float32)),
        )
        # The classic gradient is that of a sum over samples and outputs, with a half before the squares.
        outputs: float = objective.samples.targets.shape[1]
        self._factors = self._share * np.array(
            [batch * {"entropy": 1, "msqe": outputs / 2}.get(objective.loss.kind, outputs), batch] if summed else [1, 1]
        )
        self._replay = replay.in_sequence([self._update])
        if all(layer.replayable for layer in objective.network._wiring.layers.values()):
            with replay.recording(pool) as self._tape:
                self._update()
            self._replay = backend.compile(self._tape)

    @property
    def longest(self) -> int:
        return len(self._rows)

    def run(self, picks: Array, seeds: Array, pace: Array) -> list[float]:
        """Make an update for each batch of picks, and return their losses."""
        count, mine = len(picks), picks[:, self._mine]
        rows, floats = self._rows[:count], self._rows[:count].view(np.float32)
        floats[:, PACE], rows[:, KEY.start], rows[:, self._picks] = pace.clip(max=3e38), seeds, mine.reshape(count, -1)
        if self._class_weights is not None:
            assert self._objective.samples.labels is not None
            floats[:, self._picks.stop :] = self._class_weights[self._objective.samples.labels[mine[..., 0]]]
        self._backend.write(rows, self._table[:count])
        self._rewind()
        with np.errstate(all="ignore"):
            self._replay(count)
        return self._backend.to_numpy(self._losses[:count]).tolist()

    def profile(self, seconds: float = 1.0) -> dict[str, float]:
        """The time of one update, by layer. It repeats the latest batch, so it does change the weights."""
        spent, rounds, start = Counter[str](), 0, time.perf_counter()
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
        backend, optimizer, floats = self._backend, self._optimizer, self._row.view(np.float32)
        replay.state.label = "fetching the batch"
        backend.take_row(self._table, self._cursor, self._row)
        optimizer.zero_grad()
        loss = None
        if self._count:
            weights = None if self._class_weights is None else floats[self._picks.stop :]
            result = self._objective.forward(self._row[self._picks].reshape(-1, 4), True, self._row[KEY], weights)
            loss = result.total()
            result.backward(*(backend.from_numpy(np.array(factor, np.float32)) for factor in self._factors))
        if self._ranks.size > 1:
            replay.state.label = "adding up the ranks"
            loss = self._add_up_ranks(loss)
        assert loss is not None
        replay.state.label = "the update"
        optimizer._apply(floats[PACE])
        backend.append(loss.data, self._cursor, self._losses)
        optimizer.zero_grad()

    def _add_up_ranks(self, loss: Tensor | None) -> Tensor:
        """One all-reduce carries the gradients, and the means of the loss and of batch norm's running figures."""
        backend, parameters = self._backend, self._optimizer.parameters
        figures = self._objective.network._running_figures()
        values = [*(parameter.grad for parameter in parameters), *figures, loss]
        sizes = [*(tensor.size for tensor in (*parameters, *figures)), 1]
        flat = backend.from_numpy(np.zeros(sum(sizes), np.float32))
        places = [flat[start - size : start] for size, start in zip(sizes, np.cumsum(sizes).tolist(), strict=True)]
        for index, (tensor, place) in enumerate(zip(values, places, strict=True)):
            if tensor is None:
                backend.fill(0, place)
            elif index < len(parameters):
                backend.activate(tensor.data.reshape(-1), "linear", place)
            else:
                backend.multiply(
                    tensor.data.reshape(-1), backend.from_numpy(np.full(place.size, self._share, np.float32)), place
                )

        def add_up() -> None:
            if backend.xp is np:
                self._ranks.add_up(flat)
            else:
                backend.write(self._ranks.add_up(backend.to_numpy(flat)), flat)

        replay.submit(add_up)
        for parameter, place in zip(parameters, places, strict=False):
            parameter.grad = Tensor._wrap(place.reshape(parameter.shape), backend)
        for figure, place in zip(figures, places[len(parameters) :], strict=False):
            backend.activate(place, "linear", figure.data)
        return Tensor._wrap(places[-1].reshape(()), backend)
