"""What surrounds a sampling run: its verdicts, its checkpoints, Ctrl-C and warnings."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from jaxgmm.analysis.diagnosis import ConvergenceWarning, shortfall
from jaxgmm.model.prior import RichardsonGreen
from jaxgmm.results.checkpoints import CheckpointFile
from jaxgmm.results.posterior import Posterior
from jaxgmm.runs.sampling import Request, Sampling, sample_alone
from jaxgmm.runs.trace import Latest, Trace
from jaxgmm.runtime.progress import showing
from jaxgmm.runtime.run import Run

LIMIT_ADVICE = (
    "The run stopped at its limit on work. Raise effort, which scales that limit, "
    "or try fewer components."
)


class Judge:
    """Diagnoses each round of an automatic run, and keeps the last, whose summary is then ready."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.last: tuple[Trace, Posterior] | None = None

    def __call__(self, trace: Trace) -> float:
        self.last = trace, Posterior(self.run, trace)
        return shortfall(self.last[1].diagnose(), trace.draws)

    def posterior(self, trace: Trace) -> Posterior:
        return self.last[1] if self.last and self.last[0] is trace else Posterior(self.run, trace)


def supervise(
    run: Run,
    request: Request,
    is_automatic: bool,
    file: CheckpointFile | None,
    progress: bool | None,
) -> Posterior:
    judge, latest = Judge(run), Latest()

    def report(get: Callable[[], Trace]) -> None:
        latest.report(get)
        if file is not None:
            file.report(get)

    try:
        with showing(progress), collapse_explained(run), run.borrowing_rows():
            trace = sample_alone(
                Sampling(run, request, judge if is_automatic else None, report),
                file.read() if file else None,
            )
    except KeyboardInterrupt:
        if file is not None and latest.get is not None:
            file.save(latest.get())
        part = latest.with_draws()
        if judge.last and not (part and 2 * part.n_draws > request.schedule.n_kept):
            part = judge.last[0]  # the last whole round says more than the start of the next
        if part is None:
            raise
        post = judge.posterior(part)
        if is_automatic:
            _warn(f"Interrupted after {post.n_draws:,} draws, before converging. See diagnose().")
            return post
        return post.checked(request.schedule.n_kept, stacklevel=4)
    if file is not None:
        file.save(trace)
    post = judge.posterior(trace)
    if not is_automatic:
        return post.checked(request.schedule.n_kept, stacklevel=4)
    if not (diagnosis := post.diagnose()).ok:
        is_short = shortfall(diagnosis, trace.draws) > 0
        _warn(f"{diagnosis.verdict} {LIMIT_ADVICE}" if is_short else diagnosis.verdict)
    return post


@contextmanager
def collapse_explained(run: Run) -> Iterator[None]:
    try:
        yield
    except FloatingPointError as error:
        if not isinstance(run.options.prior, RichardsonGreen):
            raise
        raise FloatingPointError(
            "A component collapsed, most likely onto tied values. Prior.richardson_green() takes "
            "them as exact, so its posterior is then improper. The default prior takes rounded "
            "values as intervals, and so does gm.Prior(mean_covariance=...)."
        ) from error


def _warn(message: str) -> None:
    warnings.warn(message, ConvergenceWarning, stacklevel=4)
