"""Robust accuracy: the worst case, for each example, over several attacks."""

import contextlib
from typing import Any

import numpy as np

from swat_tf.classifiers import QueryBudgetExceeded
from swat_tf.data.stream import Chunk
from swat_tf.evaluation import masking, suites
from swat_tf.evaluation.gradients import has_no_gradient
from swat_tf.evaluation.runner import Examiner, Verdict, is_correct
from swat_tf.results import Evaluation, Gallery, ResultWarning
from swat_tf.session import Columns, open_job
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
    attacks: suites.Attacks = "standard",
    transfer_from: Any = None,
    gradient_samples: int | None = None,
    keep_examples: bool = True,
    **options: Any,
) -> Evaluation:
    """Measures how many examples are correct when clean and under every attack tried.

    Args:
        model: A Keras model, an `AdversarialModel`, a `.keras` file, a SavedModel folder, a TensorFlow
            callable, or the address of a served model.
        x: The inputs, or a `tf.data.Dataset` of (inputs, labels) pairs, which is read once.
        y: The true labels: class numbers, one-hot rows or class names.
        epsilon: The budget, in the units of the input. One number, or one per feature.
        norm: `"linf"` or `"l2"`. Defaults to what the model records, else `"linf"`.
        bounds: The range of valid inputs, or None. Defaults to what the model records, else (0, 1).
        attacks: `"standard"` (AutoAttack's four attacks and one more), `"quick"`, or a list of attacks.
        transfer_from: Another model with the same classes. Attacks on it are tried on `model` too.
        gradient_samples: How many passes each gradient averages. Defaults to 20 for a random model.
        keep_examples: Keep the adversarial examples and logits. With False, memory stays level.
        **options: `batch_size`; `max_examples`, a seeded and stratified sample; `seed` (0; None draws one);
            `class_names`, in the order of the outputs; `directory`, where work is kept so that the same call
            resumes; `unseen`, True if the model was trained on none of the examples, so that an export
            which records a held-out side is scored on them all; and `progress`, called with (examples done,
            total or None, label). All others go to `swat_tf.classifiers.load`.

    Example:
        result = swat_tf.evaluate(model, x_test, y_test, epsilon=8 / 255)
        print(result.robust_accuracy, result.warnings)
    """
    plan = suites.requested(attacks)
    settings = {"attacks": suites.describe(plan), "gradient_samples": gradient_samples}
    with open_job(
        "evaluation", model, x, y, epsilon, norm, bounds, settings, transfer_from=transfer_from, **options
    ) as job:
        tally = None
        try:
            for chunk in job.chunks():
                tally = tally or _Tally(Examiner(job, plan, chunk, gradient_samples), keep_examples)
                if not tally.add(chunk):
                    return tally.result(out_of_queries=True)
        except QueryBudgetExceeded:
            if tally is None or not tally.columns:
                raise
            return tally.result(out_of_queries=True)
        assert tally is not None  # No examples is an error before this.
        with contextlib.suppress(QueryBudgetExceeded):
            tally.examiner.try_without_limit()
            return tally.result()
        return tally.result(out_of_queries=True)


class _Tally:
    """The outcome so far."""

    def __init__(self, examiner: Examiner, keep_examples: bool) -> None:
        self.examiner, self.keep_examples = examiner, keep_examples
        self.columns = Columns()
        self.gallery = Columns()
        self.left = np.zeros(len(examiner.plan.stages), "int64")
        self.shown = np.array([stage.takes != "blind" for stage in examiner.plan.stages])
        self.unfinished = 0

    def add(self, chunk: Chunk) -> bool:
        """Attacks a chunk. False if the query budget ran out."""
        examiner, job, keep = self.examiner, self.examiner.job, self.keep_examples
        clean = examiner.clean_logits(chunk)
        correct = is_correct(clean, chunk.labels)
        targets = chunk.rows(correct)
        blind = has_no_gradient(job, targets)
        verdict = examiner.attack(
            targets,
            clean[correct],
            blind,
            job.threat,
            own_accuracies=True,
            within_budget=True,
            keep_inputs=keep,
        )
        robust, logits = correct.copy(), clean.copy()
        robust[correct], logits[correct] = verdict.standing & verdict.is_finished, verdict.logits
        self._count(verdict)
        if verdict.is_finished:
            examiner.record(
                len(chunk.x), targets, blind, verdict.standing, examiner.broken_without_gradients(verdict)
            )
            examiner.compare_attacks(verdict)
        if keep:
            inputs = chunk.x.copy()
            inputs[correct] = verdict.x
            rows = np.flatnonzero(correct)[~verdict.standing][: _GALLERY_SIZE - len(self.gallery)]
            self.gallery.add(rows=rows + len(self.columns), clean=chunk.x[rows], adversarial=inputs[rows])
            kept = {"adversarial_examples": inputs, "clean_logits": clean, "adversarial_logits": logits}
        self.columns.add(
            labels=chunk.labels,
            indices=chunk.indices,
            correct=correct,
            robust=robust,
            predictions=clean.argmax(axis=1),
            adversarial_predictions=logits.argmax(axis=1),
            **(kept if keep else {}),
        )
        return verdict.is_finished

    def _count(self, verdict: Verdict) -> None:
        plan = self.examiner.plan
        own = np.array([plan.suite == "custom" and stage.takes == "all" for stage in plan.stages])
        left = ~np.where(own[:, None], verdict.broken, np.logical_or.accumulate(verdict.broken))
        self.left[: verdict.finished] += left[: verdict.finished].sum(axis=1)
        self.shown |= verdict.tried.any(axis=1)
        self.unfinished += 0 if verdict.is_finished else int(verdict.standing.sum())

    def result(self, out_of_queries: bool = False) -> Evaluation:
        plan, evidence, count = self.examiner.plan, self.examiner.evidence, len(self.columns)
        warnings = masking.warnings(evidence)
        if out_of_queries:
            message = (
                f"The query budget ran out. The figures cover the first {count} examples, and "
                f"{self.unfinished} that were not fully attacked count as not robust. Raise the budget, or "
                "lower `max_examples`."
            )
            warnings.append(ResultWarning("query-budget", message))
        stages = zip(plan.stages, self.left, self.shown, strict=True)
        return Evaluation(
            **self.examiner.job.facts(warnings, plan.notes),
            **self.columns.joined(),
            suite=plan.suite,
            accuracy_by_attack={stage.name: float(left / count) for stage, left, shown in stages if shown},
            complete=masking.gradients_are_usable(evidence) and not out_of_queries,
            gallery=Gallery(**self.gallery.joined()) if self.keep_examples else None,
        )
