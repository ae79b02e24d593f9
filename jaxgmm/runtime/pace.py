"""How many steps to take between progress updates, and chances to stop on Ctrl-C."""

from typing import NamedTuple

_ROUND_SECONDS = 0.25
_MOST_GROWTH = 16


class Pace(NamedTuple):
    """Results do not depend on it."""

    n_steps: int
    is_timed: bool = False

    @classmethod
    def guessed(cls, step_nanoseconds: float, is_timed: bool) -> "Pace":
        """A timed one begins with a short round, as the guess can be far too low."""
        seconds = _ROUND_SECONDS / (_MOST_GROWTH if is_timed else 1)
        return cls(int(seconds * 1e9 / step_nanoseconds) + 1, is_timed)

    def after(self, n_steps: int, seconds: float) -> "Pace":
        """It falls only by halves, since a slow round may have been compiling."""
        if not self.is_timed:
            return self
        fitting = int(n_steps * _ROUND_SECONDS / (seconds + 1e-9))
        least, most = max(self.n_steps // 2, 1), _MOST_GROWTH * self.n_steps
        return Pace(min(max(fitting, least), most), True)
