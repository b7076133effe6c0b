"""Every short cut against TensorFlow's own outputs and gradients."""

import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import swat_tf
from swat_tf import shortcuts
from swat_tf.classifiers.traces import Graphs, View, graphs_for
from swat_tf.shortcuts import winograd
from swat_tf.tf_compat import onednn
from tests.support import with_slope

pytestmark = pytest.mark.skipif(not onednn.suits_machine(), reason="They apply only on an x86 CPU.")
rng = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def narrow_layers_count_as_wide(monkeypatch):
    monkeypatch.setattr(winograd, "_MANY_CHANNELS", 7)


def normal(*shape):
    return tf.constant(rng.normal(size=shape), tf.float32)


def assert_close(ours, expected):
    for own, other in zip(tf.nest.flatten(ours), tf.nest.flatten(expected), strict=True):
        np.testing.assert_allclose(own, other, atol=2e-5 * np.abs(other).max(initial=1))


def kinds(function):
    return {op.type for op in function.graph.get_operations()}


def checked(function, x, *weights, declared=None, counts=(3,)):
    """The operations of the rewritten graph, once its values and all its gradients have proved right."""

    def run(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            with shortcuts.Region(inputs) as region:
                results = tf.nest.flatten(function(*inputs))
            results = region.rewritten(results)
            value = tf.add_n([tf.reduce_sum(tf.sin(result / 8)) for result in results])
        return results, tape.gradient(value, inputs)

    spec = tf.TensorSpec(declared or [None, *x.shape[1:]])
    graph = tf.function(run, autograph=False).get_concrete_function(spec, *weights)
    for count in counts:
        assert_close(graph(x[:count], *weights), run(x[:count], *weights))
    return kinds(graph)


@pytest.mark.parametrize("padding", ["SAME", "VALID", [[1, 1], [1, 1]], [[0, 1], [3, 0]]])
@pytest.mark.parametrize(
    ("shape", "window", "strides"),
    [((8, 8, 1), (4, 4), 2), ((8, 7, 3), (7, 7), 2), ((7, 10, 5), (5, 2), (2, 3)), ((6, 5, 6), (1, 1), 2)],
)
def test_a_convolution_with_its_padding_scale_bias_and_relu(shape, window, strides, padding):
    def layer(x, kernel, scale, bias):
        if not isinstance(padding, str):
            x = tf.pad(x, [[0, 0], *padding, [0, 0]])
        y = tf.nn.conv2d(x, kernel, strides, "SAME" if padding == "SAME" else "VALID")
        return tf.nn.relu(tf.nn.bias_add(y, bias) * scale + 0.5)

    weights = normal(*window, shape[2], 5), normal(1, 1, 1, 5), normal(5)
    assert "_MklNativeConv2DBackpropFilter" in checked(layer, normal(3, *shape), *weights, counts=(3, 1))


@pytest.mark.parametrize("size", [(1, 1), (2, 2), (1, 3), (4, 4), (2, 5), (7, 7), (9, 8)])
def test_winograd_on_maps_of_any_size(size):
    def layer(x, kernel):
        if size == (7, 7):
            return tf.nn.conv2d(tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]]), kernel, 1, "VALID")
        return tf.nn.conv2d(x, kernel, 1, "SAME")

    assert "_MklBatchMatMulV2" in checked(layer, normal(3, *size, 8), normal(3, 3, 8, 7), counts=(3, 1, 0))


def convolved(x, kernel):
    return tf.nn.conv2d(x, kernel, 1, "SAME")


@pytest.mark.parametrize(
    "function",
    [
        lambda x, k: [y := convolved(x, k), tf.nn.relu(y + 1)],
        lambda x, k: (y := convolved(x, k)) * y,
        lambda x, k: convolved(x, k) * tf.reshape(tf.range(5.0), [5, 1]),
        lambda x, k: convolved(x, k) + tf.reduce_mean(convolved(x, 2 * k), [0, 1, 2]),
        lambda x, k: tf.nn.relu(convolved(x, k)) * -2,
        lambda x, k: convolved(tf.pad(x[..., 1:], [[0, 0], [0, 0], [1, 1], [1, 0]]), k),
        lambda x, k: convolved(tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]], constant_values=1), k),
        lambda x, k: tf.nn.max_pool2d(tf.round(convolved(x, k)) + x / 1e9, 3, 2, "SAME"),
        lambda x, k: tf.nn.max_pool2d(convolved(x, k), (2, 3), 2, "VALID"),
    ],
)
def test_what_surrounds_a_convolution_keeps_its_meaning(function):
    checked(lambda x, k: [function(x, k), k], normal(3, 5, 5, 5), normal(3, 3, 5, 5))


@pytest.mark.parametrize("channels", [3, 8])
def test_dilation(channels):
    def dilated(x, kernel):
        if tf.executing_eagerly():  # TensorFlow's own kernel has no gradient for it.
            return tf.nn.atrous_conv2d(x, kernel, 2, "SAME")
        return tf.nn.conv2d(x, kernel, 1, "SAME", dilations=2)

    checked(dilated, normal(3, 5, 6, channels), normal(3, 3, channels, 8))


def test_images_of_unknown_size():
    checked(convolved, normal(3, 5, 6, 8), normal(3, 3, 8, 8), declared=[None, None, None, 8])


def test_xla_and_second_derivatives_get_tensorflows_own_operations():
    x, kernel = normal(2, 4, 4, 5), normal(3, 3, 5, 5)

    def value(x):
        with shortcuts.Region([x]) as region:
            y = tf.tanh(convolved(x, kernel) / 8)
        return region.rewritten(y)

    def second(x):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = value(x)
            slope = inner.gradient(y, x)
        return outer.gradient(slope, x)

    assert_close(tf.function(second, autograph=False)(x), second(x))
    assert_close(tf.function(value, autograph=False, jit_compile=True)(x), value(x))


def residual_network():
    keras.utils.set_random_seed(0)

    def normalized(x):
        moved = dict.fromkeys(("beta_initializer", "moving_mean_initializer"), "random_normal")
        return layers.BatchNormalization(momentum=0.5, **moved)(x)

    inputs = keras.Input((13, 10, 3))
    x = layers.ReLU()(normalized(layers.Conv2D(8, 7, 2)(layers.ZeroPadding2D(3)(inputs))))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    x = layers.ReLU()(x + normalized(layers.Conv2D(8, 3, padding="same", use_bias=False)(x)))
    return keras.Model(inputs, layers.Dense(3, "softmax")(layers.Flatten()(x)))


IMAGES, LABELS = rng.uniform(size=(5, 13, 10, 3)).astype("float32"), np.arange(5) % 3


def test_a_training_step_equals_stock_keras():
    stock = residual_network()
    stock.compile(keras.optimizers.SGD(1.0), "sparse_categorical_crossentropy")
    stock.train_on_batch(IMAGES, LABELS)
    model = swat_tf.AdversarialModel(residual_network(), 0.1, method="natural")
    model.compile(keras.optimizers.SGD(1.0), "sparse_categorical_crossentropy")
    step = tf.function(model.train_step, autograph=False)
    model.build(IMAGES.shape)
    step((IMAGES, LABELS))

    assert_close(model.classifier.get_weights(), stock.get_weights())
    found = kinds(step.get_concrete_function((IMAGES, LABELS)))
    assert {"_MklBatchMatMulV2", "_MklNativeMaxPoolGrad", "_MklNativeFusedBatchNormGradV3"} <= found
    assert not {"Conv2DBackpropFilter", "MaxPoolGrad", "FusedBatchNormGradV3"} & found


def opened(model):
    classifier = swat_tf.classifiers.load(model)
    classifier.prepare(IMAGES.shape[1:])
    return classifier


def logits_and_gradient(logits_of):
    def run(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            logits = logits_of(x)
            value = logits[:, 0]
        return logits, tape.gradient(value, x)

    return run


@pytest.mark.parametrize("exported", [False, True])
def test_live_and_exported_models_get_the_same_short_cuts(exported, tmp_path):
    model = residual_network()
    if exported:
        swat_tf.export(swat_tf.AdversarialModel(model, 0.1), tmp_path, gradients=True)
        assert b"_Mkl" not in next(tmp_path.rglob("saved_model.pb")).read_bytes()
    graphs = Graphs(opened(tmp_path if exported else model), View(IMAGES.shape[1:]))
    ours = graphs.run("gradient", logits_and_gradient(graphs.forward), (IMAGES,))
    assert_close(ours, logits_and_gradient(lambda x: model(x)._keras_logits)(tf.constant(IMAGES)))
    assert {"_MklBatchMatMulV2", "_MklNativeMaxPool"} <= kinds(graphs._frozen[False])


@pytest.mark.parametrize(
    "middle",
    [
        lambda: [layers.Conv2D(4, 3, groups=2)],
        lambda: [layers.Lambda(with_slope(tf.sin), output_shape=lambda shape: shape)],
        lambda: [layers.Reshape((-1, 24)), layers.SimpleRNN(3)],
    ],
    ids=["xla", "custom gradient", "loop"],
)
def test_what_cannot_be_inlined_keeps_its_gradient(middle):
    model = keras.Sequential(
        [keras.Input((13, 10, 3)), layers.Conv2D(4, 3, 3), *middle(), layers.Flatten(), layers.Dense(3)]
    )
    inner = tf.function(model, autograph=False)
    graphs = Graphs(opened(lambda x: inner(x)), View(IMAGES.shape[1:]))
    ours = graphs.run("gradient", logits_and_gradient(graphs.forward), (IMAGES,))
    assert_close(ours, logits_and_gradient(model)(tf.constant(IMAGES)))


class OwnSlope(layers.Layer):
    """Takes a gradient as it predicts, as a layer that purifies its input does."""

    def call(self, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            energy = tf.sin(x)
        return x + tape.gradient(energy, x, unconnected_gradients="zero")


@pytest.mark.parametrize(
    "first", [OwnSlope, lambda: layers.Conv2D(3, 1, dtype="mixed_float16")], ids=["tape", "float16"]
)
def test_a_model_that_needs_a_tape_is_frozen_as_it_predicts(first):
    model = keras.Sequential(
        [keras.Input((13, 10, 3)), first(), layers.Conv2D(4, 3, 3), layers.Flatten(), layers.Dense(3)]
    )
    classifier = opened(model)
    graphs = Graphs(classifier, View(IMAGES.shape[1:]))
    ours = graphs.run("gradient", logits_and_gradient(graphs.forward), (IMAGES,))
    expected = graphs.run("own", logits_and_gradient(classifier.logits), (IMAGES,))
    for own, other in zip(ours, expected, strict=True):
        np.testing.assert_allclose(own, other, atol=2e-3)
    np.testing.assert_allclose(ours[0], model(IMAGES), atol=2e-2)


def test_an_attack_may_keep_its_tape_or_compile_the_model():
    model = residual_network()
    graphs = Graphs(opened(model), View(IMAGES.shape[1:]))
    expected = graphs.run("gradient", logits_and_gradient(graphs.forward), (IMAGES,))

    def persistent(x):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            logits = graphs.forward(x)
            value = logits[:, 0]
        return logits, tape.gradient(value, x)

    compiled = tf.function(logits_and_gradient(graphs.forward), autograph=False, jit_compile=True)
    assert_close(graphs.run("persistent", persistent, (IMAGES,)), expected)
    assert_close(graphs.run("compiled", lambda x: compiled(x), (IMAGES,)), expected)


def test_a_variable_that_no_list_of_weights_shows_is_frozen_again_when_it_changes():
    kernel = tf.Variable(normal(13, 10, 3, 3))
    model = keras.Sequential([keras.Input((13, 10, 3)), layers.Identity()])
    model.layers[0].call = lambda x: tf.nn.conv2d(x, kernel, 1, "VALID")[:, 0, 0]
    model = keras.Model(inputs := keras.Input((13, 10, 3)), model.layers[0](inputs))
    for _ in range(2):
        graphs = graphs_for(model, opened(model), View(IMAGES.shape[1:]), {})
        assert_close(graphs.run("forward", graphs.forward, (IMAGES,)), model(IMAGES))
        kernel.assign(-kernel)


def test_a_kernel_that_the_model_writes_is_not_frozen():
    kernel = tf.Variable(tf.ones([1, 1, 5, 1]))

    @tf.function(autograph=False)
    def run(x):
        with shortcuts.Region([x], freeze=True) as region:
            kernel.assign_add(tf.ones_like(kernel))
            y = convolved(x, kernel)
        return region.rewritten(y)

    assert [run(tf.ones([2, 1, 1, 5])).numpy().max() for _ in range(2)] == [10, 15]


def test_importing_leaves_tensorflows_switch_alone():
    environment = {name: value for name, value in os.environ.items() if name != "TF_ENABLE_ONEDNN_OPTS"}
    code = "import os, swat_tf; assert 'TF_ENABLE_ONEDNN_OPTS' not in os.environ"
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
