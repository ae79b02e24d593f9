"""Free coordinates around one mixture, which keep to its model. A unit is about a row's sd."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgmm.model.covariance_types import CovarianceType
from jaxgmm.model.model import Model
from jaxgmm.model.parameters import Parameters
from jaxgmm.numerics.linalg import small_matmul, small_sum
from jaxgmm.shapes import Array, Float, NDArray

Position = dict[str, Array]


def origin(model: Model, form: CovarianceType) -> dict[str, NDArray]:
    """Zeros for each free part. One that the components share has a single row."""
    count, n_columns, fixed = model.n_components, model.n_columns, model.components.fixed
    shapes: dict[str, tuple[int, ...]] = {}
    if model.weights.fixed is None:
        shapes["weights"] = (count - 1,)
    if fixed.means is None:
        shapes["means"] = count, n_columns
    if fixed.whitener is None:
        sizes = model.structure.part_sizes(n_columns)
        for name, letter, size in zip(form._fields, form, sizes, strict=True):
            shapes[name] = count if letter == "V" else 1, size
    family = model.components.family
    for name in set(family.estimated_fields) - set(fixed.family):
        shapes[name] = np.shape(getattr(family, name))
    return {name: np.zeros(shape) for name, shape in shapes.items()}


class Chart(NamedTuple):
    centre: Parameters
    axes: Float[Array, "K D D"] | None
    """As in `Constraint`."""

    def at(self, position: Position, model: Model, scales: Float[Array, " D"]) -> Parameters:
        """`scales` are the columns' units."""
        log_weights, means, whitener, family, _ = self.centre
        if "weights" in position:
            log_weights = jax.nn.log_softmax(log_weights + jnp.pad(position["weights"], (0, 1)))
        if "means" in position:
            means += model.structure.unwhiten(whitener, position["means"])
        if "volume" in position:
            whitener = self._whitener(position, model, scales)
        own = [name for name in family.estimated_fields if name in position]
        values = {name: getattr(family, name) * jnp.exp(position[name]) for name in own}
        return Parameters(log_weights, means, whitener, replace(family, **values))

    def _whitener(self, position: Position, model: Model, scales: Array) -> Array:
        structure, whitener, size = model.structure, self.centre.whitener, model.n_columns
        shape, below = position["shape"], position["orientation"]
        stretches = jnp.exp(jnp.hstack([shape, -shape.sum(1, keepdims=True)]))
        whitener = whitener * structure.expand(jnp.exp(position["volume"][:, 0]))
        if structure.is_dense:
            rows, columns = np.tril_indices(size, -1)
            below = jnp.zeros((len(below), size, size)).at[:, rows, columns].set(below)
        if self.axes is None:
            return structure.stretch(whitener, stretches, below)
        roots = scales[None, :, None] * structure.root(whitener)
        sds = jnp.sqrt(small_sum(small_matmul(self.axes, roots) ** 2))
        # Between a long axis and a short one, a small angle is a large change.
        ratios = jnp.minimum(sds[:, None] / sds[..., None], sds[..., None] / sds[:, None])
        angles = (below - below.mT) * (ratios if len(below) > 1 else ratios.min(0, keepdims=True))
        # A rotation to second order, which is all that a Hessian sees.
        axes = self.axes + small_matmul(angles + small_matmul(angles, angles) / 2, self.axes)
        roots = axes * (sds / stretches)[..., None] / scales[None, None]
        return structure.whitener(small_matmul(roots.mT, roots))
