"""The prior, as users state it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxgmm.data.reading import in_column_order
from jaxgmm.data.validation import as_floats, require_positive, require_positive_definite
from jaxgmm.model.structures import Structure

_MATRICES = ("scale", "mean_covariance")


@dataclass(frozen=True, eq=False)
class Prior:
    """A Dirichlet and normal-inverse-Wishart prior, in the data's units.

    ``weights ~ Dirichlet(concentration)``, ``Sigma_k ~ InverseWishart(dof, scale)`` and
    ``mu_k | Sigma_k ~ Normal(mean, Sigma_k / mean_precision)``.

    Parameters
    ----------
    concentration : float, array of shape (K,), or None
        None learns it, from a prior that favours leaving spare components empty.
    mean : float or array of shape (D,) or (K, D), optional
        The column means, if unset.
    mean_precision : float, optional
        Learned, if unset; for each component, if `scale` is unset too. But for an unknown K, or
        with `errors`, the means are then independent, with the columns' ranges as their sds.
    dof : float, optional
        If unset: learned when `scale` is unset too, and otherwise D + 2.
    scale : float or array of shape (D,) or (D, D), optional
        A number or a vector gives a diagonal matrix. If unset, it is learned, each component has
        a factor of its own on it, and a rounded value stands for its interval.
    mean_covariance : float or array of shape (D,) or (D, D), optional
        In place of `mean_precision`: ``mu_k ~ Normal(mean, mean_covariance)``, independent of
        ``Sigma_k``. Only blocked Gibbs takes it.

    Examples
    --------
    >>> sparse = gm.Prior(concentration=0.01)  # spare components empty themselves
    """

    concentration: Any = 1.0
    mean: Any = None
    mean_precision: Any = None
    dof: Any = None
    scale: Any = None
    mean_covariance: Any = None

    def __post_init__(self) -> None:
        if self.mean_precision is not None and self.mean_covariance is not None:
            raise ValueError("A prior takes mean_precision or mean_covariance, but not both.")
        labelled = {field: getattr(self, field) for field in ("mean", *_MATRICES)}
        labelled = {field: v.copy() for field, v in labelled.items() if hasattr(v, "iloc")}
        object.__setattr__(self, "_labelled", labelled)
        most_axes = {"concentration": 1, "mean": 2, "mean_precision": 0, "dof": 0}
        most_axes |= dict.fromkeys(_MATRICES, 2)
        for field, limit in most_axes.items():
            if getattr(self, field) is None:
                continue
            name = f"The prior's {field}"
            value = as_floats(getattr(self, field), name)
            if value.ndim > limit:
                kind = ("a number", "a number or a vector", "a number, a vector or a matrix")[limit]
                raise ValueError(f"{name} must be {kind}, but has shape {value.shape}.")
            if field in _MATRICES and value.ndim == 2:
                require_positive_definite(value, name)
            elif field != "mean":
                require_positive(value, name)
            object.__setattr__(self, field, value if value.ndim else float(value))

    @property
    def has_independent_means(self) -> bool:
        """Whether a component's mean is independent of its covariance."""
        return self.mean_covariance is not None

    def for_columns(self, names: tuple[str, ...] | None) -> "Prior":
        """With a mean or matrix that came as a pandas object put in the order of these names.

        :meta private:
        """
        ordered = {
            field: np.asarray(in_column_order(value, names, f"The prior's {field}"))
            for field, value in vars(self)["_labelled"].items()
        }
        return replace(self, **ordered) if ordered else self

    @classmethod
    def normal_gamma(
        cls, m: Any, kappa: float, a: float, b: Any, concentration: Any = 1
    ) -> "Prior":
        """``precision ~ Gamma(a, rate=b)`` and ``mean ~ Normal(m, 1 / (kappa * precision))``.

        Parameters
        ----------
        m, b : float, or array with one for each column
        kappa, a : float
        concentration
            As for `Prior`.

        Returns
        -------
        Prior

        Examples
        --------
        >>> gm.Prior.normal_gamma(m=0, kappa=0.01, a=2, b=1).dof
        4.0
        """
        rate = b if hasattr(b, "iloc") else as_floats(b, "b")
        return cls(concentration, m, kappa, 2 * as_floats(a, "a"), 2 * rate)

    @staticmethod
    def richardson_green(concentration: Any = 1) -> "Prior":
        """The prior of Richardson and Green (1997), which follows each column's range R.

        A mean is ``Normal(midrange, R^2)``, independent of its variance. A precision is
        ``Gamma(2, rate=b)``, and ``b ~ Gamma(0.2, rate=10 / R^2)``. Values are taken as exact.

        Parameters
        ----------
        concentration
            As for `Prior`.

        Returns
        -------
        Prior

        Examples
        --------
        >>> gm.Prior.richardson_green().has_independent_means
        True
        """
        return RichardsonGreen(concentration)


class RichardsonGreen(Prior):
    """Its other values come from the table."""

    @property
    def has_independent_means(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"Prior.richardson_green(concentration={self.concentration!r})"


def check_shapes(prior: Prior, structure: Structure, n_components: int, n_columns: int) -> None:
    allowed: dict[str, list[tuple[int, ...]]] = {
        "concentration": [(n_components,)],
        "mean": [(n_columns,), (n_components, n_columns)],
        **{field: [(n_columns,), (n_columns, n_columns)] for field in _MATRICES},
    }
    for field, shapes in allowed.items():
        shape = np.shape(getattr(prior, field))
        if shape and shape not in shapes:
            raise ValueError(
                f"The prior's {field} has shape {shape}, but {n_components} components and "
                f"{n_columns} columns need a number or shape {' or '.join(map(str, shapes))}."
            )
    least = structure.width(n_columns) - 1
    if prior.dof is not None and prior.dof <= least:
        raise ValueError(
            f"The prior's dof is {prior.dof:g}, but {structure.name} covariances of {n_columns} "
            f"columns need more than {least}."
        )
