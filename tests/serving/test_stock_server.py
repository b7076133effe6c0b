"""Exports hold only what TensorFlow Serving's CPU build runs with its default flags."""

import contextlib
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.src.backend.tensorflow import rnn
from keras.src.backend.tensorflow.ops import nn
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import swat_tf
from swat_tf import classifiers
from swat_tf.serving import stock_server
from swat_tf.serving.repository import Servable
from swat_tf.tf_compat import rewriting
from swat_tf.tf_compat.exporting import gpus_hidden_from_keras
from tests.serving import subjects

pytestmark = pytest.mark.filterwarnings("error:This export needs")


@contextlib.contextmanager
def seeming_gpu():
    with mock.patch.object(rnn, "_is_gpu_available", lambda: True), mock.patch.object(nn, "_cpu_only", bool):
        yield


def needs(graph):
    """What a graph holds that a stock server lacks."""
    nodes = rewriting.all_nodes(graph)
    found = {node.op for node in nodes if node.op.startswith(("Cudnn", "_Mkl"))}
    for each in (*nodes, *graph.library.function):
        if "_XlaMustCompile" in each.attr and each.attr["_XlaMustCompile"].b:
            found.add("XLA")
        if "data_format" in each.attr and each.attr["data_format"].s.startswith(b"NC") and "Conv" in each.op:
            found.add("channels first")
    return found


def stored(path):
    return SavedModel.FromString((path / "saved_model.pb").read_bytes()).meta_graphs[0].graph_def


def traced(model):
    spec = tf.TensorSpec(model.input_shape)
    return tf.function(model, autograph=False).get_concrete_function(spec).graph.as_graph_def()


@pytest.mark.parametrize(
    ("name", "need"), [("groups", "XLA"), ("channels first", "channels first"), ("recurrent", "CudnnRNNV3")]
)
def test_an_export_from_a_gpu_machine_runs_on_a_plain_cpu(name, need, tmp_path):
    model = subjects.build(name)
    x, weights, logits, gradients = subjects.answers(model)
    with seeming_gpu():
        assert need in needs(traced(model))
        path = swat_tf.export(model, tmp_path, gradients=True)
    assert not needs(stored(path))

    reply = Servable(1, path).predict("gradients", {"inputs": x, "logit_weights": weights})
    np.testing.assert_allclose(reply["logits"], logits, atol=1e-5)
    np.testing.assert_allclose(reply["gradients"], gradients, atol=1e-5)
    if name == "groups":
        local = classifiers.load(path)
        local.prepare(x.shape[1:])
        np.testing.assert_allclose(
            subjects.logits_and_gradients(local.logits, x, weights)[1], gradients, atol=1e-5
        )


def test_keras_gets_its_gpu_back():
    depthwise = keras.layers.DepthwiseConv1D(2, data_format="channels_first")
    model = keras.Sequential([keras.Input((4, 3)), depthwise, keras.layers.GRU(2)])
    model.layers[-1].use_cudnn = True
    with seeming_gpu():
        with gpus_hidden_from_keras(model):
            assert not needs(traced(model))
        assert needs(traced(model)) == {"CudnnRNNV3", "channels first"}
    assert model.layers[-1].use_cudnn is True


def test_a_float16_mean_does_not_overflow(tmp_path):
    model = keras.Sequential([keras.Input((4096, 2)), keras.layers.GlobalAveragePooling1D(dtype="float16")])
    path = swat_tf.export(model, tmp_path, probabilities=False)
    assert not needs(stored(path))
    x = np.tile(np.float32([100, -3]), (1, 4096, 1))
    assert Servable(1, path).predict("logits", {"inputs": x})["logits"].tolist() == [[100, -3]]


def test_what_runs_only_in_xla_is_kept_with_a_warning(tmp_path):
    @tf.function(jit_compile=True, autograph=False)
    def pooled(x):
        return tf.nn.avg_pool2d(x, 2, 2, "VALID", "NCHW")[:, :, 0, 0]

    with pytest.warns(UserWarning, match="xla_cpu_compilation_enabled"):
        path = swat_tf.export(lambda x: pooled(x), tmp_path, input_shape=(2, 2, 2))
    x = np.arange(8, dtype="float32").reshape(1, 2, 2, 2)
    assert Servable(1, path).predict("serving_default", {"inputs": x})["outputs"].tolist() == [[1.5, 5.5]]


def test_a_graph_that_was_already_traced_with_cudnn_gets_a_warning(tmp_path):
    model = keras.Sequential([keras.Input((4, 3)), keras.layers.LSTM(2)])
    with seeming_gpu():
        model.export(str(tmp_path), verbose=False)
    with pytest.warns(UserWarning, match="CudnnRNNV3"):
        stock_server.adapt(tmp_path, dict)
