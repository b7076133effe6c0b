"""Takes examples through a plan's attacks, and gathers the evidence for the masking checks on the way."""

import dataclasses
import math
from typing import Any

import numpy as np
import tensorflow as tf

from swat_tf.arguments import whole_number
from swat_tf.attacks import FGSM, Task, objectives
from swat_tf.attacks.job import Job
from swat_tf.ball import Ball, feature_axes
from swat_tf.classifiers import QueryBudgetExceeded
from swat_tf.evaluation import masking, suites
from swat_tf.stream import Chunk
from swat_tf.threat import Threat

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
        self.evidence = masking.Evidence(job.classifier.has_gradients, is_random(job, first.x))
        default = (
            _SAMPLES_FOR_RANDOM_MODELS if self.evidence.is_random and job.classifier.has_gradients else 1
        )
        samples = default if gradient_samples is None else gradient_samples
        job.gradient_samples = whole_number("gradient_samples", samples)
        self.plan = suites.fitted(plan, job)
        self._survivors = first.rows(np.arange(0))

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
                options: Any = {
                    "transfer": stage.transfer,
                    "stream_number": number,
                    "keep_inputs": keep_inputs,
                }
                try:
                    found = self.job.attack(
                        stage.attack, chunk.x[rows], chunk.labels[rows], threat=threat, **options
                    )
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

    def record(self, examples: int, chunk: Chunk, blind: np.ndarray, robust: np.ndarray) -> None:
        """Counts `examples` more, of which `chunk` holds the correctly classified."""
        evidence = self.evidence
        evidence.examples += examples
        evidence.correct += len(chunk.x)
        evidence.robust += int(robust.sum())
        evidence.blind += int(blind.sum())
        evidence.blind_and_robust += int((blind & robust).sum())
        room = _PROBE_SIZE - len(self._survivors.x)
        self._survivors = Chunk.join([self._survivors, chunk.rows(np.flatnonzero(robust)[:room])])

    def compare_attacks(self, verdict: Verdict) -> None:
        """Adds what the attacks' successes say about each other. The verdict must have `own_accuracies`."""
        stages, many = self.plan.stages, self.plan.first_multi_step()
        counts = {}
        if many is not None:
            white_box = verdict.broken[[stage.is_white_box for stage in stages]].any(axis=0)
            counts["broken_without_gradients"] = ~verdict.standing & ~white_box
        one = next((i for i, stage in enumerate(stages) if isinstance(stage.attack, FGSM)), None)
        if one is not None and many is not None:
            counts |= {"after_one_step": ~verdict.broken[one], "after_many_steps": ~verdict.broken[many]}
        for name, examples in counts.items():
            setattr(self.evidence, name, (getattr(self.evidence, name) or 0) + int(examples.sum()))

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
        unlimited = Threat(reach, threat.norm, threat.bounds)
        found = self.job.attack(self.plan.stages[many].attack, x, labels, threat=unlimited, keep_inputs=False)
        self.evidence.unbounded_tried = len(x)
        self.evidence.unbounded_left = int(is_correct(found.logits, labels).sum())


def is_random(job: Job, x: np.ndarray) -> bool:
    """Whether the model answers the same batch differently, by more than rounding."""
    first, *others = (job.graphs.logits(x[: min(_PROBE_SIZE, job.batch_size)]) for _ in range(3))
    return bool(np.abs(np.array(others) - first).max() > 1e-4 * np.abs(first).max())


def has_no_gradient(job: Job, chunk: Chunk) -> np.ndarray:
    """For each example, whether the loss has no slope at any feature."""
    if not job.classifier.has_gradients or not len(chunk.x):
        return np.ones(len(chunk.x), bool)
    logits_of = job.graphs.forward

    def is_flat(x: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor]:
        task = Task(logits_of, Ball(x, "linf", 0.0, -np.inf, np.inf), labels, tf.zeros([2], tf.int32))
        return (tf.reduce_all(task.gradient(x)[1] == 0, axis=feature_axes(x)),)

    return job.in_batches(
        "flat", lambda *batch: job.graphs.run("flat", is_flat, batch), chunk.x, chunk.labels
    )[0]
