"""A prior given as a NumPyro function, in NumPyro's own coordinates."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.infer.util import log_density

from jaxgmm.kernels.hmc.coordinates import Frame
from jaxgmm.model.parameters import Parameters, standard_parameters
from jaxgmm.model.structures import Full
from jaxgmm.model.target import Target
from jaxgmm.numerics.arrays import usual_promotion
from jaxgmm.shapes import Array, Int


class Site(NamedTuple):
    name: str
    shape: tuple[int, ...]
    free_shape: tuple[int, ...]
    support: tuple | None
    """Names a support that looks the same to every component; None for any other."""
    is_one_matrix: bool


@dataclass(frozen=True)
class FunctionCoordinates:
    """NumPyro's own unconstrained coordinates, in the user's units."""

    function: Any
    """None for a run that was loaded without it."""
    n_components: int
    n_columns: int
    sites: tuple[Site, ...]
    per_component: tuple[tuple[str, ...], ...] = ()
    """What a swap permutes: one site along its first axis, or K sites among themselves."""
    exchangeable: bool = False
    fingerprint: bytes = b""
    """Of the function's computation, as values that it captures may change between calls."""

    def origin(self, anchor: Parameters, target: Target) -> list[Array]:
        return [np.zeros(site.free_shape) for site in self.sites]

    def evaluate(
        self, position: list[Array], frame: Frame, target: Target
    ) -> tuple[Parameters, Array]:
        values, density = self.user_values(position, frame.order)
        parameters = standard_parameters(Full(), target.data.columns.units, *values)
        return target.model.held(parameters), density

    @usual_promotion()
    def user_values(
        self, position: list[Array], order: Int[Array, " K"] | None
    ) -> tuple[tuple, Array]:
        """Weights, means and covariances, and the log density of the position."""
        values: dict[str, Array] = {}
        log_jacobians, returned = [], []

        def constrain(site: dict) -> Array | None:
            if not is_latent(site):
                return None
            transform, free = biject_to(site["fn"].support), position[len(values)]
            values[site["name"]] = value = transform(free)
            log_jacobians.append(transform.log_abs_det_jacobian(free, value).sum())
            return value

        handlers.substitute(self.function, substitute_fn=constrain)()
        for names in self.per_component:
            if len(names) == 1:
                values[names[0]] = values[names[0]][order]
            else:
                values.update(zip(names, jnp.stack([values[n] for n in names])[order], strict=True))
        density, _ = log_density(lambda: returned.append(self.function()), (), {}, values)
        return self._shaped(returned[0]), density + sum(log_jacobians)

    def _shaped(self, returned: Any) -> tuple[Array, ...]:
        k, d = self.n_components, self.n_columns
        if not isinstance(returned, tuple | list) or len(returned) != 3:
            raise ValueError("The prior function must return (weights, means, covariances).")
        weights, means, covariances = (jnp.asarray(part, float) for part in returned)
        if d == 1 and means.ndim == 1:
            means = means[:, None]
        if d == 1 and covariances.ndim < 3:
            covariances = covariances.reshape(-1, 1, 1)
        shapes = weights.shape, means.shape, covariances.shape
        if shapes[:2] != ((k,), (k, d)) or shapes[2] not in ((k, d, d), (1, d, d), (d, d)):
            raise ValueError(
                f"For {k} components and {d} columns the prior function must return shapes "
                f"{(k,)}, {(k, d)} and {(k, d, d)}, not {shapes[0]}, {shapes[1]} and {shapes[2]}."
            )
        return weights, means, jnp.broadcast_to(covariances, (k, d, d))


def is_latent(site: dict) -> bool:
    return site["type"] == "sample" and not site["is_observed"]
