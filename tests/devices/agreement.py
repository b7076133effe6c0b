"""Runs the same work plainly and under XLA on two replicas. checks/test_gpu.py does so for every method."""

import keras
import numpy as np
import pytest

import swat_tf
from swat_tf import methods
from swat_tf.tf_compat import rewriting
from tests.devices.graphs import step_of
from tests.support import distance_to_boundary, linear_model, linear_problem
from tests.training.builders import X, Y, assert_same_weights, fit, mlp, wrap


def check_training(name, strategy, tolerance=1e-5):
    """Both runs have the same replicas, so that they draw the same noise."""

    def trained(jit_compile):
        with strategy.scope():
            method = methods.get(name, **({"replays": 2} if name == "free" else {}))
            classifier = mlp(keras.layers.BatchNormalization(), activation="softmax")
            options = {"loss": "sparse_categorical_crossentropy", "jit_compile": jit_compile}
            model = wrap(classifier, method, keras.optimizers.SGD(0.01), **options)
        return model, fit(model, X[:17], Y[:17].astype("uint8"), batch_size=8)

    (plain, expected), (compiled, history) = trained(False), trained(True)
    assert history == {
        key: pytest.approx(value, rel=100 * tolerance, abs=tolerance) for key, value in expected.items()
    }
    assert_same_weights(compiled, plain, tolerance)
    return compiled


def compiled_gradients(model):
    nodes = rewriting.all_nodes(step_of(model, X, Y).graph.as_graph_def())
    return sum(node.attr["_XlaMustCompile"].b and "backward" in node.attr["f"].func.name for node in nodes)


def collective_calls(model):
    """For each replica, in one training step."""
    nodes = rewriting.all_nodes(step_of(model, X, Y).graph.as_graph_def())
    calls = sum(node.op.startswith(("CollectiveReduce", "CollectiveGather", "Nccl")) for node in nodes)
    return calls / model.distribute_strategy.num_replicas_in_sync


def check_evaluation(suite, strategy):
    weights, biases, x, y = linear_problem(count=60)
    with strategy.scope():
        model = linear_model(weights, biases, "softmax")
    for jit_compile in (True, False):
        result = swat_tf.evaluate(model, x, y, epsilon=0.03, attacks=suite, jit_compile=jit_compile)
        np.testing.assert_array_equal(result.robust, distance_to_boundary(weights, biases, x, y) > 0.03)
        assert result.reliable
