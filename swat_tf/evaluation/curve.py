"""Accuracy as a function of epsilon."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from swat_tf.attacks import PGD, Attack, Task
from swat_tf.attacks.descent import descend
from swat_tf.core.threat import Threat
from swat_tf.data.stream import Chunk
from swat_tf.evaluation import masking, suites
from swat_tf.evaluation.gradients import has_no_gradient
from swat_tf.evaluation.options import refuse
from swat_tf.evaluation.runner import Examiner, is_correct
from swat_tf.results import Curve
from swat_tf.results.curve import sorted_epsilons
from swat_tf.session import Columns, open_job
from swat_tf.storage.exports import RECORDED


def accuracy_curve(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    epsilons: Sequence[float],
    norm: str | None = None,
    bounds: Any = RECORDED,
    attacks: suites.Attacks | None = None,
    protocol: str = "worst-case",
    feature_scale: Any = 1.0,
    gradient_samples: int | None = None,
    keep_examples: bool = False,
    **options: Any,
) -> Curve:
    """Measures robust accuracy at several budgets, and the area under that curve.

    Args:
        model, x, y, norm, bounds, gradient_samples: As for `evaluate`.
        epsilons: The budgets, in any order. The area starts at 0 whether or not 0 is among them.
        attacks: As for `evaluate`. Defaults to `"quick"`, or to the poster's attack.
        protocol: `"worst-case"`: an example broken at one budget is broken at all larger ones, so the curve
            never rises. `"poster"`: each budget is attacked apart, by default with 10 PGD steps of a quarter
            epsilon (Bouniot et al. 2021).
        feature_scale: For a budget per feature: each epsilon is multiplied by this.
        keep_examples: Keep each example's mistake at the smallest budget that broke it.
        **options: As for `evaluate`, including `transfer_from`.
    """
    refuse(options, "epsilon", because="a curve takes `epsilons`.")
    grid = sorted_epsilons(epsilons)
    if protocol not in ("worst-case", "poster"):
        raise ValueError(f"`protocol` must be 'worst-case' or 'poster'. Received: {protocol!r}.")
    default: suites.Attacks = "quick" if protocol == "worst-case" else [PGD(10, step_size=0.25)]
    plan = suites.requested(default if attacks is None else attacks)
    per_feature = Threat(feature_scale, bounds=None)
    per_feature.check_columns(x)
    scale = np.asarray(per_feature.epsilon)
    settings = {"attacks": suites.describe(plan), "epsilons": grid, "protocol": protocol}
    columns, examiner = Columns(), None
    with open_job("curve", model, x, y, grid[-1] * scale, norm, bounds, settings, **options) as job:
        threats = [copy.replace(job.threat, epsilon=epsilon * scale) for epsilon in grid]
        for chunk in job.chunks():
            if job.classifier.takes_float64:
                for threat in threats:
                    threat.check_resolution(chunk.x)
            examiner = examiner or Examiner(job, plan, chunk, gradient_samples)
            logits = examiner.clean_logits(chunk)
            correct = is_correct(logits, chunk.labels)
            sweep = _Sweep(examiner, chunk.rows(correct), logits[correct], threats, keep_examples)
            robust = np.zeros((len(chunk.x), len(grid)), bool)
            robust[correct] = sweep.worst_case() if protocol == "worst-case" else sweep.apart()
            examiner.record(len(chunk.x), sweep.chunk, sweep.blind, robust[correct, -1], sweep.missed)
            inputs = chunk.x.copy()
            inputs[correct] = sweep.mistakes
            kept = {"adversarial_examples": inputs} if keep_examples else {}
            columns.add(labels=chunk.labels, indices=chunk.indices, correct=correct, robust=robust, **kept)
        assert examiner is not None  # No examples is an error before this.
        examiner.try_without_limit()
    return Curve(
        **job.facts(masking.warnings(examiner.evidence), examiner.plan.notes),
        **columns.joined(),
        epsilons=grid,
        suite=plan.suite,
        protocol=protocol,
        complete=masking.gradients_are_usable(examiner.evidence),
    )


class _Scout(Attack):
    """Three long steps. Unlike `PGD` it keeps no best point, which saves a gradient and much tracing."""

    def perturb(self, task: Task) -> tf.Tensor:
        return descend(task, task.ball.center, 3, 0.6)


class _Sweep:
    """Takes correctly classified examples through every budget. Returns (examples, budgets) flags."""

    def __init__(
        self, examiner: Examiner, chunk: Chunk, logits: np.ndarray, threats: list[Threat], keep: bool
    ) -> None:
        self.examiner, self.chunk, self.logits = examiner, chunk, logits
        self.threats, self.keep = threats, keep
        self.blind = has_no_gradient(examiner.job, chunk)
        self.mistakes = chunk.x.copy()
        self.missed = np.zeros(len(chunk.x), bool)

    def apart(self) -> np.ndarray:
        rows, count = np.arange(len(self.chunk.x)), len(self.threats)
        broken = [self._attack(rows, level, (count - 1 - level, count)) for level in reversed(range(count))]
        return ~np.stack(broken[::-1], axis=1)

    def worst_case(self) -> np.ndarray:
        """A cheap attack goes up through the budgets, and then the full plan comes down.

        An example that withstands the plan at one budget needs no attack at a smaller one. So it pays for one
        failed attack, at the largest budget that it is said to survive, rather than for one at every budget.
        """
        count = len(self.threats)
        survived = np.full(len(self.chunk.x), count)
        if self.examiner.job.classifier.has_gradients:
            for level in range(count):
                rows = np.flatnonzero(survived > level)
                survived[rows[self._scout(rows, level)]] = level
        for level in reversed(range(count)):
            rows = np.flatnonzero(survived == level + 1)
            survived[rows[self._attack(rows, level, (2 * count - 1 - level, 2 * count))]] = level
        return np.arange(count) < survived[:, None]

    def _scout(self, rows: np.ndarray, level: int) -> np.ndarray:
        job, threat, chunk = self.examiner.job, self.threats[level], self.chunk.rows(rows)
        if not len(rows) or not np.any(threat.epsilon):
            return np.zeros(len(rows), bool)
        job.begin("first pass", level, 2 * len(self.threats))
        found = self.examiner.run(_Scout(), chunk, self.keep, threat=threat)
        broken = ~is_correct(found.logits, chunk.labels)
        if self.keep:
            self.mistakes[rows[broken]] = found.x[broken]
        return broken

    def _attack(self, rows: np.ndarray, level: int, part: tuple[int, int]) -> np.ndarray:
        chunk, threat = self.chunk.rows(rows), self.threats[level]
        verdict = self.examiner.attack(
            chunk, self.logits[rows], self.blind[rows], threat, keep_inputs=self.keep, part=part
        )
        broken = ~verdict.standing
        self.missed[rows] |= self.examiner.broken_without_gradients(verdict)
        self.mistakes[rows[broken]] = verdict.x[broken]
        return broken
