"""Curves, minimal distortion and certificates, against a linear model's closed forms."""

import keras
import numpy as np
import pytest
import scipy.stats
import tensorflow as tf

import swat_tf
from swat_tf.attacks import EAD, CarliniWagner
from swat_tf.evaluation import sweep_constants
from swat_tf.evaluation.smoothing import radius_in_sigmas
from tests.support import distance_to_boundary, linear_model, linear_problem, without_gradient

WEIGHTS, BIASES, X, Y = linear_problem(count=100)
Y[:5] = (Y[:5] + 1) % 4
MODEL = linear_model(WEIGHTS, BIASES)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_the_curve_is_the_closed_form(norm):
    epsilons = np.linspace(0, 0.1, 11)
    curve = swat_tf.accuracy_curve(MODEL, X, Y, epsilons=epsilons[::-1], norm=norm, keep_examples=True)
    robust = distance_to_boundary(WEIGHTS, BIASES, X, Y, norm)[:, None] > epsilons
    assert curve.epsilons == epsilons.tolist()
    assert np.array_equal(curve.robust, robust)
    assert curve.auac == pytest.approx(np.trapezoid(robust.mean(axis=0), epsilons) / 0.1)
    assert np.array_equal(np.argmax(MODEL(curve.adversarial_examples), axis=1) == Y, robust[:, -1])
    sizes = np.linalg.norm(curve.adversarial_examples - X, {"linf": np.inf, "l2": 2}[norm], axis=1)
    assert np.all(sizes <= 0.01 * robust.sum(axis=1) + 1e-6)


def test_the_posters_protocol_with_a_scale_per_feature():
    weights, biases, x, y = linear_problem(classes=2)
    scale = np.tile([0.0, 1.0, 2.0], 4)
    options = {"epsilons": [0.02, 0.04], "protocol": "poster", "feature_scale": scale}
    curve = swat_tf.accuracy_curve(linear_model(weights, biases), x, y, **options)
    distances = distance_to_boundary(weights * scale[:, None], x @ weights + biases, 0 * x, y)
    assert curve.accuracies == [np.mean(distances > 0.02), np.mean(distances > 0.04)]
    assert curve.auac == pytest.approx(swat_tf.auac([0, 0.02, 0.04], [1, *curve.accuracies]))


def test_auac():
    assert swat_tf.auac(range(6), [96, 64.95, 34.52, 16.73, 7.81, 3.73]) == pytest.approx(34.775)
    assert swat_tf.auac([4, 0, 1], [0, 1, 1]) == pytest.approx(2.5 / 4)
    for epsilons, accuracies in [([1, 2], [1, 1]), ([0], [1]), ([0, 1], [1]), ([0, 1, 1], [1, 1, 0])]:
        with pytest.raises(ValueError, match="epsilon"):
            swat_tf.auac(epsilons, accuracies)


@pytest.mark.parametrize(
    ("attack", "width", "bounds"),
    [("cw", 1, (0, 1)), ("cw", 255, (0, 255)), ("cw", 100, None), ("deepfool", 1, (0, 1))],
)
def test_l2_distortion_is_just_above_the_true_distance(attack, width, bounds):
    model = linear_model(WEIGHTS / width, BIASES)
    result = swat_tf.minimal_distortion(model, X * width, Y, attack=attack, bounds=bounds)
    distances = width * distance_to_boundary(WEIGHTS, BIASES, X, Y, "l2")[5:]
    assert (result.success_rate, result.accuracy, result.warnings) == (1, 0, [])
    assert not result.success[:5].any()
    assert np.all(result.distances[5:, 1] >= distances)
    assert result.l2 <= 1.03 * distances.mean()
    assert np.all(np.argmax(model(result.adversarial_examples), axis=1) != Y)


def test_ead_nears_the_least_l1_distance():
    weights, biases, x, y = linear_problem(count=50, classes=2)
    slope = weights[:, 0] - weights[:, 1]
    least = np.abs(x @ slope + biases[0] - biases[1]).mean() / np.abs(slope).max()
    model, options = linear_model(weights, biases), {"bounds": (-1, 2)}
    sparse = swat_tf.minimal_distortion(model, x, y, attack=EAD(rule="l1"), **options)
    dense = swat_tf.minimal_distortion(model, x, y, attack=CarliniWagner(100), **options)
    assert least <= sparse.l1 <= 1.15 * least < dense.l1


def test_deepfool_stands_in_where_ead_fails():
    result = swat_tf.minimal_distortion(MODEL, X, Y, attack=EAD(2, search_steps=2), norm="l2")
    distances = distance_to_boundary(WEIGHTS, BIASES, X, Y, "l2")[5:]
    assert result.success_rate == 1
    assert distances.mean() <= result.l2 <= 1.03 * distances.mean()


def test_a_fixed_constant_succeeds_where_the_penalty_outweighs_the_distance():
    weights, biases, x, y = linear_problem(classes=2)
    results = sweep_constants(linear_model(weights, biases), x, y, constants=[0.02, 10], steps=200)
    reach = 0.02 * np.linalg.norm(weights[:, 0] - weights[:, 1]) / 2
    expected = np.mean(distance_to_boundary(weights, biases, x, y, "l2") > reach)
    assert results[0.02].accuracy == pytest.approx(expected, abs=0.08)
    assert results[10].accuracy == 0


def test_distortion_needs_gradients():
    with pytest.raises(ValueError, match="needs gradients"):
        swat_tf.minimal_distortion(lambda x: MODEL(without_gradient(x)), X, Y)


def test_certified_radii_are_just_below_the_true_distance():
    weights, biases, x, y = linear_problem(count=40, classes=2)
    result = swat_tf.certify(linear_model(weights, biases, "softmax"), x, y, sigma=0.2, draws=20_000)
    distances = distance_to_boundary(weights, biases, x, y, "l2")
    assert np.all(result.radii <= distances)
    assert np.all(result.radii >= distances - 0.03)
    assert np.array_equal(result.predictions, np.where(result.radii > 0, y, -1))
    assert result.accuracy_at(0.1) == np.mean(result.radii >= 0.1)


def test_certificates_fail_at_the_stated_rate():
    weights, biases, x, y = linear_problem(count=1000, features=200, classes=2)
    options = {"sigma": 0.5, "draws": 300, "selection_draws": 30, "alpha": 0.2}
    radii = swat_tf.certify(linear_model(weights, biases), x, y, **options).radii
    assert np.mean(radii > distance_to_boundary(weights, biases, x, y, "l2")) == pytest.approx(0.17, abs=0.07)


def test_certificates_do_not_depend_on_the_batch_size():
    first, second = (
        swat_tf.certify(MODEL, X[:20], Y[:20], sigma=0.1, draws=1500, batch_size=n) for n in (77, None)
    )
    assert np.array_equal(first.radii, second.radii)


def test_the_bound_is_clopper_pearson():
    wins = np.array([0, 500, 600, 990, 1000])
    expected = scipy.stats.norm.ppf(scipy.stats.beta.ppf(0.001, wins[2:], 1001 - wins[2:]))
    np.testing.assert_allclose(radius_in_sigmas(wins, 1000, 0.001), [0, 0, *expected], rtol=1e-6)


def test_many_models_and_sizes_give_no_retracing_warning(caplog):
    for count in range(1, 7):
        radius_in_sigmas(np.arange(count), 10, 0.01)
        classifier = swat_tf.classifiers.load(lambda x: 2 * x)
        classifier.prepare(X.shape[1:])
        assert np.array_equal(classifier.logits(X), 2 * X)
    assert "retracing" not in caplog.text


def test_a_constant_model_reaches_the_ceiling_unless_it_ties():
    sure = swat_tf.certify(lambda x: 0 * x[:, :4] + [0, 2, -1, 0], X[:2], Y[:2], sigma=1, draws=1000)
    assert sure.radii == pytest.approx([sure.max_radius] * 2)
    assert sure.max_radius == pytest.approx(2.463, abs=1e-3)
    assert swat_tf.certify(lambda x: 0 * x[:, :4], X[:2], Y[:2], sigma=1, draws=1000).abstention_rate == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [({"sigma": 0}, "sigma"), ({"sigma": 1, "alpha": 1}, "alpha"), ({"sigma": 1, "draws": 10}, "NaN")],
)
def test_certify_refuses(options, message):
    with pytest.raises(ValueError, match=message):
        swat_tf.certify(lambda x: MODEL(tf.sqrt(x)), X, Y, **options)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (swat_tf.certify, {"sigma": 1, "norm": "linf"}, "can only be 'l2'"),
        (swat_tf.certify, {"sigma": 1, "epsilon": 0.1}, "accuracy_at"),
        (swat_tf.certify, {"sigma": 1, "transfer_from": MODEL}, "runs no attack"),
        (swat_tf.minimal_distortion, {"norm": "linf"}, "can only be 'l2'"),
        (swat_tf.minimal_distortion, {"epsilon": 0.1}, "no budget"),
        (swat_tf.accuracy_curve, {"epsilons": [0.1], "epsilon": 0.1}, "takes `epsilons`"),
    ],
)
def test_options_of_evaluate_that_do_not_apply_are_refused(function, options, message):
    with pytest.raises(ValueError, match=message):
        function(MODEL, X, Y, **options)


def test_too_few_draws_to_certify_anything_are_refused():
    weights, biases, x, y = linear_problem(count=4)
    with pytest.raises(ValueError, match="at least 10"):
        swat_tf.certify(linear_model(weights, biases), x, y, sigma=0.01, draws=9)
    assert swat_tf.certify(linear_model(weights, biases), x, y, sigma=1e-4, draws=10).mean_radius > 0


def test_python_callers_are_refused_a_model_that_would_scale_twice():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Rescaling(1 / 255)])
    with pytest.raises(ValueError, match="Rescaling"):
        swat_tf.evaluate(model, np.ones((2, 3)), [0, 1], epsilon=8 / 255)
