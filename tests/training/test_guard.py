import warnings

import keras
import numpy as np
import pytest

import swat_tf
from swat_tf import attacks, methods
from swat_tf.training import guard
from tests.support import distance_to_boundary, linear_model, linear_problem
from tests.training.builders import fit, wrap

WEIGHTS, BIASES, X, Y = linear_problem(count=400, features=6, classes=2)
PROBED = {"batch_size": len(X), "epochs": guard.PROBE_EVERY}


def frozen(classifier, method):
    return wrap(classifier, method, keras.optimizers.SGD(0.0))


def test_a_named_attack_is_kept_and_its_gap_is_the_closed_form():
    distances = distance_to_boundary(WEIGHTS, BIASES, X, Y)
    model = frozen(linear_model(WEIGHTS, BIASES), methods.Madry(attack=attacks.FGSM(step_size=0.2), warmup=0))
    with pytest.warns(swat_tf.CollapseWarning):
        history = fit(model, X, Y, **PROBED)
    assert history["attack_gap"][-1] == pytest.approx(np.mean(distances > 0.01) - np.mean(distances > 0.05))
    assert "attack_steps" not in history


def test_the_guard_leaves_an_attack_that_keeps_up():
    model = frozen(linear_model(WEIGHTS, BIASES), methods.Madry(attack="guarded", warmup=0))
    model.build(X.shape)
    model.guard.steps.assign(3)
    with warnings.catch_warnings():
        warnings.simplefilter("error", swat_tf.CollapseWarning)
        history = fit(model, X, Y, **PROBED)
    assert 0 <= history["attack_gap"][-1] < guard.ADD_STEP_ABOVE[2]
    assert history["attack_steps"][-1] == 3


def test_the_guard_adds_a_step_when_one_overshoots():
    # Class 1 wins only in a thin band 0.6 epsilons from each example, which a long step jumps over.
    band = keras.layers.Lambda(
        lambda x: keras.ops.concatenate([0 * x, 0.01 - keras.ops.abs(x - 0.53)], axis=1)
    )
    classifier = keras.Sequential(
        [keras.Input((1,)), band, keras.layers.Dense(2, kernel_initializer="identity")]
    )
    history = fit(frozen(classifier, methods.SWAT(warmup=0)), np.full((400, 1), 0.5), np.zeros(400), **PROBED)
    assert history["attack_steps"][-2:] == [1, 2]
