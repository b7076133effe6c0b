"""The private names behind the short cuts. tests/shortcuts checks what each kernel computes."""

import platform

import keras
import numpy as np
import pytest
import tensorflow as tf

from swat_tf.tf_compat import gradients, keras_hooks, onednn, rewriting

X = tf.constant([1.0, 2.0])


@pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64")
    or bool(tf.config.get_visible_devices("GPU")),
    reason="The kernels are for an x86 CPU.",
)
def test_the_kernels_are_there_in_a_graph_that_xla_does_not_compile():
    def answers(**options):
        return bool(tf.function(lambda: tf.constant(onednn.is_usable()), autograph=False, **options)())

    assert answers() and not answers(jit_compile=True) and not onednn.is_usable()


def test_a_tape_follows_a_rewired_graph_and_a_given_gradient():
    @tf.function(autograph=False)
    def run(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            old = 2 * x
            y = old + 1
            with gradients.untaped():
                new = gradients.with_gradient(3 * x, [x], lambda upstream: [5 * upstream])
            assert gradients.is_watched(old) and not gradients.is_watched(new)
            rewriting.rewire(old, new)
            gradients.follow_graph([y], [x])
        return y, tape.gradient(y, x)

    assert np.array_equal(run(X), [[4, 7], [5, 5]])


def test_a_second_tape_is_noticed():
    with tf.GradientTape() as outer:
        outer.watch(X)
        assert not gradients.may_need_second_order([X])
        with tf.GradientTape() as inner:
            inner.watch(X)
            assert gradients.may_need_second_order([X])


def test_a_call_is_inlined_with_its_variables():
    scale = tf.Variable(2.0)
    inner = tf.function(lambda x: x * scale, autograph=False)
    outer = tf.function(lambda x: inner(x), autograph=False).get_concrete_function(X)
    flat = tf.function(lambda x: rewriting.called_inline(outer, x), autograph=False).get_concrete_function(X)
    scale.assign(3.0)
    assert not rewriting.has_calls(flat) and np.array_equal(flat(X), [3, 6])


@pytest.mark.parametrize("softmax", [keras.activations.softmax, tf.nn.softmax])
def test_keras_losses_read_the_logits_that_we_expect(softmax):
    @tf.function(autograph=False)
    def loss(logits):
        output = softmax(logits)
        (found,) = keras_hooks.logits_for_losses(output)
        assert found is logits
        return keras.losses.sparse_categorical_crossentropy(tf.constant([0]), output)

    assert loss(tf.constant([[0.0, 200.0]])) == 200
