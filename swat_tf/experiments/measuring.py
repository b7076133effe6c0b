"""Attacks one trained model of a search or a comparison."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from swat_tf.attacks import FGSM, Attack
from swat_tf.core.threat import Axis
from swat_tf.evaluation import accuracy_curve, evaluate, suites
from swat_tf.results import ResultWarning
from swat_tf.results.measurement import Measurement
from swat_tf.training import AdversarialModel, CollapseWarning


def measure(
    model: AdversarialModel,
    test: tuple[Any, Any],
    axis: Axis,
    attacks: suites.Attacks,
    epsilons: list[float] | None,
    directory: Path | None = None,
) -> Measurement:
    """Attacks at the axis's budget, whatever the model was trained with."""
    if not isinstance(attacks, str):
        chosen = [attacks] if isinstance(attacks, Attack) else list(attacks)
        attacks = chosen if any(attack.name == "fgsm" for attack in chosen) else [FGSM(), *chosen]
    result = evaluate(
        model,
        *test,
        epsilon=axis.threat.epsilon,
        attacks=attacks,
        keep_examples=False,
        jit_compile=model.xla_choice and "auto",
        directory=directory and directory / "evaluation",
    )
    curve = None
    if epsilons:
        curve = accuracy_curve(
            model,
            *test,
            epsilons=epsilons,
            feature_scale=axis.feature_scale,
            attacks=curve_attacks(attacks),
            jit_compile=model.xla_choice and "auto",
            directory=directory and directory / "curve",
        )
        result.include(curve)
    found = [*result.warnings, *_collapse(model)]
    one_class = np.ptp(result.predictions) == 0 and np.ptp(result.labels) > 0
    if one_class:
        found.append(ResultWarning("one-class", "The model gives every example the same class."))
    is_aimed = result.threat.target is not None
    return Measurement(
        clean_accuracy=result.clean_accuracy,
        fgsm_accuracy=result.accuracy_by_attack.get("fgsm"),
        robust_accuracy=result.robust_accuracy,
        balanced_robust_accuracy=result.balanced_robust_accuracy,
        auac=curve.auac if curve else None,
        balanced_auac=curve.balanced_auac if curve else None,
        robust_recall=result.robust_recall if is_aimed else None,
        recall_auac=curve.recall_auac if curve and is_aimed else None,
        accuracies=curve.accuracies if curve else None,
        predicts_one_class=bool(one_class),
        warnings=found,
        complete=result.complete,
    )


def curve_attacks(attacks: suites.Attacks) -> suites.Attacks:
    return "quick" if isinstance(attacks, str) else attacks


def _collapse(model: AdversarialModel) -> list[ResultWarning]:
    """Asks the guard afresh, since training may have ended in another process."""
    with warnings.catch_warnings(record=True, action="always", category=CollapseWarning) as caught:
        model.guard.warn_if_collapsed()
    return [ResultWarning("collapse", str(warning.message)) for warning in caught or []]
