"""Training with L-BFGS, in which every iteration takes all of the data, and so is an epoch."""

import numpy as np

from netapix import optim
from netapix.autograd.graph import set_grad_enabled
from netapix.backends.types import Array
from netapix.training.loop import Run

CHUNK_VALUES = 2**23  # the activation values that one forward pass may hold, which sets the size of a chunk
MAX_ITERATIONS = 2**31 - 1  # for SciPy; the run's own rules stop it sooner


class FullBatchRun(Run):
    """A run on L-BFGS. SciPy hides its state, so only the start is checkpointed, and resuming repeats the steps."""

    def _prepare(self) -> None:
        l1, l2 = self.job.settings.penalties
        self._lbfgs = optim.LBFGS(self.job.model.network.parameters(), weight_decay=l2, l1=l1)

    def _optimizer_buffers(self) -> dict[str, dict[str, Array]]:
        """The optimizer state for a checkpoint to hold, of which SciPy exposes none."""
        return {}

    def _save_checkpoint(self) -> None:
        if self.state.iteration == 0:
            super()._save_checkpoint()

    def _train(self) -> str:
        """Run SciPy's L-BFGS, and return the reason why it stopped."""
        objective = self.job.training_objective
        # The line search needs a loss that matches the gradient, so the cap on each sample's reported loss is lifted.
        objective.loss = objective.loss._replace(cap=np.inf)
        reason = None

        def after_iteration(loss: float) -> bool:
            nonlocal reason
            self._record_losses([loss], rate=0.0)  # L-BFGS has no learning rate
            self._after_updates()  # ends the epoch, and saves whatever is due
            reason = self._reason_to_stop()
            return reason is not None

        self._lbfgs.minimize(self._loss_and_gradients, MAX_ITERATIONS, after_iteration)
        if self.state.iteration == 0:  # the start was a minimum already
            after_iteration(self._loss_and_gradients())
        return reason or "L-BFGS can lower the error no further"

    @set_grad_enabled(True)
    def _loss_and_gradients(self) -> float:
        """Return the mean training loss, and leave its gradients in the parameters. It accumulates over chunks."""
        job = self.job
        objective = job.training_objective
        network = objective.network
        backend = objective.backend
        rows = job.batches.split.indices().train
        chunk_size = max(2, CHUNK_VALUES // sum(network.graph.activation_counts()))
        mean_loss = 0.0
        local_rows = rows[job.ranks.shard(len(rows))]  # this MPI process's share
        for batch in objective.feed.batches(local_rows, chunk_size, job.sample_weights):
            losses = objective.forward(batch, training=True)
            share = len(batch.rows) / len(rows)
            mean_loss += share * losses.total().item()
            scale = backend.from_numpy(np.array(share, np.float32))
            losses.backward(loss_scale=scale, penalty_scale=scale)
        if job.ranks.size > 1:
            sums = job.ranks.all_reduce(np.append(network.flat_gradients(), mean_loss))
            network.set_flat_gradients(sums[:-1])
            mean_loss = float(sums[-1])
        return mean_loss
