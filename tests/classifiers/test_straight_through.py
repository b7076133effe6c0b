"""Gradients through rounding and the like, which must be those of the model without it."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import swat_tf
from tests.support import linear_model, linear_problem, without_gradient

WEIGHTS, BIASES, X, Y = linear_problem(count=8)
HALF = np.arange(12) < 6
NESTED = tf.function(lambda x: tf.round(255 * x) / 255, autograph=False)


def as_float(x):
    return tf.cast(x, tf.float32)


def levels(x):
    return tf.cast(255 * x, tf.int32)


def looked_up(x):
    return tf.gather(tf.range(256.0) / 255, levels(x))


# Each has the slope 1.
FRONTS = {
    "round": lambda x: keras.ops.round(255 * x) / 255,
    "half rounded": lambda x: tf.where(HALF, tf.round(8 * x) / 8, x),
    "floor and ceiling": lambda x: (tf.floor(9 * x) + tf.math.ceil(9 * x)) / 18,
    "floor division": lambda x: x // 0.1 * 0.1,
    "remainder taken away": lambda x: x - x % 0.1,
    "remainder kept": lambda x: tf.round(100 * x) / 100 % 7.0,
    "uint8 image": lambda x: as_float(tf.saturate_cast(255 * x, tf.uint8)) / 255,
    "integer arithmetic": lambda x: (
        as_float(tf.reshape(tf.clip_by_value(levels(x), 0, 255) // 4 * 4, [-1, 12])) / 255
    ),
    "bits": lambda x: as_float(tf.bitwise.left_shift(tf.bitwise.right_shift(levels(x), 3), 3) & 248) / 255,
    "quantised": lambda x: tf.quantization.dequantize(*tf.quantization.quantize(x, 0, 1, tf.quint8)),
    "threshold": lambda x: as_float(x > 0.5),
    "where": lambda x: tf.where(x < 0.5, 0.0, 1.0),
    "sign": lambda x: tf.sign(x - 0.5),
    "stop_gradient": tf.stop_gradient,
    "prevented": lambda x: tf.raw_ops.PreventGradient(input=x),
    "its own straight-through": lambda x: x + tf.stop_gradient(tf.round(8 * x) / 8 - x),
    "its own, over a step with no ramp": lambda x: x + tf.stop_gradient(looked_up(x) - x),
    "its own, in three terms": lambda x: tf.stop_gradient(looked_up(x)) + x - tf.stop_gradient(x),
    "twice": lambda x: tf.round(255 * tf.stop_gradient(tf.round(50 * x) / 50)) / 255,
    "nested": lambda x: NESTED(x),
}


def behind(front, activation=None):
    layer = keras.layers.Lambda(front, output_shape=(12,))
    return keras.Sequential([keras.Input((12,)), layer, linear_model(WEIGHTS, BIASES, activation)])


def logits_and_gradient(model, shape=(12,), x=X):
    classifier = swat_tf.classifiers.load(model)
    classifier.prepare(shape)
    x = tf.constant(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        logits = classifier.logits(x)
        first = logits[:, 0]
    return classifier, logits, tape.gradient(first, x)


@pytest.mark.parametrize("exported", [False, True], ids=["live", "exported"])
@pytest.mark.parametrize("name", FRONTS)
def test_the_scores_are_the_models_own_and_the_gradient_is_the_ramps(name, exported, tmp_path):
    model = behind(FRONTS[name], "softmax")
    _, logits, gradient = logits_and_gradient(swat_tf.export(model, tmp_path) if exported else model)
    np.testing.assert_allclose(logits, np.asarray(FRONTS[name](tf.constant(X))) @ WEIGHTS + BIASES, atol=1e-5)
    np.testing.assert_allclose(gradient, np.tile(WEIGHTS[:, 0], (8, 1)), rtol=1e-4)


def test_a_foreign_export_and_the_served_gradient_have_ramps_too(tmp_path):
    model = behind(FRONTS["half rounded"], "softmax")
    model.export(tmp_path / "foreign", verbose=False)
    np.testing.assert_allclose(logits_and_gradient(tmp_path / "foreign")[2][0], WEIGHTS[:, 0], rtol=1e-4)
    loaded = tf.saved_model.load(swat_tf.export(model, tmp_path / "ours", gradients=True))
    reply = loaded.signatures["gradients"](inputs=X, logit_weights=tf.one_hot([0] * 8, 4))
    np.testing.assert_allclose(reply["gradients"][0], WEIGHTS[:, 0], rtol=1e-4)


@pytest.mark.parametrize("exported", [False, True], ids=["live", "exported"])
def test_a_model_that_keras_has_quantised_keeps_its_gradient(exported, tmp_path):
    model = linear_model(WEIGHTS, BIASES)
    model.quantize("int8")
    _, logits, gradient = logits_and_gradient(swat_tf.export(model, tmp_path) if exported else model)
    np.testing.assert_allclose(logits, model(X), atol=1e-5)
    np.testing.assert_allclose(gradient[0], WEIGHTS[:, 0], atol=0.03)


@pytest.mark.parametrize("front", [tf.identity, FRONTS["round"]], ids=["plain", "rounded"])
def test_loops_and_custom_gradients_survive_an_export(front, tmp_path):
    def model(front):
        keras.utils.set_random_seed(0)
        steps = [
            keras.layers.Lambda(front),
            keras.layers.Reshape((3, 4)),
            keras.layers.Masking(),
            keras.layers.GRU(5),
        ]
        return keras.Sequential(
            [keras.Input((12,)), *steps, keras.layers.Dense(5, "silu"), keras.layers.Dense(3, "softmax")]
        )

    x = np.round(255 * X) / 255
    expected = logits_and_gradient(model(tf.identity), x=x)[2]
    (tested := model(front)).export(tmp_path, verbose=False)
    for form in (tested, tmp_path):
        np.testing.assert_allclose(logits_and_gradient(form, x=x)[2], expected, atol=1e-5)


class Noise(keras.layers.GaussianNoise):
    def call(self, x):
        return super().call(x, training=True)


@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_a_random_softmax_model_that_keras_exported_stays_random(activation, tmp_path):
    layers = [Noise(0.1), keras.layers.Dense(8, activation), keras.layers.Dense(4, "softmax")]
    keras.Sequential([keras.Input((12,)), *layers]).export(tmp_path, verbose=False)
    classifier, logits, _ = logits_and_gradient(tmp_path)
    assert (
        len({np.asarray(each).tobytes() for each in (logits, classifier.logits(X), classifier.logits(X))})
        == 3
    )


def test_the_export_of_a_model_with_a_random_generator_has_ramps_and_stays_random(tmp_path):
    path = swat_tf.export(
        keras.Sequential([keras.Input((12,)), Noise(0.1), behind(FRONTS["round"])]), tmp_path
    )
    classifier, logits, gradient = logits_and_gradient(path)
    np.testing.assert_allclose(gradient[0], WEIGHTS[:, 0], rtol=1e-4)
    assert (
        len({np.asarray(each).tobytes() for each in (logits, classifier.logits(X), classifier.logits(X))})
        == 3
    )


def test_a_models_own_way_through_a_step_is_kept_where_no_ramp_passes():
    rounded = tf.custom_gradient(lambda x: (without_gradient(tf.round(8 * x) / 8), tf.identity))
    model = behind(lambda x: rounded(x))
    np.testing.assert_allclose(logits_and_gradient(model)[2][0], WEIGHTS[:, 0], rtol=1e-4)
    wrapper = swat_tf.AdversarialModel(model, 0.5)
    wrapper.compile()
    assert wrapper.evaluate(X, Y, verbose=0, return_dict=True)["robust_accuracy"] == 0
    wrapper.network.prepare_to_train(needs_gradient=True)


@pytest.mark.parametrize(
    "front",
    [
        lambda x: x * as_float(x > 0.5),
        lambda x: tf.where(x > 0.5, x, 0.1 * x),
        lambda x: (x - tf.nn.moments(x, 1, keepdims=True)[1]) / tf.reduce_logsumexp(x, 1, keepdims=True),
        lambda x: x * as_float(tf.cast(as_float(tf.shape(x)[1]) / 2, tf.int32)),
    ],
    ids=["ReLU", "leaky ReLU", "normalisation", "a cast of a size"],
)
def test_a_sound_model_is_left_as_it_is(front):
    assert not logits_and_gradient(behind(front))[0].has_ramps


@pytest.mark.parametrize("front", [tf.stop_gradient, lambda x: tf.round(8 * x) / 8], ids=["stop", "round"])
def test_training_attacks_through_it_and_leaves_the_weights_gradients_alone(front):
    def trained(front):
        first = keras.layers.Dense(12, kernel_initializer="identity")
        classifier = keras.Sequential([keras.Input((12,)), first, behind(front)])
        method = swat_tf.methods.Madry(
            attack=swat_tf.attacks.PGD(2, step_size=1, random_start=False), warmup=0
        )
        model = swat_tf.AdversarialModel(classifier, 1 / 8, method=method)
        model.compile(keras.optimizers.SGD(0.1))
        # The attack stays on this grid, where rounding changes nothing.
        model.fit(np.round(8 * X) / 8, Y, verbose=0, shuffle=False)
        return classifier.get_weights()

    masked, plain = trained(front), trained(tf.identity)
    np.testing.assert_array_equal(masked[0], np.eye(12))
    np.testing.assert_allclose(masked[2], plain[2], atol=1e-6)
