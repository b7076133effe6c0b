"""Scores a trained trial, and decides whether its score can be trusted."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from swat_tf import measuring
from swat_tf.arguments import positive_number
from swat_tf.evaluation.suites import SUITES
from swat_tf.experiment import Experiment
from swat_tf.results.measurement import Measurement
from swat_tf.results.search import BELOW_FLOOR, COMPLETED, OBJECTIVES, ONE_CLASS, SUSPECT
from swat_tf.training import AdversarialModel

_AUAC_MULTIPLES = (0.0, 0.25, 0.5, 0.75, 1.0)
# This doubt comes with the network, so it can't tell trials apart. The winner keeps it.
_SHARED_BY_ALL_TRIALS = "random-outputs"


class Verdict(NamedTuple):
    status: str
    score: float
    measurement: Measurement
    reason: str = ""


class Judge:
    def __init__(
        self,
        experiment: Experiment,
        objective: str,
        min_clean_accuracy: float | None,
        attacks: str,
        epsilons: Sequence[float] | None,
    ) -> None:
        if objective not in OBJECTIVES:
            raise ValueError(f"`objective` must be 'robust_accuracy' or 'auac'. Received: {objective!r}.")
        if not isinstance(attacks, str) or attacks not in SUITES:
            raise ValueError(
                "`attacks` must be 'quick' or 'standard': under anything weaker, the trial that best defeats "
                f"the attack would win. Received: {attacks!r}."
            )
        if epsilons is not None and objective != "auac":
            raise ValueError("`epsilons` are the budgets behind AUAC, so they need the objective 'auac'.")
        self.floor = positive_number("min_clean_accuracy", min_clean_accuracy or 0.0, or_zero=True)
        if self.floor > 1:
            raise ValueError(f"`min_clean_accuracy` is a fraction, such as 0.85. Received: {self.floor:g}.")
        self.objective, self.attacks = objective, attacks
        self.epsilons = experiment.grid(epsilons, _AUAC_MULTIPLES) if objective == "auac" else None
        self._axis = experiment.axis

    @property
    def settings(self) -> dict[str, Any]:
        names = ("objective", "attacks", "epsilons")
        return {name: getattr(self, name) for name in names} | {"min_clean_accuracy": self.floor or None}

    def __call__(self, model: AdversarialModel, held_out: tuple[Any, Any]) -> Verdict:
        found = measuring.measure(model, held_out, self._axis, self.attacks, self.epsilons)
        doubts = [code for code in found.doubts if code != _SHARED_BY_ALL_TRIALS]
        status, reason = COMPLETED, ""
        if doubts and not found.predicts_one_class:
            status, reason = SUSPECT, f"It shows signs of collapse or gradient masking: {', '.join(doubts)}."
        elif found.clean_accuracy < self.floor:
            status, reason = BELOW_FLOOR, f"Its clean accuracy is under {self.floor:.1%}."
        elif found.predicts_one_class:
            # On unbalanced data this can have the highest robust accuracy of all.
            status, reason = ONE_CLASS, "It gives every example the same class."
        return Verdict(status, found.score(self.objective), found, reason)

    def guidance(self, status: str, found: Measurement | None) -> float:
        """What the oracle maximises: the score of a trial that can win, and zero or less for any other."""
        if found and status == COMPLETED:
            return found.score(self.objective)
        return (found.clean_accuracy if found and status == BELOW_FLOOR else 0.0) - self.floor
