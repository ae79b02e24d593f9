"""How many steps to take between progress updates, and chances to stop on Ctrl-C."""

from typing import NamedTuple

_ROUND_SECONDS = 0.25
_CALL_SECONDS = 0.03
"""The least for a group, as a call and its copies take a millisecond or two."""
_MOST_GROWTH = 16


class Pace(NamedTuple):
    """Results do not depend on it."""

    n_steps: int
    is_timed: bool = False
    round_seconds: float = _ROUND_SECONDS

    @classmethod
    def guessed(cls, step_nanoseconds: float, n_calls: float, is_timed: bool) -> "Pace":
        """For a round of so many calls in turn. A timed pace begins with a short round, as the
        guess can be far too low."""
        seconds = max(_ROUND_SECONDS, n_calls * _CALL_SECONDS)
        first = seconds / (_MOST_GROWTH if is_timed else 1)
        return cls(int(first * 1e9 / step_nanoseconds) + 1, is_timed, seconds)

    def after(self, n_steps: int, seconds: float) -> "Pace":
        """It falls only by halves, since a slow round may have been compiling."""
        if not self.is_timed:
            return self
        fitting = int(n_steps * self.round_seconds / (seconds + 1e-9))
        least, most = max(self.n_steps // 2, 1), _MOST_GROWTH * self.n_steps
        return self._replace(n_steps=min(max(fitting, least), most))
