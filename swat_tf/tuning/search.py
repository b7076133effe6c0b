"""`tune`: from data to an exported winner."""

import atexit
import copy
import dataclasses
import os
import re
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from swat_tf.core import devices
from swat_tf.core.checks import whole_number
from swat_tf.core.progress import Progress
from swat_tf.core.threat import Bounds
from swat_tf.data import Split, hold_out, subsample
from swat_tf.data.sampling import take
from swat_tf.evaluation import evaluate
from swat_tf.experiments.experiment import Runs, announce, as_pair, seed_of
from swat_tf.methods import Method
from swat_tf.presets import Preset
from swat_tf.results import Evaluation
from swat_tf.results.trials import ONE_CLASS, SearchResult, Trial
from swat_tf.serving import export
from swat_tf.storage import atomic, fingerprint
from swat_tf.storage.atomic import Location
from swat_tf.storage.exports import RECORDED, Default, check_details
from swat_tf.tf_compat import runtime
from swat_tf.training import AdversarialModel
from swat_tf.tuning.folder import BEST, CONTENTS, SearchFolder
from swat_tf.tuning.space import Ranges

if TYPE_CHECKING:
    from swat_tf.tuning.hypermodel import SWATHyperModel

ALGORITHMS = ("bayesian", "hyperband", "random")
DEFAULT_TRIALS = 12


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Search(SearchResult):
    """A `SearchResult` with its winner. A parallel search's workers get no winner: the chief does.

    Attributes:
        validation_data: The held-out `(x, y)`. Evaluating the winner on them reproduces its score.
        best_model: The winner. Like its export, it records the epsilon that it was scored at.
        best_path: The winner's SavedModel.
        best_preset: The winner's recipe, with its training epsilon, to train again for longer.
    """

    directory: Path
    validation_data: Split
    best_model: AdversarialModel | None = None
    best_path: Path | None = None
    best_preset: Preset | None = None
    hypermodel: SWATHyperModel

    @runtime.random_state_kept()
    def model(self, trial: int) -> AdversarialModel:
        """Any trial's trained model. Trial 0 is the default setting."""
        folder = SearchFolder(self.directory)
        record = folder.trial(trial)
        if record is None or record.measurement is None:
            raise ValueError(f"Trial {trial} has no model: it failed, or never ran.")
        return _trained(self.hypermodel, folder, record)

    def test(
        self, x: Any, y: Any, *, max_examples: int | None = None, progress: Progress | None = None
    ) -> dict[str, Evaluation]:
        """Attacks the `"winner"`, and the `"default"` setting if that is another, on unseen examples."""
        models: dict[str, Any] = {"winner": self.best_path} if self.best_path else {}
        if models and self.best_trial is not self.records[0] and self.records[0].measurement:
            models["default"] = self.model(0)
        settings: Any = {
            "epsilon": self.threat.epsilon,
            "attacks": self.attacks,
            "max_examples": max_examples,
        }
        return {
            name: evaluate(model, x, y, keep_examples=False, unseen=True, progress=progress, **settings)
            for name, model in models.items()
        }

    def save_validation_data(self, path: Location) -> None:
        """Writes the held-out examples for `swat_tf.data.load`: as `.npz` or, for a table, `.parquet`."""
        (x, y), names = self.validation_data, self.hypermodel.experiment.class_names
        labels = np.array(names)[y] if names else y
        is_table = Path(path).suffix == ".parquet"
        if is_table and not (isinstance(x, pd.DataFrame) and "label" not in x):
            raise ValueError("A .parquet file is for a table, which must have no feature named 'label'.")
        if not is_table and getattr(self.hypermodel.experiment.packing, "split", None):
            raise ValueError("An .npz file holds one array of numbers. Save a table with text as .parquet.")
        with atomic.replacing(path) as scratch:
            if is_table:
                x.assign(label=labels).to_parquet(scratch, index=False)
            else:
                np.savez_compressed(scratch, x_test=x, y_test=labels)


class NoWinner(RuntimeError):
    """Every trial failed, is suspect, or is under the floor. `search` holds them."""

    def __init__(self, search: Search) -> None:
        statuses = search.trials["status"].value_counts()
        counts = ", ".join(f"{count} {status}" for status, count in statuses.items())
        super().__init__(
            f"No trial can win ({counts}). Of the default setting: {search.records[0].reason} "
            f"The trials are in {search.directory}. Raise `max_trials`, or search anew with other settings."
        )
        self.search = search


@runtime.random_state_kept()
def tune(
    build_classifier: Callable[..., keras.Model],
    x: Any,
    y: Any = None,
    *,
    epsilon: Any = None,
    max_trials: int | None = None,
    directory: Location | None = None,
    algorithm: str = "bayesian",
    objective: str = "robust_accuracy",
    min_clean_accuracy: float | None = None,
    attacks: str = "quick",
    epsilons: Sequence[float] | None = None,
    space: Ranges | None = None,
    validation_data: Any = None,
    validation_split: float = 0.2,
    max_examples: int | None = 2000,
    seed: int | None = 0,
    gradients: bool = False,
    details: dict[str, Any] | None = None,
    verbose: bool = True,
    progress: Progress | None = None,
    method: str | Method | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    preset: str | Preset | None = None,
    norm: str = "linf",
    bounds: Bounds | Default = RECORDED,
    target: str | int | None = None,
    threshold: float | None = None,
    class_names: Sequence[str] | None = None,
    strategy: tf.distribute.Strategy | None = None,
) -> Search:
    """Searches lambda, the training epsilon, the learning rate and whatever `build_classifier` declares.

    The first trial is the default setting. Every trial is attacked at `epsilon` on held-out examples, and
    the winner is exported. With Keras Tuner's `KERASTUNER_*` variables set, this is a chief or a worker.

    Args:
        build_classifier: Returns a new Keras classifier. It takes nothing, or Keras Tuner's `hp`.
        x, y: The examples, or one `tf.data.Dataset` of pairs, which is read into memory once.
        epsilon: The budget to be robust to, in the units of the input.
        max_trials: 12 by default; for Hyperband, all its brackets. Raise it to go on with a finished search.
        directory: Keeps the trials and the export, so that the same call resumes. Without one, they are
            deleted when the program ends.
        algorithm: `"bayesian"`, `"hyperband"` or `"random"`.
        objective: `"robust_accuracy"` or `"auac"`.
        min_clean_accuracy: A trial under this fraction can't win.
        attacks: `"quick"` or `"standard"`.
        epsilons: The budgets behind AUAC. Defaults to five, from 0 to epsilon.
        space: `(lowest, highest)` or one value, for `"lambda"`, `"training_epsilon"` or `"learning_rate"`.
        validation_data: The examples to score on. Otherwise `validation_split` of `x` is held out, by class.
        max_examples: The most examples to hold out and attack. None is no limit.
        seed: Fixes the split, the proposals and the training. Every trial starts from the same seed.
            None draws one, which the result records.
        gradients, details: As for `export`.
        verbose: Print a line for each trial, and now and then the time left.
        progress: Called with (trials done, trials in all or None, label).
        method, epochs, batch_size, learning_rate, preset, norm, bounds, target, threshold, class_names,
            strategy: See `Experiment`.

    Raises:
        NoWinner: No trial can be trusted, or none reaches the floor.
    """
    import keras_tuner

    from swat_tf.tuning.hypermodel import SWATHyperModel
    from swat_tf.tuning.tuner import Tuner, make_oracle

    if algorithm not in ALGORITHMS:
        raise ValueError(f"`algorithm` must be one of: {', '.join(ALGORITHMS)}. Received: {algorithm!r}.")
    if max_trials is not None or algorithm != "hyperband":
        max_trials = whole_number("max_trials", DEFAULT_TRIALS if max_trials is None else max_trials)
    max_examples = whole_number("max_examples", max_examples, or_none=True)
    if not 0 < validation_split < 1:
        raise ValueError(f"`validation_split` must be between 0 and 1. Received: {validation_split!r}.")
    role = take_role()
    if role and (directory is None or seed is None):
        raise ValueError(
            "A chief and its workers need a `seed`, and one `directory` that they all can reach."
        )
    check_details(details)

    workspace = SearchFolder(_temporary_folder() if directory is None else directory)
    seed_of(seed, workspace)
    hypermodel = SWATHyperModel(
        build_classifier,
        epsilon,
        objective=objective,
        min_clean_accuracy=min_clean_accuracy,
        attacks=attacks,
        epsilons=epsilons,
        space=space,
        method=method,
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=learning_rate,
        preset=preset,
        norm=norm,
        bounds=bounds,
        target=target,
        threshold=threshold,
        class_names=class_names,
        strategy=strategy,
        workspace=workspace,
    )
    experiment, hp = hypermodel.experiment, keras_tuner.HyperParameters()
    given = [] if validation_data is None else [as_pair("validation_data", validation_data)]
    splits, identity = experiment.read((x, y), *given)
    hypermodel.longest_run = experiment.preset.epochs
    hypermodel.build(hp)
    identity |= hypermodel.scorer.settings | {
        "method": fingerprint.of_config(experiment.preset.build_method()),
        "space": hp.get_config()["space"],
        "algorithm": algorithm,
        "validation_split": validation_split,
        "max_examples": max_examples,
        "seed": seed,
    }

    is_worker = bool(role) and "chief" not in role
    with workspace.claimed(
        "search", identity, CONTENTS, re.sub(r"\W", "_", role) if is_worker else "main"
    ) as folder:
        hypermodel.seed = seed_of(seed, folder)
        train, held_out, indices = _divide(splits, validation_split, max_examples, hypermodel.seed)

        has_finished, revision = folder.has_finished(max_trials), hypermodel.scorer.revision
        for trial in [] if is_worker else folder.outdated(revision):
            with runtime.graphs_released():
                scored = hypermodel.scorer(_trained(hypermodel, folder, trial), held_out)
            folder.record(copy.replace(trial, **scored._asdict()), revision)

        runs = Runs(max_trials, progress, verbose)

        def on_begin(number: int) -> keras.callbacks.Callback:
            return runs.begin(number, f"Trial {number}")

        # A chief with nothing to hand out would wait for a worker, and a late worker for the chief.
        if not has_finished:
            oracle = make_oracle(
                algorithm,
                hypermodel.objective,
                max_trials,
                experiment.preset.epochs,
                len(hp.space),
                hypermodel.seed,
            )
            Tuner(oracle, hypermodel, folder, on_begin, announce if verbose else lambda _: None).run(
                train, held_out
            )
            if not is_worker and len(folder.trials()) < len(oracle.trials):
                raise ValueError(
                    f"Some trials are missing from {folder.path}. Workers must write to that folder."
                )
        search = Search(
            threat=experiment.threat,
            algorithm=algorithm,
            max_trials=max_trials,
            seed=hypermodel.seed,
            training_examples=len(train[1]),
            held_out_indices=indices.tolist(),
            records=folder.trials(),
            directory=folder.path,
            validation_data=held_out,
            hypermodel=hypermodel,
            **hypermodel.scorer.settings,
        )
        if is_worker:
            return search
        folder.summarize(search)
        if search.best_trial is None:
            raise NoWinner(search)
        _crown(search, search.best_trial, gradients, details or {})
    return search


def _trained(hypermodel: SWATHyperModel, folder: SearchFolder, trial: Trial) -> AdversarialModel:
    import keras_tuner

    hp = keras_tuner.HyperParameters()
    hp.values = dict(trial.hyperparameters)
    model = hypermodel.build(hp)
    model.load_weights(folder.checkpoint(trial.number))
    return model


def _temporary_folder() -> Path:
    """It outlives the result, since a program may keep no more than the export's path."""
    folder = tempfile.TemporaryDirectory(prefix="swat-tf-", ignore_cleanup_errors=True)
    atexit.register(folder.cleanup)
    return Path(folder.name)


def take_role() -> str:
    """Keras Tuner's name for this process in a parallel search, or nothing. A chief gives up the GPUs."""
    if "KERASTUNER_ORACLE_IP" not in os.environ:
        return ""
    for name in ("KERASTUNER_ORACLE_PORT", "KERASTUNER_TUNER_ID"):
        if not os.environ.get(name):
            raise ValueError(f"KERASTUNER_ORACLE_IP is set, so {name} must be too.")
    if "chief" in (role := os.environ["KERASTUNER_TUNER_ID"]):
        devices.leave_gpus_to_others()
    return role


def _divide(
    splits: list[Split], fraction: float, most: int | None, seed: int
) -> tuple[Split, Split, np.ndarray]:
    """The examples to train on, those to score on, and the latter's positions."""
    x, y = splits[-1]
    positions = (np.arange(len(y)), y)
    if len(splits) == 2:
        train, held = splits[0], np.sort(subsample(positions, most, seed=seed)[0])
    else:
        (rest, _), (held, _) = hold_out(positions, min(fraction, (most or len(y)) / len(y)), seed=seed)
        train, held = (take(x, rest, len(y)), y[rest]), np.sort(held)
    return train, (take(x, held, len(y)), y[held]), held


def _crown(search: Search, best: Trial, gradients: bool, details: dict[str, Any]) -> None:
    if best.status == ONE_CLASS:
        warnings.warn("The winner gives every example the same class: no trial learnt more.", stacklevel=4)
    record = {"trial": best.number, "hyperparameters": best.hyperparameters, "score": best.score}
    record |= search.hypermodel.scorer.settings | {"held_out_examples": search.num_examples}
    details = {**details, "search": record}
    search.best_model = search.model(best.number)
    search.best_preset = search.hypermodel.space.preset_for(best.hyperparameters)
    search.best_path = SearchFolder(search.directory).export_with(details, gradients) or export(
        search.best_model, search.directory / BEST, gradients=gradients, details=details
    )
