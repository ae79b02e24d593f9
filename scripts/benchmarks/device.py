"""One device: its ceilings, jaxgmm beside the obvious JAX version and gmmx, and other settings."""

from contextlib import AbstractContextManager
from functools import cache, partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxgmm as gm
from benchmarks import core, tools
from benchmarks.samplers import quietly
from benchmarks.tools import Settings, Shape, heading, row
from jaxgmm.numerics import hardware

SMALL, TALL, WIDE = Shape(100, 1, 6, 65_536), Shape(10**6, 2, 8, 64), Shape(10**5, 16, 16, 16)
THIN = 10
_GRAPHS = "xla_gpu_enable_command_buffer"
VARIANTS = {
    "as shipped": ({}, (SMALL, TALL, WIDE)),
    "loops in CUDA graphs": (
        {"compiler_options": ((_GRAPHS, "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,CONDITIONAL,WHILE"),)},
        (TALL, WIDE),
    ),
    "no CUDA graphs": ({"compiler_options": ((_GRAPHS, ""),)}, (WIDE,)),
    "no Pallas kernel": ({"kernel_sums": 0}, (SMALL, TALL)),
    "matrix products": ({"fused_features": 0, "fused_components": 0}, (TALL,)),
    "blocks of 256 rows": ({"block_rows": 256}, (WIDE,)),
    "blocks of 4,096 rows": ({"block_rows": 4096}, (WIDE,)),
    "batches that fit the L2 cache": ({"scores": 2**22}, (WIDE,)),
}
"""Changes to the settings in `hardware`, and the shapes that each could help."""


@partial(jax.jit, static_argnums=(1, 2))
def obvious_sweeps(x: jax.Array, n_components: int, n_chains: int, n_sweeps: int) -> jax.Array:
    """`vmap`, `einsum` over [N, K, D] and `categorical`; the parameters are only re-estimated."""
    identity = jnp.eye(x.shape[1])

    def sweep(key: jax.Array, step: int, state: tuple) -> tuple:
        weights, means, covariances = state
        offsets = x[:, None] - means
        distances = jnp.einsum("nki,kij,nkj->nk", offsets, jnp.linalg.inv(covariances), offsets)
        logits = jnp.log(weights) - (distances + jnp.linalg.slogdet(covariances)[1]) / 2
        members = jax.nn.one_hot(
            jax.random.categorical(jax.random.fold_in(key, step), logits), n_components
        )
        counts = members.sum(0) + 1
        scatter = jnp.einsum("nk,nki,nkj->kij", members, offsets, offsets) + identity
        return (
            counts / counts.sum(),
            members.T @ x / counts[:, None],
            scatter / counts[:, None, None],
        )

    def chain(key: jax.Array) -> jax.Array:
        start = jnp.ones(n_components), x[:n_components], jnp.tile(identity, (n_components, 1, 1))
        return jax.lax.fori_loop(0, n_sweeps, partial(sweep, key), start)[1]

    return jax.vmap(chain)(jax.random.split(jax.random.key(0), n_chains))


def ceilings(settings: Settings, side: int) -> tuple[float, float]:
    """Float32 operations a second at full precision, and bytes a second."""
    square, long = jnp.ones((side, side)), jnp.ones(16 * side**2)
    multiply, shift = jax.jit(partial(jnp.matmul, precision="highest")), jax.jit(lambda a: a + 1)
    product = tools.warm_seconds(lambda: multiply(square, square).block_until_ready(), settings)
    stream = tools.warm_seconds(lambda: shift(long).block_until_ready(), settings)
    return 2 * side**3 / product, 2 * long.nbytes / stream


@cache
def _problem(shape: Shape, seed: int) -> tuple[np.ndarray, gm.Mixture]:
    """Rows and a start, so that no search compiles."""
    x, labels = tools.labelled_clusters(shape, seed, 3)
    means = [x[labels == k].mean(0) for k in np.resize(np.unique(labels), shape.n_components)]
    return x, gm.Mixture(np.ones(len(means)) / len(means), means, np.eye(shape.n_columns))


def _sweeps(shape: Shape, seed: int, n_draws: int) -> None:
    x, start = _problem(shape, seed)
    options = {"init": start, "n_chains": shape.n_chains, "n_warmup": 0, "thin": THIN, "devices": 1}
    quietly(x, shape.n_components, n_draws=n_draws, **options)


def _sweep_seconds(shape: Shape, settings: Settings) -> float:
    """Of all chains, with every tenth draw brought to the host."""
    return tools.steady(partial(_sweeps, shape, settings.seed), settings) / THIN


def _em_steps(shape: Shape, seed: int, n_steps: int) -> None:
    x, start = _problem(shape, seed)
    gm.fit(x, shape.n_components, init=start, tol=0, max_iter=n_steps, devices=1)


def _varied(name: str) -> AbstractContextManager:
    changes = VARIANTS[name][0]
    plain, hopper = (kind._replace(**changes) for kind in (hardware.ACCELERATOR, hardware.HOPPER))
    return mock.patch.multiple(hardware, CPU=plain, ACCELERATOR=plain, HOPPER=hopper)


TRIALS = [(name, shape) for name, (_, shapes) in VARIANTS.items() for shape in shapes]


def compile_trial(number: int) -> None:
    """Many processes can do this at once, and leave the programs on disk for the timings."""
    name, shape = TRIALS[number]
    with _varied(name):
        _sweeps(_sized(shape), 0, 10)
        if name == "as shipped" and shape != SMALL:
            _em_steps(_sized(shape), 0, 100)


def _sized(shape: Shape) -> Shape:
    """Far smaller, if there is only a CPU."""
    if jax.default_backend() != "cpu":
        return shape
    return shape._replace(n_rows=max(shape.n_rows // 25, 100), n_chains=min(shape.n_chains, 16))


def device(settings: Settings) -> None:
    flops, bandwidth = ceilings(settings, 1024 if jax.default_backend() == "cpu" else 8192)
    print(f"\nCeilings: {flops / 1e9:,.0f} GFLOP/s in float32, {bandwidth / 1e9:,.0f} GB/s.")
    tools.found("gmmx")
    rates = "label draws/s", "chain-sweeps/s", "share of floor"
    heading("Steady rates", "shape", *rates, "Gibbs vs obvious JAX", "EM vs gmmx")
    for shape in map(_sized, [TALL] if settings.tiny else [SMALL, TALL, WIDE]):
        n_rows, n_columns, n_components, n_chains = shape
        x, _ = _problem(shape, settings.seed)
        ours = _sweep_seconds(shape, settings) / n_chains
        # Two products over the features, or reading the rows once for all chains.
        arithmetic = 2 * n_components * (n_columns + 1) * (n_columns + 2) / flops
        floor = n_rows * max(arithmetic, 8 * (n_columns + 1) / bandwidth / n_chains)
        few = max(min(n_chains, 2**28 // (x.size * n_components)), 1)  # as many as it has room for
        run = partial(obvious_sweeps, jnp.asarray(x, jnp.float32), n_components, few)
        obvious = tools.steady(lambda n, run=run: run(n).block_until_ready(), settings) / few
        em_ratio = np.nan
        if tools.found("gmmx") and n_rows > SMALL.n_rows:  # one run on each side
            em = tools.steady(partial(_em_steps, shape, settings.seed), settings)
            em_ratio = core.nanoseconds("gmmx", shape, settings) * n_rows / 1e9 / em
        cells = f"{n_rows / ours:.2g}", f"{1 / ours:.2g}", f"{floor / ours:.0%}"
        row(shape, *cells, obvious / ours, em_ratio)


def variants(settings: Settings) -> None:
    """Without a GPU, the CPU takes a GPU's sizes and passes, which only shows that they run."""
    heading("Settings for an accelerator", "setting", "shape", "ms a sweep", "speed-up")
    shipped: dict[Shape, float] = {}
    for name, shape in TRIALS:
        if shape == TALL or not settings.tiny:
            with _varied(name):
                seconds = _sweep_seconds(_sized(shape), settings)
            row(name, _sized(shape), seconds * 1e3, shipped.setdefault(shape, seconds) / seconds)
