"""Keras Tuner's oracles and tuner, made to start from the default setting and to survive being killed."""

import shutil
import time
from collections.abc import Callable
from typing import Any

import keras_tuner
from keras_tuner.engine.base_tuner import BaseTuner
from keras_tuner.engine.trial import Trial as OracleTrial
from keras_tuner.engine.trial import TrialStatus

from swat_tf.data import Split
from swat_tf.experiments.experiment import describe_failure
from swat_tf.results.trials import FAILED, Trial
from swat_tf.tf_compat import keras_hooks, runtime
from swat_tf.training import TrainingDiverged
from swat_tf.tuning.folder import TRIALS, SearchFolder
from swat_tf.tuning.hypermodel import SWATHyperModel

_KIND, _ORACLE_FILE = "search oracle", f"{TRIALS}/oracle.json"


class _Durable(keras_hooks.NoTrialFiles, keras_tuner.Oracle):
    """Keeps its whole state in one atomic file. The stock oracle overwrites many, which a kill can tear."""

    folder: SearchFolder

    def populate_space(self, trial_id: str) -> dict[str, Any]:
        if self.trials:
            return super().populate_space(trial_id)
        defaults = keras_tuner.HyperParameters()
        defaults.merge(self.get_space())
        return {"status": TrialStatus.RUNNING, "values": defaults.values}

    def save(self) -> None:
        trials = [trial.get_state() for trial in self.trials.values()]
        self.folder.write(_ORACLE_FILE, _KIND, {"oracle": self.get_state(), "trials": trials})

    def reload(self) -> None:
        if (stored := self.folder.read(_ORACLE_FILE, _KIND)) is None:
            return
        self.trials = {state["trial_id"]: OracleTrial.from_state(state) for state in stored["trials"]}
        # The stock oracle saves a trial as ongoing just after it has ended, and would run it again.
        unfinished = [name for name, trial in self.trials.items() if trial.status == TrialStatus.RUNNING]
        self.set_state(stored["oracle"] | {"ongoing_trials": {}, "retry_queue": unfinished[::-1]})


class _Bayesian(_Durable, keras_tuner.oracles.BayesianOptimizationOracle):
    pass


class _Hyperband(_Durable, keras_tuner.oracles.HyperbandOracle):
    pass


class _Random(_Durable, keras_tuner.oracles.RandomSearchOracle):
    pass


def make_oracle(
    algorithm: str, objective: Any, max_trials: int | None, epochs: int, dimensions: int, seed: int
) -> Any:
    shared = {"objective": objective, "seed": seed + 1}  # Keras Tuner takes a seed of 0 to mean none.
    if algorithm == "hyperband":
        oracle = _Hyperband(max_epochs=epochs, **shared)
    elif algorithm == "bayesian":
        # The stock three random trials for each dimension would leave a short search almost no guided ones.
        oracle = _Bayesian(num_initial_points=dimensions + 2, **shared)
    else:
        oracle = _Random(**shared)
    oracle.max_trials, oracle.verbose = max_trials, 0
    return oracle


class Tuner(BaseTuner):
    """A trial's own record is the truth about it. The oracle hears only how promising it was.

    So the oracle sees a failure as a bad score. Told that it failed, the Bayesian oracle would forget the
    trial and propose it again, and Hyperband would wait for ever to fill its round.
    """

    def __init__(
        self,
        oracle: Any,
        hypermodel: SWATHyperModel,
        folder: SearchFolder,
        on_begin: Callable[[int], Any],
        on_end: Callable[[Trial], None],
    ) -> None:
        self._folder, self._on_begin, self._on_end = folder, on_begin, on_end
        oracle.folder = folder
        oracle.reload()
        (folder.path / TRIALS).mkdir(0o700, exist_ok=True)
        super().__init__(oracle, hypermodel, directory=folder.path, project_name=TRIALS)

    def save(self) -> None:
        """The oracle saves itself, and a tuner has no state."""

    def pre_create_trial(self) -> None:
        # A worker that Hyperband has no trial for would otherwise ask without a pause.
        time.sleep(0.02)

    def run(self, train: Split, held_out: Split) -> None:
        try:
            self.search(train, held_out)
        except keras_tuner.errors.FatalError as error:
            raise error.__cause__ or error from None

    def run_trial(self, trial: Any, train: Split, held_out: Split) -> float:
        number = int(trial.trial_id)
        try:
            record = self._folder.trial(number)
            if record is None:
                reporter = self._on_begin(number)
                with runtime.graphs_released():
                    record = self._attempt(number, trial.hyperparameters, train, held_out, reporter)
                self._folder.record(record, self.hypermodel.scorer.revision)
                self._on_end(record)
            shutil.rmtree(self._folder.training(number), ignore_errors=True)
        except Exception as error:
            raise keras_tuner.errors.FatalError from error
        return self.hypermodel.scorer.guidance(record.status, record.measurement)

    def _attempt(self, number: int, hp: Any, train: Split, held_out: Split, reporter: Any) -> Trial:
        start, hypermodel, folder = time.perf_counter(), self.hypermodel, self._folder
        epochs = hp.values.get("tuner/epochs", hypermodel.experiment.preset.epochs)
        parent = int(hp.values["tuner/trial_id"]) if "tuner/trial_id" in hp.values else None
        try:
            if parent is not None and not folder.checkpoint(parent).exists():
                raise TrainingDiverged(f"It would continue trial {parent}, which failed.")
            model = hypermodel.build(hp)
            if parent is not None:
                model.load_weights(folder.checkpoint(parent))
            rounds = {"epochs": epochs, "initial_epoch": hp.values.get("tuner/initial_epoch", 0)}
            options = {"verbose": 0, "directory": folder.training(number), "callbacks": [reporter]}
            hypermodel.train(hp, model, *train, **options, **rounds)
            outcome = hypermodel.scorer(model, held_out)._asdict()
            model.save_weights(folder.checkpoint(number))
        except Exception as error:
            # A full disk is no fault of the trial's, and an error in the default setting will be in them all.
            if isinstance(error, OSError) or (number == 0 and not _is_divergence(error)):
                raise
            outcome = {"status": FAILED, "reason": describe_failure(error)}
        chosen = {name: value for name, value in hp.values.items() if not name.startswith("tuner/")}
        outcome |= {"epochs": epochs, "parent": parent, "seconds": time.perf_counter() - start}
        return Trial(number=number, hyperparameters=chosen, **outcome)


def _is_divergence(error: Exception) -> bool:
    """The last step can leave weights whose outputs overflow, which only the attack finds out."""
    return isinstance(error, TrainingDiverged) or "NaN or infinite" in str(error)
