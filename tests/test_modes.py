"""Finding the right mode, moving between modes, and an unknown number of components."""

import exact
import geweke
import numpy as np
import pytest
from benchmarks.modes import twenty_clusters
from helpers import blobs, load

import jaxgmm as gm
from jaxgmm.kernels import jumps
from jaxgmm.kernels.blocked import BlockedSweep

pytestmark = pytest.mark.slow

# Three groups and two components: the middle group joins one side or the other, and never moves.
GROUPS = np.array([-10.1, -9.9, -10, -10.05, 0.2, 0.4, 0.3, 0.25, 9.9, 10.1, 10, 10.05])[:, None]
TIGHT = gm.Prior(3, [0], 1e-4, 1, [[0.01]])
UNEQUAL = gm.Prior([0.5, 1, 2], mean=[[0, 0], [2, 3], [4, 1]])


def test_every_chain_finds_the_main_gvhd_mode():
    x = load("gvhd_pos.csv", ["CD4", "CD8b", "CD3", "CD8"])
    runs = [gm.sample(x, 5, seed=seed, n_warmup=100, n_draws=100) for seed in range(20)]
    assert sum(abs(post.log_likelihood.mean(1) + 209_490).max() < 15 for post in runs) >= 19


@pytest.mark.parametrize("n_columns", [2, 10])
@pytest.mark.long
def test_every_chain_finds_twenty_unequal_clusters(n_columns):
    truth = twenty_clusters(n_columns, seed=0)
    x = truth.simulate(10_000, seed=0)
    post = gm.sample(x, 20, n_warmup=20, n_draws=20)
    distances = np.linalg.norm(post.means.mean(1)[:, :, None] - truth.means, axis=-1)
    assert distances.min(1).max() < 1


@pytest.mark.parametrize(
    ("method", "concentration"), [("blocked", 3), ("blocked", [3, 6]), ("collapsed", 3)]
)
@pytest.mark.long
def test_separate_modes_are_visited_in_proportion(method, concentration):
    prior = gm.Prior(concentration, TIGHT.mean, TIGHT.mean_precision, TIGHT.dof, TIGHT.scale)
    post = gm.sample(GROUPS, 2, method=method, prior=prior, n_chains=64)
    assert post._trace.modes is not None
    truth = exact.Enumeration(GROUPS, 2, prior)
    assert truth.worst_z(post, [[-10], [10]]) < 4.5
    np.testing.assert_allclose(post.coclustering(), truth.coclustering(), atol=0.03)


def test_without_jumps_those_modes_are_not(monkeypatch):
    monkeypatch.setattr(BlockedSweep, "traits", BlockedSweep().traits._replace(can_jump=False))
    post = gm.sample(GROUPS, 2, prior=TIGHT, n_chains=64, n_draws=150)
    narrow_on_the_left = (
        np.take_along_axis(
            post.means[..., 0], post.covariances[..., 0, 0].argmin(-1)[..., None], -1
        )
        < 0
    )
    assert np.median(narrow_on_the_left.std(1)) == 0


def worst_z_among_numbers_of_clusters():
    x, prior = (
        np.array([[-2.1], [-1.9], [0.2], [0.0], [1.9], [2.2]]),
        gm.Prior(0.2, [0], 0.05, 4, [[0.8]]),
    )
    post = gm.sample(x, 4, prior=prior, n_chains=512)
    assert len(set((post._trace.modes.parameters.log_weights > -6).sum(1))) > 1
    return exact.Enumeration(x, 4, prior).worst_z(post, [[-2], [1]])


@pytest.mark.long
def test_jumps_between_numbers_of_clusters_match_enumeration():
    assert worst_z_among_numbers_of_clusters() < 4.5


@pytest.mark.usefixtures("fresh_programs")
@pytest.mark.long
def test_enumeration_catches_a_jump_that_ignores_its_proposal_density(monkeypatch):
    monkeypatch.setattr(jumps, "logsumexp", lambda logs: 0.0)
    assert worst_z_among_numbers_of_clusters() > 10


@pytest.mark.parametrize("prior", [gm.Prior(None), UNEQUAL], ids=["learned concentration", "swaps"])
def test_geweke_with_jumps_and_a_learned_prior(prior):
    assert geweke.smallest_p_value(gm.BlockedGibbs(3, prior=prior), jumps=True) > 1e-4


def test_geweke_catches_a_jump_that_is_always_accepted(monkeypatch):
    monkeypatch.setattr(jumps, "_log_importance", lambda *arguments: (0.0, np.ones(2, bool)))
    assert geweke.smallest_p_value(gm.BlockedGibbs(3, prior=UNEQUAL), jumps=True) < 1e-8


@pytest.mark.long
def test_spare_components_empty_from_the_default_start():
    post = gm.sample(blobs([[0, 0], [8, 0], [0, 8]], size=1000), 12, prior=gm.Prior(None))
    assert np.bincount(post.n_occupied.ravel()).argmax() == 3
    weights = post.weights.mean((0, 1))
    np.testing.assert_allclose(weights[:3], 1 / 3, atol=0.02)
    assert "weight[2]" in post.summary() and "weight[3]" not in post.summary()


@pytest.mark.long
def test_pruning_keeps_clusters_that_only_the_whole_table_tells_apart():
    x = blobs([0, 1.4, 12], size=60_000)
    post = gm.sample(x, 5, prior=gm.Prior(0.01), n_chains=2, n_warmup=20, n_draws=20)
    assert ((post.weights > 0.01).sum(-1) == 3).all()


class StaleSweep(BlockedSweep):
    """Learns the prior from parameters that a jump or a swap has left behind."""

    def relabel(self, *arguments):
        *relabelled, _ = super().relabel(*arguments)
        return *relabelled, False


@pytest.mark.long
def test_geweke_catches_a_prior_learned_from_stale_parameters():
    kernel = gm.BlockedGibbs(3, prior=UNEQUAL)
    assert geweke.smallest_p_value(kernel, jumps=True, sweep=StaleSweep()) < 1e-8
