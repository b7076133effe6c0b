"""Known robust accuracies of nonlinear models, which a weakened attack fails to reach."""

from pathlib import Path

import keras
import numpy as np
import pytest
import scipy.optimize

import swat_tf

SHIPPED = Path(__file__).parents[2] / "saved_models" / "fashion_mnist"
EPSILON = 0.06


def relu_problem(count=120, features=10, units=12, classes=4):
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(features, units)), rng.normal(size=(units, classes))
    weights = [first, -0.5 * first.sum(axis=0), second, np.zeros(classes)]
    layers = [keras.layers.Dense(units, "relu"), keras.layers.Dense(classes)]
    model = keras.Sequential([keras.Input((features,)), *layers])
    model.set_weights(weights)
    x = rng.uniform(0.1, 0.9, (count, features)).astype("float32")
    return model, x, np.argmax(model(x), axis=1)


def is_robust(weights, x, label):
    """The exact answer, from a mixed-integer program with a switch for each ReLU (Tjeng et al. 2019)."""
    first, bias, second, _ = weights
    features, units = first.shape
    middle, reach = x @ first + bias, EPSILON * np.abs(first).sum(axis=0)
    one, none = np.eye(units), np.zeros((units, features))
    # The variables are the move, the ReLUs' outputs and their switches.
    constraints = [
        scipy.optimize.LinearConstraint(np.hstack([-first.T, one, 0 * one]), middle),
        scipy.optimize.LinearConstraint(np.hstack([-first.T, one, one * (reach - middle)]), ub=reach),
        scipy.optimize.LinearConstraint(np.hstack([none, one, -one * (middle + reach)]), ub=0),
    ]
    sizes = [features, units, units]
    bounds = scipy.optimize.Bounds(np.repeat([-EPSILON, 0, 0], sizes), np.repeat([EPSILON, np.inf, 1], sizes))

    def least_lead(rival):
        cost = np.concatenate([np.zeros(features), second[:, label] - second[:, rival], np.zeros(units)])
        integers = np.repeat([0, 0, 1], sizes)
        return scipy.optimize.milp(cost, integrality=integers, bounds=bounds, constraints=constraints).fun

    return all(least_lead(rival) > 0 for rival in range(second.shape[1]) if rival != label)


@pytest.fixture(scope="module")
def solved():
    model, x, y = relu_problem()
    return model, x, y, [is_robust(model.get_weights(), *pair) for pair in zip(x, y, strict=True)]


# What is missed lies in a corner of the ball that no gradient leads to.
@pytest.mark.parametrize(("suite", "most_missed"), [("quick", 2), ("standard", 1)])
def test_the_suites_come_close_to_a_relu_networks_exact_robust_accuracy(solved, suite, most_missed):
    model, x, y, exact = solved
    result = swat_tf.evaluate(model, x, y, epsilon=EPSILON, attacks=suite)
    assert result.accuracy_by_attack["apgd-ce"] > result.robust_accuracy > 0.2
    assert result.robust[exact].all() and result.robust.sum() - sum(exact) <= most_missed
    assert result.reliable


@pytest.fixture(scope="module")
def fashion():
    return swat_tf.data.load("fashion-mnist-sample")


@pytest.mark.parametrize(
    ("path", "clean", "least", "most"), [(SHIPPED / "1", 0.94, 0.8, 0.84), (SHIPPED, 0.93, 0.81, 0.85)]
)
def test_the_shipped_model_is_as_its_card_says(fashion, path, clean, least, most):
    result = swat_tf.evaluate(path, *fashion.test, epsilon=0.1, attacks="quick", max_examples=100)
    assert result.clean_accuracy == clean and least <= result.robust_accuracy <= most
    assert result.reliable and not result.notes


def test_the_default_does_not_collapse_where_the_papers_recipe_does(fashion):
    def trained(method):
        keras.utils.set_random_seed(0)
        classifier = swat_tf.networks.small_cnn(fashion.input_shape, 10)
        model = swat_tf.AdversarialModel(classifier, 0.2, method=method, seed=0)
        model.compile(keras.optimizers.Adam(0.005))
        model.fit(*fashion.train, epochs=4, batch_size=64, verbose=0)
        attacks = [swat_tf.attacks.FGSM(), swat_tf.attacks.APGD(20)]
        return swat_tf.evaluate(model, *fashion.test, epsilon=0.2, attacks=attacks, max_examples=200)

    with pytest.warns(swat_tf.CollapseWarning):
        paper = trained("swat-paper")
    default = trained("swat")
    assert paper.accuracy_by_attack["fgsm"] > 0.5 and paper.robust_accuracy < 0.25
    assert default.robust_accuracy > 0.45 and not default.warnings
