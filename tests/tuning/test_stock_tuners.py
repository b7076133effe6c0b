"""`SWATHyperModel` under Keras Tuner's own tuners."""

import keras
import keras_tuner
import pytest
import tensorflow as tf

import swat_tf
from swat_tf.results import ResultWarning
from swat_tf.results.measurement import Measurement
from tests.tuning.problem import EPSILON, X, Y, build, exact_accuracy


def test_the_best_model_has_the_score_that_the_tuner_reports(tmp_path):
    hypermodel = swat_tf.tuning.SWATHyperModel(build, epsilon=EPSILON, method="mixed")
    objective = keras_tuner.Objective("val_robust_accuracy", "max")
    tuner = keras_tuner.RandomSearch(hypermodel, objective, max_trials=1, seed=1, directory=tmp_path)
    dataset = tf.data.Dataset.from_tensor_slices((X[:200], Y[:200])).batch(50)
    tuner.search(dataset, epochs=2, validation_data=(X[200:], Y[200:]), verbose=0)
    (trial,), (model,) = tuner.oracle.get_best_trials(), tuner.get_best_models()
    assert trial.score == exact_accuracy(model, X[200:], Y[200:])
    model.save(tmp_path / "best.keras")
    for each in (model, keras.saving.load_model(tmp_path / "best.keras")):
        assert each.training_threat.epsilon == trial.hyperparameters["training_epsilon"] != EPSILON
        assert each.metadata.threat.epsilon == EPSILON


def test_hyperband_keeps_the_optimizers_state_and_the_dtype_policy(tmp_path, closed_form):
    keras.config.set_dtype_policy("float64")
    try:
        hypermodel = swat_tf.tuning.SWATHyperModel(build, epsilon=EPSILON, method="natural", epochs=2)
        tuner = keras_tuner.Hyperband(
            hypermodel, hypermodel.objective, 2, factor=2, seed=1, directory=tmp_path
        )
        tuner.oracle.max_trials = 3
        tuner.search(X, Y, batch_size=60, verbose=0)
        promoted = tuner.load_model(tuner.oracle.trials["2"])
    finally:
        keras.config.set_dtype_policy("float32")
    assert tuner.oracle.trials["2"].hyperparameters["tuner/initial_epoch"] == 1
    assert int(promoted.optimizer.iterations) == 2 * 240 // 60
    assert promoted.classifier.layers[0].compute_dtype == "float64"


def test_suspect_trials_neither_stop_the_search_nor_win(tmp_path, monkeypatch):
    def measured(accuracy, *codes):
        found = [ResultWarning(code, "") for code in codes]
        return Measurement(clean_accuracy=0.9, fgsm_accuracy=0.9, robust_accuracy=accuracy, warnings=found)

    outcomes = iter([*[measured(0.9, "zero-gradients")] * 3, measured(0.2)])
    monkeypatch.setattr("swat_tf.experiments.measuring.measure", lambda *_: next(outcomes))
    hypermodel = swat_tf.tuning.SWATHyperModel(build, epsilon=EPSILON, method="natural")
    objective = keras_tuner.Objective("val_robust_accuracy", "max")
    tuner = keras_tuner.RandomSearch(hypermodel, objective, max_trials=4, seed=1, directory=tmp_path)
    with pytest.warns(UserWarning, match="scores zero.*zero-gradients"):
        tuner.search(X, Y, epochs=1, verbose=0)
    assert [trial.score for trial in tuner.oracle.trials.values()] == [0, 0, 0, 0.2]


def test_bad_data_stops_the_search_at_once(tmp_path):
    hypermodel = swat_tf.tuning.SWATHyperModel(build, epsilon=EPSILON)
    tuner = keras_tuner.RandomSearch(hypermodel, hypermodel.objective, directory=tmp_path)
    with pytest.raises(ValueError, match="outside the bounds"):
        tuner.search(255 * X, Y, verbose=0)
    assert len(tuner.oracle.trials) == 1
