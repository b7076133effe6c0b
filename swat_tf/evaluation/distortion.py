"""The smallest change that makes a model wrong."""

import copy
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from swat_tf.attacks import EAD, CarliniWagner, DeepFool
from swat_tf.attacks.base import MinimalAttack
from swat_tf.classifiers import LoadOptions
from swat_tf.core.checks import refuse
from swat_tf.core.progress import Progress
from swat_tf.core.threat import only_l2
from swat_tf.evaluation import masking
from swat_tf.evaluation.draws import is_random
from swat_tf.evaluation.gradients import has_no_gradient
from swat_tf.evaluation.runner import is_correct
from swat_tf.results import Distortion, ResultWarning
from swat_tf.session import Columns, Options, Session
from swat_tf.storage.atomic import Location
from swat_tf.storage.exports import RECORDED

_ATTACKS = {"cw": CarliniWagner, "ead": EAD, "deepfool": DeepFool}
_NO_LIMIT = 1e18


def minimal_distortion(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    attack: str | MinimalAttack = "cw",
    norm: str | None = None,
    bounds: Any = RECORDED,
    keep_examples: bool = True,
    batch_size: int | None = None,
    max_examples: int | None = None,
    seed: int | None = 0,
    class_names: Sequence[str] | None = None,
    directory: Location | None = None,
    progress: Progress | None = None,
    unseen: bool = False,
    **loading: Unpack[LoadOptions],
) -> Distortion:
    """Searches each correctly classified example for its nearest mistake.

    Args:
        attack: `"cw"`, `"ead"`, `"deepfool"`, or one of those with your settings, such as `EAD(steps=200)`.
        norm: Can only be `"l2"`. The result measures each change in all norms.

    The other arguments are those of `evaluate`. The model must give gradients.
    """
    if isinstance(attack, str) and attack in _ATTACKS:
        attack = _ATTACKS[attack]()
    if not isinstance(attack, MinimalAttack):
        raise ValueError(f"`attack` must be 'cw', 'ead', 'deepfool' or such an attack. Received: {attack!r}.")
    options = Options(
        norm, bounds, batch_size, max_examples, seed, class_names, directory, progress, unseen, loading
    )
    return _measure([attack], model, x, y, keep_examples, options)[0]


def sweep_constants(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    constants: Sequence[float] = (1e-3, 1e-2, 1e-1, 1.0, 10.0, 100.0),
    steps: int = 100,
    norm: str | None = None,
    bounds: Any = RECORDED,
    keep_examples: bool = False,
    batch_size: int | None = None,
    max_examples: int | None = None,
    seed: int | None = 0,
    class_names: Sequence[str] | None = None,
    directory: Location | None = None,
    progress: Progress | None = None,
    unseen: bool = False,
    **loading: Unpack[LoadOptions],
) -> dict[float, Distortion]:
    """Runs C&W with each fixed constant c, as the SWAT paper does. Each result has the `accuracy` left."""
    if not len(constants):
        raise ValueError("`constants` must hold at least one number.")
    attacks = [CarliniWagner(steps, search_steps=1, constant=constant) for constant in constants]
    options = Options(
        norm, bounds, batch_size, max_examples, seed, class_names, directory, progress, unseen, loading
    )
    return dict(zip(constants, _measure(attacks, model, x, y, keep_examples, options), strict=True))


def _measure(
    attacks: Sequence[MinimalAttack], model: Any, x: Any, y: Any, keep: bool, options: Options
) -> list[Distortion]:
    options = options._replace(norm=only_l2(options.norm, "these attacks shorten L2 (EAD also L1)."))
    refuse(options.loading, "epsilon", because="the search has no budget. For one, use `evaluate`.")
    settings = {"attacks": [attack.describe() for attack in attacks]}
    with Session("minimal distortion", model, x, y, 0.0, settings, options) as session:
        session.refuse_packed("the nearest mistake is measured over every feature of one array.")
        tables, evidence = [Columns() for _ in attacks], masking.Evidence(is_random=is_random(session))
        unlimited = copy.replace(session.threat, epsilon=_NO_LIMIT)
        for chunk in session.chunks():
            correct = is_correct(session.logits(chunk.x), chunk.labels)
            targets = chunk.rows(correct)
            evidence.examples += len(chunk.x)
            evidence.correct += len(targets.x)
            evidence.blind += int(has_no_gradient(session, targets).sum())
            for number, (attack, table) in enumerate(zip(attacks, tables, strict=True)):
                session.begin(attack.name, number / len(attacks), 1 / len(attacks))
                success, distances = correct.copy(), np.full((len(correct), 3), np.nan)
                kept = {"adversarial_examples": chunk.x.copy()} if keep else {}
                if correct.any():
                    found = session.attack(attack, targets, unlimited, keep_inputs=keep)
                    success[correct] = broken = ~is_correct(found.logits, targets.labels)
                    distances[success] = found.distances[broken]
                    if keep:
                        kept["adversarial_examples"][success] = found.x[broken]
                table.add(
                    labels=chunk.labels,
                    indices=chunk.indices,
                    correct=correct,
                    success=success,
                    distances=distances,
                    **kept,
                )
    results = []
    for attack, table in zip(attacks, tables, strict=True):
        result = Distortion(
            **session.facts(masking.warnings(evidence)), **table.joined(), attack=attack.describe()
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
