"""Exact posteriors of tiny problems, by summing over every labelling, without jaxgmm's code."""

import itertools
from math import lgamma
from types import SimpleNamespace

import numpy as np
from helpers import chain_densities, z_scores
from scipy.special import gammaln, logsumexp

import jaxgmm as gm

X = np.array([[-1.6, 0.4], [-1.1, -0.5], [0.2, 0.1], [1.4, 2.2], [2.3, 1.1], [0.9, 3.0]]) * [1, 3]
POINTS = np.array([[-1.2, 0.0], [0.3, 2.0], [1.8, 5.5], [-2.0, 6.0]])
PRIOR = gm.Prior(0.8, [0.2, 1.0], 0.4, 4.5, [[1.5, 0.6], [0.6, 7.0]])


def _log_wishart_ratio(dof, scale, n, scatter):
    d = len(scale)
    return (
        sum(lgamma((dof + n - j) / 2) - lgamma((dof - j) / 2) for j in range(d))
        + dof / 2 * np.linalg.slogdet(scale)[1]
        - (dof + n) / 2 * np.linalg.slogdet(scale + scatter)[1]
        - n * d / 2 * np.log(np.pi)
    )


def log_marginal(x, labels, k, prior, covariance_type, rounding=0):
    """Log density of the rows and their labels, with every parameter integrated out.

    `rounding` is the variance of the interval that each cell stands for.
    """
    if np.isnan(x).any():
        return _column_by_column(x, labels, k, prior, covariance_type)
    d = x.shape[1]
    alpha = np.broadcast_to(prior.concentration, k)
    counts = np.bincount(labels, minlength=k)
    total = gammaln(alpha.sum()) - gammaln(alpha.sum() + len(x))
    total += (gammaln(alpha + counts) - gammaln(alpha)).sum()
    total += d / 2 * np.log(prior.mean_precision / (prior.mean_precision + counts)).sum()
    scatters = []
    for j, mean in enumerate(np.broadcast_to(prior.mean, (k, d))):
        y = x[labels == j] - mean
        scatters.append(y.T @ y - np.outer(y.sum(0), y.sum(0)) / (prior.mean_precision + len(y)))
        scatters[-1] += np.diag(np.broadcast_to(rounding, x.shape)[labels == j].sum(0))
    scale, pairs = prior.scale, list(zip(counts, scatters, strict=True))
    blocks = {
        "full": [(scale, n, s) for n, s in pairs],
        "tied": [(scale, len(x), sum(scatters))],
        "diag": [([[scale[j, j]]], n, s[j : j + 1, j : j + 1]) for n, s in pairs for j in range(d)],
        "spherical": [([[np.trace(scale) / max(d, 1)]], n * d, np.trace(s)) for n, s in pairs],
        "EEI": [([[scale[j, j]]], len(x), sum(scatters)[j : j + 1, j : j + 1]) for j in range(d)],
        "EII": [([[np.trace(scale) / max(d, 1)]], len(x) * d, np.trace(sum(scatters)))],
    }[covariance_type]
    return total + sum(_log_wishart_ratio(prior.dof, np.array(b[0]), *b[1:]) for b in blocks)


def _column_by_column(x, labels, k, prior, covariance_type):
    """Each column's regression on the fuller ones has a prior of its own. So gaps have a closed
    form if they are nested, or if the covariances are diagonal."""
    is_dense = {"full": True, "tied": True, "diag": False}[covariance_type]
    seen = ~np.isnan(x)

    def part(rows, columns):
        assert seen[rows][:, columns].all()
        own = SimpleNamespace(**vars(prior))
        own.mean, own.scale = prior.mean[columns], prior.scale[columns][:, columns]
        own.dof -= is_dense * (x.shape[1] - len(columns))
        return log_marginal(x[rows][:, columns], labels[rows], k, own, covariance_type)

    order = np.argsort(-seen.sum(0)).tolist()
    total = part(slice(None), [])
    for place, j in enumerate(order):
        before = order[:place] if is_dense else []
        total += part(seen[:, j], [*before, j]) - part(seen[:, j], before)
    return total


class Enumeration:
    def __init__(self, x, k, prior, covariance_type="full", known=None, rounding=0):
        self.x, self.model = x, (k, prior, covariance_type)
        self.rounding = np.broadcast_to(rounding, x.shape)
        known = np.full(len(x), -1) if known is None else known
        options = [range(k) if label < 0 else [label] for label in known]
        self.labellings = np.array(list(itertools.product(*options)))
        logs = np.array(
            [log_marginal(x, labels, *self.model, rounding) for labels in self.labellings]
        )
        self.log_evidence = logsumexp(logs)
        self.probabilities = np.exp(logs - self.log_evidence)

    def density(self, point):
        x, rounding = np.vstack([self.x, point]), np.pad(self.rounding, ((0, 1), (0, 0)))
        logs = [
            log_marginal(x, np.append(labels, last), *self.model, rounding)
            for labels in self.labellings
            for last in range(self.model[0])
        ]
        return np.exp(logsumexp(logs) - self.log_evidence)

    def mean_occupied(self):
        return self.probabilities @ [len(set(labels)) for labels in self.labellings]

    def coclustering(self):
        together = self.labellings[:, :, None] == self.labellings[:, None, :]
        return np.tensordot(self.probabilities, together, 1)

    def worst_z(self, post, points=POINTS):
        """The largest discrepancy, in Monte Carlo errors, over densities and occupied counts."""
        densities = z_scores(chain_densities(post, points), [self.density(p) for p in points])
        return max(*densities, z_scores(post.n_occupied.mean(1), self.mean_occupied()))

    def mean_weights(self):
        k, prior, _ = self.model
        masses = (self.labellings[..., None] == np.arange(k)).sum(1) + prior.concentration
        return self.probabilities @ (masses / masses.sum(1, keepdims=True))
