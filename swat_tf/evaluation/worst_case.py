"""Robust accuracy: the worst case, for each example, over several attacks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from swat_tf.attacks import APGD, FGSM, PGD, Attack, objectives
from swat_tf.attacks.job import open_job
from swat_tf.formats.metadata import RECORDED
from swat_tf.results import Evaluation


def evaluate(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    epsilon: Any,
    norm: str | None = None,
    bounds: Any = RECORDED,
    attacks: str | Sequence[Attack] = "quick",
    keep_examples: bool = True,
    **options: Any,
) -> Evaluation:
    """Measures clean and robust accuracy."""
    suite, notes = "quick" if isinstance(attacks, str) else "custom", []
    plan = [FGSM(), APGD(30), APGD(20, targets=9)] if isinstance(attacks, str) else list(attacks)
    if not any(attack.multi_step for attack in plan):
        plan.append(PGD())
        notes.append("Robust accuracy needs a multi-step attack, so PGD was added.")
    parts, left = [], np.zeros(len(plan))
    with open_job(
        "evaluation", model, x, y, epsilon, norm, bounds, {"attacks": [a.describe() for a in plan]}, **options
    ) as job:
        for chunk in job.chunks():
            clean = job.logits(chunk.x)
            correct = objectives.is_correct(clean, chunk.labels).numpy()
            robust, inputs, logits = correct.copy(), chunk.x.copy(), clean.copy()
            for number, attack in enumerate(plan):
                job.begin(attack.name, number, len(plan))
                rows = np.flatnonzero(correct if suite == "custom" else robust)
                if len(rows):
                    found = job.attack(attack, chunk.x[rows], chunk.labels[rows], stream_number=number)
                    fooled = ~objectives.is_correct(found.logits, chunk.labels[rows]).numpy()
                    left[number] += np.sum(~fooled)
                    robust[rows[fooled]] = False
                    inputs[rows[fooled]], logits[rows[fooled]] = found.x[fooled], found.logits[fooled]
            kept = inputs if keep_examples else inputs[:, :0].copy()
            parts.append((chunk.labels, chunk.indices, correct, robust, clean, logits, kept))
    labels, indices, correct, robust, clean, logits, inputs = map(np.concatenate, zip(*parts, strict=True))
    return Evaluation(
        threat=job.threat,
        labels=labels,
        indices=indices,
        class_names=job.class_names,
        notes=notes,
        seed=job.seed,
        suite=suite,
        accuracy_by_attack={a.name: float(n / len(labels)) for a, n in zip(plan, left, strict=True)},
        correct=correct,
        robust=robust,
        predictions=clean.argmax(axis=1),
        adversarial_predictions=logits.argmax(axis=1),
        adversarial_examples=inputs if keep_examples else None,
    )
