"""Judge a run, and say in plain words what to do about it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxgmm.analysis.convergence import FEWEST_DRAWS, MANY_CHAINS, Convergence, plain_rhat
from jaxgmm.kernels.gibbs import Draw
from jaxgmm.search.chains import Agreement
from jaxgmm.shapes import Float, NDArray

RHAT_LIMIT = 1.01
ESS_LIMIT = 400
_ALARMING_RHAT = 1.2
_STUCK_ACCEPTANCE = 0.1


class ConvergenceWarning(UserWarning):
    """A result was returned, but it may not be what a longer or better run would give."""


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """Whether the draws can be trusted.

    Attributes
    ----------
    ok : bool
    rhat, nested_rhat, ess : float
        The worst over `quantities`; for `ess`, over bulk and tail.
    trapped_chains : list of int
        Chains whose log-likelihood stays far below the best chains'.
    quantities : dict
        Each quantity's `rhat`, `ess_bulk`, `ess_tail`, `mcse` and `nested_rhat`, by name.
    verdict : str
    """

    ok: bool
    rhat: float
    nested_rhat: float
    ess: float
    trapped_chains: list[int]
    quantities: dict[str, Convergence]
    verdict: str

    def __repr__(self) -> str:
        return self.verdict


def diagnose(
    quantities: dict[str, Convergence],
    label_free: Sequence[str],
    draws: Draw,
    n_parameters: int,
    agreement: Agreement | None,
) -> Diagnosis:
    n_chains, n_draws = draws.log_likelihood.shape
    trapped = trapped_chains(draws.log_likelihood, n_parameters)
    rhats, nested = (
        {name: getattr(c, field) for name, c in quantities.items()}
        for field in ("rhat", "nested_rhat")
    )
    sizes = {name: min(c.ess_bulk, c.ess_tail) for name, c in quantities.items()}
    rhat, nested_rhat = (float(np.fmax.reduce(list(values.values()))) for values in (rhats, nested))
    ess = float(np.fmin.reduce(list(sizes.values())))
    # Many short chains keep R-hat above its limit however well they have converged.
    judged = {name: np.fmin(rhats[name], nested[name]) for name in quantities}
    unsettled = [name for name in quantities if judged[name] >= RHAT_LIMIT]
    faults = _chain_faults(trapped, draws, agreement)
    if n_draws < FEWEST_DRAWS:
        faults.append(f"At least {FEWEST_DRAWS} draws a chain are needed to judge convergence.")
    elif unsettled and not trapped:
        worst = max(unsettled, key=judged.__getitem__)
        fault = (
            f"The chains disagree: R-hat is {judged[worst]:.3f} for {worst}, "
            f"and should be under {RHAT_LIMIT}."
        )
        if set(unsettled).isdisjoint(label_free):
            fault += (
                " They do agree on the fit as a whole, so predictions are less affected; "
                "the components may be weakly identified."
            )
        faults.append(
            f"{fault} Run longer with resume(), or raise n_warmup, or try fewer components."
        )
    elif ess < ESS_LIMIT and not trapped:
        wanted = int(n_draws * (1.5 * ESS_LIMIT / ess - 1))
        worst = next(name for name in sizes if sizes[name] == ess)
        faults.append(
            f"Only {ess:.0f} effective draws of {worst}, where {ESS_LIMIT} are wanted. "
            f"Try resume({wanted})."
        )
    if faults:
        notes = ["Not converged.", *faults]
    elif np.isnan(rhat):
        notes = ["Nothing in this model is random."]
    else:
        by_groups = n_chains >= MANY_CHAINS and rhat >= RHAT_LIMIT
        measure = (
            f"nested R-hat is at most {nested_rhat:.3f}"
            if by_groups
            else f"R-hat is at most {rhat:.3f}"
        )
        notes = [f"Converged: {measure}, with at least {ess:,.0f} effective draws."]
    verdict = " ".join(notes + _limits(n_chains, agreement))
    return Diagnosis(not faults, rhat, nested_rhat, ess, trapped, quantities, verdict)


def shortfall(diagnosis: Diagnosis, draws: Draw) -> float:
    """Roughly how many times longer a run must be; 0 if it has passed, or length cannot help."""
    if diagnosis.ok or _hmc_faults(draws):
        return 0
    excess = np.fmin(diagnosis.rhat, diagnosis.nested_rhat) - 1
    # Both aim a little past the limit, as falling just short costs a whole further round.
    needs = [1, 1.25 * ESS_LIMIT / diagnosis.ess, 1.25 * excess / (RHAT_LIMIT - 1)]
    return min(float(np.fmax.reduce(needs)), 1e3)


def quick_faults(draws: Draw, n_parameters: int, agreement: Agreement | None) -> list[str]:
    """What is plainly wrong, from the log-likelihood and HMC's own reports alone."""
    trapped = trapped_chains(draws.log_likelihood, n_parameters)
    faults = _chain_faults(trapped, draws, agreement)
    if not trapped and draws.log_likelihood.shape[1] >= 200:
        rhat = plain_rhat(draws.log_likelihood)
        if rhat > _ALARMING_RHAT:
            faults.append(
                f"The chains disagree on the log-likelihood (R-hat {rhat:.2f}). "
                "Raise n_warmup and n_draws."
            )
    return faults


def trapped_chains(log_likelihood: Float[NDArray, "C S"], n_parameters: int) -> list[int]:
    n_chains, n_draws = log_likelihood.shape
    levels = log_likelihood.mean(1)
    spread = max(np.median(log_likelihood.std(1)), np.sqrt(n_parameters / 2))
    # Among many short chains, the unluckiest lies well below the rest by chance alone.
    luck = 3 * np.sqrt(2 * np.log(n_chains) / max(n_draws / 50, 1))
    limit = (
        np.quantile(levels, 0.95, method="higher") - spread * (1.5 + luck) - 5 - np.log(n_chains)
    )
    return np.flatnonzero(levels < limit).tolist()


def _chain_faults(trapped: list[int], draws: Draw, agreement: Agreement | None) -> list[str]:
    faults = []
    if trapped:
        levels = draws.log_likelihood.mean(1)
        advice = (
            "Sample again with init unset."
            if agreement is None
            else "Sample again with a higher effort, or from the best chain's last draw with "
            f"init=post.draw({levels.argmax()}, -1)."
            if draws.parameters.alive.all()
            else "Sample again with a higher effort."
        )
        faults.append(
            f"{_chains(trapped)} trapped in a poorer mode, up to {np.ptp(levels):,.0f} "
            f"log-likelihood units below the best. {advice}"
        )
    return faults + _hmc_faults(draws)


def _hmc_faults(draws: Draw) -> list[str]:
    faults: list[str] = []
    if draws.transition is None:
        return faults
    diverging, acceptance, _ = draws.transition
    if stuck := np.flatnonzero(acceptance.mean(1) < _STUCK_ACCEPTANCE).tolist():
        faults.append(
            f"{_chains(stuck)} stuck, accepting almost no move. Use NUTS, or a smaller step_size."
        )
    if diverging.any():
        fault = f"{diverging.sum():,} of {diverging.size:,} HMC moves diverged."
        if not draws.occupied[diverging].all():
            fault += " Some did so while a component was empty, where its prior forms a funnel."
        faults.append(f'{fault} Raise target_accept, or use method="blocked" with a gm.Prior.')
    return faults


def _limits(n_chains: int, agreement: Agreement | None) -> list[str]:
    """What agreement between the chains does not show."""
    if n_chains == 1:
        return ["A single chain cannot show whether other modes exist."]
    if agreement is None:
        return ["All chains began at init, so they cannot show whether other modes exist."]
    if agreement.n_agreeing == agreement.n_searches:
        return []
    note = (
        f"The chains began at an optimum that {agreement.n_agreeing:,} of {agreement.n_searches:,} "
        "independent searches reached."
    )
    return [note + " A better one may exist: raise effort." * int(agreement.n_agreeing < 2)]


def _chains(numbers: list[int]) -> str:
    if len(numbers) == 1:
        return f"Chain {numbers[0]} is"
    more = f" and {len(numbers) - 8:,} more" if len(numbers) > 8 else ""
    return f"Chains {', '.join(map(str, numbers[:8]))}{more} are"
