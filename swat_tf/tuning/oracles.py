"""Keras Tuner's oracles, made to start from the default setting and to survive being killed."""

from pathlib import Path
from typing import Any

import keras_tuner
from keras_tuner.engine.trial import Trial, TrialStatus

from swat_tf.formats import documents

_KIND = "search oracle"


class _Durable(keras_tuner.Oracle):
    """Keeps its whole state in one atomic file. The stock oracle overwrites many, which a kill can tear."""

    path: Path

    def populate_space(self, trial_id: str) -> dict[str, Any]:
        if self.trials:
            return super().populate_space(trial_id)
        defaults = keras_tuner.HyperParameters()
        defaults.merge(self.get_space())
        return {"status": TrialStatus.RUNNING, "values": defaults.values}

    def save(self) -> None:
        trials = [trial.get_state() for trial in self.trials.values()]
        documents.write(self.path, _KIND, {"oracle": self.get_state(), "trials": trials})

    def reload(self) -> None:
        stored = documents.read(self.path, _KIND)
        self.trials = {state["trial_id"]: Trial.from_state(state) for state in stored["trials"]}
        # The stock oracle saves a trial as ongoing just after it has ended, and would run it again.
        unfinished = [name for name, trial in self.trials.items() if trial.status == TrialStatus.RUNNING]
        self.set_state(stored["oracle"] | {"ongoing_trials": {}, "retry_queue": unfinished[::-1]})

    def _save_trial(self, trial: Trial) -> None:
        """`save` has written it."""


class _Bayesian(_Durable, keras_tuner.oracles.BayesianOptimizationOracle):
    pass


class _Hyperband(_Durable, keras_tuner.oracles.HyperbandOracle):
    pass


class _Random(_Durable, keras_tuner.oracles.RandomSearchOracle):
    pass


def make(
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
