"""Takes examples through a plan's attacks, and gathers the evidence for the masking checks on the way."""

import copy
import dataclasses
import math
from typing import Any

import numpy as np
import tensorflow as tf

from swat_tf.attacks import FGSM, Attack
from swat_tf.classifiers import QueryBudgetExceeded
from swat_tf.core import objectives
from swat_tf.core.checks import whole_number
from swat_tf.core.threat import Threat
from swat_tf.data.stream import Chunk
from swat_tf.evaluation import draws, gradients, masking, suites
from swat_tf.session import Attacked, Job

_SAMPLES_FOR_RANDOM_MODELS = 20
_PROBE_SIZE = 32


def is_correct(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return np.asarray(objectives.is_correct(tf.constant(logits), labels))


@dataclasses.dataclass
class Verdict:
    """What the attacks did to some correctly classified examples.

    Attributes:
        x: The first mistake found, else the clean input.
        logits: The model's answer there.
        tried: For each stage and example, whether the attack ran.
        broken: For each stage and example, whether the attack found a mistake.
        finished: How many stages ran to their end.
    """

    x: np.ndarray
    logits: np.ndarray
    tried: np.ndarray
    broken: np.ndarray
    finished: int = 0

    @property
    def is_finished(self) -> bool:
        return self.finished == len(self.broken)

    @property
    def standing(self) -> np.ndarray:
        return self.broken.sum(axis=0) == 0


class Examiner:
    """Made for a job when its first chunk has been read."""

    def __init__(self, job: Job, plan: suites.Plan, first: Chunk, gradient_samples: int | None) -> None:
        self.job = job
        has_gradients, job.is_random = job.classifier.has_gradients, draws.is_random(job, first.x)
        self.evidence = masking.Evidence(has_gradients, job.is_random)
        default = _SAMPLES_FOR_RANDOM_MODELS if job.is_random and has_gradients else 1
        samples = default if gradient_samples is None else gradient_samples
        job.gradient_samples = whole_number("gradient_samples", samples)
        # A random model's scores differ between two points whatever its gradient is.
        misleading = has_gradients and (
            job.classifier.has_blind_route
            or (not job.is_random and gradients.disagree_with_differences(job, first))
        )
        self.plan = suites.fitted(plan, job, misleading)
        self._survivors = first.rows(np.arange(0))
        self._bars: draws.Bars | None = None

    def clean_logits(self, chunk: Chunk) -> np.ndarray:
        """The model's answers on a new chunk. Call this before attacking any of it."""
        self._bars = draws.Bars(self.job, chunk) if self.job.is_random else None
        return self._bars.logits(chunk) if self._bars else self.job.logits(chunk.x)

    def run(self, attack: Attack, chunk: Chunk, keep_inputs: bool, **options: Any) -> Attacked:
        """One attack, whose outcome is judged as the clean examples were."""
        found = self.job.attack(
            attack, chunk.x, chunk.labels, keep_inputs=keep_inputs or bool(self._bars), **options
        )
        return Attacked(found.x, self._bars.logits(chunk._replace(x=found.x))) if self._bars else found

    def attack(
        self,
        chunk: Chunk,
        logits: np.ndarray,
        blind: np.ndarray,
        threat: Threat,
        *,
        own_accuracies: bool = False,
        within_budget: bool = False,
        keep_inputs: bool = False,
        part: tuple[int, int] = (0, 1),
    ) -> Verdict:
        """Runs each stage on the examples that it takes.

        Args:
            own_accuracies: Let a stage that takes all examples attack those already broken.
            within_budget: When the query budget runs out, return an unfinished verdict instead of raising.
            part: For progress, which of how many such calls this is for the current chunk.
        """
        stages = self.plan.stages
        nothing = np.zeros((len(stages), len(chunk.x)), bool)
        verdict = Verdict(chunk.x.copy(), logits.copy(), nothing, nothing.copy())
        for number, stage in enumerate(stages):
            standing = verdict.standing
            takes = {"all": standing | own_accuracies, "standing": standing, "blind": standing & blind}
            rows = np.flatnonzero(takes[stage.takes])
            if len(rows) and np.any(threat.epsilon):
                self.job.begin(stage.name, part[0] * len(stages) + number, part[1] * len(stages))
                options: Any = {"transfer": stage.transfer, "ramps": stage.ramps, "stream_number": number}
                try:
                    found = self.run(stage.attack, chunk.rows(rows), keep_inputs, threat=threat, **options)
                except QueryBudgetExceeded:
                    if within_budget:
                        return verdict
                    raise
                fooled = ~is_correct(found.logits, chunk.labels[rows])
                verdict.tried[number, rows], verdict.broken[number, rows] = True, fooled
                new = fooled & standing[rows]
                verdict.logits[rows[new]] = found.logits[new]
                if keep_inputs:
                    verdict.x[rows[new]] = found.x[new]
            verdict.finished += 1
        return verdict

    def record(
        self, examples: int, chunk: Chunk, blind: np.ndarray, robust: np.ndarray, missed: np.ndarray
    ) -> None:
        """Counts `examples` more, of which `chunk` holds the correctly classified.

        `missed` marks those that were broken without gradients.
        """
        evidence = self.evidence
        evidence.broken_without_gradients += int(missed.sum())
        evidence.examples += examples
        evidence.correct += len(chunk.x)
        evidence.robust += int(robust.sum())
        evidence.blind += int(blind.sum())
        evidence.blind_and_robust += int((blind & robust).sum())
        room = _PROBE_SIZE - len(self._survivors.x)
        self._survivors = Chunk.join([self._survivors, chunk.rows(np.flatnonzero(robust)[:room])])

    def compare_attacks(self, verdict: Verdict) -> None:
        """Adds what FGSM and a longer attack say about each other. The verdict must have `own_accuracies`."""
        stages, many, evidence = self.plan.stages, self.plan.first_multi_step(), self.evidence
        one = next((i for i, stage in enumerate(stages) if isinstance(stage.attack, FGSM)), None)
        if one is not None and many is not None:
            evidence.after_one_step = (evidence.after_one_step or 0) + int(np.sum(~verdict.broken[one]))
            evidence.after_many_steps = (evidence.after_many_steps or 0) + int(np.sum(~verdict.broken[many]))

    def broken_without_gradients(self, verdict: Verdict) -> np.ndarray:
        """Which examples only a black-box or transfer attack broke, where a white-box one had its chance."""
        white_box = verdict.broken[[stage.is_white_box for stage in self.plan.stages]].any(axis=0)
        return ~verdict.standing & ~white_box & (self.plan.first_multi_step() is not None)

    def try_without_limit(self) -> None:
        """Attacks a few robust examples with a budget that reaches any other input."""
        many, threat, (x, labels, _) = self.plan.first_multi_step(), self.job.threat, self._survivors
        # With a feature held fixed, an example may truly be beyond any budget.
        if many is None or not len(x) or not np.all(threat.epsilon):
            return
        epsilon, lower, upper = threat.arrays()
        width = np.where(np.isfinite(upper - lower), upper - lower, 10 * np.maximum(np.abs(x).max(), epsilon))
        reach = width * (0.99 if threat.norm == "linf" else math.sqrt(x[0].size))
        self.job.begin("masking checks")
        unlimited = copy.replace(threat, epsilon=reach)
        found = self.job.attack(self.plan.stages[many].attack, x, labels, threat=unlimited, keep_inputs=False)
        self.evidence.unbounded_tried = len(x)
        self.evidence.unbounded_left = int(is_correct(found.logits, labels).sum())
