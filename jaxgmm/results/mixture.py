"""One mixture."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.data import validation
from jaxgmm.data.reading import own_names, part_in_column_order, read_names
from jaxgmm.data.transforms import read_transform
from jaxgmm.model.parameters import Groups
from jaxgmm.results import text
from jaxgmm.results.distribution import Distribution
from jaxgmm.results.result import read_only
from jaxgmm.shapes import Bool, NDArray

_SHOWN_COMPONENTS, _SHOWN_COLUMNS = 12, 4


class Mixture(Distribution):
    """A mixture with known parameters.

    Parameters
    ----------
    weights : array of shape (K,)
        They sum to 1, less any `noise_weight`.
    means : array of shape (K, D), or (K,) for one column
    covariances : array of shape (K, D, D), or (D, D) if shared, or (K,) variances for one column
    variances : array of shape (K, D), optional
        For diagonal covariances, in place of `covariances`.
    scales, degrees_of_freedom : optional
        For Student-t components, in place of `covariances`: matrices shaped as those, and one
        number or K.
    noise_weight, noise_bounds : optional
        For a uniform background: its share of the rows, and the least and the greatest corner of
        its box, of shape (2, D).
    columns : sequence of str, optional
        Names by which the columns of a DataFrame are matched; by default those of `means`, if it
        is a DataFrame. Labelled means and covariances are put in this order.
    transform : optional
        As for `gm.fit`. The other arguments are then on that scale.

    Examples
    --------
    >>> two = gm.Mixture([0.3, 0.7], [0, 5], [1, 4], columns=["height"])
    >>> two.predict([-1, 4])
    array([0, 1])
    """

    kind = "mixture"
    _given: str | None = None
    """The form in which the user gave the spreads."""

    def __init__(
        self,
        weights: Any,
        means: Any,
        covariances: Any = None,
        *,
        variances: Any = None,
        scales: Any = None,
        degrees_of_freedom: Any = None,
        noise_weight: Any = None,
        noise_bounds: Any = None,
        columns: Sequence[str] | None = None,
        transform: Any = None,
    ) -> None:
        spreads = {"covariances": covariances, "variances": variances, "scales": scales}
        given = [name for name, value in spreads.items() if value is not None]
        if len(given) != 1 or (scales is None and degrees_of_freedom is not None):
            raise ValueError(
                "Give either covariances, variances or scales; degrees_of_freedom go with scales."
            )
        if (noise_weight is None) != (noise_bounds is None):
            raise ValueError("Noise needs both noise_weight and noise_bounds.")
        share = (
            1
            if noise_weight is None
            else 1 - validation.as_number(noise_weight, "noise_weight", 0, 1)
        )
        weights = validation.as_weights(weights, "weights", share)
        shape = validation.as_means(means, "means", len(weights)).shape
        if columns is None and hasattr(means, "columns"):
            columns = own_names(means)
        names = read_names(columns, shape[1])
        means = validation.as_means(
            part_in_column_order(means, names, "means"), "means", len(weights)
        )
        (name,) = given
        read = validation.as_variances if name == "variances" else validation.as_covariances
        scales = read(part_in_column_order(spreads[name], names, name), name, *shape)
        values = {
            "degrees_of_freedom": degrees_of_freedom,
            "noise_weight": noise_weight,
            "noise_bounds": part_in_column_order(noise_bounds, names, "noise_bounds"),
        }
        values = {name: value for name, value in values.items() if value is not None}
        ensemble = Ensemble.from_values(weights / share, means, scales, **values)
        super().__init__(
            replace(ensemble, transform=read_transform(transform, names, shape[1])), names
        )
        # Kept exactly as given, in place of the values that standard units would give back.
        self._given = "variances" if name == "variances" else "scales"
        kept = {"weights": weights, "means": means, self._given: scales}
        vars(self).update({name: read_only(values) for name, values in kept.items()})

    def _parts(self) -> list:
        return [self._title(), *self._table()]

    def _title(self) -> str:
        return f"Mixture: {self._size()}"

    def _derived(self, ensemble: Ensemble, columns: tuple[str, ...] | None) -> "Mixture":
        return mixture_of(ensemble, columns)

    def _contents(self) -> tuple[dict[str, Any], dict[str, Any]]:
        is_plain = self.groups is None and self.transform is None
        if not is_plain or (self._given is None and not self._ensemble.structure.is_dense):
            return super()._contents()
        name = "covariances" if self.family == "gaussian" else "scales"
        name = "variances" if self._given == "variances" else name
        arrays = {"weights": self.weights, "means": self.means, name: getattr(self, name)}
        return {}, arrays | self.family_values

    def _table(self) -> list:
        sds, labels = (
            np.sqrt(self._ensemble.diagonals()),
            self.fitted_labels[:_SHOWN_COLUMNS],
        )
        has_tails = self.family != "gaussian"
        rows = [
            [str(k), f"{self.weights[k]:.3f}"]
            + [
                f"{text.number(self.means[k, j], sds[k, j])} ({sds[k, j]:.3g})"
                for j in range(len(labels))
            ]
            + [f"{self.degrees_of_freedom[k]:.4g}"] * has_tails
            for k in range(min(self.n_components, _SHOWN_COMPONENTS))
        ]
        shortened = len(rows) < self.n_components or len(labels) < self.n_features
        header = [
            "",
            "weight",
            *(f"{label} ({'scale' if has_tails else 'sd'})" for label in labels),
        ]
        header += ["dof"] * has_tails
        if self.noise_bounds is not None:
            rows.append(["noise", f"{self.noise_weight:.3f}", *[""] * (len(header) - 2)])
        return [(header, rows), *["..."] * shortened]


def mixture_of(ensemble: Ensemble, columns: tuple[str, ...] | None) -> Mixture:
    """Wrap sound parameters, without the loss of a trip through covariances."""
    mixture = Mixture.__new__(Mixture)
    Distribution.__init__(mixture, ensemble, columns)
    return mixture


def average_of(
    ensemble: Ensemble, occupied: Bool[NDArray, "... K"], columns: tuple[str, ...] | None
) -> Mixture:
    """The mean parameters of aligned mixtures, over those in which each component holds rows."""
    axes = tuple(range(len(ensemble.shape)))
    used = occupied | ~occupied.any(axes)
    means = ensemble.means().mean(axes, where=used[..., None])
    used |= ensemble.structure.is_tied
    total: NDArray | int = 0
    for members, some in ensemble.in_pieces():
        scales = some.scales() if ensemble.structure.is_dense else some.diagonals()
        total += np.einsum("sk,sk...->k...", ensemble.gather(used, members), scales)
    family = ensemble.parameters.family.user_values(ensemble.units)
    values = {name: np.mean(values, axes) for name, values in family.items()}
    weights, scales = ensemble.weights().mean(axes), (np.transpose(total) / used.sum(axes)).T
    mean = Ensemble.from_values(weights / weights.sum(), means, scales, **values)
    if (groups := ensemble.parameters.groups) is not None:
        own, common = (
            np.exp(ensemble.parameters.own_log_weights).mean(axes),
            mean.parameters.log_weights,
        )
        groups = Groups(
            np.log(own + 1e-300) - common[:, None],
            common + np.log(np.median(groups.masses.sum(-1))),
        )
        mean = replace(
            mean, parameters=mean.parameters._replace(groups=groups), groups=ensemble.groups
        )
    return mixture_of(replace(mean, transform=ensemble.transform), columns)
