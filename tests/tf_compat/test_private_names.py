"""Each private name that we use, tried on the real library. A failure says which one has changed."""

import inspect
import random
import weakref
from fractions import Fraction

import keras
import keras_tuner
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.ops.handle_data_util import get_resource_handle_data

from swat_tf.tf_compat import datasets, keras_hooks, rewriting, runtime
from swat_tf.tf_compat.muon import OpenMuon
from tests.support import linear_model, linear_problem, two_replicas

WEIGHTS, BIASES, X, Y = linear_problem(count=6)
SPEC = tf.TensorSpec([None, 12])


@pytest.mark.parametrize("changes_a_variable", [False, True])
def test_calls_are_inlined_through_xla_and_custom_gradients(changes_a_variable):
    scale = tf.Variable(2.0)
    stopped = tf.custom_gradient(lambda x: (tf.identity(x), tf.zeros_like))
    inner = tf.function(lambda x: stopped(x) * scale, jit_compile=True)

    @tf.function
    def outer(x):
        if changes_a_variable:
            scale.assign(2.0)
        return inner(x)

    flat = rewriting.flattened(outer.get_concrete_function(SPEC))
    with tf.GradientTape() as tape:
        tape.watch(x := tf.constant(X))
        output = tf.nest.flatten(flat(x))[0]
    assert not rewriting.has_calls(flat)
    assert np.array_equal(output, 2 * X) and np.all(tape.gradient(output, x) == 2)


def test_a_repeated_operation_keeps_what_is_known_of_a_list():
    with tf.Graph().as_default():
        op = tf.raw_ops.TensorListFromTensor(tensor=X, element_shape=[12]).op
        (again,) = rewriting.repeated(op, list(op.inputs))
    assert again is not op.outputs[0] and "12" in str(get_resource_handle_data(again))


def test_a_datasets_steps_show_where_it_repeats():
    rows = tf.data.Dataset.range(10).repeat()
    each = rows.map(tf.identity).map(tf.identity, 2).shuffle(2).prefetch(1).with_options(tf.data.Options())
    for batched in (each.batch(4), each.batch(4, num_parallel_calls=2), each.padded_batch(4)):
        assert datasets.one_pass(batched) == Fraction(10, 4)
    hidden = rows.filter(lambda _: True)
    assert datasets.is_endless(hidden) and datasets.one_pass(hidden) is None
    ending = (
        hidden.take(3),
        tf.data.Dataset.zip(hidden, hidden.take(3)),
        tf.data.Dataset.choose_from_datasets([hidden], hidden.take(3)),
    )
    assert not any(map(datasets.is_endless, ending))


def test_a_generator_is_found_behind_other_steps():
    made = tf.data.Dataset.from_generator(lambda: range(3), output_signature=tf.TensorSpec((), tf.int32))
    assert datasets.is_from_generator(made.map(tf.identity).batch(2))
    assert not datasets.is_from_generator(tf.data.Dataset.range(3).map(tf.identity).batch(2))


def test_a_softmax_carries_its_logits_into_a_slice():
    output = linear_model(WEIGHTS, BIASES, "softmax")(X)
    part = keras_hooks.rows_with_logits(output, slice(2))
    np.testing.assert_allclose(keras_hooks.attached_logits(part), X[:2] @ WEIGHTS + BIASES, atol=1e-5)


def test_a_layers_random_state_is_known_by_name():
    assert list(map(keras_hooks.is_random_state, keras.layers.Dropout(0.5).variables)) == [True]


def test_fit_builds_through_our_hook_and_marks_its_own_validation():
    calls = []

    class Model(keras_hooks.ShardedModel):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(1)

        def call(self, x):
            return self.dense(x)

        def evaluate(self, *args, **options):
            calls.append(keras_hooks.is_called_by_fit(options))
            return super().evaluate(*args, **options)

    with two_replicas().scope():
        model = Model()
        model.compile("sgd", "mse")
    # Keras's own hook fails on shards of three and two.
    model.fit(X[:5], Y[:5], batch_size=5, validation_data=(X, Y), verbose=0)
    model.evaluate(X, Y, verbose=0)
    assert calls == [True, False]


def test_muon_asks_us_what_to_orthogonalise_and_leaves_decay_to_us():
    class OnlyFirst(OpenMuon):
        def orthogonalises(self, variable):
            return self.place_of(variable) == 0

    weights = [keras.Variable(np.ones((2, 2), "float32"), name=name) for name in ("first", "second")]
    optimizer = OnlyFirst(learning_rate=0.1, weight_decay=1.0, adam_weight_decay=1.0, adam_lr_ratio=1)
    optimizer.exclude_from_weight_decay(var_names=["second"])
    optimizer.apply([tf.eye(2)] * 2, weights)
    assert optimizer.model_variables == weights and list(map(optimizer.may_decay, weights)) == [True, False]
    np.testing.assert_allclose(weights[1].numpy(), 1 - 0.1 * np.eye(2), atol=1e-5)
    assert weights[0][0, 1] == 1 and 0.95 < weights[0][0, 0] < 1


def test_weights_can_be_saved_in_memory(tmp_path):
    path, model = tmp_path / "model.weights.h5", linear_model(0 * WEIGHTS, BIASES)
    path.write_bytes(keras_hooks.weights_file(linear_model(WEIGHTS, BIASES).save_weights))
    model.load_weights(path)
    assert np.array_equal(model.get_weights()[0], WEIGHTS)


def test_an_oracle_writes_its_trials_through_the_method_that_we_replace():
    assert "trial.save(" in inspect.getsource(keras_tuner.Oracle._save_trial)


def test_a_graph_with_collectives_is_freed():
    strategy = two_replicas()

    def trace():
        def total(x):
            return tf.distribute.get_replica_context().all_reduce("SUM", tf.constant(x))

        function = tf.function(lambda: strategy.run(total, (1.0,)), autograph=False)
        return weakref.ref(function.get_concrete_function().graph)

    trace()  # TensorFlow keeps hold of the first for other reasons.
    with runtime.graphs_released():
        graph = trace()
    assert graph() is None


@pytest.mark.parametrize("has_drawn", [False, True])
def test_every_generator_goes_on_from_where_it_was(has_drawn):
    def draws():
        return (
            random.random(),
            np.random.rand(),
            float(tf.random.uniform(())),
            float(keras.random.uniform(())),
        )

    found = []
    for reseeds in (False, True):
        keras.utils.set_random_seed(5)
        if has_drawn:
            draws()
        if reseeds:
            with runtime.random_state_kept():
                keras.utils.set_random_seed(6)
                draws()
        found.append(draws())
    assert found[0] == found[1]


def test_a_saved_model_loads_into_a_session(tmp_path):
    linear_model(WEIGHTS, BIASES).export(tmp_path, verbose=False)
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        signature = runtime.load_into_session(session, tmp_path).signature_def["serving_default"]
        (given,), (wanted,) = signature.inputs.values(), signature.outputs.values()
        np.testing.assert_allclose(session.run(wanted.name, {given.name: X}), X @ WEIGHTS + BIASES, atol=1e-5)
