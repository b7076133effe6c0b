from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import swat_tf
from swat_tf.attacks import FGSM, PGD
from swat_tf.evaluation import masking
from tests.support import distance_to_boundary, linear_model, linear_problem

WEIGHTS, BIASES, X, Y = linear_problem()


def plain(x):
    return x @ WEIGHTS + BIASES


def truth(epsilon, norm="linf"):
    return np.mean(distance_to_boundary(WEIGHTS, BIASES, X, Y, norm) > epsilon)


def codes(result):
    return {warning.code for warning in result.warnings}


@pytest.mark.parametrize(
    ("front", "norm", "epsilon", "code"),
    [
        (tf.stop_gradient, "l2", 0.05, "no-gradients"),
        (lambda x: tf.round(255 * x) / 255, "linf", 0.02, "no-gradients"),
        (lambda x: tf.round(255 * x) / 255 + 0 * x, "l2", 0.05, "zero-gradients"),
    ],
)
def test_hiding_gradients_warns_and_gains_little(front, norm, epsilon, code):
    result = swat_tf.evaluate(lambda x: plain(front(x)), X, Y, epsilon=epsilon, norm=norm)
    assert code in codes(result)
    assert not result.complete
    assert result.robust_accuracy == pytest.approx(truth(epsilon, norm), abs=0.04)


def test_transfer_sees_through_reversed_gradients():
    def misleading(x):
        return plain(2 * tf.stop_gradient(x) - x)

    source = linear_model(WEIGHTS, BIASES)
    result = swat_tf.evaluate(misleading, X, Y, epsilon=0.02, attacks=[PGD()], transfer_from=source)
    assert result.accuracy_by_attack["pgd"] > 0.8
    assert result.robust_accuracy == truth(0.02)
    assert codes(result) == {"black-box-beats-white-box", "unbounded-accuracy"}


def test_gradients_that_hold_only_at_the_example_make_one_step_beat_many():
    x = np.round(X * 8) / 8

    def right_on_the_grid(x):
        return plain(tf.where(x * 8 == tf.round(x * 8), x, 2 * tf.stop_gradient(x) - x))

    result = swat_tf.evaluate(
        right_on_the_grid, x, plain(x).argmax(axis=1), epsilon=0.03, attacks=[FGSM(), PGD()]
    )
    assert "one-step-beats-many" in codes(result)


def test_gradients_that_mislead_only_at_the_example_show_an_fgsm_gap():
    x = np.round(X * 8) / 8

    def wrong_on_the_grid(x):
        return plain(tf.where(x * 8 == tf.round(x * 8), 2 * tf.stop_gradient(x) - x, x))

    result = swat_tf.evaluate(
        wrong_on_the_grid, x, plain(x).argmax(axis=1), epsilon=0.03, attacks=[FGSM(), PGD()]
    )
    assert codes(result) == {"fgsm-gap"}


def test_gradients_of_a_random_model_are_averaged():
    def noisy(x):
        # The noise swamps each gradient, and barely moves the scores.
        noise = tf.random.normal(tf.shape(x))
        return plain(x + 1e-4 * noise + 10 * noise * (x - tf.stop_gradient(x)))

    tf.random.set_seed(0)
    options = {"epsilon": 0.02, "attacks": [PGD(10)]}
    averaged = swat_tf.evaluate(noisy, X, Y, **options)
    single = swat_tf.evaluate(noisy, X, Y, gradient_samples=1, **options)
    assert "random-outputs" in codes(averaged) & codes(single)
    assert "20 passes" in averaged.notes[0]
    assert truth(0.02) <= averaged.robust_accuracy < single.robust_accuracy - 0.1


def test_every_warning_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "warnings.md").read_text()
    for check in masking.CHECKS:
        assert f"`{check.__name__.replace('_', '-')}`" in page
