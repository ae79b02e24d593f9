"""The model, apart from the rows and from the algorithms."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgmm.model import conjugate
from jaxgmm.model.components import Components
from jaxgmm.model.groups import Grouped
from jaxgmm.model.parameters import Groups, Parameters
from jaxgmm.model.standard_prior import Hyper, StandardPrior
from jaxgmm.model.statistics import Statistics
from jaxgmm.model.structures import Structure
from jaxgmm.model.unknown_count import UnknownCount
from jaxgmm.model.weights import Dirichlet
from jaxgmm.shapes import Array, Float, Int


class Model(NamedTuple):
    weights: Dirichlet
    components: Components
    exchangeable: Int[Array, " K"] | None
    """None if all components are. Otherwise those with equal numbers are; each that can never
    change places has a negative number of its own."""

    @property
    def structure(self) -> Structure:
        return self.components.structure

    @property
    def prior(self) -> StandardPrior | None:
        return self.components.prior

    @property
    def n_components(self) -> int:
        return self.components.size.n_components

    @property
    def n_columns(self) -> int:
        return self.components.size.n_columns

    @property
    def exchange_classes(self) -> Int[Array, " K"]:
        """`exchangeable`, with equal numbers in place of None."""
        return np.zeros(self.n_components, int) if self.exchangeable is None else self.exchangeable

    @property
    def learns_count(self) -> bool:
        """Whether `n_components` is only the most that there can be."""
        return isinstance(self.weights, UnknownCount)

    @property
    def has_predictive(self) -> bool:
        """Whether integrating the parameters out leaves one mixture of Student-t's."""
        is_free = self.components.fixed.whitener is None and not self.n_groups_of_rows
        return self.components.is_conjugate and is_free

    @property
    def n_groups_of_rows(self) -> int:
        """0 unless each has weights of its own."""
        return self.weights.n_groups if isinstance(self.weights, Grouped) else 0

    @property
    def error_entries(self) -> int:
        """What errors of measurement make a pass hold for each row and component."""
        if (errors := self.components.errors) is None:
            return 0
        return self.structure.beside_errors(errors.are_correlated).n_features(self.n_columns)

    def further_cost(self, n_rows: float) -> float:
        """Roughly the nanoseconds that errors and groups add to a step, for each component."""
        each = self.error_entries * (1 + self.error_entries**0.5 / 3)
        return n_rows * each + 100 * self.n_groups_of_rows

    @property
    def first_hyper(self) -> Hyper:
        return self.components.given_prior.initial._replace(
            concentration=self.weights.concentration
        )

    def n_parameters(self, n_components: int) -> int:
        return self.weights.n_parameters(n_components) + self.components.n_parameters(n_components)

    def blank(self) -> Parameters:
        """NumPy zeros in the shapes of one mixture."""
        means = np.zeros((self.n_components, self.n_columns))
        whitener = self.structure.pool(self.structure.from_diagonal(means))
        family = jax.tree.map(lambda a: np.zeros(a.shape), self.components.family)
        log_weights = means[:, 0]
        return Parameters(
            log_weights, means, whitener, family, self.weights.even_groups(log_weights)
        )

    def with_even_groups(self, parameters: Parameters, like: Groups | None = None) -> Parameters:
        return parameters._replace(groups=self.weights.even_groups(parameters.log_weights, like))

    def held(self, parameters: Parameters) -> Parameters:
        """With the fixed values in place."""
        log_weights = self.weights.held(parameters.log_weights)
        return self.components.held(parameters._replace(log_weights=log_weights))

    def held_in_each(self, parameters: Parameters) -> Parameters:
        """`held` for a stack on the host."""
        return jax.tree.map(
            lambda value, like: np.broadcast_to(value, like.shape),
            self.held(parameters),
            parameters,
        )

    def with_prior(self, **changes: Any) -> "Model":
        prior = self.components.given_prior._replace(**changes)
        return self._replace(components=self.components._replace(prior=prior))

    def log_marginal(
        self, hyper: Hyper, statistics: Statistics, groups: Groups | None = None
    ) -> Float[Array, ""]:
        """Log density of the rows and their labels, with the weights, means and scales integrated
        out. It lacks the terms that neither the labels nor the learned values change."""
        labels = self.weights.log_labels(hyper.concentration, statistics, groups)
        return labels + conjugate.log_marginal(self.components, hyper, statistics)

    def log_prior(self, hyper: Hyper, parameters: Parameters, on_log_scale: bool = False) -> Array:
        """See `conjugate.log_prior`."""
        return (
            self.weights.log_prior(hyper.concentration, parameters)
            + conjugate.log_prior(self.components, hyper, parameters, on_log_scale)
            + parameters.family.log_prior(parameters.alive)
        )
