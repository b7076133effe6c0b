"""Exports and the client against TensorFlow Serving itself: `make test-serving`.

The binary is `tensorflow_model_server` on the PATH, or what TENSORFLOW_MODEL_SERVER names. It has no option
to listen on loopback alone, so it can be reached from the network while these checks run.
"""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time

import keras
import numpy as np
import pytest
import requests
import tensorflow as tf

import swat_tf
from swat_tf import classifiers
from swat_tf.attacks import PGD
from tests.serving import subjects
from tests.support import two_replicas

NAMED = os.environ.get("TENSORFLOW_MODEL_SERVER") or "tensorflow_model_server"
BINARY = shutil.which(NAMED)

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
tf.config.experimental.enable_tensor_float_32_execution(False)

NAMES = [*subjects.LAYERS, "mirrored"]
MOST = 16
# No size of 1, so that even the request for the metadata is padded.
BATCHING = f"""
max_batch_size {{ value: {MOST} }}
batch_timeout_micros {{ value: 1000 }}
allowed_batch_sizes: [4, {MOST}]
"""


@pytest.fixture(scope="session", autouse=True)
def has_binary():
    if not BINARY:
        pytest.exit(
            f"Could not run, so nothing was checked: there is no program {NAMED}. "
            "Put TensorFlow Serving's binary on the PATH, or name it in TENSORFLOW_MODEL_SERVER.",
            returncode=2,
        )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("exports")


@pytest.fixture(scope="module")
def models(folder):
    """Each is one version in the folder, in the order of `NAMES`."""
    built = {name: subjects.build(name) for name in subjects.LAYERS}
    with two_replicas().scope():
        hidden = [keras.layers.BatchNormalization(), keras.layers.Dense(3)]
        built["mirrored"] = keras.Sequential([keras.Input((12,)), *hidden])
    for model in built.values():
        swat_tf.export(model, folder, gradients=True, class_names=list("abc"))
    return built


@pytest.fixture(scope="module", params=["plain", "batching"])
def server(request, models, folder, tmp_path_factory):
    """The two addresses, and whether it batches."""
    files = tmp_path_factory.mktemp(request.param)
    config = f'name: "m" base_path: {json.dumps(str(folder))} model_platform: "tensorflow"'
    (files / "models").write_text(
        f"model_config_list {{ config {{ {config} model_version_policy {{ all {{}} }} }} }}"
    )
    (files / "batching").write_text(BATCHING)
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        rest_port, grpc_port = first.getsockname()[1], second.getsockname()[1]
    flags = [f"--rest_api_port={rest_port}", f"--port={grpc_port}", f"--model_config_file={files / 'models'}"]
    if batches := request.param == "batching":
        flags += ["--enable_batching=true", f"--batching_parameters_file={files / 'batching'}"]
    rest, log = f"http://127.0.0.1:{rest_port}/v1/models/m", files / "log"
    with log.open("w") as output, subprocess.Popen([BINARY, *flags], stdout=output, stderr=output) as process:
        try:
            deadline = time.monotonic() + 120
            while not is_ready(rest):
                if process.poll() is not None or time.monotonic() > deadline:
                    pytest.fail(
                        f"{BINARY} didn't load the exports:\n{log.read_text()[-3000:]}", pytrace=False
                    )
                time.sleep(0.2)
            yield {"rest": rest, "grpc": f"grpc://127.0.0.1:{grpc_port}/m", "batches": batches}
        finally:
            process.kill()


def ask(url, body=None):
    method = "GET" if body is None else "POST"
    return requests.request(method, url, json=body, timeout=60, proxies={"no_proxy": "127.0.0.1"})


def is_ready(address):
    with contextlib.suppress(requests.RequestException):
        states = [each["state"] for each in ask(address).json().get("model_version_status", [])]
        return states == ["AVAILABLE"] * len(NAMES)
    return False


def address_of(server, name, protocol="rest"):
    return f"{server[protocol]}/versions/{1 + NAMES.index(name)}"


@pytest.mark.parametrize("name", NAMES)
def test_the_default_signature_answers_a_plain_request(server, models, name):
    x, _, logits, _ = subjects.answers(models[name])
    reply = ask(f"{address_of(server, name)}:predict", {"instances": x.tolist()})
    assert reply.status_code == 200, reply.text
    np.testing.assert_allclose(reply.json()["predictions"], logits, atol=1e-4)


@pytest.mark.parametrize("protocol", ["rest", "grpc"])
@pytest.mark.parametrize("name", NAMES)
def test_the_client_gets_the_metadata_the_logits_and_the_gradients(server, models, name, protocol):
    x, weights, *expected = subjects.answers(models[name], count=3 * MOST + 1)
    classifier = classifiers.load(address_of(server, name, protocol))
    classifier.prepare(x.shape[1:])
    assert classifier.metadata.class_names == tuple("abc")
    before = classifier.queries
    for found, wanted in zip(
        subjects.logits_and_gradients(classifier.logits, x, weights), expected, strict=True
    ):
        np.testing.assert_allclose(found, wanted, atol=1e-4)
    assert classifier.queries - before == 2 * len(x)


def test_only_a_server_that_batches_has_a_limit(server):
    reply = ask(f"{address_of(server, 'mirrored')}:predict", {"instances": [[0.5] * 12] * (MOST + 1)})
    assert (reply.status_code, f"batch size {MOST}" in reply.text) == (
        (400, True) if server["batches"] else (200, False)
    )


def test_nan_in_bytes_is_refused(server):
    classifier = classifiers.load(address_of(server, "groups"))
    classifier.prepare((6, 6, 4))
    with pytest.raises(classifiers.ServingError, match="must be finite"):
        classifier.logits(np.full((1, 6, 6, 4), np.nan))


@pytest.mark.parametrize("protocol", ["rest", "grpc"])
def test_an_attack_gives_the_local_verdicts(server, models, protocol):
    x, _, logits, _ = subjects.answers(models["groups"], count=40)
    local, served = (
        swat_tf.evaluate(subject, x, logits.argmax(1), epsilon=0.1, attacks=[PGD(10)])
        for subject in (models["groups"], address_of(server, "groups", protocol))
    )
    assert 0 < local.robust_accuracy < 1
    np.testing.assert_array_equal(served.robust, local.robust)
