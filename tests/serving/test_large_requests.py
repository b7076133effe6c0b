"""Batches that take several requests, images as bytes, and the memory that a request takes."""

import base64
import json
import threading
import tracemalloc
from unittest import mock

import keras
import numpy as np
import pytest
import requests
import tensorflow as tf

import swat_tf
from swat_tf import classifiers
from swat_tf.classifiers import QueryBudgetExceeded, ServingError
from swat_tf.serving import json_requests
from swat_tf.serving.repository import Refusal, Servable
from tests.serving.batching import batching
from tests.serving.subjects import logits_and_gradients
from tests.serving.test_attacking import BIASES, LOGITS, WEIGHTS, X, gateway, opened, serving
from tests.serving.test_export import FIXTURE
from tests.support import linear_model

IMAGES = np.random.default_rng(0).uniform(size=(4, 3, 5, 12)).astype("float32")


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """A server for images of any size. Only version 2 has gradients."""
    layers = [keras.Input((None, None, 12)), keras.layers.GlobalAveragePooling2D()]
    model, folder = (
        keras.Sequential([*layers, linear_model(WEIGHTS, BIASES)]),
        tmp_path_factory.mktemp("images"),
    )
    for gradients in (False, True):
        swat_tf.export(model, folder, gradients=gradients)
    with serving(folder) as running:
        yield running


@pytest.fixture(scope="module")
def servable(images):
    return images.repository.get(images.repository.name, 2)


def test_the_client_learns_the_batch_size_of_a_server_that_batches_and_pads(address):
    weights = np.random.default_rng(0).normal(size=(40, 4)).astype("float32")
    with batching((4, 16)) as sizes:
        classifier = opened(address)
        assert classifier.metadata.class_names == tuple("dcba")
        before = classifier.queries
        sizes.clear()
        logits, gradients = logits_and_gradients(classifier.logits, X, weights)
    np.testing.assert_allclose(logits, LOGITS, atol=1e-5)
    np.testing.assert_allclose(gradients, weights @ WEIGHTS.T, atol=1e-5)
    assert sorted(sizes) == [8, 8, 16, 16, 16, 16, 40]
    assert classifier.queries - before == 80


def test_a_stored_export_opens_unless_the_server_pads_its_metadata(protocol):
    with serving(FIXTURE) as server:
        with batching((1, 16)):
            np.testing.assert_allclose(opened(getattr(server, protocol)).logits(X), LOGITS, atol=1e-5)
        # Our server checks the shapes of inputs, and TensorFlow Serving fails later, on the output's.
        refusal = Refusal("Batched output tensor's 0th dimension does not equal the sum")
        with mock.patch.object(Servable, "predict", side_effect=refusal):  # noqa: SIM117
            with pytest.raises(ServingError, match="Export the model again"):
                opened(getattr(server, protocol))


def test_requests_are_in_flight_together(address, monkeypatch):
    classifier, predict = opened(address, request_size=10), Servable.predict
    together = threading.Barrier(4, timeout=20)
    monkeypatch.setattr(Servable, "predict", lambda *given: (together.wait(), predict(*given))[1])
    np.testing.assert_allclose(classifier.logits(X), LOGITS, atol=1e-5)


def test_with_requests_in_flight_the_count_is_exact_and_one_failure_is_an_error(address, monkeypatch):
    classifier, predict, heard = opened(address, request_size=2), Servable.predict, []

    def failing_once(servable, signature, inputs):
        heard.extend(inputs["inputs"])
        if np.array_equal(inputs["inputs"], X[6:8]):
            raise Refusal("out of memory", "INTERNAL")
        return predict(servable, signature, inputs)

    monkeypatch.setattr(Servable, "predict", failing_once)
    before = classifier.queries
    with pytest.raises(ServingError, match="out of memory"):
        classifier.logits(X)
    assert classifier.queries - before == len(heard) <= 16

    heard.clear()
    classifier.query_budget = classifier.queries + 31
    with pytest.raises(QueryBudgetExceeded):
        classifier.logits(X[8:])
    classifier.logits(X[9:])
    assert (len(heard), classifier.queries) == (31, classifier.query_budget)


def test_images_travel_as_bytes_over_rest(images):
    weights = np.eye(4, dtype="float32")
    with (
        mock.patch.object(Servable, "predict", autospec=True, side_effect=Servable.predict) as calls,
        batching(),
    ):
        classifier = classifiers.load(images.rest_address)
        classifier.prepare(IMAGES.shape[1:])
        logits, gradients = logits_and_gradients(classifier.logits, IMAGES, weights)
    assert {call.args[1] for call in calls.mock_calls} == {
        "swat_tf_metadata",
        "logits_bytes",
        "gradients_bytes",
    }
    np.testing.assert_allclose(logits, IMAGES.mean((1, 2)) @ WEIGHTS + BIASES, atol=1e-5)
    np.testing.assert_allclose(
        gradients, np.broadcast_to(WEIGHTS.T[:, None, None] / 15, IMAGES.shape), atol=1e-6
    )
    without = images.repository.get(images.repository.name, 1).signatures
    assert "logits_bytes" in without and not any("gradients" in name for name in without)


@pytest.mark.parametrize("change", [lambda rows: rows[1:], lambda rows: [{"b64": "AAAAAA=="}] * len(rows)])
def test_short_gradients_in_bytes_are_an_error(images, change):
    def tamper(_, reply):
        rows = reply.get("outputs", [None])
        return 200, {"outputs": change(rows)} if isinstance(rows[0], dict) else reply

    with gateway(images, tamper) as address:
        classifier = classifiers.load(address)
        classifier.prepare(IMAGES.shape[1:])
        with pytest.raises(ServingError, match="shape"):
            logits_and_gradients(classifier.logits, IMAGES, np.eye(4, dtype="float32"))


@pytest.mark.parametrize(
    ("x", "shapes", "status"),
    [
        (IMAGES, [[3, 5, 12]] * 4, 200),
        (IMAGES * np.nan, [[3, 5, 12]] * 4, 400),
        (IMAGES, [[3, 4, 12]] * 4, 400),
        (IMAGES, [[3, 5, 12], [5, 3, 12]] * 2, 400),
    ],
)
def test_bytes_must_be_finite_and_fit_their_shape(images, x, shapes, status):
    inputs = {"inputs_bytes": [{"b64": base64.b64encode(row).decode()} for row in x], "shapes": shapes}
    body = {"signature_name": "logits_bytes", "inputs": inputs}
    assert requests.post(f"{images.rest_address}:predict", json=body).status_code == status


@pytest.mark.parametrize("in_rows", [False, True])
def test_a_request_is_read_in_a_small_multiple_of_its_size(servable, in_rows):
    x = np.arange(400 * 28 * 28).reshape(400, 28, 28, 1) % 7
    request = {"instances": [{"inputs": row} for row in x.tolist()]} if in_rows else {"inputs": x.tolist()}
    body = json.dumps(request, separators=(",", ":")).encode()
    tracemalloc.start()
    try:
        _, inputs, _ = json_requests.read(servable, body)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(inputs["inputs"], x)
    assert peak < 6 * len(body)


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ([[[1], [2]], [[3]]], "unequal"),
        ([[[1], [2], [3]], [[4]]], "unequal"),
        ([[[1], [2]], [[3], 4]], "unequal"),
        ([[[1], [2]], [[3], [[4]]]], "unequal"),
        ([[[1], [2]], [[3], []]], "Parse error"),
        ([[[1], [2]], [[3], [None]]], "NoneType"),
        ([[[1], [2]], [[3], ["4"]]], "str"),
        ([[[1], [2]], [[3], [True]]], "bool"),
        ([[[1], [2]], [[3], [{}]]], "dict"),
    ],
)
def test_a_large_request_is_checked_to_its_end(servable, last, message):
    body = json.dumps({"inputs": [[[[1], [2]], [[3], [4]]]] * 6000 + [last]}).encode()
    with pytest.raises(ValueError, match=message):
        json_requests.read(servable, body)


def test_the_model_gets_a_large_request_in_slices(servable):
    x = np.random.default_rng(0).uniform(size=(50, 16, 16, 12)).astype("float32")
    with mock.patch.object(servable, "_run", wraps=servable._run) as runs:
        logits = servable.predict("logits", {"inputs": x})["logits"]
    assert [len(call.args[1]["inputs"]) for call in runs.mock_calls] == [21, 21, 8]
    np.testing.assert_allclose(logits, x.mean((1, 2)) @ WEIGHTS + BIASES, atol=1e-4)


def test_outputs_that_are_not_by_example_come_whole(tmp_path):
    unique = tf.function(lambda x: tf.unique(x).y, input_signature=[tf.TensorSpec([None])])
    tf.saved_model.save(tf.Module(), str(tmp_path), unique)
    reply = Servable(1, tmp_path).predict("serving_default", {"x": np.ones(100_000, "float32")})
    assert reply["output_0"].tolist() == [1]
