"""Tells how far a long job has come, and how long it still needs."""

import sys
import time
from collections.abc import Callable

type Progress = Callable[[float, float | None, str], None]

FIRST_LINE_SECONDS, LINE_SECONDS = 10.0, 60.0
_SHORTEST_TIMING = 1.0


class Estimate:
    """The time left, from the pace since the first piece of work ended, since that one includes tracing."""

    def __init__(self) -> None:
        self._start: tuple[float, float] | None = None
        self._last: tuple[float, float | None] = (0.0, None)

    def begins_anew(self, done: float, total: float | None) -> bool:
        return done < self._last[0] or total != self._last[1]

    def time_left(self, done: float, total: float | None) -> str:
        """In words. Empty while it isn't known."""
        now = time.monotonic()
        self._start = None if self.begins_anew(done, total) else self._start
        self._last = (done, total)
        if self._start is None:
            self._start = (now, done) if done else None
            return ""
        seconds, work = now - self._start[0], done - self._start[1]
        if not total or not work or seconds < _SHORTEST_TIMING:
            return ""
        return f"about {duration((total - done) * seconds / work)} left"


class Lines:
    """The default `progress`: a line on standard error once a job has proved long, and then each minute."""

    def __init__(self, write: Callable[[str], None] | None = None) -> None:
        self._write = write or (lambda line: print(line, file=sys.stderr, flush=True))
        self._estimate, self._due = Estimate(), time.monotonic() + FIRST_LINE_SECONDS

    def __call__(self, done: float, total: float | None, label: str) -> None:
        if self._estimate.begins_anew(done, total):
            self._due = min(self._due, time.monotonic() + FIRST_LINE_SECONDS)
        left = self._estimate.time_left(done, total)
        if time.monotonic() >= self._due and done != total and (left or total is None):
            self._due = time.monotonic() + LINE_SECONDS
            self._write(f"{label}: {done / total:.0%}, {left}" if total else f"{label}: {done:,.0f} done")


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
