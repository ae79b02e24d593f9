"""HMC and jumps with the labels summed out."""

from dataclasses import dataclass

import exact
import geweke
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import blobs, z_scores
from jax import lax
from scipy import special

import jaxgmm as gm
from jaxgmm.kernels.blocked import BlockedSweep
from jaxgmm.kernels.marginal import coordinates, move
from jaxgmm.model.statistics import Statistics
from jaxgmm.model.unknown_count import UnknownCount
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import take
from jaxgmm.rows.arithmetic import DOUBLE
from jaxgmm.runs import budget, sampling, tuning

GAPS = np.array([[0, 0], [0, 1], [0, 0], [1, 0], [0, 0]], bool)
MODELS = {
    "full": {},
    "tied, with gaps": {"covariance_type": "tied"},
    "diag, t and noise": {"covariance_type": "diag", "family": "t", "noise": True},
    "spherical, independent means": {
        "covariance_type": "spherical",
        "prior": gm.Prior(mean_covariance=[3, 9]),
    },
    "unlike components": {"prior": gm.Prior([0.3, 2, 2], mean=[[0, 0], [3, 2], [3, 2]])},
}


@dataclass(frozen=True)
class MovesAlone(BlockedSweep):
    """A sweep would hide most of a move's error."""

    def step(self, key, state, target, arithmetic):
        def once(turn, state):
            own = state._replace(n_sweeps=turn.astype(np.int32))
            return self.move_marginally(random.offset_key(key, turn), own, target, arithmetic)[0]

        return lax.fori_loop(np.int32(0), np.int32(8), once, state), None


def p_value(name="full", kinds=(1, 2)):
    kernel, missing = gm.BlockedGibbs(3, **MODELS[name]), GAPS if "gaps" in name else None
    return geweke.smallest_p_value(kernel, missing, sweep=MovesAlone(), kinds=kinds, n_rounds=6)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_geweke(name):
    assert p_value(name) > 1e-4


@pytest.mark.slow
@pytest.mark.long
def test_geweke_catches_hmc_that_forgets_its_momentum(monkeypatch):
    leapfrog = move.leapfrog
    monkeypatch.setattr(move, "leapfrog", lambda f, a, b, p, *rest: leapfrog(f, a, b, 0 * p, *rest))
    assert p_value(kinds=(1, 0)) < 1e-8


@pytest.mark.parametrize(
    "options",
    [
        {"family": "t", "noise": True},
        pytest.param(
            {"fixed": {"means": np.eye(3, 2)}, "covariance_type": "diag"}, marks=pytest.mark.slow
        ),
        pytest.param(
            {"fixed": {"covariances": np.eye(2), "weights": [0.2, 0.3, 0.5]}},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_gradient_is_that_of_the_density_and_positions_round_trip(options):
    x = blobs([[0, 0], [2, 1]], size=10).round(1)
    x[::7, 1] = np.nan
    labels = np.r_[0, 1, np.full(18, -1)]
    target = gm.BlockedGibbs(3, **options).prepare(x, labels=labels).target
    model, rng = target.model, np.random.default_rng(0)
    free = coordinates.is_free(model)
    position, direction = rng.normal(size=(2, len(free))) / 2 * free

    @jax.jit
    def look(target, position):
        mode = take(geweke.any_marginal(target, [1, 0]).approximations, 0)
        frame = coordinates.Coordinates.of(target.model, mode.hyper, mode.statistics)
        like = target.model.blank()._replace(family=target.model.components.family)
        point = frame.evaluate(target, DOUBLE, position, like)
        log_gammas = jnp.log(frame.shapes[:3]) + position[:3] / frame.shapes[:3] ** 0.5
        return point, frame.position(target.model, point.parameters, log_gammas)

    with jax.enable_x64(True):
        (below, _), (point, back), (above, _) = (
            jax.device_get(look(target, position + step * direction)) for step in (-1e-5, 0, 1e-5)
        )
    slope = (above.log_density - below.log_density) / 2e-5
    assert point.gradient @ direction == pytest.approx(slope, rel=1e-5)
    np.testing.assert_allclose(back, position, atol=1e-9)


@pytest.fixture
def forced_moves(monkeypatch):
    """From the warm-up's own approximations, on tables that are far too small to need them."""
    monkeypatch.setattr(budget, "LARGE_PASS", 0)
    monkeypatch.setattr(sampling, "_SLOW", 0)
    monkeypatch.setattr(tuning, "_LEAST_GAIN", 0)
    monkeypatch.setattr(BlockedSweep, "traits", BlockedSweep().traits._replace(can_jump=False))


# The middle group joins one side or the other, and only a jump can move it.
GROUPS = np.repeat([[-10], [0.3], [10]], 4, axis=0) + np.tile([[-0.1], [0.1], [0], [0.05]], (3, 1))


def worst_z_between_modes():
    prior = gm.Prior(3, [0], 1e-4, 1, [[0.01]])
    post = gm.sample(GROUPS, 2, prior=prior, n_chains=64, n_draws=2000)
    assert post._trace.marginal.moves_in_cycle.all() and post._trace.modes is None
    return exact.Enumeration(GROUPS, 2, prior).worst_z(post, [[-10], [10]])


@pytest.mark.slow
@pytest.mark.usefixtures("forced_moves")
def test_tuned_moves_match_enumeration():
    assert worst_z_between_modes() < 4.5


@pytest.mark.slow
@pytest.mark.usefixtures("forced_moves", "fresh_programs")
@pytest.mark.long
def test_enumeration_catches_jumps_that_ignore_the_modes_masses(monkeypatch):
    of = coordinates.Coordinates.of
    monkeypatch.setattr(
        coordinates.Coordinates,
        "of",
        lambda *a, **k: of(*a, **k)._replace(log_constant=jnp.zeros(())),
    )
    assert worst_z_between_modes() > 10


def worst_z_between_counts():
    """Groups so tight that a new component would hardly ever catch one by chance."""
    x, counts = np.array([[-1.0], [-0.99], [0.0], [0.01], [1.2], [1.21]]), [1, 2, 3, 4]
    prior = gm.Prior(0.7, [0], 1e-4, 1, [[0.05]])
    post = gm.sample(x, counts, prior=prior, n_chains=128, n_draws=1000)
    clusters = post._trace.marginal.approximations.statistics.counts > 0
    assert post._trace.marginal.moves_in_cycle.all() and len(set(clusters.sum(1))) > 1
    chances = special.softmax([exact.Enumeration(x, k, prior).log_evidence for k in counts])
    return z_scores((post.n_components_drawn[..., None] == counts).mean(1), chances).max()


@pytest.mark.slow
@pytest.mark.usefixtures("forced_moves")
@pytest.mark.long
def test_jumps_that_change_k_match_enumeration():
    assert worst_z_between_counts() < 4.5


@pytest.mark.slow
@pytest.mark.usefixtures("forced_moves", "fresh_programs")
@pytest.mark.long
def test_enumeration_catches_jumps_that_miscount_the_orders_of_k_components(monkeypatch):
    log_joint = UnknownCount.log_joint
    monkeypatch.setattr(
        UnknownCount, "log_joint", lambda *a: log_joint(*a) - jnp.log(a[1].alive.sum(dtype=float))
    )
    assert worst_z_between_counts() > 10


@pytest.mark.slow
@pytest.mark.long
def test_both_kinds_of_jump_agree_under_the_default_prior(request):
    """Each component's own prior values differ between these modes, and must go along."""
    x = blobs([-30, 1, 30], size=15)

    def shares():
        post = gm.sample(x, 2, n_chains=64, n_draws=4000)
        return (post.means[..., 0].min(2) < -25).mean(1)

    by_labels = shares()
    request.getfixturevalue("forced_moves")
    assert 0.05 < by_labels.mean() < 0.95
    assert z_scores(shares(), by_labels.mean(), by_labels.std() / 8) < 4.5


OVERLAPPING = np.r_[blobs([0], size=5000), blobs([2], size=15_000, seed=1)]


@pytest.mark.slow
@pytest.mark.long
def test_the_warm_up_switches_hmc_on_where_it_pays_and_a_file_keeps_it(tmp_path):
    post = gm.sample(OVERLAPPING, 2)
    assert post.diagnose().ok and post.thin == 1 and post._trace.marginal.moves_in_cycle[0] == 1
    gm.sample(OVERLAPPING, 2, n_draws=333).save(tmp_path / "part")
    np.testing.assert_array_equal(gm.load(tmp_path / "part").resume(667).means, post.means)
    assert gm.sample(blobs([0, 9], size=10_000), 2)._trace.marginal is None


@pytest.mark.slow
@pytest.mark.long
def test_without_a_warm_up_a_step_is_one_plain_sweep():
    x = blobs([-10, 0, 10], size=20)
    assert gm.sample(x, 2, n_warmup=1, n_draws=2)._trace.modes is not None
    assert gm.sample(x, 2, n_warmup=0, n_draws=2)._trace.moves == (None, None)


@pytest.mark.parametrize("seed", range(3))
def test_modes_are_proposed_with_the_stated_odds(seed):
    shares = np.r_[np.random.default_rng(seed).dirichlet(np.ones(3)), 0].astype(np.float32)
    choose = jax.vmap(jax.vmap(move.another_mode, (None, None, 0)), (None, 0, None))
    uniforms = (np.arange(10_000, dtype=np.float32) + 0.5) / 10_000
    there, log_odds = jax.device_get(
        choose(jnp.asarray(shares), np.arange(3, dtype=np.int32), uniforms)
    )
    chances, here = (there[..., None] == np.arange(4)).mean(1), np.arange(3)[:, None]
    assert not chances.diagonal().any() and not chances[:, 3].any()
    np.testing.assert_allclose(
        np.exp(log_odds), chances[there, here] / chances[here, there], rtol=0.02
    )


def test_with_fixed_weights_the_concentration_does_not_weigh_modes():
    def difference(concentration):
        kernel = gm.BlockedGibbs(2, prior=gm.Prior(concentration), fixed={"weights": [0.5, 0.5]})
        model = kernel.prepare(blobs([0], size=80)).target.model
        counts = np.array([[80, 0.001], [70, 10]])
        statistics = Statistics(counts, counts, np.zeros((2, 2, 1)), counts[..., None, None])
        at_each = jax.jit(jax.vmap(coordinates.Coordinates.of, (None, None, 0)))
        with jax.enable_x64(True):
            return np.diff(at_each(model, model.first_hyper, statistics).log_constant)

    assert difference(0.05) == pytest.approx(difference(100))
