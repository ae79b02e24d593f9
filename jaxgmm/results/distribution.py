"""What a single mixture and a stack of them have in common."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from os import PathLike
from typing import Any, ClassVar

import numpy as np

from jaxgmm.analysis import imputation, outliers, prediction, subspaces, tails
from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.data.groups import group_numbers, read_labels
from jaxgmm.data.reading import StandIn, read_names, read_new_rows, read_new_table, write_filled
from jaxgmm.data.table import Table
from jaxgmm.data.validation import as_chances, as_count, as_floats, as_key
from jaxgmm.model.families import family_name
from jaxgmm.model.parameters import covariances_of
from jaxgmm.model.predictive import Predictive
from jaxgmm.numerics.memory import require_memory
from jaxgmm.results import archive, schema, text
from jaxgmm.shapes import Float, Int, NDArray


class Distribution:
    """A distribution over rows. It cannot be changed, as its predictions would not follow.

    A subclass sets each public attribute once. Arrays become read-only as they are set.
    """

    kind: ClassVar[str]
    columns: tuple[str, ...] | None
    _predictive: Predictive | None = None
    _stand_ins: tuple[str, ...] | None = None
    """Labels kept from the unnamed model that these columns were taken from."""

    def __init__(self, ensemble: Ensemble, columns: tuple[str, ...] | None) -> None:
        self._ensemble = ensemble
        if columns and isinstance(columns[0], StandIn):
            self._stand_ins, columns = columns, None
        self.columns = columns

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "columns" and vars(self).get(name) is None:
            value = read_names(value, self.n_features)  # first names contradict nothing
        elif name in vars(self) or hasattr(type(self), name):
            self._require_private(name)
        super().__setattr__(name, _frozen(name, value))

    def __delattr__(self, name: str) -> None:
        self._require_private(name)
        super().__delattr__(name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Copied and unpickled arrays come back writeable.
        vars(self).update({name: _frozen(name, value) for name, value in state.items()})

    def _require_private(self, name: str) -> None:
        if not name.startswith("_"):
            raise AttributeError(
                f"The {name} of a {type(self).__name__} cannot be changed. Make a new model with "
                "gm.Mixture(weights, means, covariances, columns=...)."
            )

    @property
    def _aligned(self) -> Ensemble:
        """The ensemble with component k meaning the same in every member."""
        return self._ensemble

    @property
    def n_components(self) -> int:
        return self._ensemble.n_components

    @property
    def n_features(self) -> int:
        return self._ensemble.n_columns

    @property
    def column_labels(self) -> tuple[str, ...]:
        labels = self.columns or self._stand_ins
        return labels or tuple(StandIn(f"x{j}") for j in range(self.n_features))

    @cached_property
    def weights(self) -> Float[NDArray, "... K"]:
        return read_only(self._aligned.weights())

    @cached_property
    def means(self) -> Float[NDArray, "... K D"]:
        return read_only(self._aligned.means())

    @cached_property
    def scales(self) -> Float[NDArray, "... K D D"]:
        """The scale matrices of Student-t components; for Gaussians, the covariances."""
        return read_only(self._aligned.scales())

    @cached_property
    def covariances(self) -> Float[NDArray, "... K D D"]:
        """Infinite at 2 degrees of freedom or fewer."""
        dof = self.degrees_of_freedom
        return self.scales if np.isinf(dof).all() else read_only(covariances_of(self.scales, dof))

    @cached_property
    def variances(self) -> Float[NDArray, "... K D"]:
        """The diagonals of `covariances`, without the memory that those take."""
        diagonals = self._aligned.diagonals()[..., None, :]
        return read_only(covariances_of(diagonals, self.degrees_of_freedom)[..., 0, :])

    @property
    def compact_scales(self) -> NDArray:
        """`scales`, or only their diagonals if the model has nothing else."""
        return self.scales if self._ensemble.structure.is_dense else self._aligned.diagonals()

    @property
    def family(self) -> str:
        return family_name(self._ensemble.parameters.family)

    @property
    def family_values(self) -> dict[str, NDArray]:
        """The parameters beyond weights, means and scales, as `Mixture` takes them."""
        values = self._aligned.parameters.family.user_values(self._ensemble.units)
        return {name: read_only(np.array(value)) for name, value in values.items()}

    @cached_property
    def degrees_of_freedom(self) -> Float[NDArray, "... K"]:
        """Infinite for Gaussians."""
        return read_only(np.full(self.weights.shape, self._aligned.parameters.family.tail_dof))

    @property
    def noise_weight(self) -> Any:
        """The background's share of the rows, which `weights` leave to it; 0 without one."""
        return self.family_values.get("noise_weight", read_only(np.zeros(self._ensemble.shape)))[()]

    @property
    def noise_bounds(self) -> Float[NDArray, "... 2 D"] | None:
        """The least and the greatest corner of the box whose volume sets its density."""
        return self.family_values.get("noise_bounds")

    @property
    def groups(self) -> NDArray | None:
        """The sorted labels of the groups, if the model has weights for each."""
        return None if self._ensemble.groups is None else read_only(self._ensemble.groups)

    @cached_property
    def group_weights(self) -> Float[NDArray, "... groups K"] | None:
        """In the order of `groups`. `weights` holds the common ones."""
        return None if self.groups is None else read_only(self._aligned.group_weights())

    @property
    def group_concentration(self) -> Any:
        """Groups' weights differ from the common ones as the shares in one more row than this
        would."""
        own = self._ensemble.parameters.groups
        return own and read_only(np.asarray(own.masses.sum(-1)))[()]

    def log_density(
        self, x: Any, *, errors: Any = None, groups: Any = None
    ) -> Float[NDArray, " N"]:
        """Log density of each row's observed values; for a posterior, the predictive one.

        Parameters
        ----------
        x : array, list, DataFrame or Series of shape (N, D)
            NaN marks a missing value. A DataFrame is matched by name.
        errors : optional
            Of these rows, as for `gm.fit`. Without them, the rows are taken as true values.
        groups : array of shape (N,), or one label, optional
            Rows without one, or with a new one, get the common weights.

        Returns
        -------
        array of shape (N,)
        """
        table = self._read_table(x, errors, groups)
        return prediction.log_density(self._ensemble, table, self._predictive)

    def predict_proba(
        self, x: Any, *, errors: Any = None, groups: Any = None
    ) -> Float[NDArray, "N sources"]:
        """Probability that each row belongs to each component, and lastly to any noise.

        Parameters
        ----------
        x : array, list, DataFrame or Series of shape (N, D)
            NaN marks a missing value. A DataFrame is matched by name.
        errors, groups : optional
            As for `log_density`.

        Returns
        -------
        array of shape (N, K), or (N, K + 1) with noise
        """
        table = self._read_table(x, errors, groups)
        return prediction.memberships(self._aligned, table)

    def predict(self, x: Any, *, errors: Any = None, groups: Any = None) -> Int[NDArray, " N"]:
        """The most probable component of each row, or -1 for noise.

        Parameters
        ----------
        x : array, list, DataFrame or Series of shape (N, D)
            NaN marks a missing value. A DataFrame is matched by name.
        errors, groups : optional
            As for `log_density`.

        Returns
        -------
        array of shape (N,)
        """
        return prediction.likeliest(self._aligned, self._read_table(x, errors, groups))

    def outlier_score(
        self, x: Any, *, errors: Any = None, groups: Any = None
    ) -> Float[NDArray, " N"]:
        """Minus log10 of the chance that a new row has a lower density than this one.

        About one row in 10**s scores above s, whichever columns are missing.

        Parameters
        ----------
        x : array, list, DataFrame or Series of shape (N, D)
            NaN marks a missing value. A DataFrame is matched by name.
        errors, groups : optional
            As for `log_density`. The new row has the same ones, so each distinct set of errors
            costs a table of its own, which takes some milliseconds.

        Returns
        -------
        array of shape (N,)
        """
        table = self._read_table(x, errors, groups)
        return outliers.scores_among_like(self._ensemble, table, self._predictive)

    def cdf(self, x: Any, *, upper: bool = False) -> Any:
        """For a model of one column: the chance of a value up to `x`.

        Parameters
        ----------
        x : number, or array or Series of them
        upper : bool
            Give the chance of a value above `x`, which keeps its precision however small it is.

        Returns
        -------
        number, or array of shape (N,)

        Examples
        --------
        >>> model = gm.Mixture([0.5, 0.5], [0, 10], [1, 1])
        >>> model.cdf([0, 5]).round(3)
        array([0.25, 0.5 ])
        """
        laws, sign = self._laws(upper, self._predictive)
        chances = tails.mean_chances(laws, sign * self._read_values(x))
        return chances if np.ndim(x) else chances[0]

    def quantile(self, q: Any, *, upper: bool = False) -> Any:
        """For a model of one column: the inverse of `cdf`.

        Parameters
        ----------
        q : number or array of shape (N,), from 0 to 1
        upper : bool
            Take `q` as the chance of a greater value.

        Returns
        -------
        number, or array of shape (N,)

        Examples
        --------
        >>> gm.Mixture([1], [0], [1]).quantile([0.025, 0.975]).round(2)
        array([-1.96,  1.96])
        """
        laws, sign = self._laws(upper, self._predictive)
        values = sign * tails.mean_quantiles(laws, as_chances(q, "q"))
        return values if np.ndim(q) else values[0]

    def simulate(self, n: int, *, seed: Any = None) -> Float[NDArray, "n D"]:
        """Draw `n` independent rows. Without a seed, each call gives new ones.

        Parameters
        ----------
        n : int
        seed : int, JAX key or None

        Returns
        -------
        array of shape (n, D)
        """
        return self._simulate(self._ensemble, n, seed)[0]

    def simulate_labelled(
        self, n: int, *, seed: Any = None
    ) -> tuple[Float[NDArray, "n D"], Int[NDArray, " n"]]:
        """`n` independent rows, and the component that each came from, or -1 for noise.

        Parameters
        ----------
        n : int
        seed : int, JAX key or None

        Returns
        -------
        rows : array of shape (n, D)
        labels : array of shape (n,)
        """
        return self._simulate(self._aligned, n, seed)

    def impute(
        self,
        x: Any,
        *,
        errors: Any = None,
        groups: Any = None,
        n_draws: int | None = None,
        seed: Any = None,
    ) -> Any:
        """Fill the missing cells with their expected values, leaving the rest as they are.

        With `n_draws`, return that many tables filled by random draws, for multiple imputation:
        an array `[draw, row, column]`, or a list of frames if `x` is a DataFrame.

        Parameters
        ----------
        x : array, list, DataFrame or Series of shape (N, D)
            NaN marks a missing value. A DataFrame is matched by name.
        errors, groups : optional
            As for `log_density`.
        n_draws : int, optional
        seed : int, JAX key or None

        Returns
        -------
        `x` with its cells filled, in its own form; or `n_draws` of them
        """
        return self._filled(x, self._read_table(x, errors, groups), False, n_draws, seed)

    def denoise(
        self,
        x: Any,
        errors: Any,
        *,
        groups: Any = None,
        n_draws: int | None = None,
        seed: Any = None,
    ) -> Any:
        """The expected true values behind measured ones, missing cells included.

        Parameters
        ----------
        x, errors, groups
            As for `log_density`. A value whose error is 0 stays as it is.
        n_draws, seed
            For so many tables of random draws, as in `impute`.

        Returns
        -------
        a table in the form of `x`; or `n_draws` of them
        """
        if errors is None:
            raise TypeError("denoise needs the errors of x.")
        return self._filled(x, self._read_table(x, errors, groups), True, n_draws, seed)

    def for_group(self, label: Any) -> Any:
        """The model of one group's rows: the shared components, with that group's weights.

        Parameters
        ----------
        label : one of `groups`

        Returns
        -------
        Mixture, or for a posterior Mixtures
        """
        (number,) = self.group_numbers([label])
        return self._derived(self._aligned.of_group(number), self.column_labels)

    def marginal(self, columns: int | str | Sequence[int | str]) -> Any:
        """The model of some columns alone, given by position or name.

        Parameters
        ----------
        columns : int, str, or a sequence of them

        Returns
        -------
        Mixture, or for a posterior Mixtures
        """
        chosen = self._positions([columns] if np.ndim(columns) == 0 else list(columns))  # type: ignore[arg-type]
        if not chosen:
            raise ValueError("marginal needs at least one column.")
        return self._derive(subspaces.marginal(self._aligned, chosen), chosen)

    def conditional(self, given: Mapping[int | str, float]) -> Any:
        """The model of the other columns, given ``{column: value}``, under the common weights.

        Parameters
        ----------
        given : dict
            Keys are positions or names.

        Returns
        -------
        Mixture, or for a posterior Mixtures
        """
        if not hasattr(given, "keys"):
            raise TypeError("conditional takes a dict such as {column: value}.")
        known = self._positions(list(given.keys()))
        values = as_floats([given[column] for column in given.keys()], "Each given value")  # noqa: SIM118
        if not 0 < len(known) < self.n_features or values.ndim != 1:
            raise ValueError("Give one number each for at least one column, but not for all.")
        rest = np.setdiff1d(range(self.n_features), known).tolist()
        return self._derive(subspaces.conditional(self._aligned, known, values), rest)

    def save(self, path: str | PathLike) -> None:
        """Write one `.npz` file, which `jaxgmm.load` reads. A failed write leaves the old file.

        Parameters
        ----------
        path : str or path
        """
        archive.write(path, *self.saved_form())

    def saved_form(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The header and the arrays that `save` writes."""
        settings, arrays = self._contents()
        names = {"columns": self.columns or self._stand_ins, "named": self.columns is not None}
        return {"kind": self.kind, **names, **settings}, arrays

    def read_rows(self, x: Any) -> Float[NDArray, "N D"]:
        """`x` as an array with the model's columns, in their order."""
        return read_new_rows(x, self.n_features, self.columns)

    def _laws(self, upper: bool, predictive: Predictive | None = None) -> tuple[tails.Laws, int]:
        """Mirrored for the upper tail, with the sign that does the same to values."""
        if self.n_features != 1:
            raise ValueError(
                f"This needs a model of one column, not {self.n_features}; choose one with "
                "marginal(column)."
            )
        laws = tails.Laws.of(self._ensemble.without_groups(), predictive)
        return (laws.mirrored(), -1) if upper else (laws, 1)

    def _read_values(self, x: Any) -> Float[NDArray, " N"]:
        """Of the one column. Unlike a row's, they may be infinite."""
        is_table = hasattr(x, "columns") or hasattr(x, "name") or np.ndim(x) > 1
        return self.read_rows(x)[:, 0].astype(float) if is_table else np.array(x, float, ndmin=1)

    def _read_table(self, x: Any, errors: Any, groups: Any) -> Table:
        table = read_new_table(x, self.n_features, self.columns, self.groups, errors, groups)
        if "errors" in table.extras and self.family != "gaussian":
            raise ValueError(f"errors need Gaussian components, but these are {self.family}.")
        return table

    def group_numbers(self, labels: Any) -> list[int]:
        """The positions of these labels in `groups`. None asks for all."""
        if (known := self.groups) is None:
            raise ValueError("This model has no weights by group; fit or sample it with groups=.")
        wanted = known if labels is None else read_labels(labels, np.size(labels))
        if (numbers := group_numbers(wanted, known)).min(initial=0) < 0:
            raise ValueError(
                f"The model has no group {wanted[numbers.argmin()].item()!r}; it has "
                f"{text.listing(list(map(repr, known.tolist())))}."
            )
        return numbers.tolist()

    def _filled(self, x: Any, table: Table, denoises: bool, n_draws: int | None, seed: Any) -> Any:
        if n_draws is None:
            filled = imputation.expected(self._ensemble, table, denoises)
            return write_filled(x, filled, self.columns)
        n_draws = as_count(n_draws, "n_draws")
        require_memory(2 * n_draws * table.values.nbytes, f"{n_draws:,} tables", "Lower n_draws.")
        tables = [
            write_filled(x, filled, self.columns)
            for filled in imputation.drawn(self._ensemble, table, denoises, n_draws, as_key(seed))
        ]
        return np.stack(tables) if isinstance(tables[0], np.ndarray) else tables

    def _repr_html_(self) -> str:
        return text.html_page(self._parts())

    def __repr__(self) -> str:
        return "\n".join(p if isinstance(p, str) else text.table(*p) for p in self._parts())

    def _parts(self) -> list:
        """Paragraphs, and tables given as a header and rows."""
        raise NotImplementedError

    def _size(self) -> str:
        kind = "component" if self.family == "gaussian" else f"{self.family} component"
        noise = " and noise" * self._ensemble.parameters.family.n_backgrounds
        parts = [text.count(self.n_components, kind) + noise, text.count(self.n_features, "column")]
        return ", ".join(
            parts + ([] if self.groups is None else [text.count(len(self.groups), "group")])
        )

    def _simulate(self, ensemble: Ensemble, n: int, seed: Any) -> tuple[NDArray, NDArray]:
        n = as_count(n, "n", least=0)
        require_memory(8 * n * (self.n_features + 1), f"{n:,} rows", "Simulate fewer at a time.")
        return ensemble.simulate(n, np.random.default_rng(as_key(seed)))

    def _contents(self) -> tuple[dict[str, Any], dict[str, Any]]:
        ensemble = self._ensemble
        return {"covariance_type": ensemble.structure.name}, {
            "units": schema.UNITS.store(ensemble.units),
            "parameters": schema.PARAMETERS.store(ensemble.parameters),
            "group_labels": ensemble.groups,
        }

    def _derived(self, ensemble: Ensemble, columns: tuple[str, ...] | None) -> "Distribution":
        raise NotImplementedError

    def _derive(self, ensemble: Ensemble, positions: list[int]) -> "Distribution":
        return self._derived(ensemble, tuple(map(self.column_labels.__getitem__, positions)))

    def _positions(self, columns: list) -> list[int]:
        names = self.column_labels
        places = {name: position for position, name in enumerate(names)}
        positions = [_position(column, names, places.get(str(column))) for column in columns]
        if len(set(positions)) < len(positions):
            raise ValueError(f"A column appears twice in {columns}.")
        return positions


def _position(column: Any, names: tuple[str, ...], by_name: int | None) -> int:
    if isinstance(column, str) or column not in range(-len(names), len(names)):
        if by_name is None:
            raise ValueError(f"The model has no column {column!r}; it has {list(names)}.")
        return by_name
    position = int(column) % len(names)
    if by_name not in (None, position):
        raise ValueError(
            f"Column {column} is ambiguous: write {str(column)!r} for the column of that "
            f"name, or {names[position]!r} for the one at that position."
        )
    return position


def _frozen(name: str, value: Any) -> Any:
    is_public_array = isinstance(value, np.ndarray) and not name.startswith("_")
    return read_only(value) if is_public_array else value


def read_only(array: NDArray) -> NDArray:
    array.flags.writeable = False
    return array
