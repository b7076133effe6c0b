from pathlib import Path

import keras
import numpy as np
import pytest
import scipy.stats
import tensorflow as tf

import swat_tf
from swat_tf.attacks import FGSM, PGD
from swat_tf.evaluation import gradients, masking
from swat_tf.session import Options, Session
from tests.support import (
    distance_to_boundary,
    linear_model,
    linear_problem,
    score,
    with_slope,
    without_gradient,
)

WEIGHTS, BIASES, X, Y = linear_problem()


def plain(x):
    return x @ WEIGHTS + BIASES


def truth(epsilon, norm="linf"):
    return np.mean(distance_to_boundary(WEIGHTS, BIASES, X, Y, norm) > epsilon)


def codes(result):
    return {warning.code for warning in result.warnings}


def behind(front):
    layer = keras.layers.Lambda(front, output_shape=(12,))
    return keras.Sequential([keras.Input((12,)), layer, linear_model(WEIGHTS, BIASES)])


def survivors(front, epsilon):
    """Exact for a front that rises in each feature: the worst case toward each class is at a corner."""
    toward = np.sign(WEIGHTS.T[:, None] - WEIGHTS.T[Y]).astype("float32")
    return np.all([plain(np.asarray(front(X + epsilon * signs))).argmax(1) == Y for signs in toward], axis=0)


def round_half(x):
    return tf.concat([tf.round(50 * x[:, :6]) / 50, x[:, 6:]], axis=1)


@pytest.mark.parametrize(("attacks", "exported"), [("quick", False), ("standard", True)])
def test_rounding_half_of_the_features_gains_nothing(attacks, exported, tmp_path):
    model = swat_tf.export(behind(round_half), tmp_path) if exported else behind(round_half)
    result = swat_tf.evaluate(model, X, Y, epsilon=0.02, attacks=attacks)
    assert result.robust_accuracy == pytest.approx(survivors(round_half, 0.02).mean(), abs=0.005)
    assert result.reliable and not result.gate(0.6)
    curve = swat_tf.accuracy_curve(model, X, Y, epsilons=[0.01, 0.02])
    assert curve.accuracies == pytest.approx(
        [survivors(round_half, e).mean() for e in (0.01, 0.02)], abs=0.005
    )


def test_a_mistake_just_beyond_the_budget_does_not_hide_one_within_it():
    # In float32, 0.1 is a little over 25.5 levels and rounds to 26. The true budget reaches only 25.
    def model(x):
        level = tf.round(255 * x[:, :1])
        return tf.concat([0 * level, level - 25.5, 400 * x[:, 1:] - 239.8], axis=1)

    result = swat_tf.evaluate(model, [[0, 0.5]], [0], epsilon=0.1, attacks=[PGD(10, targets=2)])
    assert result.adversarial_predictions == [2]


def test_a_search_scores_such_a_model_by_its_true_figure():
    def build():
        return behind(round_half)

    space = {"learning_rate": 1e-9}
    options = {"epsilon": 0.02, "epochs": 1, "max_trials": 1, "method": "fast", "verbose": False}
    search = swat_tf.tune(build, X, Y, validation_data=(X, Y), space=space, **options)
    robust = survivors(round_half, 0.02)
    assert search.best_trial.measurement.robust_accuracy == pytest.approx(robust.mean(), abs=0.005)
    assert search.best_score == pytest.approx(score(robust, Y), abs=0.005)


@pytest.mark.parametrize(("missing", "noticed"), [(None, False), (0, True), (7, True)])
def test_a_gradient_that_is_missing_for_one_feature_is_noticed(missing, noticed):
    model = behind(with_slope(lambda _: np.arange(12) != missing))
    with Session("", model, X, Y, 0.02, {}, Options(*[None] * 4, 0, None, None, None, False, {})) as session:
        assert gradients.disagree_with_differences(session, session.first, 1) is noticed


def test_a_partly_missing_gradient_brings_in_the_black_box_attacks():
    model = behind(with_slope(lambda _: np.arange(12) < 6))
    result = swat_tf.evaluate(model, X, Y, epsilon=0.02, attacks="quick")
    curve = swat_tf.accuracy_curve(model, X, Y, epsilons=[0.02])
    assert result.accuracy_by_attack["shrinking-pgd"] > truth(0.02) + 0.02
    assert result.robust_accuracy == curve.accuracies[0] == pytest.approx(truth(0.02), abs=0.005)
    assert curve.doubts == ["black-box-beats-white-box"] == result.doubts[:1]
    assert "in doubt" in repr(result).splitlines()[0] and not result.to_dict()["reliable"]
    assert not result.gate(0.1) and result.gate(0.1, allow_warnings=result.doubts)


def test_a_lookup_of_one_feature_brings_in_the_black_box_attacks():
    def looked_up(x):
        return plain(x) + tf.gather(
            tf.constant([[0.0] * 4, [50.0, 0, 0, 0]]), tf.cast(x[:, 0] / 0.6, tf.int32)
        )

    result = swat_tf.evaluate(looked_up, X, Y, epsilon=0.02, attacks=[PGD(10, targets=3)])
    exact = (distance_to_boundary(WEIGHTS, BIASES, X, Y) > 0.02) & (X[:, 0] < 0.58)
    assert list(result.robust[Y != 0]) == list(exact[Y != 0])
    assert result.accuracy_by_attack["pgd-t"] >= result.accuracy_by_attack["square"] and result.notes


def test_a_ramp_that_cancels_a_true_slope_is_tried_without():
    result = swat_tf.evaluate(behind(lambda x: x - tf.floor(x)), X, Y, epsilon=0.02, attacks=[PGD()])
    assert result.accuracy_by_attack["own-gradient-2"] == result.robust_accuracy == truth(0.02)


@pytest.mark.parametrize(
    ("examples", "gained", "warns"), [(100, 1, False), (100, 2, True), (2000, 4, False), (2000, 5, True)]
)
def test_the_black_box_warning_comes_at_the_reference_share(examples, gained, warns):
    evidence = masking.Evidence(examples=examples, broken_without_gradients=gained)
    assert bool(masking.black_box_beats_white_box(evidence)) is warns


@pytest.mark.parametrize(
    ("front", "norm", "epsilon", "code"),
    [
        (without_gradient, "linf", 0.02, "no-gradients"),
        (with_slope(lambda _: 0.0), "l2", 0.05, "zero-gradients"),
    ],
)
def test_hiding_gradients_warns_and_gains_little(front, norm, epsilon, code):
    result = swat_tf.evaluate(lambda x: plain(front(x)), X, Y, epsilon=epsilon, norm=norm)
    assert code in codes(result)
    assert not result.complete and "not established" in repr(result).splitlines()[0]
    assert result.robust_accuracy == pytest.approx(truth(epsilon, norm), abs=0.04)


def test_transfer_sees_through_reversed_gradients():
    def misleading(x):
        return plain(with_slope(lambda _: -1.0)(x))

    source = linear_model(WEIGHTS, BIASES)
    result = swat_tf.evaluate(misleading, X, Y, epsilon=0.02, attacks=[PGD()], transfer_from=source)
    assert result.accuracy_by_attack["pgd"] > 0.8
    assert result.robust_accuracy == truth(0.02)
    assert codes(result) == {"black-box-beats-white-box", "unbounded-accuracy"}


def test_gradients_that_hold_only_at_the_example_make_one_step_beat_many():
    x = np.round(X * 8) / 8

    def right_on_the_grid(x):
        return plain(with_slope(lambda x: tf.where(x * 8 == tf.round(x * 8), 1.0, -1.0))(x))

    result = swat_tf.evaluate(
        right_on_the_grid, x, plain(x).argmax(axis=1), epsilon=0.03, attacks=[FGSM(), PGD()]
    )
    assert "one-step-beats-many" in codes(result)


def test_gradients_that_mislead_only_at_the_example_show_an_fgsm_gap():
    x = np.round(X * 8) / 8

    def wrong_on_the_grid(x):
        return plain(with_slope(lambda x: tf.where(x * 8 == tf.round(x * 8), -1.0, 1.0))(x))

    result = swat_tf.evaluate(
        wrong_on_the_grid, x, plain(x).argmax(axis=1), epsilon=0.03, attacks=[FGSM(), PGD()]
    )
    assert codes(result) == {"fgsm-gap"}


def test_gradients_of_a_random_model_are_averaged():
    def noisy(x):
        # The noise swamps each gradient, and barely moves the scores.
        noise = tf.random.normal(tf.shape(x))
        return plain(with_slope(lambda _: 1 + 10 * noise)(x + 1e-4 * noise))

    tf.random.set_seed(0)
    options = {"epsilon": 0.02, "attacks": [PGD(10)]}
    averaged = swat_tf.evaluate(noisy, X, Y, **options)
    single = swat_tf.evaluate(noisy, X, Y, gradient_samples=1, **options)
    assert "random-outputs" in codes(averaged) & codes(single)
    assert "20 passes" in averaged.notes[0]
    assert truth(0.02) <= averaged.robust_accuracy < single.robust_accuracy - 0.1


@pytest.mark.parametrize(("attacks", "exported"), [("standard", False), ("quick", True)])
def test_a_noisy_model_gets_its_expected_accuracy(attacks, exported, tmp_path):
    weights, biases, x, y = linear_problem(count=300, classes=2)
    noise = keras.layers.Lambda(lambda x: x + 0.05 * tf.random.normal(tf.shape(x)))
    model = keras.Sequential([keras.Input((12,)), noise, linear_model(weights, biases)])
    model = swat_tf.export(model, tmp_path) if exported else model

    def expected(epsilon):
        direction = weights[:, 0] - weights[:, 1]
        margins = (distance_to_boundary(weights, biases, x, y) - epsilon) * np.abs(direction).sum()
        return scipy.stats.norm.cdf(margins / (0.05 * np.linalg.norm(direction))).mean()

    result = swat_tf.evaluate(model, x, y, epsilon=0.03, attacks=attacks)
    assert result.clean_accuracy == pytest.approx(expected(0), abs=0.04)
    assert result.robust_accuracy == pytest.approx(expected(0.03), abs=0.04)
    assert result.doubts == ["random-outputs"]
    if not exported:
        curve = swat_tf.accuracy_curve(model, x, y, epsilons=[1e-6, 0.03])
        assert curve.accuracies == pytest.approx([expected(0), expected(0.03)], abs=0.04)


def test_every_warning_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "warnings.md").read_text()
    for check in masking.CHECKS:
        assert f"`{check.__name__.replace('_', '-')}`" in page
