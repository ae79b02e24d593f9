import numpy as np
import pytest

import jaxgmm as gm
from jaxgmm.analysis import labelling, partitions, prediction
from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.analysis.least_loss import LOSSES, Descent, Labellings
from jaxgmm.data.table import Table
from jaxgmm.runtime.progress import showing

KEY = np.zeros(2, np.uint32)


def plain_loss(term, labels, labellings, weights):
    members = weights[:, None] * (labels[:, None] == np.unique(labels))
    shared = [term(np.eye(labellings.max() + 1)[each].T @ members).sum() for each in labellings.T]
    return term(members.sum(0)).sum() - 2 * np.mean(shared)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(("size", "heaviest"), [(3, 1), (3, 4), (12, 1), (12, 4)])
def test_no_move_or_merger_improves_a_descent(loss, size, heaviest):
    rng, term = np.random.default_rng(size), LOSSES[loss]
    centres = rng.uniform(0, size - 1, (30, 1))
    labellings = np.clip(rng.normal(centres, 0.4, (30, 15)).round(), 0, size - 1).astype(np.int16)
    weights = rng.integers(1, heaviest + 1, 30).astype(float)
    found = Descent(Labellings(labellings, weights, size), term, rng.integers(size, size=30)).run()
    labels, used = found.labels, np.unique(found.labels)
    assert found.loss == pytest.approx(plain_loss(term, labels, labellings, weights))
    moves = [np.where(np.arange(30) == row, c, labels) for row in range(30) for c in [*used, 99]]
    mergers = [np.where(labels == a, b, labels) for a in used for b in used]
    least = min(plain_loss(term, other, labellings, weights) for other in moves + mergers)
    assert least > found.loss - 1e-8


def scattered(size, n_members):
    """Narrow components, of which neighbours overlap; and a light one that reaches everywhere."""
    rng = np.random.default_rng(0)
    means, variances = rng.uniform(0, 100, (size, 2)), rng.uniform(0.5, 2, (size, 2))
    variances[0] = 1e4
    one = Ensemble.from_values(np.full(size, 1 / size), means, variances)
    return one.pick(np.zeros(n_members, int)), one


@pytest.mark.slow
@pytest.mark.parametrize("size", [20, 150])
def test_labels_follow_the_memberships(size, monkeypatch):
    monkeypatch.setattr(labelling, "_NEIGHBOURS", 16)
    ensemble, one = scattered(size, 1000)
    x = one.simulate(200, np.random.default_rng(1))[0]
    labels, chances = (
        labelling.member_labels(ensemble, Table(x), KEY),
        prediction.memberships(one, Table(x)),
    )
    counts = np.array([np.bincount(row, minlength=size) for row in labels])
    expected = 1000 * chances
    assert (abs(counts - expected) < 5 * np.sqrt(expected * (1 - chances)) + 3).all()
    assert abs(counts[:, 0].sum() - expected[:, 0].sum()) < 4 * np.sqrt(expected[:, 0].sum())


@pytest.mark.slow
def test_a_shortlist_that_misses_a_row_is_refused():
    """Forty components lie within the rows' box, and so have equally high ceilings."""
    means = np.r_[np.arange(40) * 30.0, 1e4 + np.arange(100) * 30][:, None]
    weights = np.r_[np.full(32, 1.0), np.full(108, 1e-12)]
    one = Ensemble.from_values(weights / weights.sum(), means, np.ones_like(means))
    labels = labelling.member_labels(one.pick(np.zeros(2, int)), Table(means[:40]), KEY)
    np.testing.assert_array_equal(labels[:, 0], np.arange(40))


def test_coclustering_in_strips(monkeypatch, capsys):
    monkeypatch.setattr(partitions, "_PIECE_VALUES", 500)
    ensemble, one = scattered(4, 3)
    x = one.simulate(60, np.random.default_rng(1))[0]
    chances = prediction.memberships(one, Table(x))
    with showing(True):
        together = partitions.coclustering(ensemble, Table(x))
    assert "Co-clustering" in capsys.readouterr().err
    np.testing.assert_allclose(together, np.maximum(chances @ chances.T, np.eye(60)), atol=1e-12)


@pytest.mark.slow
def test_partition_shows_progress(capsys):
    post = gm.sample(np.r_[np.arange(20.0), 100 + np.arange(20.0)], 2)
    with showing(True):
        np.testing.assert_array_equal(post.partition(), np.repeat([0, 1], 20))
    assert "Partitioning" in capsys.readouterr().err
