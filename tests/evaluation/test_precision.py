"""Numbers too fine for float32 must not pass for robustness."""

import keras
import numpy as np
import pytest

import swat_tf
from tests.support import distance_to_boundary, linear_model, linear_problem


def test_a_float64_model_is_refused_a_budget_that_float32_rounds_away():
    model = keras.Sequential([keras.Input((1,), dtype="float64"), keras.layers.Dense(2, dtype="float64")])
    model.set_weights([np.array([[0.0, 1.0]]), np.array([0.0, -1e9 + 1])])
    with pytest.raises(ValueError, match="Centre the features"):
        swat_tf.evaluate(model, np.full((4, 1), 1e9), np.ones(4, int), epsilon=10, bounds=None)


def test_validation_keeps_a_mistake_that_the_loss_is_too_coarse_to_show():
    weights, biases, x, y = linear_problem(count=64)
    attack = swat_tf.attacks.PGD(10, targets=3)
    classifier = linear_model(1e-25 * weights, 1e-25 * biases)
    model = swat_tf.AdversarialModel(classifier, 0.03, validation_attack=attack)
    model.compile()
    found = model.evaluate(x, y, verbose=0, return_dict=True)["robust_accuracy"]
    assert found == np.mean(distance_to_boundary(weights, biases, x, y) > 0.03)


def test_a_curve_is_refused_for_its_smallest_budget_too():
    model = keras.Sequential([keras.Input((1,), dtype="float64"), keras.layers.Dense(2, dtype="float64")])
    with pytest.raises(ValueError, match="Centre the features"):
        swat_tf.accuracy_curve(model, np.full((4, 1), 1e6), [1] * 4, epsilons=[0.01, 100], bounds=None)
