"""Fits a `[neighbours]`: kernel regression on the residuals, with a learnt weight for each column.

As in neighbourhood components analysis, the weights minimise the loss of *probes*: some rows that are each corrected
by their nearest other rows.
"""

from dataclasses import dataclass

import numpy as np

from netapix.autograd.graph import set_grad_enabled
from netapix.autograd.tensor import Tensor
from netapix.backends.types import Array
from netapix.nn.layers.corrections import MAX_SQUARED_DISTANCE, Neighbours, expand_keys
from netapix.nn.weights import Parameter
from netapix.optim import Adam
from netapix.training.corrections.likelihood import Likelihood, is_significant
from netapix.training.corrections.points import MIN_ROWS, Points, choose_rows, squared_distances

MAX_PROBES = 3000
MAX_PAIR_VALUES = 2**22  # probes·neighbours·columns, or outputs if those are more
NEIGHBOUR_COUNT = 24  # of each probe, while fitting
ROUNDS = 2  # each finds the neighbours anew, by the latest weights
STEPS_PER_ROUND = 25
LEARNING_RATE = 0.2
START_SQUARED_DISTANCE = 16  # the first weights put a typical probe's farthest neighbour there
MAX_TOTAL_WEIGHT = 1000  # with more, float32 would round the distance between twins enough to show in an answer


@dataclass(frozen=True)
class FittedKernel:
    """A fitted correction. `keys` has every row, and the other arrays only the `stored` ones."""

    basis: Array
    keys: Array
    stored: Array
    residuals: Array  # each multiplied by its mass, and by the fitted gain
    masses: Array

    def held_out_shifts(self, rows: Array, groups: Array) -> Array:
        """The correction of these `rows` by the stored rows of other `groups`."""
        terms = np.hstack([self.residuals, self.masses])
        sums = []
        for distances in squared_distances(self.keys, rows, self.stored, groups):
            np.sqrt(distances.clip(1, MAX_SQUARED_DISTANCE, out=distances), out=distances)
            sums.append(np.exp(np.negative(distances, out=distances), out=distances) @ terms)
        totals = np.concatenate(sums)
        return totals[:, :-1] / (1 + totals[:, -1:])

    def to_layer(self, points: Points) -> tuple[Neighbours, dict[str, Array]]:
        """The layer, and its weights by role."""
        projection = points.projection(self.basis)
        features, dimensions = projection.shape
        weights = {"projection": projection, "keys": expand_keys(self.keys[self.stored])}
        weights |= {"residuals": self.residuals, "masses": self.masses}
        return Neighbours(rows=len(self.stored), features=features, dimensions=dimensions), weights


def fit_kernel(points: Points, logits: Array, likelihood: Likelihood, groups: Array) -> FittedKernel | None:
    """The correction, if it helps. No row is corrected by another of its group."""
    row_count, output_count = logits.shape
    if row_count < MIN_ROWS:
        return None
    affordable_probes = MAX_PAIR_VALUES // NEIGHBOUR_COUNT // max(points.column_count, output_count)
    stored, probes = choose_rows(row_count, output_count, min(MAX_PROBES, affordable_probes))
    residuals = likelihood.residuals(logits).astype(np.float32)
    masses = likelihood.weights.astype(np.float32)
    probe_logits = logits[probes]
    probe_likelihood = likelihood.take(probes)

    def helps(shifts: Array, parameter_count: int) -> bool:
        gains = probe_likelihood.nats(probe_logits) - probe_likelihood.nats(probe_logits + shifts)
        # Chance gains about a nat for each parameter.
        return is_significant(gains, groups[probes], parameter_count, standard_errors=2)

    model = _KernelModel(points.column_count)
    for round_number in range(ROUNDS):
        keys = points.project(points.basis(model.column_weights()))
        nearest, is_other = _find_nearest(keys, probes, stored, groups)
        differences = points.squared_differences(probes, nearest)
        if round_number == 0:
            model.start_at(differences)
        nearest_masses = masses[nearest] * is_other[..., None]
        shifts = model.fit(differences, nearest_masses, residuals[nearest], probe_logits, probe_likelihood)
        if not helps(shifts, parameter_count=0):
            return None

    basis = points.basis(model.column_weights())
    mass, gain = np.exp([model.log_mass.item(), model.log_gain.item()], dtype=np.float32)
    stored_masses = mass * masses[stored]
    kernel = FittedKernel(basis, points.project(basis), stored, gain * stored_masses * residuals[stored], stored_masses)
    return kernel if helps(kernel.held_out_shifts(probes, groups), points.column_count) else None


class _KernelModel:
    """The kernel's few parameters, as logarithms, with their optimizer."""

    def __init__(self, column_count: int) -> None:
        self.log_column_weights = Parameter(np.zeros((column_count, 1)), device="reference")
        self.log_column_weights.l2 = 1  # a standard normal prior, as the loss is a sum of nats
        self.log_scale = Parameter(np.zeros(1), device="reference")
        self.log_mass = Parameter(np.ones(1), device="reference")
        self.log_gain = Parameter(np.zeros(1), device="reference")
        parameters = [self.log_column_weights, self.log_scale, self.log_mass, self.log_gain]
        self._optimizer = Adam(parameters, LEARNING_RATE)

    def start_at(self, differences: Array) -> None:
        """Set the scale by the probes' squared `differences`, so that only near rows count at first."""
        typical_reach = np.median(differences.sum(axis=2).max(axis=1))
        scale = START_SQUARED_DISTANCE / max(typical_reach, 1e-6)
        self.log_scale.data = np.log([min(scale, MAX_TOTAL_WEIGHT / differences.shape[2])])

    def _weights(self) -> Tensor:
        weights = (self.log_column_weights + self.log_scale).exp()
        return weights / (weights.sum() / MAX_TOTAL_WEIGHT).clip(1, None)

    def column_weights(self) -> Array:
        return self._weights().numpy().ravel()

    @set_grad_enabled(True)
    def fit(self, differences: Array, masses: Array, residuals: Array, logits: Array, likelihood: Likelihood) -> Array:
        """Take some steps, and return the probes' corrections. The first three arrays are [probe, neighbour, ...]."""
        pairs = Tensor(differences.reshape(-1, differences.shape[2]), device="reference")
        terms = Tensor(np.concatenate([masses * residuals, masses], axis=2), device="reference")
        for _ in range(STEPS_PER_ROUND):
            distances = (1 + pairs @ self._weights()).sqrt().reshape(len(logits), 1, -1)
            totals = ((self.log_mass - distances).exp() @ terms).flatten()
            shifts = self.log_gain.exp() * totals[:, :-1] / (1 + totals[:, -1:])
            self._optimizer.zero_grad()
            shifts.backward(likelihood.gradient(logits + shifts.numpy()))
            self._optimizer.step()
        return shifts.numpy()


def _find_nearest(keys: Array, rows: Array, stored: Array, groups: Array) -> tuple[Array, Array]:
    """The nearest stored rows as [row, neighbour], and a mask of those that are of another group, as nearly all are."""
    blocks = [
        np.argpartition(distances, NEIGHBOUR_COUNT, axis=1)[:, :NEIGHBOUR_COUNT].copy()
        for distances in squared_distances(keys, rows, stored, groups)
    ]
    nearest = stored[np.sort(np.concatenate(blocks), axis=1)]
    return nearest, groups[nearest] != groups[rows, None]
