"""Accuracy as a function of epsilon."""

import copy
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from swat_tf.attacks import APGD, PGD
from swat_tf.classifiers import LoadOptions
from swat_tf.core.checks import refuse
from swat_tf.core.progress import Progress
from swat_tf.core.threat import Threat
from swat_tf.data.stream import Examples
from swat_tf.evaluation import masking, sanity, suites
from swat_tf.evaluation.runner import SuiteRunner, is_correct
from swat_tf.results import Curve
from swat_tf.results.curve import sorted_epsilons
from swat_tf.session import Columns, Options, Session
from swat_tf.storage.atomic import Location
from swat_tf.storage.exports import RECORDED

_SCOUT = suites.Stage(APGD(10, give_up=True))


def accuracy_curve(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    epsilons: Sequence[float],
    norm: str | None = None,
    bounds: Any = RECORDED,
    target: Any = RECORDED,
    threshold: Any = RECORDED,
    attacks: suites.Attacks | None = None,
    protocol: str = "worst-case",
    feature_scale: Any = 1.0,
    gradient_samples: int | None = None,
    keep_examples: bool = False,
    transfer_from: Any = None,
    batch_size: int | None = None,
    max_examples: int | None = None,
    seed: int | None = 0,
    class_names: Sequence[str] | None = None,
    directory: Location | None = None,
    progress: Progress | None = None,
    unseen: bool = False,
    **loading: Unpack[LoadOptions],
) -> Curve:
    """Measures robust accuracy at several budgets, and the area under that curve.

    Args:
        epsilons: The budgets, in any order. The area starts at 0 whether or not 0 is among them.
        attacks: As for `evaluate`. Defaults to `"quick"`, or to the poster's attack.
        protocol: `"worst-case"`: an example broken at one budget is broken at all larger ones, so the curve
            never rises. `"poster"`: each budget is attacked apart, by default with 10 PGD steps of a quarter
            epsilon (Bouniot et al. 2021).
        feature_scale: Budgets per feature or by name, of which each epsilon is then a multiple. Steps keep
            their size, and categories are free at any epsilon above 0.
        keep_examples: Keep each example's mistake at the smallest budget that broke it.

    The other arguments are those of `evaluate`.
    """
    refuse(loading, "epsilon", because="a curve takes `epsilons`.")
    grid = sorted_epsilons(epsilons)
    if protocol not in ("worst-case", "poster"):
        raise ValueError(f"`protocol` must be 'worst-case' or 'poster'. Received: {protocol!r}.")
    default: suites.Attacks = "quick" if protocol == "worst-case" else [PGD(10, step_size=0.25)]
    plan = suites.requested(default if attacks is None else attacks)
    per_feature = Threat(feature_scale, bounds=None)
    per_feature.check_columns(getattr(x, "columns", ()))
    settings = {
        "attacks": suites.describe(plan),
        "epsilons": grid,
        "protocol": protocol,
        "gradient_samples": gradient_samples,
    }
    options = Options(
        norm,
        bounds,
        batch_size,
        max_examples,
        seed,
        class_names,
        directory,
        progress,
        unseen,
        loading,
        target,
        threshold,
    )
    largest = per_feature.epsilon_times(grid[-1])
    with Session("curve", model, x, y, largest, settings, options, transfer_from) as session:
        columns, runner = Columns(), SuiteRunner(session, plan, gradient_samples)
        is_bound = session.stated.is_named or session.data.packing.split
        scale = session.threat.sizes / grid[-1] if is_bound else per_feature.sizes
        budgets = np.reshape(grid, [-1] + [1] * len(session.example_shape)) * scale
        for chunk in session.chunks():
            if session.classifier.takes_float64:
                for epsilon in grid:
                    copy.replace(session.threat, epsilon=epsilon * scale).check_resolution(chunk.x)
            logits = runner.clean_logits(chunk)
            correct = is_correct(logits, chunk.labels)
            exposed = session.goal.is_attacked(chunk.labels)
            taken = correct & exposed
            sweep = _Sweep(runner, chunk.rows(taken), logits[taken], budgets, keep_examples)
            robust = np.repeat(correct[:, None], len(grid), axis=1)
            robust[taken] = sweep.worst_case() if protocol == "worst-case" else sweep.apart()
            runner.record(int(exposed.sum()), sweep.chunk, sweep.blind, robust[taken, -1], sweep.missed)
            inputs = chunk.x.copy()
            inputs[taken] = sweep.mistakes
            kept = {"adversarial_examples": inputs} if keep_examples else {}
            columns.add(labels=chunk.labels, indices=chunk.indices, correct=correct, robust=robust, **kept)
        runner.try_without_limit(by_example=True)
    found = columns.joined()
    sanity.check_attacked(session.goal, found["labels"])
    if keep_examples:
        found["adversarial_examples"] = session.restore(found["adversarial_examples"], found["indices"])
    return Curve(
        **session.facts(masking.warnings(runner.evidence), runner.plan.notes),
        **found,
        epsilons=grid,
        suite=plan.suite,
        protocol=protocol,
        complete=masking.gradients_are_usable(runner.evidence),
    )


class _Sweep:
    """Takes correctly classified examples through every budget. Returns (examples, budgets) flags.

    `budgets` has a row for each level, from the smallest. Examples at different levels share a batch.
    """

    def __init__(
        self, runner: SuiteRunner, chunk: Examples, logits: np.ndarray, budgets: np.ndarray, keep: bool
    ) -> None:
        self.runner, self.chunk, self.logits = runner, chunk, logits
        self.threat, self.budgets, self.keep = runner.session.threat, budgets, keep
        self.zeros = sum(not budget.any() for budget in budgets)
        self.blind = runner.blind(chunk)
        self.mistakes = chunk.x.copy()
        self.missed = np.zeros(len(chunk.x), bool)

    def apart(self) -> np.ndarray:
        rows, count = np.arange(len(self.chunk.x)), len(self.budgets)
        robust = np.ones((len(rows), count), bool)
        for level in reversed(range(self.zeros, count)):
            robust[:, level] = ~self._attack(rows, np.full_like(rows, level), (count - 1 - level, count))
        return robust

    def worst_case(self) -> np.ndarray:
        """A cheap attack bisects each example's budgets, and then the full plan comes down from there.

        An example that withstands the plan at one budget needs no attack at a smaller one. So it pays for one
        failed attack, at the largest budget that it is said to survive, rather than for one at every budget.
        """
        count = len(self.budgets)
        survived = np.full(len(self.chunk.x), count)
        if self.runner.session.has_gradients and not self.runner.plan.is_exhaustive:
            self.runner.session.begin("first pass", 0, 0.5)
            withstood = np.full_like(survived, self.zeros)
            while len(rows := np.flatnonzero(withstood < survived)):
                levels = (withstood[rows] + survived[rows]) // 2
                broken = self._scout(rows, levels)
                survived[rows[broken]], withstood[rows[~broken]] = levels[broken], levels[~broken] + 1
        rows, rounds = np.flatnonzero(survived > self.zeros), 2
        while len(rows):
            rows = rows[self._attack(rows, survived[rows] - 1, (rounds - 1, rounds))]
            survived[rows] -= 1
            rows, rounds = rows[survived[rows] > self.zeros], rounds + 1
        return np.arange(count) < survived[:, None]

    def _scout(self, rows: np.ndarray, levels: np.ndarray) -> np.ndarray:
        chunk = self.chunk.rows(rows)
        found = self.runner.run(_SCOUT, 0, chunk, self.threat, self.keep, self.budgets[levels])
        broken = ~self.runner.session.withstands(found.logits, chunk.labels)
        if self.keep:
            self.mistakes[rows[broken]] = found.x[broken]
        return broken

    def _attack(self, rows: np.ndarray, levels: np.ndarray, part: tuple[int, int]) -> np.ndarray:
        chunk, known = self.chunk.rows(rows), (self.logits[rows], self.blind[rows])
        outcome = self.runner.attack(
            chunk, *known, self.threat, epsilons=self.budgets[levels], keep_inputs=self.keep, part=part
        )
        broken = ~outcome.standing
        self.missed[rows] |= self.runner.broken_without_gradients(outcome)
        self.mistakes[rows[broken]] = outcome.x[broken]
        return broken
