"""Fits a `NoveltyDetector`: its centres on the training samples, and its cut on samples that are none of those."""

import math

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.errors import pluralize
from netapix.inference.novelty import MAX_STORED_VALUES, NoveltyDetector, normalize
from netapix.streams import block_slices
from netapix.training import frozen
from netapix.training.job import Job
from netapix.training.objective import Objective

MAX_CENTRES = 2000  # unless there are many classes
CENTRES_PER_CLASS = 4
MAX_SAMPLES = 20_000  # that the centres are found from, likewise
SAMPLES_PER_CLASS = 20
MAX_HELD_OUT = 2000
KMEANS_STEPS = 5
MIN_HELD_OUT = 5
MIN_SEPARATE = 50  # validation samples; with fewer, the training samples set a steadier cut
ROUNDING_MARGIN = 1e-3  # the stored centres are rounded, and a copy of a training sample must stay familiar


def fit_detector(job: Job) -> NoveltyDetector | None:
    """The detector for the job's current weights. None, with a warning, if too few samples can be held out."""
    assert job.backbone_output
    graph = job.model.network.graph
    class_count = len(job.model.task.classes or ())
    max_centres = min(max(MAX_CENTRES, CENTRES_PER_CLASS * class_count), MAX_STORED_VALUES // job.backbone_output.size)
    rows = _choose_rows(job, max(MAX_SAMPLES, SAMPLES_PER_CLASS * class_count))
    features = _features(job, job.training_objective, rows)
    centres = _find_centres(features, max_centres)

    similarities = _held_out_similarities(job, rows, features, centres)
    if len(similarities) < MIN_HELD_OUT:
        notices.warn(
            f"{job.name}: too few samples are held out to tell unfamiliar inputs, so none will be marked; "
            f"that takes {MIN_HELD_OUT}, so raise validation="
        )
        return None
    # The conformal quantile, below which a new sample of the same kind falls with a probability of at most `share`.
    share = job.settings.unfamiliar
    rank = max(1, math.floor(share * (len(similarities) + 1)))
    notices.note(
        f"Inputs unlike the training data will be marked as unfamiliar, as will about "
        f"{rank / (len(similarities) + 1):.0%} of those like it, going by {pluralize(len(similarities), 'sample')}."
    )
    cut = float(np.sort(similarities)[rank - 1]) - ROUNDING_MARGIN
    return NoveltyDetector.from_centres(graph.labels()[job.backbone_output], centres, cut)


def _held_out_similarities(job: Job, rows: Array, features: Array, centres: Array) -> Array:
    """How similar some samples are to their nearest centre, where neither the centres nor the features know them."""
    is_frozen = job.backbone_output in frozen.frozen_prefix(job.model.network.graph)  # then any sample can be held out
    validation_count = len(job.validation_samples)
    if job.has_separate_validation and (validation_count >= MIN_SEPARATE or not is_frozen):
        held_out = np.arange(0, validation_count, math.ceil(validation_count / MAX_HELD_OUT))
        return _nearest_similarities(_features(job, job.validation_objective, held_out), centres)

    groups = job.holdout.groups[rows]
    if is_frozen and len(centres) == len(rows) and not job.settings.split_time:  # leave one group out
        similarities = np.where(groups[:, None] == groups, -np.inf, features @ features.T).max(axis=1)
        return similarities[np.isfinite(similarities)]
    is_held_out = np.isin(rows, job.batches.split.indices().validation)
    if is_frozen and not is_held_out.any():
        is_held_out = groups % 5 == 0
    return _nearest_similarities(features[is_held_out], _find_centres(features[~is_held_out], len(centres)))


def _choose_rows(job: Job, max_count: int) -> Array:
    """Up to `max_count` training samples in order, without copies, and with the small classes whole."""
    _, distinct_rows = np.unique(job.holdout.digests, return_index=True)
    order = np.random.default_rng(0).permutation(np.sort(distinct_rows))
    if job.samples.labels is not None:
        labels = job.samples.labels[order]
        by_class = np.argsort(labels, kind="stable")
        ranks_in_class = np.arange(len(order)) - np.searchsorted(labels[by_class], labels[by_class])
        order = order[by_class[np.argsort(ranks_in_class, kind="stable")]]
    return np.sort(order[:max_count])


def _features(job: Job, objective: Objective, rows: Array) -> Array:
    assert job.backbone_output
    batches = objective.values_at(job.backbone_output, rows)
    return np.concatenate([normalize(batch.reshape(len(batch), -1)) for batch in batches])


def _find_centres(features: Array, max_count: int) -> Array:
    """The features themselves or, if they are too many, the centres of spherical k-means."""
    if len(features) <= max_count:
        return features
    centres = features[np.linspace(0, len(features) - 1, max_count).astype(int)]
    for _ in range(KMEANS_STEPS):
        blocks = block_slices(len(features), max_count)
        nearest = np.concatenate([(features[block] @ centres.T).argmax(axis=1) for block in blocks])
        sums = 1e-6 * centres  # so that a centre that nothing is nearest to stays where it is
        np.add.at(sums, nearest, features)
        centres = normalize(sums)
    return centres


def _nearest_similarities(features: Array, centres: Array) -> Array:
    return (features @ centres.T).max(axis=1, initial=-1)
