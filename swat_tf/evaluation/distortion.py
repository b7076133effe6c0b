"""The smallest change that makes a model wrong."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from swat_tf.attacks import EAD, CarliniWagner, DeepFool
from swat_tf.attacks.base import MinimalAttack
from swat_tf.evaluation import masking
from swat_tf.evaluation.draws import is_random
from swat_tf.evaluation.gradients import has_no_gradient
from swat_tf.evaluation.options import only_l2, refuse
from swat_tf.evaluation.runner import is_correct
from swat_tf.results import Distortion, ResultWarning
from swat_tf.session import Columns, open_job
from swat_tf.storage.exports import RECORDED

_ATTACKS = {"cw": CarliniWagner, "ead": EAD, "deepfool": DeepFool}
_NO_LIMIT = 1e18


def minimal_distortion(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    attack: str | MinimalAttack = "cw",
    bounds: Any = RECORDED,
    keep_examples: bool = True,
    **options: Any,
) -> Distortion:
    """Searches each correctly classified example for its nearest mistake.

    Args:
        model, x, y, bounds, keep_examples: As for `evaluate`. The model must give gradients.
        attack: `"cw"`, `"ead"`, `"deepfool"`, or one of those with your settings, such as `EAD(steps=200)`.
        **options: As for `evaluate`, without `epsilon`. A `norm` must be `"l2"`.
    """
    if isinstance(attack, str) and attack in _ATTACKS:
        attack = _ATTACKS[attack]()
    if not isinstance(attack, MinimalAttack):
        raise ValueError(f"`attack` must be 'cw', 'ead', 'deepfool' or such an attack. Received: {attack!r}.")
    return _measure([attack], model, x, y, bounds, keep_examples, options)[0]


def sweep_constants(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    constants: Sequence[float] = (1e-3, 1e-2, 1e-1, 1.0, 10.0, 100.0),
    steps: int = 100,
    bounds: Any = RECORDED,
    keep_examples: bool = False,
    **options: Any,
) -> dict[float, Distortion]:
    """Runs C&W with each fixed constant c, as the SWAT paper does. Each result has the `accuracy` left."""
    if not len(constants):
        raise ValueError("`constants` must hold at least one number.")
    attacks = [CarliniWagner(steps, search_steps=1, constant=constant) for constant in constants]
    return dict(zip(constants, _measure(attacks, model, x, y, bounds, keep_examples, options), strict=True))


def _measure(
    attacks: Sequence[MinimalAttack], model: Any, x: Any, y: Any, bounds: Any, keep: bool, options: Any
) -> list[Distortion]:
    only_l2(options, "these attacks shorten L2 (EAD also L1). The result measures each change in all norms.")
    refuse(options, "epsilon", because="the search has no budget. For accuracy within one, use `evaluate`.")
    refuse(options, "attacks", because="the search takes one `attack`.")
    refuse(options, "transfer_from", "gradient_samples", because="only `evaluate` and curves take it.")
    settings = {"attacks": [attack.describe() for attack in attacks]}
    tables, evidence = [Columns() for _ in attacks], masking.Evidence()
    with open_job("minimal distortion", model, x, y, 0.0, "l2", bounds, settings, **options) as job:
        unlimited = copy.replace(job.threat, epsilon=_NO_LIMIT)
        for chunk in job.chunks():
            correct = is_correct(job.logits(chunk.x), chunk.labels)
            targets = chunk.rows(correct)
            evidence.is_random = evidence.is_random if evidence.examples else is_random(job, chunk.x)
            evidence.examples += len(chunk.x)
            evidence.correct += len(targets.x)
            evidence.blind += int(has_no_gradient(job, targets).sum())
            for number, (attack, table) in enumerate(zip(attacks, tables, strict=True)):
                job.begin(attack.name, number, len(attacks))
                success, inputs = correct.copy(), chunk.x.copy()
                if correct.any():
                    found = job.attack(attack, targets.x, targets.labels, threat=unlimited)
                    success[correct] = ~is_correct(found.logits, targets.labels)
                    inputs[success] = found.x[success[correct]]
                moves = (inputs.astype("float64") - chunk.x).reshape(len(inputs), -1)
                distances = np.stack(
                    [np.linalg.norm(moves, order, axis=1) for order in (1, 2, np.inf)], axis=1
                )
                table.add(
                    labels=chunk.labels,
                    indices=chunk.indices,
                    correct=correct,
                    success=success,
                    distances=np.where(success[:, None], distances, np.nan),
                    **({"adversarial_examples": inputs} if keep else {}),
                )
    results = []
    for attack, table in zip(attacks, tables, strict=True):
        result = Distortion(
            **job.facts(masking.warnings(evidence)), **table.joined(), attack=attack.describe()
        )
        result.complete = masking.gradients_are_usable(evidence)
        if result.success_rate < 0.9 and getattr(attack, "search_steps", None) != 1:
            message = (
                f"The attack broke only {result.success_rate:.0%} of the examples, and the means leave the "
                "others out. Give it more steps, or look for masked gradients."
            )
            result.warnings.append(ResultWarning("low-success-rate", message))
        results.append(result)
    return results
