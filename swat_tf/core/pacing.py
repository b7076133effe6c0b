"""Spends a time budget on as many examples as can be attacked in full."""

import time

# Fewer examples take as long, since batches are padded to this size.
_SMALLEST = 4
_GROWTH = 3
# A group is planned for this share of the time left, since a robust example takes far longer than others.
_SHARE = 0.5


class Pace:
    """Sizes each group of examples by how long the earlier ones took. The clock starts when it is made."""

    def __init__(self, seconds: float) -> None:
        self._start, self._seconds = time.monotonic(), seconds
        self._marks: list[tuple[float, int]] = []

    @property
    def spent(self) -> float:
        """As a share of the budget."""
        return (time.monotonic() - self._start) / self._seconds

    def next_size(self, done: int) -> int:
        """How many examples to attack after `done` of them. Zero when too little time is left."""
        now = time.monotonic()
        self._marks.append((now, done))
        if not done:
            return _SMALLEST
        # The first group also pays for tracing, so it counts only while it is the only one.
        then, before = self._marks[len(self._marks) > 2]
        fitting = (self._start + self._seconds - now) * (done - before) / max(now - then, 1e-9)
        size = min(max(int(_SHARE * fitting), _SMALLEST), _GROWTH * done)
        return size - size % _SMALLEST if size <= fitting else 0
