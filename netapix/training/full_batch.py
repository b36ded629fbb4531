"""Training on L-BFGS, where an iteration is an epoch."""

import numpy as np

from netapix import optim
from netapix.autograd.graph import tracking
from netapix.backends.types import Array
from netapix.training.loop import Run

CHUNK_VALUES = 2**23  # activations in one chunk of the data


class FullBatchRun(Run):
    """SciPy keeps its search's memory to itself, so only the start is saved. Resuming retraces the same steps."""

    def _prepare(self) -> None:
        l1, l2 = self.job.settings.penalties
        self._search = optim.LBFGS(self.job.model.network.parameters(), weight_decay=l2, l1=l1)

    def _state(self) -> dict[str, dict[str, Array]]:
        return {}

    def _save_state(self) -> None:
        if self.position.iteration == 0:
            super()._save_state()

    def _train(self) -> str:
        job = self.job
        reasons = ["L-BFGS can lower the error no further"]
        # The search needs the loss that its gradient belongs to, so a hopeless sample's is not capped.
        job.training.loss = job.training.loss._replace(cap=np.inf)

        def after(error: float) -> bool:
            self._record([error], 0.0)
            self._after_updates()
            if reason := self._reason_to_stop():
                reasons.append(reason)
            return reason is not None

        self._search.minimize(self._loss, 2**31 - 1, after)
        if self.position.iteration == 0:
            after(self._loss())
        return reasons[-1]

    @tracking(True)
    def _loss(self) -> float:
        """The mean loss over the training part. Its gradient adds up chunk by chunk, so memory stays flat."""
        job = self.job
        objective = self.job.training
        network = objective.network
        backend = objective.backend
        trained, _ = job.batches.split.parts(0)
        chunk = max(2, CHUNK_VALUES // sum(network.graph.working_values()))
        total = 0.0
        for batch in objective.feed.batches(trained[job.ranks.share(len(trained))], chunk):
            if job.sample_weights is not None:
                batch = batch._replace(weights=backend.from_numpy(job.sample_weights[backend.to_numpy(batch.rows)]))
            result = objective.forward(batch, True)
            share = len(batch.rows) / len(trained)
            total += share * result.total().item()
            result.backward(*[backend.from_numpy(np.array(share, np.float32))] * 2)
        if job.ranks.size > 1:
            sums = job.ranks.add_up(np.append(network.flat_gradients(), total))
            network.set_flat_gradients(sums[:-1])
            total = float(sums[-1])
        return total
