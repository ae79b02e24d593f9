"""What a NumPyro function shows by trial: its sites, its symmetry, and a start inside it."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from numpyro import handlers
from numpyro.distributions import biject_to, constraints

from jaxgmm.kernels.hmc.coordinates import Frame
from jaxgmm.kernels.hmc.functions import FunctionCoordinates, Site, is_latent
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.statistics import Statistics, complete_log_likelihood
from jaxgmm.model.structures import Full
from jaxgmm.model.target import Target
from jaxgmm.numerics import hardware
from jaxgmm.numerics.arrays import is_traced, usual_promotion
from jaxgmm.runtime.devices import choose_device
from jaxgmm.runtime.programs import Program, own_settings
from jaxgmm.shapes import Array, Float, Int, NDArray

# Supports that look the same to every component, so that a permuted value stays inside.
_SYMMETRIC_SUPPORTS = (
    constraints.real,
    constraints.positive,
    constraints.unit_interval,
    constraints.simplex,
    constraints.positive_definite,
    constraints.lower_cholesky,
    constraints.corr_cholesky,
    constraints.corr_matrix,
)


def read_function(function: Callable, n_components: int, n_columns: int) -> FunctionCoordinates:
    """Find the function's sites, and by trial which of them belong to components."""
    plain = FunctionCoordinates(function, n_components, n_columns, _find_sites(function))
    with own_settings():
        traced = jax.make_jaxpr(lambda z: plain.user_values(z, None))(
            [np.zeros(s.free_shape) for s in plain.sites]
        )
    text = re.sub("0x[0-9a-f]+", "", str(traced)).encode()
    constants = b"".join(np.asarray(constant).tobytes() for constant in traced.consts)
    digest = hashlib.sha256(text + constants).digest()
    return _with_symmetry(replace(plain, fingerprint=digest))


@lru_cache(maxsize=32)
def _with_symmetry(plain: FunctionCoordinates) -> FunctionCoordinates:
    rng, same = np.random.default_rng(0), np.arange(plain.n_components)
    # A rotation and one transposition generate every permutation.
    orders = np.array([same, np.roll(same, 1), np.r_[same[1::-1], same[2:]]])
    position = [rng.uniform(-1, 1, site.free_shape) for site in plain.sites]
    best = plain
    for plan in _plans(plain):
        candidate = replace(plain, per_component=plan)
        values, densities = jax.device_get(_small_program(_probe, candidate)(position, orders))
        _check_values(*(part[0] for part in values))
        follows = [np.allclose(part, part[0][orders], rtol=1e-9, atol=0) for part in values]
        if all(follows) and np.ptp(densities) < 1e-8:
            return replace(candidate, exchangeable=True)
        if follows[1] and not best.per_component:
            best = candidate
        if all(follows):
            break
    return best


def _probe(coordinates: FunctionCoordinates, position: list, orders: Int[Array, "3 K"]) -> tuple:
    return jax.vmap(partial(coordinates.user_values, position))(orders)


def _check_values(weights: NDArray, means: NDArray, covariances: NDArray) -> None:
    if not abs(weights.sum() - 1) < 1e-5 or weights.min() < 0:
        raise ValueError(f"The prior function returned weights {weights}, which do not sum to 1.")
    symmetric = np.allclose(covariances, covariances.swapaxes(1, 2))
    if not (symmetric and (np.linalg.eigvalsh(covariances) > 0).all()):
        raise ValueError("The prior function returned covariances that are not positive definite.")


def _find_sites(function: Callable) -> tuple[Site, ...]:
    sites = []

    def note(site: dict) -> Array | None:
        if not is_latent(site):
            return None
        support, shape = site["fn"].support, site["fn"].shape(site["kwargs"]["sample_shape"])
        if support.is_discrete:
            raise ValueError(f"The prior's site {site['name']!r} is discrete; HMC cannot move it.")
        transform = biject_to(support)
        while hasattr(support, "base_constraint"):
            support = support.base_constraint
        sites.append(
            Site(
                site["name"],
                shape,
                transform.inverse_shape(shape),
                _name_support(support),
                support.event_dim == len(shape) == 2,
            )
        )
        return transform(jnp.zeros(sites[-1].free_shape))

    with own_settings(), usual_promotion():
        jax.eval_shape(lambda: (handlers.substitute(function, substitute_fn=note)(), None)[1])
    if not sites:
        raise ValueError("The prior function has no numpyro.sample site, so nothing is random.")
    return tuple(sites)


def _name_support(support: constraints.Constraint) -> tuple | None:
    if any(support is known for known in _SYMMETRIC_SUPPORTS):
        return (repr(support),)
    bounds = [
        getattr(support, side) for side in ("lower_bound", "upper_bound") if hasattr(support, side)
    ]
    if not bounds or is_traced(bounds) or any(np.ptp(np.asarray(bound)) for bound in bounds):
        return None
    return type(support).__name__, *(np.ravel(bound)[0].item() for bound in bounds)


def _plans(coordinates: FunctionCoordinates) -> list[tuple[tuple[str, ...], ...]]:
    """Ways in which the sites might be per component. A wrong guess only wastes the move."""
    k, alike, stacked = coordinates.n_components, defaultdict(list), []
    for site in coordinates.sites:
        if site.support is not None:
            alike[site.shape, site.support].append(site.name)
            if site.shape[:1] == (k,) and not site.is_one_matrix:
                stacked.append(site.name)
    families = [tuple(names) for names in alike.values() if len(names) == k > 1]
    others = [(name,) for name in stacked if not any(name in family for family in families)]
    every = tuple((name,) for name in stacked)
    # When D equals K, a vector that all components share looks as if it had a row for each.
    but_one = (
        [every[:i] + every[i + 1 :] for i in range(len(every))]
        if k == coordinates.n_columns
        else []
    )
    return list(dict.fromkeys([every, (*families, *others), *but_one]))


def nearest_positions(
    coordinates: FunctionCoordinates, starts: Parameters, target: Target
) -> list[Float[NDArray, "C ..."]]:
    """For each chain, the position whose mixture is closest to its start."""
    origin = coordinates.origin(starts, target)
    sizes = np.cumsum([value.size for value in origin])
    mismatch = _small_program(_mismatch, coordinates)

    def unflatten(flat: NDArray) -> list[NDArray]:
        parts = np.split(flat.reshape(-1, sizes[-1]), sizes[:-1], axis=1)
        return [p.reshape(len(p), *o.shape) for o, p in zip(origin, parts, strict=True)]

    def objective(flat: NDArray) -> tuple[float, NDArray]:
        value, slopes = jax.device_get(mismatch(unflatten(flat), starts, target))
        slope = np.hstack([slope.reshape(len(starts.means), -1) for slope in slopes]).ravel()
        sound = np.isfinite(value) and np.isfinite(slope).all()
        return (value, slope) if sound else (1e100, np.zeros_like(slope))

    flat = np.zeros(len(starts.means) * sizes[-1])
    options = {"maxiter": 1000, "ftol": 1e-13, "gtol": 1e-7}
    return unflatten(
        scipy.optimize.minimize(objective, flat, jac=True, method="L-BFGS-B", options=options).x
    )


def _mismatch(
    coordinates: FunctionCoordinates, positions: list, starts: Parameters, target: Target
) -> tuple[Array, list]:
    def cross_entropy(position: list, start: Parameters) -> Array:
        frame = Frame(start, np.arange(coordinates.n_components), target.model.first_hyper)
        parameters, log_prior = coordinates.evaluate(position, frame, target)
        shares = jnp.maximum(jnp.exp(start.log_weights), 0.1 / target.data.total_weight)
        scatter = shares[:, None, None] * Full().dense_covariance(
            start.whitener, coordinates.n_columns
        )
        # A fixed weight of zero would swamp every other term.
        parameters = parameters._replace(log_weights=jnp.maximum(parameters.log_weights, -700))
        fit = complete_log_likelihood(
            Full(), parameters, Statistics(shares, shares, start.means, scatter)
        )
        # A trace of the prior settles the sites that the start says nothing about.
        return -fit - 1e-6 * log_prior

    return jax.value_and_grad(lambda p: jax.vmap(cross_entropy)(p, starts).sum())(positions)


def _small_program(function: Callable, coordinates: FunctionCoordinates) -> Program:
    device = choose_device(0, np.inf)
    return Program(function, (coordinates,), device, hardware.of_device(device), brief=True)
