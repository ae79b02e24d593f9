"""Where the evidence's particles look for the learned parts of the prior, while rows are few.

Under the vague prior itself, most early particles hold values that the later rows will reject. So
each gets pseudo-observations near its posterior, which fade as real rows arrive. None are left at
the end, so they change only the variance of the estimate.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import special

from jaxgmm.kernels.particles import Pull
from jaxgmm.model.model import Model
from jaxgmm.model.standard_prior import FACTOR_SHAPE, HYPER_SHAPE, Hyper
from jaxgmm.numerics.arrays import repeat
from jaxgmm.shapes import Float, NDArray

_MOST_SHAPE = 8.0
_HALVING_ROWS = 100
_SHARPNESS = 2
"""Its precision over the posterior's. At 1, estimates on real tables vary more."""


class Gamma(NamedTuple):
    shape: Any
    rate: Any
    most: Any = None
    """If given, values lie from 1 to this, and the shape and rate may be 0."""

    def log_density(self, values: Float[NDArray, "C M"]) -> Float[NDArray, " C"]:
        """Of their logarithms."""
        if self.most is None:
            log_total = special.gammaln(self.shape) - self.shape * np.log(self.rate)
        else:
            log_total = np.log(self._cumulative()[0][-1])
        return (self.shape * np.log(values) - self.rate * values - log_total).sum(1)

    def draw(self, size: tuple[int, ...], rng: np.random.Generator) -> Float[NDArray, "..."]:
        if self.most is None:
            return rng.gamma(self.shape, 1 / self.rate, size)
        masses, logs = self._cumulative()
        return np.exp(np.interp(masses[-1] * rng.random(size), masses, logs))

    def _cumulative(self) -> tuple[Float[NDArray, " M"], Float[NDArray, " M"]]:
        logs = np.linspace(0, np.log(self.most), 2048)
        heights = np.exp(self.shape * logs - self.rate * np.exp(logs))
        return (heights.cumsum() - (heights + heights[0]) / 2) * logs[1], logs


class Guide(NamedTuple):
    """What is added to the Gamma prior of each learned part."""

    model: Model
    added: dict[str, Gamma] = {}  # noqa: RUF012

    @classmethod
    def towards(cls, model: Model, posterior: Hyper) -> "Guide":
        """Centred on these draws, and narrower where they agree."""
        added, plain = {}, cls(model)
        for name in plain._priors():
            logs = np.log(plain._values(name, posterior))
            axis = 0 if name == "scale" else None  # components exchange their own values
            shape = 1 / np.maximum(logs.var(axis).max() / _SHARPNESS, 1 / _MOST_SHAPE)
            added[name] = Gamma(shape, shape / np.exp(logs).mean(axis))
        return cls(model, added)

    def after(self, seen: int, n_rows: int) -> "Guide":
        share = -np.diff(1 / (1 + (np.array([seen, n_rows]) / _HALVING_ROWS) ** 2))[0]
        faded = {name: Gamma(share * a, share * b) for name, (a, b, _) in self.added.items()}
        return Guide(self.model, faded)

    def log_density(self, hyper: Hyper) -> Float[NDArray, " C"]:
        each = (own.log_density(self._values(name, hyper)) for name, own in self._priors().items())
        return sum(each, np.zeros(len(hyper.dof)))

    def pull(self) -> Pull:
        parts = (self.added.get(name, Gamma(0.0, 0.0)) for name in Pull._fields)
        size = self.model.structure.n_variances(self.model.n_columns)
        return Pull(*(np.r_[own.shape, np.broadcast_to(own.rate, size)] for own in parts))

    def draw(self, count: int, rng: np.random.Generator) -> Hyper:
        """Before any rows."""
        model, hyper = self.model, repeat(self.model.first_hyper, count)
        if model.weights.rate is not None:
            factor = rng.exponential(size=(count, 1))
            hyper = hyper._replace(concentration=hyper.concentration * factor)
        for name, own in self._priors().items():
            old = self._values(name, hyper)
            new = own.draw(old.shape, rng)
            if name == "dof":
                new = hyper.dof + (new - old)[:, 0]
            elif name == "scale":
                new = model.structure.from_diagonal(new * hyper.dof[:, None])
            hyper = hyper._replace(**{name: new.reshape(getattr(hyper, name).shape)})
        return hyper

    def _priors(self) -> dict[str, Gamma]:
        """The scale is in units of the dof, and so follows it."""
        prior, has_factors = self.model.components.given_prior, self.model.first_hyper.factors
        plain = {
            "mean_precision": Gamma(HYPER_SHAPE, prior.mean_precision_rate),
            "dof": Gamma(0.0, None if prior.most_spare_dof is None else 0.0, prior.most_spare_dof),
            "scale": Gamma(prior.shape_of_scale, prior.scale_rate),
            "factors": Gamma(FACTOR_SHAPE, None if has_factors is None else FACTOR_SHAPE),
        }
        pairs = ((name, own, self.added.get(name, Gamma(0, 0))) for name, own in plain.items())
        return {
            name: Gamma(own.shape + more.shape, own.rate + more.rate, own.most)
            for name, own, more in pairs
            if own.rate is not None
        }

    def _values(self, name: str, hyper: Hyper) -> Float[NDArray, "C M"]:
        structure, values = self.model.structure, getattr(hyper, name)
        if name == "scale":
            values = np.asarray(structure.diagonal(values)) / hyper.dof[:, None]
        elif name == "dof":
            values = values - structure.width(self.model.n_columns) - 1
        return values.reshape(len(hyper.dof), -1)
