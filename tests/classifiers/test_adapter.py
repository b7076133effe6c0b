"""What the adapter refuses, and forms of model that have no closed-form answer."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import swat_tf
from swat_tf import classifiers
from tests.classifiers import forms
from tests.support import linear_model, linear_problem

WEIGHTS, BIASES, X, Y = linear_problem(count=20)
LOGITS = X @ WEIGHTS + BIASES


def opened(model, shape=(12,), **options):
    classifier = classifiers.load(model, **options)
    classifier.prepare(shape)
    return classifier


def margin_and_gradient(logits_of, x):
    @tf.function(input_signature=[tf.TensorSpec([None, *x.shape[1:]])], autograph=False)
    def run(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            logits = logits_of(x)
            margin = logits[:, 1] - logits[:, 0]
        return margin, tape.gradient(margin, x)

    return [np.asarray(each) for each in run(x)]


def assert_same_margins(classifier, logits_of, x):
    for found, expected in zip(
        *(margin_and_gradient(f, x) for f in (classifier.logits, logits_of)), strict=True
    ):
        assert np.abs(expected).max() > 0
        np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())


class Tokens(keras.Model):
    def __init__(self):
        super().__init__()
        self.head, self.embedding = layers.Dense(3), layers.Embedding(50, 4)

    def call(self, x):
        return self.head(self.embedding(x)[:, 0])


def tokens(dtype):
    return keras.Sequential([keras.Input((12,), dtype=dtype), layers.Embedding(50, 4), layers.Flatten()])


def saved(model, folder):
    model.export(folder / "m", verbose=False)
    return folder / "m"


def two_inputs():
    inputs = [keras.Input((12,)), keras.Input((12,))]
    return keras.Model(inputs, inputs[0] + inputs[1])


def with_signatures(folder, **functions):
    return forms.saved_by_hand(lambda _: functions)(WEIGHTS, BIASES, folder)


def written(path):
    path.write_text("not a model")
    return path


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda _: tokens("int32"), {}, "tokens"),
        (lambda _: tokens("float32"), {}, "tokens"),
        (lambda _: Tokens(), {}, "tokens"),
        (lambda folder: saved(tokens("int32"), folder), {}, "tokens"),
        (lambda folder: saved(tokens("float32"), folder), {}, "tokens"),
        (lambda folder: saved(tokens("uint8"), folder), {}, "tokens"),
        (lambda _: two_inputs(), {}, "2 inputs"),
        (lambda folder: saved(two_inputs(), folder), {}, "2 inputs"),
        (lambda _: lambda x: {"a": x, "b": x}, {}, r"several outputs: \['a', 'b'\].*output="),
        (lambda _: lambda x: {"a": x, "b": x}, {"output": "c"}, r"no output 'c'.*\['a', 'b'\]"),
        (lambda folder: with_signatures(folder, a=tf.square, b=tf.abs), {}, r"\['a', 'b'\].*signature="),
        (
            lambda folder: with_signatures(folder, a=tf.square),
            {"signature": "c"},
            r"no signature 'c'.*\['a'\]",
        ),
        (lambda folder: with_signatures(folder, a=tf.square), {"version": 2}, "no version 2"),
        (lambda _: lambda x: tf.argmax(x, axis=1), {}, "class numbers"),
        (lambda _: lambda x: tf.reshape(x, [-1, 3, 4]), {}, "one row of class scores"),
        (lambda _: lambda x: np.asarray(x) @ WEIGHTS.T, {}, "a tensor or a NumPy array"),
        (lambda _: linear_model(WEIGHTS[:5], BIASES), {}, r"shape \(5,\)"),
        (lambda _: linear_model(WEIGHTS, BIASES), {"signature": "a"}, "don't apply to a live model"),
        (lambda folder: folder, {}, "holds no SavedModel"),
        (lambda folder: folder / "absent", {}, "no model at"),
        (lambda folder: written(folder / "saved_model.pb"), {}, "Can't load the SavedModel"),
        (lambda folder: written(folder / "m.keras"), {}, "Can't open"),
        (lambda folder: written(folder / "m.pkl"), {}, "Can't open"),
        (lambda _: 3, {}, "Expected a model"),
    ],
)
def test_what_cannot_be_attacked_is_refused_with_its_cause(make, options, message, tmp_path):
    model = make(tmp_path)
    with pytest.raises(ValueError, match=message):
        opened(model, **options)


def test_a_file_with_python_code_in_it_is_not_run(tmp_path):
    keras.Sequential([keras.Input((12,)), layers.Lambda(lambda x: x * 2)]).save(tmp_path / "m.keras")
    with pytest.raises(ValueError, match="Lambda"):
        classifiers.load(tmp_path / "m.keras")


def test_a_saturated_recurrent_saved_model_has_its_exact_gradient(tmp_path):
    head = layers.Dense(3, kernel_initializer=keras.initializers.RandomNormal(stddev=1e4, seed=0))
    body = keras.Sequential([keras.Input((3, 4)), layers.LSTM(5), head])
    classifier = opened(saved(keras.Sequential([body, layers.Softmax()]), tmp_path), (3, 4))
    assert_same_margins(classifier, body, X.reshape(-1, 3, 4))


def test_a_uint8_saved_model_that_resizes_has_the_gradient_of_its_float_twin(tmp_path):
    shared = [layers.Resizing(2, 2), layers.Flatten(), layers.Rescaling(1 / 255), layers.Dense(3)]
    twin, model = (keras.Sequential([keras.Input((3, 4, 1), dtype=t), *shared]) for t in ("float32", "uint8"))
    x = np.round(255 * X).reshape(-1, 3, 4, 1)
    for subject in (model, saved(model, tmp_path)):
        assert_same_margins(opened(subject, (3, 4, 1)), twin, x)


def test_a_frozen_application_backbone(tmp_path):
    backbone = keras.applications.MobileNet((32, 32, 3), alpha=0.1, weights=None, classes=3)
    backbone.set_weights([w * (4 if w.ndim == 4 else 1) for w in backbone.get_weights()])
    backbone.trainable = False
    before_softmax = keras.Model(backbone.input, backbone.layers[-2].output)
    x = np.random.default_rng(0).uniform(size=(2, 32, 32, 3)).astype("float32")
    assert_same_margins(opened(backbone, x.shape[1:]), before_softmax, x)


def test_a_tensorflow_1_saved_model(tmp_path):
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        x = tf.compat.v1.placeholder(tf.float32, [None, 12])
        probabilities = forms.softmax_function(tf.Variable(WEIGHTS), BIASES)(x)
        session.run(tf.compat.v1.global_variables_initializer())
        tf.compat.v1.saved_model.simple_save(session, str(tmp_path / "m"), {"x": x}, {"p": probabilities})
    assert_same_margins(opened(tmp_path / "m"), lambda x: (x @ WEIGHTS + BIASES) * forms.SATURATING, X)


def test_a_softmax_in_a_compiled_function_is_found():
    compiled = tf.function(forms.softmax_function(WEIGHTS, BIASES), jit_compile=True)
    classifier = opened(lambda x: compiled(x))
    assert_same_margins(classifier, lambda x: (x @ WEIGHTS + BIASES) * forms.SATURATING, X)


def test_an_ensemble_is_its_average_and_not_one_member():
    def average(x):
        return (tf.nn.softmax(x @ WEIGHTS + BIASES) + tf.nn.softmax(x[:, 4:8] * 9)) / 2

    np.testing.assert_allclose(opened(average).logits(X), np.log(average(tf.constant(X))), atol=1e-5)


def test_a_lone_probability_keeps_its_own_threshold():
    def capped(x):
        return 0.6 * tf.sigmoid(x[:, :1])

    x = np.repeat(np.float32([[-50], [1], [2], [50]]), 12, axis=1)
    margins, gradients = margin_and_gradient(opened(capped).logits, x)
    assert (margins > 0).tolist() == [False, False, True, True]
    assert np.all(gradients[:, 0] > 0)


def test_a_function_may_branch_on_a_tensor():
    def branching(x):
        if tf.reduce_max(x) > 10:
            x = x / 255
        return x @ WEIGHTS + BIASES

    np.testing.assert_allclose(opened(branching).logits(X * 255), LOGITS, atol=1e-4)


def test_one_embedded_column_among_numbers_is_not_refused():
    table = tf.random.stateless_normal([3, 4], [0, 0])
    classifier = opened(lambda x: x @ WEIGHTS + tf.gather(table, tf.cast(x[:, 0], tf.int32)))
    np.testing.assert_allclose(classifier.logits(X), X @ WEIGHTS + table[0], atol=1e-5)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: tf.one_hot(tf.argmax(x @ WEIGHTS, axis=1), 4),
        lambda x: tf.ensure_shape(tf.numpy_function(lambda x: x @ WEIGHTS, [x], tf.float32), [None, 4]),
    ],
)
def test_a_model_with_no_gradient_says_so(model):
    classifier = opened(model)
    assert not classifier.has_gradients
    np.testing.assert_array_equal(np.argmax(classifier.logits(X), axis=1), (X @ WEIGHTS).argmax(axis=1))


def test_the_models_own_ties_stay_ties():
    tied = opened(lambda x: tf.sigmoid(x[:, :2] + tf.constant([50.0, 60.0]))).logits(X)
    np.testing.assert_array_equal(tied[:, 0], tied[:, 1])
    # A softmax over one unit is always 1, whatever the unit says.
    constant = opened(lambda x: tf.nn.softmax(x[:, :1] - 0.5)).logits(X)
    assert np.all(np.argmax(constant, axis=1) == 1)


def test_logits_that_were_taken_for_probabilities_are_an_error():
    def model(x):
        return tf.where(x[:, :1] == X[1, 0], -3.0, tf.tanh(x[:, :1] ** 2))

    with pytest.raises(ValueError, match="probabilities=False"):
        swat_tf.evaluate(model, X, Y % 2, epsilon=0.1)
    assert opened(model, probabilities=False).logits(X)[1].numpy().tolist() == [0, -3]


@pytest.mark.parametrize("scale", [1e-9, 1e4])
def test_float16_gradients_neither_underflow_nor_overflow(scale):
    half = layers.Dense(4, dtype="mixed_float16")
    last = layers.Rescaling(min(scale, 1.0))
    model = keras.Sequential([keras.Input((12,)), half, last])
    half.set_weights([WEIGHTS * max(scale / 10, 1), BIASES])
    _, gradient = margin_and_gradient(opened(model).logits, X / 10)
    expected = (half.kernel[:, 1] - half.kernel[:, 0]) * last.scale
    np.testing.assert_allclose(gradient, np.tile(expected, (20, 1)), atol=1e-2 * np.abs(expected).max())


def test_the_fingerprint_follows_the_weights_and_the_code_but_not_the_names():
    def fingerprint(weights=WEIGHTS, head=tf.nn.softmax):
        return opened(forms.ending_in(head)(weights, BIASES)).fingerprint()

    assert fingerprint() == fingerprint()
    assert len({fingerprint(), fingerprint(WEIGHTS + 1e-3), fingerprint(head=tf.nn.log_softmax)}) == 3
