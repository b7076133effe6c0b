"""Training, evaluation, certification and searches take data alike, and refuse it alike."""

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorflow as tf

import swat_tf
from swat_tf.core.threat import Threat
from swat_tf.data import stream
from swat_tf.experiments.experiment import Experiment
from tests.support import distance_to_boundary, linear_model, linear_problem

WEIGHTS, BIASES, X, Y = linear_problem(count=60, classes=2)
EPSILON, NAMES = 0.025, ["yes", "no"]
TABLE = pd.DataFrame(X).add_prefix("f")
ATTACK = swat_tf.attacks.PGD(5)
PAIRS = tf.data.Dataset.from_tensor_slices((X, Y))


def build():
    return linear_model(WEIGHTS, BIASES)


MODEL = build()


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, number):
        return X[20 * number : 20 * number + 20], Y[20 * number : 20 * number + 20]


def wrapped(epsilon=EPSILON, **options):
    model = swat_tf.AdversarialModel(MODEL, epsilon, method="natural", validation_attack=ATTACK, **options)
    model.compile()
    return model


@pytest.fixture(scope="module")
def wrapper():
    """One for all forms, so that a graph traced for one form meets the next."""
    return wrapped(class_names=NAMES)


@pytest.fixture(scope="module")
def radii():
    return swat_tf.certify(MODEL, X, Y, sigma=0.05, draws=50).radii


FORMS = {
    "float64 and a column": (X.astype("float64"), Y[:, None].astype("float64")),
    "lists and booleans": (X.tolist(), (Y == 1).tolist()),
    "pandas with dummies": (TABLE.astype("Float64"), pd.get_dummies(Y)),
    "pandas with names": (TABLE, pd.Series(np.array(NAMES)[Y], dtype="category")),
    "sparse": (scipy.sparse.csr_matrix(X), scipy.sparse.csr_matrix(np.eye(2)[Y])),
    "a dataset": (PAIRS.batch(25), None),
    "a PyDataset": (Batches(), None),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_closed_form_answer_everywhere(form, wrapper, radii):
    data, expected = FORMS[form], distance_to_boundary(WEIGHTS, BIASES, X, Y) > EPSILON
    assert 0.2 < expected.mean() < 0.8 and radii.any()

    result = swat_tf.evaluate(MODEL, *data, epsilon=EPSILON, attacks=[ATTACK], class_names=NAMES)
    np.testing.assert_array_equal(result.robust, expected)

    certificates = swat_tf.certify(MODEL, *data, sigma=0.05, draws=50, class_names=NAMES)
    np.testing.assert_array_equal([certificates.radii, certificates.labels], [radii, Y])

    logs = wrapper.evaluate(*data, verbose=0, return_dict=True)
    assert (logs["accuracy"], logs["robust_accuracy"]) == pytest.approx((1, expected.mean()))

    (searched,), _ = Experiment(build, EPSILON, class_names=NAMES).read(data)
    assert {*map(tuple, np.column_stack(searched))} == {*map(tuple, np.column_stack([X, Y]))}


ENTRIES = {
    "fit": lambda x, y, **options: wrapped(**options).fit(x, y, verbose=0),
    "evaluate": lambda x, y, **options: swat_tf.evaluate(MODEL, x, y, **options),
    "tune": lambda x, y, **options: swat_tf.tune(build, x, y, **options),
    "compare": lambda x, y, **options: swat_tf.compare(build, x, y, test_data=(X, Y), **options),
    "certify": lambda x, y, epsilon, **options: swat_tf.certify(MODEL, x, y, sigma=0.1, **options),
}
REFUSED = {
    "range from 76.* to 178.*outside the bounds": (255 * X, Y, {}),
    "NaN": (np.ma.masked_greater(X, 0.69), Y, {}),
    "labels range from 1 to 2": (X, Y + 1, {}),
    "60 examples but 59 labels": (X, Y[1:], {}),
    "no examples": (X[:0], Y[:0], {}),
    "endless": (PAIRS.repeat().filter(lambda x, y: y >= 0).batch(8), None, {}),
    "must not repeat": (X, np.array(NAMES)[Y], {"class_names": ["yes", "yes"]}),
    "another order": (TABLE, Y, {"bounds": (TABLE.min()[::-1] - 1, None)}),
    "whole input range": (X, Y, {"epsilon": 8}),
}


@pytest.mark.parametrize(
    ("entry", "message"),
    [(e, m) for e in ENTRIES for m in REFUSED if not (e == "certify" and "epsilon" in REFUSED[m][2])],
)
def test_bad_data_is_refused_everywhere(entry, message):
    x, y, options = REFUSED[message]
    with pytest.raises(ValueError, match=message):
        ENTRIES[entry](x, y, **{"epsilon": EPSILON} | options)


def test_a_dataset_that_is_cut_short_is_not_endless():
    hidden = PAIRS.repeat().filter(lambda x, y: y >= 0)
    assert not stream.is_endless(hidden.take(5).batch(2))
    assert not stream.is_endless(tf.data.Dataset.zip(hidden, PAIRS))


def test_an_epsilon_meant_for_another_scale_warns(recwarn):
    pixels = np.linspace(0, 255, 24).reshape(2, 3, 4)
    Threat(1, bounds=(0, 255)).check_inputs(pixels)
    Threat(8 / 255).check_inputs(pixels / 255)
    assert not recwarn
    for bounds in ((0, 255), None):
        with pytest.raises(ValueError, match=r"mean 8 levels.*mean 0\.03137 of a level"):
            Threat(8 / 255, bounds=bounds).check_inputs(pixels)


def test_a_hard_coded_batch_size_is_refused_for_training():
    classifier = keras.Sequential(
        [keras.Input(batch_shape=(8, 12)), keras.layers.Lambda(lambda x: tf.reshape(x, [8, 12])), build()]
    )
    with pytest.raises(ValueError, match="batches of any size"):
        swat_tf.AdversarialModel(classifier, EPSILON).build((None, 12))
