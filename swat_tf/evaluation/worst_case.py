"""Robust accuracy: the worst case, for each example, over several attacks."""

import collections
import contextlib
from collections.abc import Sequence
from typing import Any, Literal, Unpack

import numpy as np

from swat_tf.classifiers import LoadOptions, QueryBudgetExceeded
from swat_tf.core.checks import positive_number, whole_number
from swat_tf.core.pacing import Pace
from swat_tf.core.progress import Progress
from swat_tf.data.stream import Examples
from swat_tf.evaluation import features, masking, sanity, suites
from swat_tf.evaluation.runner import Outcome, SuiteRunner, is_correct
from swat_tf.results import Evaluation, Gallery, ResultWarning
from swat_tf.session import Columns, Options, Session
from swat_tf.storage.atomic import Location
from swat_tf.storage.exports import RECORDED

_GALLERY_SIZE = 12


def evaluate(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    epsilon: Any,
    norm: str | None = None,
    bounds: Any = RECORDED,
    target: Any = RECORDED,
    threshold: Any = RECORDED,
    attacks: suites.Attacks = "standard",
    transfer_from: Any = None,
    gradient_samples: int | None = None,
    keep_examples: bool | Literal["gallery"] = True,
    batch_size: int | None = None,
    max_examples: int | None = None,
    time_budget: float | None = None,
    top_k: int | None = None,
    seed: int | None = 0,
    class_names: Sequence[str] | None = None,
    directory: Location | None = None,
    progress: Progress | None = None,
    unseen: bool = False,
    **loading: Unpack[LoadOptions],
) -> Evaluation:
    """Measures how many examples are correct when clean and under every attack tried.

    Args:
        model: A Keras model, an `AdversarialModel`, a `.keras` file, a SavedModel folder, a `.tflite` or
            `.onnx` file, a function, or the address of a served model.
        x: An array, a DataFrame, a dictionary or list of several inputs, a list of sequences, or a
            `tf.data.Dataset` of (inputs, labels) pairs, which is read once.
        y: The true labels: class numbers, one-hot rows or class names.
        epsilon: The budget, in the units of the input. One number, one per feature, or a dictionary from
            names of columns or inputs to numbers, `Change`s and `AnyCategory`s. All others are fixed.
        norm: `"linf"` or `"l2"`. Defaults to what the model records, else `"linf"`.
        bounds: The range of valid inputs, or None. It may go by name too. Defaults to what the model records,
            else (0, 1), or None with budgets by name.
        target: The class that the attacker wants, by name or number. Its own examples are not attacked. None
            is any wrong class. Defaults to what the model records.
        threshold: Of two classes, class 1 is the answer above this probability. Defaults likewise.
        attacks: `"standard"` (AutoAttack's four attacks and one more), `"quick"`, or a list of attacks.
        transfer_from: Another model with the same classes. Attacks on it are tried on `model` too. If `model`
            has no gradients and this is its twin, every attack runs on `model` with the twin's gradients.
        gradient_samples: How many passes each gradient averages. Defaults to 20 for a random model.
        keep_examples: Keep the adversarial examples and logits. With False, memory stays level, as it does
            with `"gallery"`, which keeps only what a report shows.
        batch_size: By default 8 to 1,024, by the size of an input.
        max_examples: Attack a seeded, stratified sample of this size.
        time_budget: Seconds. Random examples are attacked in full until about that time is up.
        top_k: Also count the clean examples whose class is among this many highest scores.
        seed: None draws one, and the result records it.
        class_names: In the order of the outputs. Defaults to what the model records.
        directory: Keeps each finished batch, so that the same call resumes.
        progress: Called with (examples done, examples in all or None, label). By default, a long job prints
            the time left to standard error.
        unseen: The model was trained on none of the examples, so an export that records a held-out side is
            scored on them all.
        **loading: How to open the model. See `swat_tf.classifiers.load`.

    Example:
        result = swat_tf.evaluate(model, x_test, y_test, epsilon=8 / 255)
        print(result.robust_accuracy, result.warnings)
    """
    pace = None if time_budget is None else Pace(positive_number("time_budget", time_budget))
    plan, top_k = suites.requested(attacks), whole_number("top_k", top_k, or_none=True)
    settings = {"attacks": suites.describe(plan), "gradient_samples": gradient_samples}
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
    with Session("evaluation", model, x, y, epsilon, settings, options, transfer_from, pace) as session:
        tally = _Tally(SuiteRunner(session, plan, gradient_samples), keep_examples, top_k)
        try:
            session.is_cut_short = not all(map(tally.add, session.chunks()))
            if not session.is_cut_short:
                tally.runner.try_without_limit()
        except QueryBudgetExceeded:
            if not tally.columns.count:
                raise
            session.is_cut_short = True
        return tally.result(out_of_queries=session.is_cut_short)


class _Tally:
    """The outcome so far."""

    def __init__(self, runner: SuiteRunner, keep_examples: bool | str, top_k: int | None) -> None:
        self.runner, self.keep_examples, self.top_k = runner, keep_examples, top_k
        self.in_top_k = 0
        self.columns = Columns()
        self.gallery = Columns()
        self.left = np.zeros(len(runner.plan.stages), "int64")
        self.shown = np.array([stage.takes != "blind" for stage in runner.plan.stages])
        self.unfinished = 0
        self.needed: collections.Counter[str] = collections.Counter()
        self.explained = 0

    def add(self, chunk: Examples) -> bool:
        """Attacks a chunk. False if the query budget ran out."""
        runner, session, keep = self.runner, self.runner.session, self.keep_examples
        clean = runner.clean_logits(chunk)
        correct = is_correct(clean, chunk.labels)
        # A tie counts against the true class here too.
        ranks = np.sum(clean >= np.take_along_axis(clean, chunk.labels[:, None], axis=1), axis=1)
        self.in_top_k += int(np.sum(ranks <= (self.top_k or 0)))
        exposed = session.goal.is_attacked(chunk.labels)
        taken, is_named = correct & exposed, isinstance(session.stated.epsilon, dict)
        targets = chunk.rows(taken)
        blind = runner.blind(targets)
        outcome = runner.attack(
            targets,
            clean[taken],
            blind,
            session.threat,
            own_accuracies=True,
            within_budget=True,
            keep_inputs=bool(keep) or is_named,
        )
        robust, logits = correct.copy(), clean.copy()
        robust[taken], logits[taken] = outcome.standing & outcome.is_finished, outcome.logits
        self._count(outcome)
        self.left += np.sum(correct & ~exposed)
        if outcome.is_finished:
            runner.record(
                int(exposed.sum()), targets, blind, outcome.standing, runner.broken_without_gradients(outcome)
            )
            runner.compare_attacks(outcome)
            # It only describes the mistakes, so it must not cost the figures their last queries.
            with contextlib.suppress(QueryBudgetExceeded):
                broken = ~outcome.standing
                self.needed.update(features.needed(session, targets.rows(broken), outcome.x[broken]))
                self.explained += int(broken.sum())
        if keep:
            inputs = chunk.x.copy()
            inputs[taken] = outcome.x
            rows = np.flatnonzero(taken)[~outcome.standing][: _GALLERY_SIZE - self.gallery.count]
            self.gallery.add(rows=rows + self.columns.count, clean=chunk.x[rows], adversarial=inputs[rows])
            kept = {"clean_logits": clean, "adversarial_logits": logits}
            kept |= {} if keep == "gallery" else {"adversarial_examples": inputs}
        self.columns.add(
            labels=chunk.labels,
            indices=chunk.indices,
            correct=correct,
            robust=robust,
            predictions=clean.argmax(axis=1),
            adversarial_predictions=logits.argmax(axis=1),
            **(kept if keep else {}),
        )
        return outcome.is_finished

    def _count(self, outcome: Outcome) -> None:
        plan = self.runner.plan
        own = np.array([plan.suite == "custom" and stage.takes == "all" for stage in plan.stages])
        left = ~np.where(own[:, None], outcome.broken, np.logical_or.accumulate(outcome.broken))
        self.left[: outcome.finished] += left[: outcome.finished].sum(axis=1)
        self.shown |= outcome.tried.any(axis=1)
        self.unfinished += 0 if outcome.is_finished else int(outcome.standing.sum())

    def result(self, out_of_queries: bool) -> Evaluation:
        plan, evidence, count = self.runner.plan, self.runner.evidence, self.columns.count
        warnings = masking.warnings(evidence)
        if out_of_queries:
            message = (
                f"The query budget ran out. The figures cover the first {count} examples, and "
                f"{self.unfinished} that were not fully attacked count as not robust. Raise the budget, or "
                "lower `max_examples`."
            )
            warnings.append(ResultWarning("query-budget", message))
        session, columns = self.runner.session, self.columns.joined()
        everything = columns["labels"] if session.labels is None or out_of_queries else session.labels
        warnings += sanity.near_chance(columns["correct"], columns["labels"], session.classifier.num_classes)
        warnings += sanity.missing_classes(columns["labels"], everything)
        sanity.check_attacked(session.goal, columns["labels"])
        order = np.argsort(columns["indices"], kind="stable")  # A time budget shuffles them.
        columns = {name: values[order] for name, values in columns.items()}
        if "adversarial_examples" in columns:
            columns["adversarial_examples"] = session.restore(
                columns["adversarial_examples"], columns["indices"]
            )
        layout = session.data.packing.layout
        gallery = Gallery(**self.gallery.joined(), layout=layout) if self.keep_examples else None
        stages = zip(plan.stages, self.left, self.shown, strict=True)
        return Evaluation(
            **session.facts(warnings, plan.notes),
            **columns,
            needed_features={
                name: uses / self.explained for name, uses in self.needed.most_common() if self.explained
            },
            suite=plan.suite,
            accuracy_by_attack={stage.name: float(left / count) for stage, left, shown in stages if shown},
            complete=masking.gradients_are_usable(evidence) and not out_of_queries,
            left_out=len(everything) - count,
            top_k=self.top_k,
            top_k_accuracy=self.top_k and self.in_top_k / count,
            gallery=gallery and gallery._replace(rows=np.argsort(order)[gallery.rows]),
        )
