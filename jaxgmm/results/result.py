"""What every result has: its parameters, its names, and its saved and printed forms."""

from functools import cached_property
from os import PathLike
from typing import Any, ClassVar

import numpy as np

from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.data.groups import group_numbers, read_labels
from jaxgmm.data.names import StandIn, find_columns, labels_of
from jaxgmm.data.reading import read_names
from jaxgmm.model.families import family_name
from jaxgmm.model.parameters import covariances_of
from jaxgmm.model.predictive import Predictive
from jaxgmm.results import archive, schema, text
from jaxgmm.shapes import Float, NDArray


class Result:
    """One mixture or a stack of them. It cannot be changed, as its predictions would not follow.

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
        """K, which leaves out any noise."""
        return self._ensemble.n_components

    @property
    def n_features(self) -> int:
        """D, the number of columns."""
        return self._ensemble.n_columns

    @property
    def column_labels(self) -> tuple[str, ...]:
        """`columns`, or "x0", "x1" and so on if they have no names."""
        return labels_of(self.columns or self._stand_ins, self.n_features)

    @property
    def fitted_labels(self) -> tuple[str, ...]:
        """`column_labels` with any transform, as in "log(price)": what the parameters describe."""
        own = self._ensemble.transform
        return self.column_labels if own is None else own.labelled(self.column_labels)

    @property
    def transform(self) -> dict[str, tuple] | None:
        """The columns that are fitted on another scale, in the form that `gm.fit` takes."""
        return self._ensemble.transform and self._ensemble.transform.described(self.column_labels)

    @cached_property
    def weights(self) -> Float[NDArray, "... K"]:
        """Of shape (K,). For a posterior, every parameter leads with the axes (chains, draws)."""
        return read_only(self._aligned.weights())

    @cached_property
    def means(self) -> Float[NDArray, "... K D"]:
        """Of shape (K, D)."""
        return read_only(self._aligned.means())

    @cached_property
    def scales(self) -> Float[NDArray, "... K D D"]:
        """The scale matrices of Student-t components; for Gaussians, the covariances."""
        return read_only(self._aligned.scales())

    @cached_property
    def covariances(self) -> Float[NDArray, "... K D D"]:
        """Of shape (K, D, D). They are infinite at 2 degrees of freedom or fewer."""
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
        """ "gaussian" or "t"."""
        return family_name(self._ensemble.parameters.family)

    @property
    def family_values(self) -> dict[str, NDArray]:
        """The parameters beyond weights, means and scales, as `Mixture` takes them."""
        values = self._aligned.parameters.family.user_values(self._ensemble.units)
        return {name: read_only(np.array(value)) for name, value in values.items()}

    @cached_property
    def degrees_of_freedom(self) -> Float[NDArray, "... K"]:
        """Of shape (K,), and infinite for Gaussians."""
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

    def save(self, path: str | PathLike) -> None:
        """Write one `.npz` file, which `jaxgmm.load` reads. A failed write leaves the old file.

        Parameters
        ----------
        path : str or path

        Examples
        --------
        >>> model.save("model.npz")
        >>> gm.load("model.npz").weights
        array([0.5, 0.5])
        """
        archive.write(path, *self.saved_form())

    def saved_form(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The header and the arrays that `save` writes.

        :meta private:
        """
        settings, arrays = self._contents()
        names = {"columns": self.columns or self._stand_ins, "named": self.columns is not None}
        return {"kind": self.kind, **names, **settings}, arrays

    def column_numbers(self, columns: Any) -> list[int]:
        """The positions of columns that are given by name or position.

        :meta private:
        """
        is_one = isinstance(columns, str) or not np.iterable(columns)
        return find_columns([columns] if is_one else list(columns), self.column_labels)

    def group_numbers(self, labels: Any) -> list[int]:
        """The positions of these labels in `groups`. None asks for all.

        :meta private:
        """
        if (known := self.groups) is None:
            raise ValueError("This model has no weights by group; fit or sample it with groups=.")
        wanted = known if labels is None else read_labels(labels, np.size(labels))
        if (numbers := group_numbers(wanted, known)).min(initial=0) < 0:
            raise ValueError(
                f"The model has no group {wanted[numbers.argmin()].item()!r}; it has "
                f"{text.listing(list(map(repr, known.tolist())))}."
            )
        return numbers.tolist()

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

    def _contents(self) -> tuple[dict[str, Any], dict[str, Any]]:
        ensemble = self._ensemble
        return {"covariance_type": ensemble.structure.name}, {
            "units": schema.UNITS.store(ensemble.units),
            "parameters": schema.PARAMETERS.store(ensemble.parameters),
            "group_labels": ensemble.groups,
            "transform": ensemble.transform and schema.TRANSFORM.store(ensemble.transform),
        }


def _frozen(name: str, value: Any) -> Any:
    is_public_array = isinstance(value, np.ndarray) and not name.startswith("_")
    return read_only(value) if is_public_array else value


def read_only(array: NDArray) -> NDArray:
    array.flags.writeable = False
    return array
