"""The one rule for whether a figure can be relied on, and the release gate that follows from it."""

import dataclasses
from collections.abc import Collection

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

    def _gate(
        self, name: str, passes: np.ndarray, labels: np.ndarray, least: float, allowed: Collection[str]
    ) -> Gate:
        """Judges the share of examples that pass, or its mean over the classes if that is lower."""
        if isinstance(least, bool) or not 0 <= least <= 1:
            raise ValueError(f"The gate's threshold is a fraction, such as 0.7. Received: {least!r}.")
        overall, goal = float(passes.mean()), f"{100 * least:g}%"
        figure = f"{name} is {overall:.2%} ({passes.sum():,} of {len(passes):,})"
        if (accuracy := score(passes, labels)) < overall:
            figure += f", and {accuracy:.2%} as a mean over the classes"
        doubts = sorted(set(self.doubts) - ({allowed} if isinstance(allowed, str) else set(allowed)))
        if not self.complete:
            return Gate(
                False, least, f"The evaluation is incomplete, so it can't show that {goal} is reached."
            )
        if accuracy < least:
            return Gate(False, least, f"{figure}, under {goal}.")
        if doubts:
            reasons = " ".join(str(each) for each in self.warnings if each.code in doubts)
            return Gate(False, least, f"{figure}, but it is in doubt. {reasons}")
        return Gate(True, least, f"{figure}, which reaches {goal}.")


def balanced(passes: np.ndarray, labels: np.ndarray) -> float:
    """The mean, over the classes that occur, of the share of each that passes."""
    _, members, counts = np.unique(labels, return_inverse=True, return_counts=True)
    if np.ptp(counts) == 0:  # Adding up the shares could round the mean to just under a gate's threshold.
        return float(passes.mean())
    return float(np.mean(np.bincount(members, passes) / counts))


def score(passes: np.ndarray, labels: np.ndarray) -> float:
    """The lower of the plain and the balanced figure. No one class can carry it."""
    return min(float(passes.mean()), balanced(passes, labels))
