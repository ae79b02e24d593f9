"""What a kernel's step is about: a model, and the rows that it explains."""

from typing import NamedTuple

from jaxgmm.data.blocks import Data
from jaxgmm.model.model import Model
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.standard_prior import Hyper
from jaxgmm.model.statistics import Statistics
from jaxgmm.shapes import Array, Float, Int


class Modes(NamedTuple):
    """Optima of comparable height, from which a sampler proposes new labels."""

    parameters: Parameters
    log_normalisers: Float[Array, " modes"]


class Laplace(NamedTuple):
    """A Gaussian approximation to the posterior near one mode, in the `Coordinates` that its
    statistics give. Its sd is 1 in all but the listed directions, of which the widest is first."""

    statistics: Statistics
    hyper: Hyper
    peaks: Float[Array, "... K"]
    """Each cluster's log density under the mode's own parameters."""
    centre: Float[Array, "... P"]
    directions: Float[Array, "... R P"]
    sds: Float[Array, "... R"]


class Marginal(NamedTuple):
    """How the warm-up has tuned the moves that sum the labels out."""

    approximations: Laplace
    """Stacked, one for each mode."""
    shares: Float[Array, " modes"]
    """How often each mode is proposed; 0 for one that only fills a slot."""
    interval: Int[Array, ""]
    """Sweeps for each move."""
    moves_in_cycle: Int[Array, "2"]
    """How many HMC moves, and then how many jumps, make one cycle."""
    step_size: Float[Array, ""]
    n_leapfrog: Int[Array, ""]
    n_hmc_modes: Int[Array, ""]
    """HMC uses the nearest of so many. The first alone is best if all lie on one ridge."""


class Moves(NamedTuple):
    """What a sampler does beside plain sweeps."""

    modes: Modes | None = None
    marginal: Marginal | None = None


class Target(NamedTuple):
    model: Model
    data: Data
    moves: Moves = Moves()
