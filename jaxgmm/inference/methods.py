"""The samplers by name."""

from jaxgmm.inference.blocked_gibbs import BlockedGibbs
from jaxgmm.inference.collapsed_gibbs import CollapsedGibbs
from jaxgmm.inference.sampler import Sampler
from jaxgmm.model.validation import as_choice

METHODS: dict[str, type[Sampler] | None] = {
    "blocked": BlockedGibbs,
    "collapsed": CollapsedGibbs,
    "hmc": None,
}


def sampler_type(method: str) -> type[Sampler]:
    if sampler := as_choice(method, "method", METHODS):
        return sampler
    from jaxgmm.inference.hmc_gibbs import HMCGibbs  # only now, because it loads NumPyro

    return HMCGibbs
