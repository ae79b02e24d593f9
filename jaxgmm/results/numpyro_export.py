"""A result as a NumPyro distribution. It is imported late, since NumPyro loads slowly."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro.distributions import constraints, transforms

from jaxgmm.data.transforms import Transform
from jaxgmm.numerics.random import key_words
from jaxgmm.shapes import Array, NDArray


class MixtureDistribution(dist.Distribution):
    """Its event is one row, and its density is the model's own `log_density`."""

    pytree_aux_fields = ("model", "limits")

    def __init__(self, model: Any, transform: Transform | None) -> None:
        self.model = model
        self.limits = constraints.real_vector if transform is None else _WithinLimits(transform)
        super().__init__(event_shape=(model.n_features,))

    @constraints.dependent_property(is_discrete=False, event_dim=1)
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        return self.limits

    def log_prob(self, value: Array, intermediates: Any = None) -> Array:
        if jnp.shape(value)[-1:] != self.event_shape:
            raise ValueError(
                f"Values must end in an axis of {self.model.n_features}, even for one column, as "
                f"in y[:, None]; their shape is {jnp.shape(value)}."
            )
        rows = jnp.asarray(value, float).reshape(-1, *self.event_shape)
        return self.model.traced_log_density(rows).reshape(jnp.shape(value)[:-1])

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        like = jax.ShapeDtypeStruct(self.shape(sample_shape), jnp.result_type(float))

        def simulate(words: NDArray) -> NDArray:
            seed = int.from_bytes(np.asarray(words).tobytes())
            rows = self.model.simulate(math.prod(sample_shape), seed=seed)
            rows = rows.reshape(like.shape).astype(like.dtype)
            if isinstance(self.limits, _WithinLimits):
                rows = self.limits.transform.inside(rows)
            return rows

        return jax.pure_callback(simulate, like, key_words(key), vmap_method="sequential")


class _WithinLimits(constraints.Constraint):
    event_dim = 1

    def __init__(self, transform: Transform) -> None:
        self.transform = transform

    def __call__(self, value: Array) -> Array:
        return ~self.transform.is_outside(value).any(-1)

    def feasible_like(self, prototype: Array) -> Array:
        return self.transform.inverse(jnp.zeros_like(prototype))

    def tree_flatten(self) -> tuple:
        return (), ((), {"transform": self.transform})


class _FromFittedScale(transforms.Transform):
    """So that HMC moves on the scale on which the mixture was fitted."""

    def __init__(self, limits: _WithinLimits) -> None:
        self.limits = limits

    @property
    def domain(self) -> constraints.Constraint:
        return constraints.real_vector

    @property
    def codomain(self) -> _WithinLimits:
        return self.limits

    def __call__(self, y: Array) -> Array:
        return self.limits.transform.inverse(y)

    def _inverse(self, x: Array) -> Array:
        return self.limits.transform.forward(x)

    def log_abs_det_jacobian(self, y: Array, x: Array, intermediates: Any = None) -> Array:
        return -self.limits.transform.log_slopes(y)

    def tree_flatten(self) -> tuple:
        return (), ((), {"limits": self.limits})


transforms.biject_to.register(_WithinLimits, _FromFittedScale)
