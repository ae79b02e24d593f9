"""One progress bar for a whole call, however many stages it has."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

DELAY_SECONDS = 2.0


@dataclass
class _Display:
    is_wanted: bool | None
    start: float = field(default_factory=time.monotonic)
    is_busy: bool = False
    name: str = ""
    total: int | None = None
    count: int = 0
    bar: Any = None

    def begin(self, name: str, total: int | None) -> None:
        """Tasks of unknown length go on with the count of the last, if it had the same name."""
        if total is not None or (name, total) != (self.name, self.total):
            self.close()
            self.name, self.total, self.count = name, total, 0
        self.advance(0)

    def advance(self, count: int) -> None:
        self.count += count
        is_late = time.monotonic() - self.start >= DELAY_SECONDS
        if self.bar is not None:
            self.bar.update(count)
        elif self.is_wanted or (self.is_wanted is None and is_late):
            from tqdm.auto import tqdm

            self.bar = tqdm(
                desc=self.name,
                total=self.total,
                initial=self.count,
                unit="",
                miniters=0,
                leave=False,
                disable=False if self.is_wanted else None,
            )

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
            self.bar = None


_display: ContextVar[_Display | None] = ContextVar("display", default=None)


@contextmanager
def showing(is_wanted: bool | None = None) -> Iterator[_Display]:
    """With None, a bar appears after a delay, on a terminal or in a notebook. The outermost
    call decides."""
    if (display := _display.get()) is not None:
        yield display
        return
    _display.set(display := _Display(None if is_wanted is None else bool(is_wanted)))
    try:
        yield display
    finally:
        _display.set(None)
        display.close()


@contextmanager
def task(name: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Gives a way to count what is done. A task within another only keeps the clock going."""
    with showing() as display:
        if display.is_busy:
            yield lambda _: display.advance(0)
            return
        display.is_busy = True
        try:
            display.begin(name, total)
            yield display.advance
        finally:
            display.is_busy = False


def counted[Item](name: str, items: Sequence[Item]) -> Iterator[Item]:
    with task(name, len(items)) as advance:
        for item in items:
            yield item
            advance(1)
