"""Where the evidence's particles look for the learned parts of the prior, while rows are few.

Under the vague prior itself, most early particles hold scales that the later rows will reject. So
each learned value gets pseudo-observations near its posterior, which fade as real rows arrive. None
are left at the end, so they change only the variance of the estimate.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import special

from jaxgmm.model.hyper import Learned
from jaxgmm.model.model import Model
from jaxgmm.model.standard_prior import FACTOR_SHAPE, HYPER_SHAPE, Hyper
from jaxgmm.numerics.arrays import repeat
from jaxgmm.shapes import Float, NDArray

_MOST_SHAPE = 8.0
_HALVING_ROWS = 100
_SHARPNESS = 2
"""Its precision over the posterior's. At 1, estimates on real tables vary more."""


class Gamma(NamedTuple):
    shape: Float[NDArray, "..."]
    rate: Float[NDArray, "..."]

    def log_density(self, values: Float[NDArray, "C M"]) -> Float[NDArray, " C"]:
        """Of their logarithms."""
        scaled = self.rate * values
        return (self.shape * np.log(scaled) - scaled - special.gammaln(self.shape)).sum(1)


class Guide(NamedTuple):
    """What is added to the Gamma prior of each part that has a free one."""

    model: Model
    added: dict[str, Gamma] = {}  # noqa: RUF012

    @classmethod
    def towards(cls, model: Model, posterior: Hyper) -> "Guide":
        """Centred on these draws, and narrower where they agree."""
        added, plain = {}, cls(model)
        for name in plain._priors():
            logs = np.log(plain._values(name, posterior))
            axis = 0 if name == "scale" else None  # components exchange their mean precisions
            shape = 1 / np.maximum(logs.var(axis).max() / _SHARPNESS, 1 / _MOST_SHAPE)
            added[name] = Gamma(shape, shape / np.exp(logs).mean(axis))
        return cls(model, added)

    def after(self, seen: int, n_rows: int) -> "Guide":
        share, last = 1 / (1 + (np.array([seen, n_rows]) / _HALVING_ROWS) ** 2)
        faded = {
            name: Gamma(*(a * (share - last) for a in own)) for name, own in self.added.items()
        }
        return Guide(self.model, faded)

    def log_density(self, hyper: Hyper) -> Float[NDArray, " C"]:
        each = (own.log_density(self._values(name, hyper)) for name, own in self._priors().items())
        return sum(each, np.zeros(len(hyper.dof)))

    def guided_model(self) -> Model:
        """With the added rates. Its prior has no place for the `added_shapes`."""
        rates: dict[str, Any] = {f"{name}_rate": own.rate for name, own in self._priors().items()}
        components = self.model.components
        prior = components.given_prior._replace(**rates)
        return self.model._replace(components=components._replace(prior=prior))

    def added_shapes(self) -> Learned:
        shapes = (self.added.get(name, (0.0,))[0] for name in Learned._fields)
        return Learned(*map(np.float64, shapes))

    def draw(self, count: int, rng: np.random.Generator) -> Hyper:
        """Before any rows."""
        model, prior, gammas = self.model, self.model.components.given_prior, self._priors()
        concentration, mean_precision, scale, dof, factors = repeat(model.first_hyper, count)
        if model.weights.rate is not None:
            concentration = concentration * rng.exponential(size=(count, 1))
        if own := gammas.get("mean_precision"):
            mean_precision = rng.gamma(own.shape, 1 / own.rate, mean_precision.shape)
        if prior.most_spare_dof is not None:
            least = model.structure.width(prior.mean.shape[1]) + 1
            dof = least + prior.most_spare_dof ** rng.random(count)
        if own := gammas.get("scale"):
            scale = model.structure.from_diagonal(rng.gamma(own.shape, dof[:, None] / own.rate))
        if factors is not None:
            factors = rng.gamma(FACTOR_SHAPE, 1 / FACTOR_SHAPE, factors.shape)
        return Hyper(concentration, mean_precision, scale, dof, factors)

    def _priors(self) -> dict[str, Gamma]:
        prior = self.model.components.given_prior
        plain: dict[str, Any] = {
            "mean_precision": (HYPER_SHAPE, prior.mean_precision_rate),
            "scale": (prior.shape_of_scale, prior.scale_rate),
        }
        return {
            name: Gamma(*map(np.add, own, self.added.get(name, (0, 0))))
            for name, own in plain.items()
            if own[1] is not None
        }

    def _values(self, name: str, hyper: Hyper) -> Float[NDArray, "C M"]:
        if name == "scale":
            return np.asarray(self.model.structure.diagonal(hyper.scale)) / hyper.dof[:, None]
        return hyper.mean_precision.reshape(len(hyper.dof), -1)
