"""The algorithms as pure functions, for use under `jit`, `vmap` and `scan`."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgmm.data.blocks import Data
from jaxgmm.data.columns import describe_columns
from jaxgmm.data.layout import Layout, make_data
from jaxgmm.data.reading import read_training_table
from jaxgmm.data.table import Table
from jaxgmm.kernels import requirements
from jaxgmm.kernels.algorithm import Algorithm, Info
from jaxgmm.kernels.blocked import BlockedSweep
from jaxgmm.kernels.collapsed import CollapsedSweep
from jaxgmm.kernels.em import EMStep
from jaxgmm.kernels.seeding import seed_parameters
from jaxgmm.model import given
from jaxgmm.model.options import Options
from jaxgmm.model.parameters import Parameters, covariances_of, user_scales
from jaxgmm.model.prior import Prior
from jaxgmm.model.target import Target
from jaxgmm.numerics import hardware, random
from jaxgmm.numerics.arrays import is_traced
from jaxgmm.numerics.batching import any_in_batch
from jaxgmm.numerics.forks import require_unforked
from jaxgmm.rows.arithmetic import CENTRED, SINGLE, TOLERANCE
from jaxgmm.rows.rounding_bound import rounding_error
from jaxgmm.runtime.sizes import choose_tile
from jaxgmm.shapes import Array, PyTree

_FEWEST_CHAINS = 64
"""That a step leaves room for on an accelerator, as it cannot see the `vmap` around it."""


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Origin:
    """What another kernel needs to know, to build its own model for the same rows."""

    kernel: "Kernel"
    names: tuple[str, ...] | None
    labelled: tuple[int, ...]
    n_groups: int
    n_chains: int


class Prepared(NamedTuple):
    """Standardised rows, with the model of the kernel that prepared them."""

    target: Target
    origin: _Origin


@dataclass(frozen=True, eq=False)
class Kernel(Options):
    """A model with an algorithm."""

    algorithm: ClassVar[Algorithm]

    def prepare(
        self,
        x: Any,
        *,
        sample_weight: Any = None,
        labels: Any = None,
        errors: Any = None,
        groups: Any = None,
        n_chains: int = 1,
    ) -> Prepared:
        """Standardise rows once. Outside `jit`, it also checks them and works in float64.

        Parameters
        ----------
        x : rows, or what any kernel's `prepare` returned
        sample_weight, labels, errors, groups
            As for `gm.fit`.
        n_chains : int
            How many chains will share the rows, which sizes the blocks.

        Returns
        -------
        Prepared
            A pytree, for `init`, `step` and `unpack`.

        Examples
        --------
        >>> data = gm.BlockedGibbs(2).prepare(x, n_chains=16)
        """
        require_unforked()
        if isinstance(x, Prepared):
            return x if x.origin.kernel is self else self._adopt(x)
        if not is_traced(x):
            table = read_training_table(x, sample_weight, labels, self.n_components, errors, groups)
            table = requirements.training_rows(self.algorithm.traits.method, table)
        elif all(extra is None for extra in (sample_weight, labels, errors, groups)):
            table = Table(x.reshape(len(x), -1).astype(float))
        else:
            raise TypeError(
                "With sample_weight, labels, errors or groups, call prepare outside jit and vmap."
            )
        sizes = self.structure, self.n_components, table.values.shape, n_chains
        tile = choose_tile(hardware.traced(), *sizes, is_complete=table.is_complete)
        columns = describe_columns(table, self.structure.shares_scale)
        is_dense, has_one_form = self.structure.is_dense, self.structure.has_one_form
        layout = Layout(tile.block_size, is_dense, wants_moments=has_one_form)
        data = make_data(table, columns, layout)
        origin = _Origin(self, table.names, table.labelled, table.n_groups, n_chains)
        return self._with_model(data, origin)

    def init(self, key: Array, data: Any, start: Any = None) -> PyTree:
        """The first state.

        Parameters
        ----------
        key : JAX key
        data : what `prepare` returned, or an array without missing values
        start : Mixture, optional
            By default, greedy k-means++ seeds.

        Returns
        -------
        state

        Examples
        --------
        >>> kernel, key = gm.EM(2), jax.random.key(0)
        >>> state = kernel.init(key, x, start=model)
        """
        data = self.prepare(data)
        target, names = self._target(data), data.origin.names
        words = random.key_words(key)
        if start is None:
            parameters = seed_parameters(target, words, np.int32(0), np.int32(self.n_components))
        else:
            parameters = given.read_start(start, target.model, target.data.columns.units, names)
        return self.algorithm.init(words, jax.tree.map(jnp.asarray, parameters), target)

    def step(self, key: Array, state: PyTree, data: Any) -> tuple[PyTree, Info]:
        """Advance once. The step is redone in exact arithmetic if float32 would lose accuracy.

        Parameters
        ----------
        key, data
            As for `init`.
        state
            From `init` or `step`.

        Returns
        -------
        state
        info : Info
            The `parameters` that were scored, with their `log_likelihood` and `counts`.

        Examples
        --------
        >>> kernel, key = gm.EM(2), jax.random.key(0)
        >>> data = kernel.prepare(x)
        >>> state, info = jax.jit(kernel.step)(key, kernel.init(key, data, model), data)
        >>> info.counts.round()
        Array([50., 50.], dtype=float32)
        """
        data = self.prepare(data)
        target = self._target(data)
        step = partial(self.algorithm.step, random.key_words(key), state, target)
        n_chains = max(data.origin.n_chains, _FEWEST_CHAINS)
        with hardware.tracing_for(hardware.traced().for_one_of(n_chains)):
            quick = step(SINGLE)
            error = jnp.maximum(
                quick[1].rounding_error, rounding_error(target, SINGLE, state.parameters)
            )
            return lax.cond(any_in_batch(error > TOLERANCE), lambda: step(CENTRED), lambda: quick)

    def unpack(self, parameters: Parameters, data: Any) -> tuple[Array, Array, Array]:
        """Convert to the user's units.

        Parameters
        ----------
        parameters
            From a state or an `info`, with any leading axes.
        data
            As for `init`.

        Returns
        -------
        weights, means, covariances

        Examples
        --------
        >>> kernel, key = gm.EM(2), jax.random.key(0)
        >>> weights, means, covariances = kernel.unpack(kernel.init(key, x, model).parameters, x)
        >>> means.shape
        (2, 2)
        """
        units, family = self.prepare(data).target.data.columns.units, parameters.family
        covariances = covariances_of(
            user_scales(self.structure, units, parameters), family.tail_dof
        )
        weights = jnp.exp(parameters.log_weights) * family.component_share
        return weights, units.restore(parameters.means), covariances

    def _target(self, data: Any) -> Target:
        return jax.tree.map(jnp.asarray, self.prepare(data).target)

    def _adopt(self, prepared: Prepared) -> Prepared:
        data, other, labelled = (
            prepared.target.data,
            prepared.origin.kernel,
            prepared.origin.labelled,
        )
        if max(labelled, default=0) >= self.n_components:
            raise ValueError(
                f"The data have the label {max(labelled)}, but K is {self.n_components}."
            )
        if data.blocks.weights is not None and isinstance(other, EM) and not isinstance(self, EM):
            raise ValueError(
                "EM prepared these data with weights, which a sampler must read itself."
            )
        if self.structure.shares_scale and not other.structure.shares_scale:
            data = data.with_shared_scale()
        return self._with_model(data, replace(prepared.origin, kernel=self))

    def _with_model(self, data: Data, origin: _Origin) -> Prepared:
        method, options = (
            self.algorithm.traits.method,
            self.for_table(origin.names, origin.n_groups),
        )
        if method != "em":
            options = replace(options, prior=options.prior or Prior())
        requirements.require_options(
            method, options, data.blocks.extras, data.blocks.pattern is not None
        )
        model = options.build(data.columns, origin.labelled)
        requirements.require_model(method, model)
        return Prepared(Target(model, data), origin)


class EM(Kernel):
    """EM: maximum likelihood, or MAP when given a `prior`. `step` ignores its key.

    A run whose covariance collapses stops there, with ``state.status == Status.SINGULAR``.

    Parameters
    ----------
    n_components : int
    covariance_type, family, noise, prior, fixed
        As for `gm.fit`.
    """

    algorithm = EMStep()


class BlockedGibbs(Kernel):
    """Blocked Gibbs: all labels given the parameters, then the parameters given the labels.

    Parameters
    ----------
    n_components : int
    covariance_type, family, noise, prior, fixed
        As for `gm.sample`.
    """

    algorithm = BlockedSweep()


class CollapsedGibbs(Kernel):
    """Collapsed Gibbs: each label given all the others, with the parameters integrated out.

    Parameters
    ----------
    n_components : int
    covariance_type, prior, fixed
        As for `gm.sample`.
    """

    algorithm = CollapsedSweep()
