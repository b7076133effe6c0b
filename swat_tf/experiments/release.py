"""What comes before a release: choosing a model's test, measuring it, and publishing it only afterwards."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from swat_tf.classifiers import QueryBudgetExceeded
from swat_tf.core.threat import Axis, Threat
from swat_tf.data import hold_out
from swat_tf.evaluation import accuracy_curve, evaluate, minimal_distortion
from swat_tf.experiments.setup import Setup
from swat_tf.results import Evaluation, Gate
from swat_tf.results.curve import sorted_epsilons
from swat_tf.serving.exporting import export, publish
from swat_tf.storage import exports
from swat_tf.storage.workspace import Workspace
from swat_tf.training import replicas

# The default curve's budgets, as multiples of epsilon.
_MULTIPLES = (0.0, 0.25, 0.5, 0.75, 1.0, 1.25, 1.5, 2.0)
_VALIDATION_SHARE, _MOST_VALIDATION = 0.1, 1000


def threat_for(record: exports.Metadata, epsilon: Any, norm: str | None, bounds: Any, **goal: Any) -> Threat:
    """What the user says, completed by what the model records."""
    if epsilon is None:
        if record.threat is None or not record.threat.allows_change:
            raise ValueError(
                "The model records no epsilon. Give `epsilon`, such as 8/255, or a `threat` file."
            )
        if record.threat_at(0.0, norm, bounds) != record.threat_at(0.0):
            raise ValueError(
                f"The recorded budget ({record.threat}) means something else under another norm or other "
                "bounds. Give `epsilon` too."
            )
        epsilon = record.threat.epsilon
    return record.threat_at(epsilon, norm, bounds, **goal)


def check_stated(stated: Mapping[str, Any], used: Threat) -> None:
    """A model must not choose the test of its own gate. `stated` is what the user said of the threat."""
    if stated["norm"] is None and used.norm != "linf":
        raise ValueError(
            f"The model records the norm {used.norm}, in which the same epsilon allows far less than in "
            "linf. With `fail_under`, give `norm` too."
        )
    by_name = used.bounds if isinstance(used.bounds, dict) else None
    for name, recorded in {"target": used.target, "threshold": used.threshold, "bounds": by_name}.items():
        if stated[name] is exports.RECORDED and recorded is not None:
            raise ValueError(
                f"The model records the {name} {recorded!r}, which may make its test easier. With "
                f"`fail_under`, give `{name}` too{', or `untargeted`' * (name == 'target')}."
            )


def curve_budgets(threat: Threat, epsilons: Sequence[float] | None) -> dict[str, Any]:
    """Checked arguments for `accuracy_curve`. With a budget per feature, they are multiples of it."""
    axis = Axis(threat)
    grid = sorted_epsilons(epsilons or axis.multiples(_MULTIPLES))
    axis.threat_at(grid[-1])
    return {"epsilons": grid, "feature_scale": axis.feature_scale}


@dataclasses.dataclass
class Assessment:
    """`result` counts what the `further` measurements found. `error` is what cut those short, if anything."""

    result: Evaluation
    further: dict[str, Any] = dataclasses.field(default_factory=dict)
    error: QueryBudgetExceeded | None = None


def assess(
    measure: Callable[..., Any],
    epsilon: Any,
    curve: dict[str, Any] | None,
    distortion: str | None,
    own: dict[str, Any],
    **attacking: Any,
) -> Assessment:
    """Robust accuracy, and a curve and a minimal distortion if they are asked for.

    Args:
        measure: Called with a measurement, a name for it and its own arguments. It adds the model and data.
        own: What only the evaluation takes, such as `keep_examples`.
        **attacking: What the evaluation and the curve share, such as `attacks`.
    """
    if own.get("time_budget") and (curve or distortion):
        raise ValueError("`time_budget` covers no curve or distortion. With those, give `max_examples`.")
    found = Assessment(measure(evaluate, "evaluation", epsilon=epsilon, **own, **attacking))
    try:
        if curve:
            found.further["curve"] = measure(accuracy_curve, "curve", **curve, **attacking)
        if distortion:
            found.further["minimal_distortion"] = measure(
                minimal_distortion, distortion, attack=distortion, keep_examples=False
            )
    except QueryBudgetExceeded as error:
        # The evaluation has been paid for, so it is given with the error.
        found.result.notes.append("The query budget ran out before the curve or the distortion was measured.")
        found.result.complete, found.error = False, error
    for other in found.further.values():
        found.result.include(other)
    return found


class Release(NamedTuple):
    """`path` is in the work's own folder if the gate failed."""

    path: Path
    result: Evaluation
    gate: Gate | None
    history: dict[str, list[float]]


def train_and_publish(
    setup: Setup,
    output: Path,
    workspace: Workspace,
    strategy: tf.distribute.Strategy,
    *,
    seed: int,
    gradients: bool,
    fail_under: float | dict[Any, float] | None,
    allow_warnings: Collection[str],
    keep_best: bool = False,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    **attacking: Any,
) -> Release | None:
    """Trains, attacks the export, and only then makes it the next version. Only the chief gets a result.

    With `keep_best`, some training examples are set aside, and the epoch that is most robust on them is kept.
    """
    if exports.is_saved_model(output):
        raise ValueError(f"{output} is itself a SavedModel. Give the folder that holds the versions.")

    examples, validation = setup.train, None
    if keep_best:
        share = min(_VALIDATION_SHARE, _MOST_VALIDATION / len(setup.train[1]))
        examples, validation = hold_out(examples, share, seed=seed)
        # It never stops early: the rate is lowest, and the model as a rule best, at the end.
        best = keras.callbacks.EarlyStopping(
            "val_robust_accuracy", patience=sys.maxsize, restore_best_weights=True
        )
        callbacks = [*callbacks, best]

    def train() -> tuple[keras.Model, keras.callbacks.History]:
        keras.utils.set_random_seed(seed)
        data = copy.replace(setup.data, train=examples)
        with strategy.scope():
            model = setup.preset.build_model(
                data, setup.build_classifier(), seed=seed, norm=setup.norm, **setup.goal
            )
        return model, setup.preset.fit(
            model, *examples, verbose=0, callbacks=callbacks, directory=workspace, validation_data=validation
        )

    if not replicas.is_chief(strategy):
        train()
        return None
    with workspace.locked(role="release"):
        model, history = train()
        # A server that watches `output` must not find the model before it has been attacked.
        waiting = workspace.path / ("export-with-gradients" if gradients else "export") / "1"
        if not waiting.exists():
            export(model, waiting.parent, gradients=gradients, details=setup.details)
        attacking |= {"epsilon": setup.preset.epsilon, "keep_examples": False, "seed": seed, "unseen": True}
        result = evaluate(waiting, *setup.data.evaluation, **attacking)
        gate = None if fail_under is None else result.gate(fail_under, allow_warnings)
        if gate is not None and not gate.passed:
            result.version = None
            return Release(waiting, result, gate, history.history)
        path = publish(waiting, output)
        result.version = exports.version_of(path)
        workspace.delete()
    return Release(path, result, gate, history.history)
