"""Attacks on a served model, and the client when the server misbehaves."""

import contextlib
import http.server
import json
import shutil
import subprocess
import sys
import threading
import traceback
import types
from unittest import mock
from urllib.parse import urlsplit

import keras
import numpy as np
import pytest
import requests
import tensorflow as tf

import swat_tf
from swat_tf import classifiers
from swat_tf.attacks import PGD
from swat_tf.classifiers import QueryBudgetExceeded, ServingError
from swat_tf.classifiers.served import proto_tensors
from swat_tf.classifiers.served.connection import Connection
from swat_tf.serving import grpc_api
from swat_tf.serving.server import Server
from tests.classifiers import forms
from tests.support import distance_to_boundary, linear_problem

WEIGHTS, BIASES, X, Y = linear_problem(count=40)
LOGITS = X @ WEIGHTS + BIASES
SECRET = "s3cret-value"


def serving(folder, **options):
    return Server(folder, rest_port=0, grpc_port=0, **options)


def opened(address, **options):
    classifier = classifiers.load(address, **options)
    classifier.prepare((12,))
    return classifier


@contextlib.contextmanager
def gateway(server, tamper):
    """A loopback proxy for the REST API. `tamper(request, reply)` returns the status and the body to send."""

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        wbufsize = -1

        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            reply = requests.request(self.command, f"http://{upstream.netloc}{self.path}", data=body).json()
            status, reply = tamper(self, reply)
            text = json.dumps(reply).encode()
            self.send_response(status)
            self.send_header("content-length", str(len(text)))
            self.send_header("location", server.rest_address)
            self.end_headers()
            self.wfile.write(text)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    upstream = urlsplit(server.rest_address)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}{upstream.path}"
        finally:
            proxy.shutdown()


@pytest.mark.parametrize(("norm", "epsilon"), [(None, 0.06), ("linf", 0.025)])
def test_a_served_linear_model_gives_the_closed_form_answer(address, norm, epsilon):
    names = np.array(list("dcba"))[Y]
    result = swat_tf.evaluate(address, X, names, epsilon=epsilon, norm=norm, attacks="quick")
    assert (result.threat.norm, result.threat.bounds) == (norm or "l2", (-1, 2))
    expected = distance_to_boundary(WEIGHTS, BIASES, X, Y, norm or "l2") > epsilon
    assert 0.2 < expected.mean() < 0.8
    np.testing.assert_array_equal(result.robust, expected)
    assert result.complete


def test_a_served_cnn_gives_the_local_figure(tmp_path):
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Conv2D(4, 3, activation="relu"), keras.layers.MaxPool2D(), keras.layers.Flatten()]
    model = keras.Sequential([keras.Input((8, 8, 1)), *hidden, keras.layers.Dense(3, "softmax")])
    x = np.random.default_rng(0).uniform(size=(40, 8, 8)).astype("float32")
    y = np.argmax(model(x[..., None]), axis=1)
    path = swat_tf.export(model, tmp_path, gradients=True)
    with serving(tmp_path) as server:
        local, *served = (
            swat_tf.evaluate(subject, x, y, epsilon=0.08, attacks=[PGD(10)])
            for subject in (path, server.rest_address, server.grpc_address)
        )
    assert 0.1 < local.robust_accuracy < 0.9
    for result in served:
        np.testing.assert_array_equal(result.robust, local.robust)
        np.testing.assert_allclose(result.adversarial_examples, local.adversarial_examples, atol=1e-6)


def test_without_gradients_black_box_attacks_run_and_the_result_says_so(server):
    y = LOGITS.argmin(axis=1)
    distances = distance_to_boundary(-WEIGHTS, -BIASES, X, y)
    easy = np.flatnonzero(distances < 0.04)[:8]
    result = swat_tf.evaluate(f"{server.grpc_address}/versions/1", X[easy], y[easy], epsilon=0.1)
    assert (result.clean_accuracy, result.robust_accuracy, result.complete) == (1, 0, False)
    assert any("gradient" in warning.code for warning in result.warnings)


def test_a_foreign_model_with_a_fixed_batch_and_uint8_input(tmp_path, protocol):
    def outputs(scores):
        return {"predict": lambda x: {"p": scores(x), "class": tf.argmax(scores(x), 1)}}

    scale = 1 / 255 / forms.SATURATING
    forms.saved_by_hand(outputs, tf.uint8, batch=8)(WEIGHTS * scale, BIASES * 255 * scale, tmp_path / "m")
    pixels = np.round(X[:13] * 255)
    with serving(tmp_path / "m") as server:
        with pytest.raises(ValueError, match=r"several outputs: \['class', 'p'\]"):
            opened(getattr(server, protocol))
        classifier = opened(getattr(server, protocol), output="p")
        logits = tf.function(classifier.logits)(pixels)
    assert not classifier.has_gradients
    np.testing.assert_allclose(logits, tf.nn.log_softmax(pixels / 255 @ WEIGHTS + BIASES), atol=1e-4)


def test_the_version_is_pinned_when_the_work_starts(versions, tmp_path, protocol):
    (versions / "1").copy(tmp_path / "1")
    with serving(tmp_path) as server:
        first = opened(getattr(server, protocol))
        (versions / "2").copy(tmp_path / "2")
        second = opened(getattr(server, protocol))
        assert (first.version, second.version) == (1, 2)
        assert first.fingerprint() != second.fingerprint()
        np.testing.assert_allclose(first.logits(X), -LOGITS, atol=1e-5)
        shutil.rmtree(tmp_path / "1")
        with pytest.raises(ServingError, match="not found"):
            first.logits(X)


def test_requests_are_batched_and_counted_on_one_connection(server):
    seen = []

    def note(request, reply):
        seen.append((request.client_address, len(reply.get("outputs", ()))))
        return 200, reply

    with gateway(server, note) as address:
        classifier = classifiers.load(address, request_size=16, parallel_requests=1)
        with classifier.errors():
            classifier.prepare((12,))
            before = classifier.queries
            np.testing.assert_allclose(classifier.logits(X), LOGITS, atol=1e-5)
            assert classifier.logits(X[:0]).shape == (0, 4)
    assert [rows for _, rows in seen[-3:]] == [16, 16, 8]
    assert classifier.queries - before == 40
    assert len({client for client, _ in seen}) == 1


def test_each_evaluation_has_its_own_server_count_and_budget(server):
    def evaluate(address, **options):
        return swat_tf.evaluate(address, X, Y, epsilon=0.01, attacks=[PGD(5)], **options)

    with gateway(server, lambda _, reply: (200, reply)) as address:
        first = evaluate(address)
    limited = evaluate(server.grpc_address, query_budget=first.queries // 2)
    again = evaluate(server.grpc_address)
    assert (first.complete, limited.complete, again.complete) == (True, False, True)
    assert limited.queries <= first.queries // 2
    assert again.queries == first.queries > 5 * len(X)


def test_curves_and_certificates_match_the_local_ones(server, versions):
    curves, certificates = zip(
        *(
            (
                swat_tf.accuracy_curve(subject, X, Y, epsilons=[0, 0.03, 0.06], attacks=[PGD(5)]),
                swat_tf.certify(subject, X[:4], Y[:4], sigma=0.05, draws=200),
            )
            for subject in (versions, server.grpc_address)
        ),
        strict=True,
    )
    assert curves[0].accuracies[-1] < 1 and certificates[0].radii.max() > 0
    np.testing.assert_array_equal(curves[0].accuracies, curves[1].accuracies)
    np.testing.assert_array_equal(certificates[0].radii, certificates[1].radii)


def test_the_query_budget_is_never_passed(address):
    classifier = opened(address, query_budget=100)
    with pytest.raises(QueryBudgetExceeded), classifier.errors():
        tf.function(lambda x: tf.map_fn(classifier.logits, x, parallel_iterations=1))(np.stack([X] * 3))
    assert 100 - len(X) < classifier.queries <= 100


@pytest.mark.parametrize(
    ("status", "change", "message"),
    [
        (200, lambda rows: {"outputs": rows[:-1]}, "has shape"),
        (200, lambda rows: {"outputs": [row[1:] for row in rows]}, "has shape"),
        (200, lambda rows: {"outputs": [[None] * 4 for _ in rows]}, "NoneType"),
        (200, lambda rows: {"error": "lost"}, "no output"),
        (500, lambda rows: {"error": "out of memory"}, "HTTP 500.*out of memory"),
        (503, lambda rows: {}, "HTTP 503"),
        (307, lambda rows: {}, "HTTP 307"),
    ],
)
def test_a_failed_or_short_reply_in_an_attack_is_an_error(server, status, change, message):
    attacking = False

    def tamper(_, reply):
        nonlocal attacking
        rows = reply.get("outputs")
        attacking |= isinstance(rows, dict)
        return (status, change(rows)) if attacking and isinstance(rows, list) else (200, reply)

    with gateway(server, tamper) as address, pytest.raises(ServingError, match=message):
        swat_tf.evaluate(address, X, Y, epsilon=0.01, attacks=[PGD(5)], retries=1)


def test_a_grpc_reply_in_float_val_is_read_and_must_be_whole(server, monkeypatch):
    monkeypatch.setattr(grpc_api, "proto_tensors", types.SimpleNamespace(**vars(proto_tensors)))
    # TensorFlow Serving replies in `float_val` to every client.
    grpc_api.proto_tensors.write_content = proto_tensors.write_values
    classifier = opened(server.grpc_address)
    np.testing.assert_allclose(classifier.logits(X), LOGITS, atol=1e-5)

    def all_but_one(proto, array):
        proto_tensors.write_values(proto, array)
        del proto.float_val[-1]

    grpc_api.proto_tensors.write_content = all_but_one
    with pytest.raises(ServingError, match="came with 159 values"):
        classifier.logits(X)


def test_a_busy_server_is_tried_again(server):
    statuses = iter([503, 429])
    with gateway(server, lambda _, reply: (next(statuses, 200), reply)) as address:
        np.testing.assert_allclose(opened(address).logits(X), LOGITS, atol=1e-5)


def test_a_silent_or_stopped_server_is_an_error(versions, protocol, monkeypatch):
    release = threading.Event()
    with serving(versions) as server:
        address, get = getattr(server, protocol), server.repository.get
        classifier = opened(address, retries=1)
        monkeypatch.setattr(server.repository, "get", lambda *model: release.wait() and get(*model))
        with pytest.raises(ServingError, match=r"No reply came|DEADLINE_EXCEEDED"):
            opened(address, timeout=0.1, retries=0)
        release.set()
    with pytest.raises(ServingError, match=r"refused|UNAVAILABLE"):
        classifier.logits(X)


@pytest.mark.parametrize("address", ["http://{}/v1/models/m", "grpc://{}/m"])
def test_secrets_go_unencrypted_only_to_this_machine_or_by_consent(address, monkeypatch):
    class WouldConnect(Exception):
        pass

    def connects(address, **options):
        try:
            classifiers.load(address, **options)
        except ValueError as error:
            assert "allow_unencrypted" in str(error) and SECRET not in str(error)
            return False
        except WouldConnect:
            return True

    # With no connection made, these hosts are only ever text.
    monkeypatch.setattr(Connection, "__init__", mock.Mock(side_effect=WouldConnect))
    headers, remote = {"X-Key": SECRET}, address.format("models.invalid:1")
    for host in ("models.invalid", "localhost.invalid", "127.0.0.1.invalid", "192.0.2.1", "[2001:db8::1]"):
        assert not connects(address.format(host), headers=headers)
    assert not connects(address.format(f"me:{SECRET}@models.invalid")) and not connects(
        f"{remote}?key={SECRET}"
    )
    assert connects(remote) and connects(remote, headers=headers, allow_unencrypted=True)
    assert connects(remote.replace("://", "s://"), headers=headers)
    assert all(
        connects(address.format(host), headers=headers) for host in ("localhost", "127.0.0.1", "[::1]")
    )


def test_a_proxy_hears_nothing_of_a_local_request(server, monkeypatch):
    heard = []
    with gateway(server, lambda request, reply: (heard.append(request), (200, reply))[1]) as proxy:
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", f"http://{urlsplit(proxy).netloc}")
        for address in (server.rest_address, server.grpc_address):
            assert classifiers.load(address, headers={"X-Key": SECRET}, retries=0, timeout=5).version
    assert not heard


def test_credentials_reach_the_server_and_nothing_else(server, tmp_path):
    heard, refuse = set(), False

    def check(request, reply):
        heard.add((request.headers["authorization"], request.headers["x-key"], urlsplit(request.path).query))
        return (403, {"error": f"{request.path} {request.headers}"}) if refuse else (200, reply)

    with gateway(server, check) as plain:
        address = plain.replace("//", f"//me:{SECRET}1@") + f"?key={SECRET}2"
        arguments = {"epsilon": 0.01, "attacks": [PGD(5)], "headers": {"X-Key": f"{SECRET}3"}}
        result = swat_tf.evaluate(address, X, Y, directory=tmp_path, **arguments)
        refuse = True
        with pytest.raises(ServingError, match="403") as refused:
            swat_tf.evaluate(address, X, Y, **arguments)

    basic = "bWU6czNjcmV0LXZhbHVlMQ=="
    assert heard == {(f"Basic {basic}", f"{SECRET}3", f"key={SECRET}2")}
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    everything = f"{vars(result)} {stored} {traceback.format_exception(refused.value)}"
    assert SECRET not in everything
    assert basic not in everything


@pytest.mark.parametrize(
    ("address", "options"),
    [
        ("ftp://me:{secret}@{host}/v1/models/linear", {}),
        ("http://me:{secret}@{host}/linear", {}),
        ("http://me:{secret}/v1/models/linear", {}),
        ("http://{host}/v1/models/linear", {"headers": {"key": f"{SECRET}\nmore"}}),
        ("http://me:{secret}@{host}/v1/models/linear", {"ca_file": __file__}),
        ("http://me:{secret}@{host}/v1/models/linear", {"timeout": 0}),
    ],
)
def test_a_bad_address_or_setting_is_refused_without_being_quoted(server, address, options):
    with pytest.raises(ValueError) as raised:
        classifiers.load(address.format(secret=SECRET, host=urlsplit(server.rest_address).netloc), **options)
    assert SECRET not in "".join(traceback.format_exception(raised.value))


@pytest.mark.skipif(not shutil.which("openssl"), reason="It needs openssl to make a certificate.")
def test_tls(versions, tmp_path, protocol):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    with serving(versions, cert_file=cert, key_file=key) as server:
        address = getattr(server, protocol)
        trusting = opened(address, ca_file=cert, cert_file=cert, key_file=key, headers={"X-Key": "1"})
        np.testing.assert_allclose(trusting.logits(X), LOGITS, atol=1e-5)
        del trusting
        with pytest.raises(ServingError, match=r"(?i)certificate"):
            opened(address, retries=0)


def test_a_missing_extra_names_its_install_command(server, monkeypatch):
    monkeypatch.delitem(sys.modules, "swat_tf.classifiers.served.grpc", raising=False)
    monkeypatch.setitem(sys.modules, "tensorflow_serving.apis", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[serve\]"'):
        classifiers.load(server.grpc_address)
