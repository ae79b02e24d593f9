"""Scores by which models are compared."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import entr, logsumexp

from jaxgmm.analysis import prediction
from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.analysis.evaluation import evaluate
from jaxgmm.data.table import Table
from jaxgmm.model.parameters import Parameters
from jaxgmm.numerics.arrays import pieces
from jaxgmm.runtime.hosts import gather_from_hosts, spans_hosts
from jaxgmm.runtime.run import Run
from jaxgmm.shapes import Float, NDArray


def pointwise_log_likelihood(ensemble: Ensemble, table: Table) -> Float[NDArray, "S N"]:
    """Of each row and, where it is known, its label."""
    result = prediction.member_log_densities(ensemble, table)
    if table.labels is not None:
        known = np.flatnonzero(table.labels >= 0)
        for piece in pieces((len(known), ensemble.size * ensemble.n_components), 2**23):
            part = known[piece]
            probabilities = prediction.member_memberships(ensemble, table.take(part))
            own = probabilities[np.arange(len(part)), :, table.labels[part]]
            result[:, part] += np.log(np.maximum(own, 1e-300)).T
    return result


def leave_one_out(ensemble: Ensemble, table: Table) -> Float[NDArray, " N"]:
    """Log density of each row given the others, by truncated importance sampling."""
    sample, scores = ensemble.thinned(4000), []
    for part in prediction.row_pieces(sample, len(table.values)):
        logs = pointwise_log_likelihood(sample, table.take(part))
        log_ratios = np.minimum(-logs, logsumexp(-logs, 0) - np.log(sample.size) / 2)
        scores.append(logsumexp(log_ratios + logs, 0) - logsumexp(log_ratios, 0))
    return np.concatenate(scores)


class Classes(NamedTuple):
    entropy: float
    """Of the memberships, summed over the rows."""
    smallest: float
    """The least share of the rows for which any one component is the likeliest."""


def classes(ensemble: Ensemble, table: Table) -> list[Classes]:
    """For each member of a flat ensemble."""
    size, n_sources = ensemble.size, ensemble.n_sources
    entropies, sizes = np.zeros(size), np.zeros((size, n_sources))
    row_weights = table.row_weights
    for members, rows, values in evaluate(prediction.EACH_CLASS, ensemble, table):
        weights = row_weights[rows]
        for member, (entropy, label) in zip(members, np.moveaxis(values, 0, -1), strict=False):
            entropies[member] += weights @ entropy
            sizes[member] += np.bincount(label.astype(int), weights, n_sources)
    alive = ensemble.parameters.alive
    smallest = (
        np.min(sizes[:, : alive.shape[1]], 1, where=alive, initial=np.inf) / table.total_weight
    )
    return list(map(Classes, entropies.tolist(), smallest.tolist()))


class Indices(NamedTuple):
    """What a paper reports of a fit. Lower criteria are better."""

    log_likelihood: float
    n_parameters: int
    aic: float
    bic: float
    sabic: float
    """BIC with Sclove's adjusted sample size, ``(N + 2) / 24``."""
    icl: float
    entropy: float
    """From 0, where memberships say nothing, to 1, where they are certain."""
    smallest_class: float

    @classmethod
    def of(
        cls, log_likelihood: float, n_parameters: int, n_rows: float, n_classes: int, own: Classes
    ) -> "Indices":
        prices = 2, math.log(n_rows), math.log((n_rows + 2) / 24)
        aic, bic, sabic = (price * n_parameters - 2 * float(log_likelihood) for price in prices)
        clarity = certainty(own.entropy, n_rows, n_classes), own.smallest
        return cls(
            float(log_likelihood), n_parameters, aic, bic, sabic, bic + 2 * own.entropy, *clarity
        )


def certainty(entropy: float, n_rows: float, n_classes: int) -> float:
    """Latent class analysis calls this the entropy."""
    return float(1 - entropy / n_rows / math.log(max(n_classes, 2)))


class Classification(NamedTuple):
    """Rows by their likeliest source: each component, and lastly any noise."""

    counts: Float[NDArray, " sources"]
    probabilities: Float[NDArray, "sources sources"]
    """The mean memberships of each class's rows; NaN for a class that has none."""
    entropy: float
    """From 0, where memberships say nothing, to 1, where they are certain."""

    @classmethod
    def of(
        cls, memberships: Float[NDArray, "N sources"], weights: Float[NDArray, " N"]
    ) -> "Classification":
        """:meta private:"""
        labels, size = memberships.argmax(1), memberships.shape[1]
        counts = np.bincount(labels, weights, size)
        sums = np.transpose([np.bincount(labels, weights * own, size) for own in memberships.T])
        means = sums / np.where(counts > 0, counts, np.nan)[:, None]
        return cls(
            counts, means, certainty((weights @ entr(memberships)).sum(), weights.sum(), size)
        )


def known_memberships(ensemble: Ensemble, table: Table) -> Float[NDArray, "N sources"]:
    """A row with a label is certain."""
    memberships = prediction.memberships(ensemble, table)
    if table.labels is not None:
        memberships[table.labels >= 0] = np.eye(ensemble.n_sources)[table.labels[table.labels >= 0]]
    return memberships


def scored_log_likelihood(run: Run, parameters: Parameters, own: float) -> float:
    """That which criteria take, from the algorithm's `own`. Only for Gaussians is the density of
    redundant columns a factor of its own."""
    if run.redundant is None or parameters.family.is_conjugate or parameters.groups is not None:
        return own + run.log_likelihood_offset
    return whole_log_likelihood(run, parameters)


def whole_log_likelihood(run: Run, parameters: Parameters) -> float:
    """Of all columns, at these very parameters."""
    ensemble, table = (
        Ensemble.of_run(run, parameters).of_whole_table(run),
        run.table.informative(),
    )
    logs = pointwise_log_likelihood(ensemble, table)[0]
    own = np.average(logs, weights=table.weights) * table.total_weight
    return float(gather_from_hosts(own).sum() if spans_hosts(run.devices) else own)
