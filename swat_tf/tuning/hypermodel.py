"""The search space and the scoring of `swat_tf.tune`, for any stock Keras Tuner tuner."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Unpack

import keras
import keras_tuner

from swat_tf.classifiers.live import declared_input_shape
from swat_tf.core.checks import positive_number
from swat_tf.data import hold_out
from swat_tf.data.examples import count_of, only_output
from swat_tf.data.stream import Dataset
from swat_tf.evaluation import suites
from swat_tf.experiments import measuring
from swat_tf.experiments.experiment import Experiment, TrainingOptions, as_pair
from swat_tf.results.measurement import FIGURES, Measurement
from swat_tf.results.trials import BELOW_FLOOR, COMPLETED, OBJECTIVES, ONE_CLASS, SUSPECT
from swat_tf.tf_compat.datasets import is_endless
from swat_tf.training import AdversarialModel, CollapseWarning, TrainingDiverged
from swat_tf.tuning.space import Ranges, Space

SCORE = "score"
_AUAC_MULTIPLES = (0.0, 0.25, 0.5, 0.75, 1.0)
# This doubt comes with the network, so it can't tell trials apart. The winner keeps it.
_SHARED_BY_ALL_TRIALS = "random-outputs"


class SWATHyperModel(keras_tuner.HyperModel):
    """Varies lambda, the training epsilon and the learning rate, and scores every trial at your epsilon.

    ```python
    hypermodel = swat_tf.tuning.SWATHyperModel(build_classifier, epsilon=0.1)
    tuner = keras_tuner.RandomSearch(hypermodel, objective=hypermodel.objective, max_trials=12)
    tuner.search(x, y, epochs=5, validation_data=(x_val, y_val))
    ```

    A trial reports `score`, `val_accuracy`, `val_fgsm_accuracy`, `val_robust_accuracy`, `val_robust_score`
    and, if that is the objective, `val_auac`. One that collapses, masks its gradients or predicts one class
    warns, and reports zero for each figure under attack. One that diverges fails.

    Args:
        objective, min_clean_accuracy, attacks, epsilons, space, seed: As for `swat_tf.tune`.
        **options: See `Experiment`. Under Hyperband, give its `max_epochs` as `epochs`, so that a trial
            follows one schedule through all its rounds.
    """

    def __init__(
        self,
        build_classifier: Callable[..., keras.Model],
        epsilon: Any = None,
        *,
        objective: str = "robust_accuracy",
        min_clean_accuracy: float | None = None,
        attacks: str = "quick",
        epsilons: Sequence[float] | None = None,
        space: Ranges | None = None,
        seed: int = 0,
        **options: Unpack[TrainingOptions],
    ) -> None:
        super().__init__()
        self.experiment = Experiment(build_classifier, epsilon, **options)
        self.space = Space(self.experiment, space)
        self.scorer = Scorer(self.experiment, objective, min_clean_accuracy, attacks, epsilons)
        self.objective = keras_tuner.Objective(SCORE, "max")
        self.seed = seed
        self.longest_run = (
            self.experiment.preset.epochs if options.get("epochs") or options.get("preset") else 0
        )

    def build(self, hp: keras_tuner.HyperParameters) -> AdversarialModel:
        with self.experiment.scope():
            classifier = self.experiment.classifier(self.seed, hp)
            self.space.declare(hp)
            preset = self.space.preset_for(hp.values)
            model = self.experiment.wrap(classifier, preset, self.seed)
            model.compile(optimizer=preset.build_optimizer(1), jit_compile=preset.jit_compile)
            # Hyperband loads a checkpoint next, and an optimizer that isn't built would drop its state.
            declared = split.shape if (split := model.packing.split) else declared_input_shape(classifier)
            shape = self.experiment.example_shape or ("tuner/trial_id" in hp.values and declared)
            if shape:
                model.build((None, *shape))
                model.optimizer.build(model.trainable_variables)
        return model

    def fit(
        self,
        hp: keras_tuner.HyperParameters,
        model: AdversarialModel,
        x: Any,
        y: Any = None,
        *,
        validation_data: Any = None,
        validation_split: float = 0.2,
        **options: Any,
    ) -> dict[str, float]:
        """Trains to the last epoch and then attacks. Callbacks see no validation figures on the way."""
        try:
            if validation_data is None:
                (x, y), validation_data = self._hold_out(model, x, y, validation_split)
            held_out = as_pair("validation_data", validation_data)
            self.train(hp, model, x, y, **options)
        except TrainingDiverged as error:
            raise keras_tuner.errors.FailedTrialError(str(error)) from error
        except ValueError as error:  # Bad data is the same in every trial.
            raise keras_tuner.errors.FatalValueError(str(error)) from error
        status, _, found, reason = self.scorer(model, held_out)
        figures = {f"val_{name.removeprefix('clean_')}": getattr(found, name) for name in FIGURES}
        figures["val_robust_score"] = found.score("robust_accuracy")
        measured = {name: value for name, value in figures.items() if value is not None}
        if status in (SUSPECT, ONE_CLASS):
            # A tuner would stop at three failures in a row, and would not learn to avoid such settings.
            warnings.warn(f"This trial scores zero. {reason}", stacklevel=1)
            measured = dict.fromkeys(measured, 0.0) | {"val_accuracy": found.clean_accuracy}
        return {SCORE: self.scorer.guidance(status, found), **measured}

    def train(
        self, hp: keras_tuner.HyperParameters, model: AdversarialModel, x: Any, y: Any, **options: Any
    ) -> None:
        """`model.fit`, with the learning rate's schedule and the warm-up laid over the whole run."""
        epochs = options.setdefault("epochs", self.experiment.preset.epochs)
        is_round = "tuner/epochs" in hp.values
        preset = self.space.preset_for(hp.values).replace(
            epochs=max(epochs, self.longest_run) if is_round else epochs, batch_size=options.get("batch_size")
        )
        is_dataset = isinstance(x, Dataset)
        steps = options.get("steps_per_epoch") or (
            _batches(x) if is_dataset else -(-count_of(only_output(y)) // preset.batch_size)
        )
        schedule = preset.build_optimizer(steps * preset.batch_size).get_config()["learning_rate"]
        model.optimizer.learning_rate = keras.optimizers.schedules.deserialize(schedule)
        model.progress.plan_run(model.method.warmup, preset.epochs, steps)
        with warnings.catch_warnings(action="ignore", category=CollapseWarning):  # The scorer asks the guard.
            if is_round:
                warnings.filterwarnings("ignore", ".*before epsilon had warmed up")
            preset.fit(model, x, y, **({"batch_size": None} if is_dataset else {}) | options)
        self.experiment.example_shape, self.experiment.packing = model.example_shape, model.packing

    def _hold_out(self, model: AdversarialModel, x: Any, y: Any, fraction: float) -> Any:
        if isinstance(x, Dataset):
            raise ValueError("With a dataset, give `validation_data` too.")
        rows, labels, _ = model.read(x, y)
        return hold_out((model.packing.restore(rows), labels), fraction, seed=self.seed)


def _batches(dataset: Any) -> int:
    if is_endless(dataset):
        raise ValueError("The dataset is endless. Give `steps_per_epoch`, or drop `repeat()`.")
    if isinstance(dataset, keras.utils.PyDataset):
        return dataset.num_batches
    return max(int(dataset.cardinality()), 0) or sum(1 for _ in dataset)


class Scored(NamedTuple):
    status: str
    score: float
    measurement: Measurement
    reason: str = ""


class Scorer:
    """Attacks a trained trial, and decides whether its score can be trusted."""

    def __init__(
        self,
        experiment: Experiment,
        objective: str,
        min_clean_accuracy: float | None,
        attacks: str,
        epsilons: Sequence[float] | None,
    ) -> None:
        if objective not in OBJECTIVES:
            raise ValueError(f"`objective` must be 'robust_accuracy' or 'auac'. Received: {objective!r}.")
        if not isinstance(attacks, str) or attacks not in suites.SUITES:
            raise ValueError(
                "`attacks` must be 'quick' or 'standard': under anything weaker, the trial that best defeats "
                f"the attack would win. Received: {attacks!r}."
            )
        if epsilons is not None and objective != "auac":
            raise ValueError("`epsilons` are the budgets behind AUAC, so they need the objective 'auac'.")
        self.floor = positive_number("min_clean_accuracy", min_clean_accuracy or 0.0, or_zero=True)
        if self.floor > 1:
            raise ValueError(f"`min_clean_accuracy` is a fraction, such as 0.85. Received: {self.floor:g}.")
        self.objective, self.attacks = objective, attacks
        self.epsilons = experiment.grid(epsilons, _AUAC_MULTIPLES) if objective == "auac" else None
        self._axis = experiment.axis

    @property
    def revision(self) -> str:
        return suites.revision(suites.requested(self.attacks))

    @property
    def settings(self) -> dict[str, Any]:
        names = ("objective", "attacks", "epsilons")
        return {name: getattr(self, name) for name in names} | {"min_clean_accuracy": self.floor or None}

    def __call__(self, model: AdversarialModel, held_out: tuple[Any, Any]) -> Scored:
        found = measuring.measure(model, held_out, self._axis, self.attacks, self.epsilons)
        doubts = [code for code in found.doubts if code != _SHARED_BY_ALL_TRIALS]
        status, reason = COMPLETED, ""
        if doubts and not found.predicts_one_class:
            status, reason = SUSPECT, f"It shows signs of collapse or gradient masking: {', '.join(doubts)}."
        elif found.clean_accuracy < self.floor:
            status, reason = BELOW_FLOOR, f"Its clean accuracy is under {self.floor:.1%}."
        elif found.predicts_one_class:
            # On unbalanced data this can have the highest robust accuracy of all.
            status, reason = ONE_CLASS, "It gives every example the same class."
        return Scored(status, found.score(self.objective), found, reason)

    def guidance(self, status: str, found: Measurement | None) -> float:
        """What the oracle maximises: the score of a trial that can win, and zero or less for any other."""
        if found and status == COMPLETED:
            return found.score(self.objective)
        return (found.clean_accuracy if found and status == BELOW_FLOOR else 0.0) - self.floor
