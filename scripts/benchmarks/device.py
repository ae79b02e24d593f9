"""One device: its ceilings, and jaxgmm beside the obvious JAX version and gmmx."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import core, tools
from benchmarks.tools import Settings, Shape, heading, row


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


def device(settings: Settings) -> None:
    on_cpu = jax.default_backend() == "cpu"
    flops, bandwidth = ceilings(settings, 1024 if on_cpu else 8192)
    print(f"\nCeilings: {flops / 1e9:,.0f} GFLOP/s in float32, {bandwidth / 1e9:,.0f} GB/s.")
    shapes = [Shape(1_000_000, 2, 8, 64), Shape(100, 1, 6, 65_536), *core.SHAPES[2:]]
    if on_cpu:
        shapes = [Shape(20_000, 2, 8, 4), core.SHAPES[0], core.SHAPES[2]][
            : 1 if settings.tiny else 3
        ]
    tools.found("gmmx")
    columns = (
        "label draws/s",
        "chain-sweeps/s",
        "share of floor",
        "Gibbs vs obvious JAX",
        "EM vs gmmx",
    )
    heading("Steady rates", "shape", *columns)
    for shape in shapes:
        n_rows, n_columns, n_components, n_chains = shape
        ours = core.nanoseconds("gibbs", shape, settings) / 1e9
        # Two products over the features, or reading the rows once for all chains.
        arithmetic = 2 * n_components * (n_columns + 1) * (n_columns + 2) / flops
        floor = max(arithmetic, 8 * (n_columns + 1) / bandwidth / n_chains)
        obvious = em_ratio = np.nan
        if n_rows > 100:
            x, few = (
                jnp.asarray(tools.clusters(shape, settings.seed), jnp.float32),
                min(n_chains, 8),
            )
            run = partial(obvious_sweeps, x, n_components, few)
            obvious = (
                tools.steady(lambda n, run=run: run(n).block_until_ready(), settings) / n_rows / few
            )
        if n_chains <= 8 and tools.found("gmmx"):
            em_ratio = core.nanoseconds("gmmx", shape, settings) / core.nanoseconds(
                "em", shape, settings
            )
        row(
            shape,
            f"{1 / ours:.2g}",
            f"{1 / ours / n_rows:.2g}",
            f"{floor / ours:.0%}",
            obvious / ours,
            em_ratio,
        )
