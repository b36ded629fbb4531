"""Fits the corrections that a job's config asks for, and appends those that help to its network."""

import dataclasses
from typing import NamedTuple

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.errors import format_list
from netapix.features.table.input import TableInput
from netapix.model.model import Model
from netapix.nn.graph import Vertex
from netapix.nn.layers.corrections import Correction
from netapix.nn.layers.table import Table
from netapix.nn.weights import Slot
from netapix.training.corrections import copies, lookup, neighbours
from netapix.training.corrections.likelihood import Likelihood, is_supported
from netapix.training.corrections.points import MAX_COLUMNS, Points
from netapix.training.job import Job

MAX_OUTPUT_VALUES = 2**24  # of all rows and folds together; a larger table goes uncorrected
MAX_SCALED_RANK = 3  # a column that hardly varies is not blown up beyond this, which also keeps the keys short
MIN_RARE_SHARE = 0.05  # of the rows


class _FittedLayer(NamedTuple):
    layer: Correction
    weights: dict[str, Array]
    source: Vertex  # of its second input


class Corrected(NamedTuple):
    """A model with corrections, and what gives its out-of-fold outputs."""

    model: Model
    rows: Array  # the samples that were held out, in order
    logits: Array  # theirs, with the lookup's correction
    likelihood: Likelihood
    kernel: neighbours.FittedKernel | None
    groups: Array

    def predict_held_out(self, rows: Array) -> tuple[Array, Array]:
        """The outputs and the targets of some held-out samples. Neither they nor their groups have a part in those."""
        indices = np.searchsorted(self.rows, rows)
        shifts = self.kernel.held_out_shifts(indices, self.groups) if self.kernel else 0
        outputs = self.likelihood.activate(self.logits[indices] + shifts)
        return outputs.astype(np.float32), self.likelihood.targets[indices]


def fit_corrections(job: Job) -> Corrected | None:
    """The job's model with corrections, or None if none applies or helps. The model must have the best weights."""
    settings = job.settings
    model = job.model
    table_vertex = _find_table_vertex(model)
    is_affordable = len(job.members) * len(job.samples) * model.head.spec.size <= MAX_OUTPUT_VALUES
    can_correct = job.members and is_supported(model.head) and is_affordable
    if not ((settings.lookup or settings.neighbours) and table_vertex and can_correct):
        return None
    member_logits, folds, likelihood = _predict_by_member(job)
    samples = job.training_objective.samples
    cells = samples.inputs[TableInput.kind]
    table_input = model.task.inputs[TableInput.kind]
    assert isinstance(table_input, TableInput)
    (cells_vertex,) = table_vertex.sources

    layers = []
    booster = lookup.Booster(member_logits, folds, job.holdout.groups, likelihood)
    effects = booster.fit(cells, _has_rare_categories(table_input, cells)) if settings.lookup else []
    if effects:
        layers.append(_FittedLayer(*lookup.to_layer(effects), cells_vertex))
        _report_lookup(job, [one.column for one in effects], cells)

    rows = np.flatnonzero(folds >= 0)
    logits = booster.held_out_logits
    held_out_likelihood = likelihood.take(rows)
    groups = job.holdout.groups[rows]
    kernel = memory = None
    if settings.neighbours and cells.shape[1] <= MAX_COLUMNS:
        points = _to_points(job, table_vertex, rows, cells[rows])
        kernel = neighbours.fit_kernel(points, logits, held_out_likelihood, groups)
        if kernel:
            layers.append(_FittedLayer(*kernel.to_layer(points), table_vertex))
        if len(samples.inputs) == 1:  # a row with another text or image is no copy
            memory = copies.fit_memory(samples, table_input, likelihood, rows, logits)
        if memory:
            layers.append(_FittedLayer(*memory.to_layer(table_input), cells_vertex))
    if kernel or memory:
        reason = "similar rows have similar errors" if kernel else "rows recur with their targets"
        notices.note(
            f"The model holds training rows to go by, since {reason}. "
            "If they are private, or if answers must be quicker, train with --set neighbours=0."
        )
    if not layers:
        return None
    return Corrected(_append(model, layers), rows, logits, held_out_likelihood, kernel, groups)


def _has_rare_categories(table_input: TableInput, cells: Array) -> Array:
    """A mask of the columns in which many rows have a category without a one-hot position."""
    is_rare = cells[:, table_input.number_count :] >= table_input.category_sizes
    return np.pad(is_rare.mean(axis=0) > MIN_RARE_SHARE, (table_input.number_count, 0))


def _report_lookup(job: Job, columns: list[int], cells: Array) -> None:
    """Name the columns that are looked up, and warn of any whose values the network's float32 `cells` have merged."""
    indices_by_name = job.model.task.inputs[TableInput.kind].column_indices()
    name_of = {index: name for name, indices in indices_by_name.items() for index in indices}
    names = list(dict.fromkeys(name_of[column] for column in columns))
    notices.note(f"Single values of {format_list(names)} seem to matter, so the model looks those up.")
    exact_cells = job.samples.inputs[TableInput.kind]
    for column in columns:
        values = np.unique(exact_cells[:, column])
        are_codes = len(indices_by_name[name_of[column]]) == 1 and not (np.nan_to_num(values) % 1).any()
        if are_codes and len(np.unique(cells[:, column])) < len(values):
            notices.warn(
                f"some values of '{name_of[column]}' are too close for their size to be told apart; "
                "if they are codes, list the column under categories="
            )


def _find_table_vertex(model: Model) -> Vertex | None:
    """The `[table]` layer that takes the table's columns as they are, and that all folds share."""
    graph = model.network.graph
    inputs = dict(zip(model.task.inputs, graph.input_parts(model.task.input_sizes) or (), strict=True))
    for vertex, layer in graph.layers.items():
        takes_columns = vertex.sources[0] is inputs.get(TableInput.kind)
        if isinstance(layer, Table) and layer.activation == "linear" and takes_columns:
            return vertex
    return None


def _predict_by_member(job: Job) -> tuple[Array, Array, Likelihood]:
    """Every member's logits as [fold, sample, output], the fold that holds each sample out or -1, and the targets."""
    objective = job.training_objective
    rows = np.arange(len(job.samples))
    logits = np.empty((len(job.members), len(rows), job.model.head.spec.size))
    folds = np.full(len(rows), -1)
    for fold, member in enumerate(job.members):
        logits[fold] = np.concatenate(list(objective.values_at(member, rows)))
        folds[job.batches.split.indices(fold=fold).validation] = fold
    feed = objective.feed
    targets = np.concatenate([feed.targets(batch).flatten().numpy() for batch in feed.batches(rows)])

    # With `balance`, the corrections must not undo its tilt, unless calibration has done so already.
    weights = job.samples.weights if job.calibrator else job.sample_weights
    typical_logits = logits[folds, rows]
    return logits, folds, Likelihood.from_outputs(job.model.loss.kind, typical_logits, targets, weights)


def _to_points(job: Job, table_vertex: Vertex, rows: Array, cells: Array) -> Points:
    layer = job.model.network.graph.layers[table_vertex]
    assert isinstance(layer, Table)
    rank_matrix = layer.rank_matrix(table_vertex.sources[0].spec)
    output_count, number_count = rank_matrix.shape
    encoded_batches = job.training_objective.values_at(table_vertex, rows)
    ranks = np.concatenate([encoded[:, :output_count] @ rank_matrix for encoded in encoded_batches])
    scales = 1 / np.maximum(ranks.std(axis=0), np.maximum(abs(ranks).max(axis=0) / MAX_SCALED_RANK, 1e-6))
    cardinalities = layer.categories or ()
    categories = cells[:, number_count:].astype(np.intp)
    categories[categories >= cardinalities] = 0  # as the layer encodes the rare ones
    return Points(ranks * scales, categories, cardinalities, rank_matrix * scales)


def _append(model: Model, fitted_layers: list[_FittedLayer]) -> Model:
    """A model that shares the weights of `model`, with these layers before its last activation."""
    graph = model.network.graph
    head = graph.head()
    corrected, new_vertices = graph.copy_up_to(head)
    corrected.layers[corrected.output] = dataclasses.replace(graph.layers[head], activation="linear")  # type: ignore[call-arg]
    values: dict[Slot, Array] = {}
    for layer, weights, source in fitted_layers:
        if layer is fitted_layers[-1].layer:
            layer = dataclasses.replace(layer, activation=graph.final_activation())  # type: ignore[call-arg]
        vertex = corrected.add(layer, [corrected.output, new_vertices[source]])
        values |= {vertex.slots[role]: np.ascontiguousarray(array) for role, array in weights.items()}
    return Model(model.network.with_graph(corrected).load_weights(values), model.task, model.loss)
