"""The one rule for whether a figure can be relied on, and the release gate that follows from it."""

import dataclasses
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

# It doubts the FGSM figure alone.
_HARMLESS = ("fgsm-gap",)


@dataclasses.dataclass(frozen=True)
class ResultWarning:
    """A reason to doubt a result. `code` is stable, and docs/warnings.md says what to do about each."""

    code: str
    message: str

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


@dataclasses.dataclass(frozen=True)
class Gate:
    """Whether a model may be released, and why. It is true if it passed."""

    passed: bool
    threshold: float
    reason: str

    def __bool__(self) -> bool:
        return self.passed


class Trusted:
    """The base of whatever holds figures under attack."""

    warnings: list[ResultWarning]
    complete: bool

    @property
    def doubts(self) -> list[str]:
        """The codes of the warnings that put the figures in doubt."""
        return list(dict.fromkeys(each.code for each in self.warnings if each.code not in _HARMLESS))

    @property
    def reliable(self) -> bool:
        return self.complete and not self.doubts

    def qualified(self, claim: str) -> str:
        """A sentence that states a figure, with whatever stands against it."""
        if not self.complete:
            return f"{claim}, not established: the work is incomplete"
        return f"{claim}, in doubt: {', '.join(self.doubts)}" if self.doubts else claim

    def _gate(self, name: str, tally: Tally, least: float, allowed: Collection[str]) -> Gate:
        if isinstance(least, bool) or not 0 <= least <= 1:
            raise ValueError(f"The gate's threshold is a fraction, such as 0.7. Received: {least!r}.")
        goal = f"{100 * least:g}%"
        figure = f"{name} is {tally.overall:.2%} ({sum(tally.passed):,} of {sum(tally.examples):,})"
        if tally.score < tally.overall:
            figure += f", and {tally.score:.2%} as a mean over the classes"
        doubts = sorted(set(self.doubts) - ({allowed} if isinstance(allowed, str) else set(allowed)))
        if not self.complete:
            return Gate(
                False, least, f"The evaluation is incomplete, so it can't show that {goal} is reached."
            )
        if tally.score < least:
            return Gate(False, least, f"{figure}, under {goal}.")
        if doubts:
            reasons = " ".join(str(each) for each in self.warnings if each.code in doubts)
            return Gate(False, least, f"{figure}, but it is in doubt. {reasons}")
        return Gate(True, least, f"{figure}, which reaches {goal}.")


class Tally(NamedTuple):
    """For each class that occurs, its number, how many examples it has, and how many of them pass."""

    classes: list[int]
    examples: list[int]
    passed: list[int]

    @classmethod
    def of(cls, passes: np.ndarray, labels: np.ndarray) -> Tally:
        classes, members, examples = np.unique(labels, return_inverse=True, return_counts=True)
        return cls(classes.tolist(), examples.tolist(), np.bincount(members, passes).astype(int).tolist())

    def where(self, is_kept: Callable[[int], bool]) -> Tally:
        """Of some classes alone."""
        rows = [row for row in zip(*self, strict=True) if is_kept(row[0])]
        return Tally(*([row[column] for row in rows] for column in range(3)))

    @property
    def overall(self) -> float:
        return sum(self.passed) / sum(self.examples)

    @property
    def balanced(self) -> float:
        """The mean over the classes. A sum of equal ones' shares could round to just under a threshold."""
        return (
            float(np.mean(np.divide(self.passed, self.examples))) if np.ptp(self.examples) else self.overall
        )

    @property
    def score(self) -> float:
        """The lower of the two. No one class can carry it."""
        return min(self.overall, self.balanced)
