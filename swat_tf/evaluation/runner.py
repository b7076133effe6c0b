"""Takes examples through a plan's attacks, and gathers the evidence for the masking checks on the way."""

import copy
import dataclasses
import math

import numpy as np
import tensorflow as tf

from swat_tf.attacks import FGSM, loops
from swat_tf.classifiers import QueryBudgetExceeded
from swat_tf.core import objectives
from swat_tf.core.checks import whole_number
from swat_tf.core.goal import Goal
from swat_tf.core.threat import Threat
from swat_tf.data.stream import Examples
from swat_tf.evaluation import draws, gradients, masking, suites, twins
from swat_tf.session import Attacked, Session

_SAMPLES_FOR_RANDOM_MODELS = 20
_PROBE_SIZE = 32
# After breaking a far example, a focused stage also takes those that are up to this much further.
_SLACK = 0.15


def is_correct(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return np.asarray(objectives.is_correct(tf.constant(logits), labels))


def _closed(goal: Goal, logits: np.ndarray, clean: np.ndarray, labels: np.ndarray) -> np.ndarray:
    margins = (objectives.margin(*goal.contest(tf.constant(z), tf.constant(labels))) for z in (logits, clean))
    return np.asarray(loops.closed(*margins))


@dataclasses.dataclass
class Outcome:
    """What the attacks did to some correctly classified examples.

    Attributes:
        x: The first mistake found, else the clean input.
        logits: The model's answer there.
        tried: For each stage and example, whether the attack ran.
        broken: For each stage and example, whether the attack found a mistake.
        nearness: The largest share of each example's clean margin that an attack has closed.
        farthest: The least nearness, before its stage, of an example that a focused or transfer stage broke.
        finished: How many stages ran to their end.
    """

    x: np.ndarray
    logits: np.ndarray
    tried: np.ndarray
    broken: np.ndarray
    nearness: np.ndarray
    farthest: float = math.inf
    finished: int = 0

    @property
    def is_finished(self) -> bool:
        return self.finished == len(self.broken)

    @property
    def standing(self) -> np.ndarray:
        return self.broken.sum(axis=0) == 0

    def is_near(self, share: float) -> np.ndarray:
        """Once a far example has been broken, nearness has proved a poor guide, and less of it is asked."""
        return (self.nearness >= min(share, self.farthest - _SLACK)) | (self.nearness <= loops.STILL)


class SuiteRunner:
    """Fits a plan to the session's model, which it tries on the first examples."""

    def __init__(self, session: Session, plan: suites.Plan, gradient_samples: int | None) -> None:
        self.session = session
        self._is_random = draws.is_random(session)
        self._survivors = session.first.rows(np.arange(0))
        self._bars: draws.Bars | None = None
        if not self._is_random and (whole := suites.exhaustive(plan, session.threat.rules)):
            self.plan, self.evidence, self._samples = whole, masking.Evidence(), 1
            return
        if session.source and not session.has_gradients:
            plan = copy.replace(plan, notes=(*plan.notes, twins.pair(session, session.source)))
        has_gradients, passes = session.has_gradients, sum(stage.passes for stage in plan.stages)
        self.evidence = masking.Evidence(has_gradients, self._is_random)
        default = _SAMPLES_FOR_RANDOM_MODELS if self._is_random and has_gradients else 1
        self._samples = whole_number("gradient_samples", gradient_samples, or_none=True) or default
        # A random model's scores differ between two points whatever its gradient is.
        misleading = has_gradients and (
            session.graphs.guide.classifier.has_blind_route
            or (not self._is_random and gradients.disagree_with_differences(session, session.first, passes))
        )
        self.plan = suites.fitted(plan, session, misleading, self._is_random, self._samples)

    def blind(self, chunk: Examples) -> np.ndarray:
        """Which examples lack a gradient that the plan needs."""
        if self.plan.is_exhaustive:
            return np.zeros(len(chunk.x), bool)
        return gradients.has_no_gradient(self.session, chunk)

    def clean_logits(self, chunk: Examples) -> np.ndarray:
        """The model's answers on a new chunk. Call this before attacking any of it."""
        self._bars = draws.Bars(self.session, chunk) if self._is_random else None
        return self._bars.logits(chunk) if self._bars else self.session.logits(chunk.x)

    def run(
        self,
        stage: suites.Stage,
        number: int,
        chunk: Examples,
        threat: Threat,
        keep_inputs: bool,
        epsilons: np.ndarray | None = None,
    ) -> Attacked:
        """One attack, whose outcome is judged as the clean examples were."""
        found = self._attempt(stage, number, chunk, threat, keep_inputs or bool(self._bars), epsilons)
        if self._bars:
            return found._replace(logits=self._bars.logits(chunk._replace(x=found.x), self.session.goal))
        return found

    def _attempt(
        self,
        stage: suites.Stage,
        number: int,
        chunk: Examples,
        threat: Threat,
        keep: bool,
        epsilons: np.ndarray | None = None,
    ) -> Attacked:
        samples = 1 if stage.transfer else self._samples
        return self.session.attack(
            stage.attack,
            chunk,
            threat,
            keep_inputs=keep,
            epsilons=epsilons,
            # A first mistake may be a random model's bad luck, and seldom carries over to another model.
            stop_early=samples == 1 and not (self._is_random or stage.transfer),
            gradient_samples=samples,
            transfer=stage.transfer,
            ramps=stage.ramps,
            stream_number=number,
        )

    def attack(
        self,
        chunk: Examples,
        logits: np.ndarray,
        blind: np.ndarray,
        threat: Threat,
        *,
        epsilons: np.ndarray | None = None,
        own_accuracies: bool = False,
        within_budget: bool = False,
        keep_inputs: bool = False,
        part: tuple[int, int] = (0, 1),
    ) -> Outcome:
        """Runs each stage on the examples that it takes.

        Args:
            epsilons: Each example's own budget, as for `Session.attack`.
            own_accuracies: Let a stage that takes all examples attack those already broken.
            within_budget: When the query budget runs out, return an unfinished outcome instead of raising.
            part: For progress, which of how many such calls this is for the current chunk.
        """
        stages = self.plan.stages
        nothing = np.zeros((len(stages), len(chunk.x)), bool)
        outcome = Outcome(chunk.x.copy(), logits.copy(), nothing, nothing.copy(), np.zeros(len(chunk.x)))

        def attempt(stage: suites.Stage, number: int, chosen: np.ndarray) -> np.ndarray:
            """Attacks the chosen examples, and returns the share of each margin that it closed."""
            rows, closed = np.flatnonzero(chosen), np.zeros(len(chosen))
            if not len(rows):
                return closed
            own = None if epsilons is None else epsilons[rows]
            found = self.run(stage, number, chunk.rows(rows), threat, keep_inputs, own)
            fooled = ~self.session.withstands(found.logits, chunk.labels[rows])
            new = fooled & outcome.standing[rows]
            outcome.tried[number, rows], outcome.broken[number, rows] = True, fooled
            outcome.logits[rows[new]] = found.logits[new]
            if keep_inputs:
                outcome.x[rows[new]] = found.x[new]
            if stage.focus or stage.transfer:
                outcome.farthest = outcome.nearness[rows[new]].min(initial=outcome.farthest)
            closed[rows] = _closed(self.session.goal, found.logits, logits[rows], chunk.labels[rows])
            return closed

        def focused(stage: suites.Stage, number: int, left: np.ndarray, focus: suites.Focus) -> np.ndarray:
            closed = np.zeros(len(left))
            if focus.scout:
                closed = attempt(copy.replace(stage, attack=focus.scout), number, left)
            promising = closed >= focus.promising
            while np.any(chosen := left & outcome.standing & (promising | outcome.is_near(focus.near))):
                closed, left = np.maximum(closed, attempt(stage, number, chosen)), left & ~chosen
            return closed

        spent = 0.0
        for number, stage in enumerate(stages):
            standing = outcome.standing
            takes = {"all": standing | own_accuracies, "standing": standing, "blind": standing & blind}
            taken = takes[stage.takes]
            if taken.any() and np.any(threat.epsilon):
                cost, *later = (each.passes * takes[each.takes].sum() for each in stages[number:])
                whole = (spent + cost + sum(later)) * part[1]
                self.session.begin(stage.name, part[0] / part[1] + spent / whole, cost / whole)
                spent += cost
                try:
                    closed = (
                        focused(stage, number, taken, stage.focus)
                        if stage.focus
                        else attempt(stage, number, taken)
                    )
                except QueryBudgetExceeded:
                    if within_budget:
                        return outcome
                    raise
                outcome.nearness = np.maximum(outcome.nearness, closed)
            outcome.finished += 1
        return outcome

    def record(
        self, examples: int, chunk: Examples, blind: np.ndarray, robust: np.ndarray, missed: np.ndarray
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
        self._survivors = Examples.join([self._survivors, chunk.rows(np.flatnonzero(robust)[:room])])

    def compare_attacks(self, outcome: Outcome) -> None:
        """Adds what FGSM and a longer attack say about each other. The outcome must have `own_accuracies`."""
        stages, many, evidence = self.plan.stages, self.plan.first_multi_step(), self.evidence
        one = next((i for i, stage in enumerate(stages) if isinstance(stage.attack, FGSM)), None)
        if one is not None and many is not None:
            evidence.after_one_step = (evidence.after_one_step or 0) + int(np.sum(~outcome.broken[one]))
            evidence.after_many_steps = (evidence.after_many_steps or 0) + int(np.sum(~outcome.broken[many]))

    def broken_without_gradients(self, outcome: Outcome) -> np.ndarray:
        """Which examples only a black-box or transfer attack broke, where a white-box one had its chance."""
        # A search is meant to find what no gradient can.
        expected = [stage.is_white_box or stage.attack.makes_choices for stage in self.plan.stages]
        white_box = outcome.broken[expected].any(axis=0)
        return ~outcome.standing & ~white_box & (self.plan.first_multi_step() is not None)

    def try_without_limit(self, by_example: bool = False) -> None:
        """Attacks a few robust examples with a budget that reaches any other input.

        Args:
            by_example: The other attacks were given `epsilons`, so the same form of budget saves a trace.
        """
        many, threat, (x, labels, _) = self.plan.first_multi_step(), self.session.threat, self._survivors
        # With a feature held fixed, an example may truly be beyond any budget.
        if many is None or not len(x) or threat.rules or not np.all(threat.epsilon):
            return
        epsilon, lower, upper = threat.arrays()
        width = np.where(np.isfinite(upper - lower), upper - lower, 10 * np.maximum(np.abs(x).max(), epsilon))
        reach = width * (0.99 if threat.norm == "linf" else math.sqrt(x[0].size))
        self.session.begin("masking checks")
        unlimited = copy.replace(threat, epsilon=reach)
        epsilons = reach * np.ones([len(x)] + [1] * (x.ndim - 1)) if by_example else None
        found = self._attempt(self.plan.stages[many], 0, self._survivors, unlimited, False, epsilons)
        self.evidence.unbounded_tried = len(x)
        self.evidence.unbounded_left = int(self.session.withstands(found.logits, labels).sum())
