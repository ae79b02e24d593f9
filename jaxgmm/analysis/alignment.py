"""Give components the same meaning in every draw, by Stephens's relabelling algorithm.

Each draw is permuted so that its classification probabilities at some points lie closest, in
Kullback-Leibler divergence, to their average over draws. This tells components apart by anything
that affects classification, and an empty component, however wild, counts for nothing.
"""

from dataclasses import replace

import jax
import numpy as np

from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.data.blocks import Block
from jaxgmm.data.layout import Layout, make_blocks
from jaxgmm.data.table import Table
from jaxgmm.model.parameters import DEAD, Parameters
from jaxgmm.model.structures import Structure
from jaxgmm.numerics import hardware
from jaxgmm.numerics.arrays import ceil_div, ceil_power_of_two, namespace, pieces, repeat, take
from jaxgmm.rows.arithmetic import Arithmetic
from jaxgmm.rows.scores import make_scorer, score
from jaxgmm.runtime.programs import Program
from jaxgmm.runtime.progress import counted
from jaxgmm.runtime.threads import in_threads, worker_count
from jaxgmm.shapes import Array, Bool, Float, Int, NDArray

_REFERENCE_DRAWS = 512
_MOST_ROUNDS = 20


def find_orders(
    ensemble: Ensemble,
    occupied: Bool[NDArray, "C S K"],
    log_likelihood: Float[NDArray, "C S"],
    exchangeable: Int[NDArray, " K"],
    init: Parameters | None,
    is_typical: Bool[NDArray, "C S"] | None = None,
) -> Int[NDArray, "C S K"]:
    """For each draw, which of its components takes each place. Only exchangeable ones move.

    Places follow `init`, if there is one, and otherwise `usual_order`. If some draws are marked as
    typical, those alone say what each place means.
    """
    ensemble, size = ensemble.without_backgrounds().without_groups(), ensemble.n_components
    n_points = int(np.clip(32 * size, 128, 1024))
    n_features = ensemble.structure.n_features(ensemble.n_columns)
    kind = hardware.of_device(device := ensemble.device_for(n_points))
    # On an accelerator, the probabilities stay there, in float64.
    room = min(kind.features // 8, 2**25) if kind.is_accelerator else kind.features
    group_size = max(room // (max(n_points, n_features // 4) * size), 1)
    if kind.is_accelerator:
        group_size = min(group_size, ceil_power_of_two(ensemble.size))
    typical = np.arange(ensemble.size) if is_typical is None else np.flatnonzero(is_typical)
    n_reference = min(_REFERENCE_DRAWS, max(2**24 // (n_points * size), 16), len(typical))
    chosen = typical[np.linspace(0, len(typical) - 1, n_reference).round().astype(int)]
    sample, in_use = ensemble.pick(chosen), ensemble.gather(occupied, chosen)
    points = _probe_points(sample, in_use, n_points)
    block = take(make_blocks(Table(points), ensemble.units, Layout(n_points)), 0)
    static = ensemble.structure, ensemble.arithmetic
    program = Program(_classify, static, device, kind, threaded=True, brief=ensemble.size < 10**5)

    def classify(members: NDArray, average: NDArray) -> tuple[Array, Array]:
        parameters = ensemble.gather(ensemble.parameters, np.resize(members, group_size))
        return program(parameters, block, average)

    def probabilities(members: NDArray) -> Float[NDArray, "group K points"]:
        return jax.device_get(classify(members, blank)[0])[: len(members)]

    def orders_of(members: NDArray) -> Int[NDArray, "group K"]:
        return _assign(jax.device_get(classify(members, average)[1])[: len(members)], exchangeable)

    def groups(members: NDArray) -> list[NDArray]:
        return np.split(members, range(group_size, len(members), group_size))

    blank = np.ones((size, n_points))
    known = np.concatenate([probabilities(members) for members in groups(chosen)])
    average, orders = known[ensemble.gather(log_likelihood, chosen).argmax()], np.empty(0, int)
    for _ in range(_MOST_ROUNDS):
        previous, orders = orders, _assign(_gains(known, average), exchangeable)
        average = np.take_along_axis(known, orders[..., None], 1).mean(0)
        if np.array_equal(previous, orders):
            break
    if init is None:
        means = np.median(np.take_along_axis(sample.parameters.means, orders[..., None], 1), 0)
        is_rare = np.take_along_axis(in_use, orders, 1).mean(0) < 0.5
        average = average[usual_order(means, is_rare, exchangeable)]
    else:
        init = init._replace(family=init.family.without_backgrounds(), groups=None)
        at_start = jax.device_get(program(repeat(init, group_size), block, blank)[0])[0]
        average = average[_assign(_gains(average[None], at_start), exchangeable)[0]]
    found, every = [], groups(np.arange(ensemble.size))
    for part in counted("Aligning", pieces((len(every),), 16 * worker_count(kind))):
        found += in_threads(orders_of, every[part], worker_count(kind))
    return np.concatenate(found).reshape(occupied.shape)


def find_cluster_orders(
    ensemble: Ensemble,
    occupied: Bool[NDArray, "C S K"],
    log_likelihood: Float[NDArray, "C S"],
    is_typical: Bool[NDArray, "C S"],
) -> Int[NDArray, "C S K"]:
    """For an unknown K: the clusters alone are aligned, and a typical draw's come first."""
    orders = np.argsort(~occupied, axis=2, kind="stable")
    width = 4 * ceil_div(
        occupied.sum(2).max(initial=1), 4
    )  # in steps, so that few programs compile
    front = orders[..., :width]
    clusters, holds_rows = (
        ensemble.parameters.of_components(front),
        np.take_along_axis(occupied, front, 2),
    )
    log_weights = np.where(holds_rows, clusters.log_weights, DEAD)
    ensemble = replace(ensemble, parameters=clusters._replace(log_weights=log_weights))
    alike = np.zeros(front.shape[2], int)
    among = find_orders(ensemble, holds_rows, log_likelihood, alike, None, is_typical)
    orders[..., :width] = np.take_along_axis(front, among, 2)
    return orders


def usual_order(
    means: Float[NDArray, "K D"], is_empty: Bool[NDArray, " K"], exchangeable: Int[NDArray, " K"]
) -> Int[NDArray, " K"]:
    """Which component takes each place: by ascending first mean, with the empty ones last.

    Later columns break ties. Only components with equal numbers change places.
    """
    order = np.empty(len(exchangeable), int)
    order[np.argsort(exchangeable, kind="stable")] = np.lexsort(
        [*means.T[::-1], is_empty, exchangeable]
    )
    return order


def _probe_points(sample: Ensemble, in_use: Bool[NDArray, "S K"], count: int) -> NDArray:
    """Simulated rows, in which small components are over-represented and empty ones absent."""
    log_weights = np.where(in_use, np.maximum(sample.parameters.log_weights, -50) / 2, DEAD)
    evened = replace(sample, parameters=sample.parameters._replace(log_weights=log_weights))
    return evened.simulate(count, np.random.default_rng(0))[0]


def _classify(
    structure: Structure,
    arithmetic: Arithmetic,
    parameters: Parameters,
    block: Block,
    average: Float[Array, "K points"],
) -> tuple[Float[Array, "S K points"], Float[Array, "S K K"]]:
    def under_one(member: Parameters) -> Array:
        scorer = make_scorer(structure, arithmetic, member)
        return score(structure, scorer, block).scores.probabilities

    probabilities = jax.vmap(under_one)(parameters)
    return probabilities, _gains(probabilities, average)


def _gains(
    probabilities: Float[Array, "S K points"], average: Float[Array, "K points"]
) -> Float[Array, "S K K"]:
    """For each draw, place and component."""
    logs = namespace(average).log(average + 1e-6)
    flat = probabilities.reshape(-1, logs.shape[1]) @ logs.T
    return flat.reshape(-1, len(logs), len(logs)).swapaxes(1, 2)


def _assign(
    gains: Float[NDArray, "S K K"], exchangeable: Int[NDArray, " K"]
) -> Int[NDArray, "S K"]:
    gains = gains - 1e9 * (exchangeable[:, None] != exchangeable)
    places = gains.argmax(1)
    orders = places.argsort(1).astype(np.int16)
    # Where no two components prefer the same place, those places are the optimum.
    contested = (np.sort(places, 1) != np.arange(places.shape[1])).any(1)
    for draw in np.flatnonzero(contested):
        from scipy.optimize import linear_sum_assignment  # a slow import, and seldom needed

        orders[draw] = linear_sum_assignment(gains[draw], maximize=True)[1]
    return orders
