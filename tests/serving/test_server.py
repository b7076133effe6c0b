"""The server, as plain `requests` calls and the official gRPC stubs see it."""

import concurrent.futures
import http.client
import json
import signal
import subprocess
import sys
from urllib.parse import urlsplit

import grpc
import numpy as np
import pytest
import requests
import scipy.special
import tensorflow as tf
from tensorflow_serving.apis import (
    get_model_metadata_pb2,
    get_model_status_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
)

from swat_tf.serving.server import Server
from tests.support import linear_problem

WEIGHTS, BIASES, X, _ = linear_problem(count=200)
LOGITS = X @ WEIGHTS + BIASES
PROBABILITIES = scipy.special.softmax(LOGITS, axis=1)
ROW = X[0].tolist()


@pytest.fixture(scope="module")
def channel(server):
    with grpc.insecure_channel(urlsplit(server.grpc_address).netloc) as opened:
        yield opened


def predict(channel, name="linear", signature="", version=None, output_filter=(), **inputs):
    request = predict_pb2.PredictRequest(output_filter=output_filter)
    request.model_spec.name, request.model_spec.signature_name = name, signature
    if version is not None:
        request.model_spec.version.value = version
    for key, value in inputs.items():
        request.inputs[key].CopyFrom(value if hasattr(value, "tensor_shape") else tf.make_tensor_proto(value))
    return prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(request, timeout=60)


def post(address, **body):
    response = requests.post(f"{address}:predict", data=json.dumps(body))
    assert (response.status_code, response.headers["content-type"]) == (200, "application/json"), (
        response.text
    )
    return response.json()


def test_status(server, channel):
    def available(version):
        return {"version": version, "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}

    assert server.rest_address.startswith("http://127.0.0.1:")
    assert requests.get(server.rest_address).json() == {
        "model_version_status": [available("2"), available("1")]
    }
    assert requests.get(f"{server.rest_address}/versions/1").json() == {
        "model_version_status": [available("1")]
    }
    request = get_model_status_pb2.GetModelStatusRequest(model_spec={"name": "linear"})
    reply = model_service_pb2_grpc.ModelServiceStub(channel).GetModelStatus(request)
    assert [(each.version, each.state) for each in reply.model_version_status] == [(2, 30), (1, 30)]


def test_metadata(server, channel):
    reply = requests.get(f"{server.rest_address}/metadata").json()
    assert reply["model_spec"] == {"name": "linear", "signature_name": "", "version": "2"}
    assert list(reply["metadata"]["signature_def"]) == ["signature_def"]
    signature = reply["metadata"]["signature_def"]["signature_def"]["serving_default"]
    assert signature["method_name"] == "tensorflow/serving/predict"
    assert signature["inputs"]["inputs"] == {
        "dtype": "DT_FLOAT",
        "name": "serving_default_inputs:0",
        "tensor_shape": {
            "dim": [{"size": "-1", "name": ""}, {"size": "12", "name": ""}],
            "unknown_rank": False,
        },
    }

    stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)
    request = get_model_metadata_pb2.GetModelMetadataRequest(model_spec={"name": "linear"})
    with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
        stub.GetModelMetadata(request)
    request.metadata_field.append("signature_def")
    signatures = get_model_metadata_pb2.SignatureDefMap()
    assert stub.GetModelMetadata(request).metadata["signature_def"].Unpack(signatures)
    assert set(signatures.signature_def) == set(reply["metadata"]["signature_def"]["signature_def"])


@pytest.mark.parametrize(
    ("body", "key"),
    [
        ({"instances": [ROW]}, "predictions"),
        ({"instances": [{"inputs": ROW}], "signature_name": "serving_default"}, "predictions"),
        ({"inputs": [ROW]}, "outputs"),
        ({"inputs": {"inputs": [ROW]}}, "outputs"),
    ],
)
def test_one_output_comes_without_its_name(server, body, key):
    reply = post(server.rest_address, **body)
    assert list(reply) == [key]
    np.testing.assert_allclose(reply[key], PROBABILITIES[:1], atol=1e-6)


def test_several_inputs_and_outputs_come_by_name(server):
    columns = {"inputs": X[:4].tolist(), "logit_weights": np.eye(4, dtype=int).tolist()}
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    by_column = post(server.rest_address, signature_name="gradients", inputs=columns)["outputs"]
    by_row = post(server.rest_address, signature_name="gradients", instances=rows)["predictions"]
    np.testing.assert_allclose(by_column["gradients"], WEIGHTS.T, atol=1e-6)
    np.testing.assert_allclose(by_column["logits"], LOGITS[:4], atol=1e-5)
    assert by_column == {name: [row[name] for row in by_row] for name in by_column}


def test_a_version_can_be_named_and_a_reply_may_hold_infinities(server):
    huge = (3e38 * np.sign(WEIGHTS[:, 0])).tolist()
    reply = post(f"{server.rest_address}/versions/1", signature_name="logits", instances=[ROW, huge])
    np.testing.assert_allclose(reply["predictions"][0], -LOGITS[0], atol=1e-5)
    assert reply["predictions"][1][0] == -np.inf


@pytest.mark.parametrize(
    ("ending", "body", "status", "message"),
    [
        ("x:predict", {"instances": [ROW]}, 404, "Servable not found for request: Latest(linearx)"),
        ("/versions/7:predict", {"instances": [ROW]}, 404, "Specific(linear, 7)"),
        ("x", None, 404, "Could not find any versions of model linearx"),
        ("/labels/stable:predict", {"instances": [ROW]}, 400, "label"),
        (":predict", None, 400, "Malformed request: GET /v1/models/linear:predict"),
        ("/versions/new:predict", {}, 400, "Malformed request"),
        (":predict", "", 400, "JSON Parse error"),
        (":predict", '{"instances": [[1, 2', 400, "JSON Parse error"),
        (":predict", b"\xff NaN", 400, "JSON Parse error"),
        pytest.param(":predict", '{"inputs":' + "[" * 100_000, 400, "JSON Parse error", id="deep"),
        (":predict", [ROW], 400, "JSON object"),
        (":predict", {}, 400, "Missing 'inputs' or 'instances' key"),
        (":predict", {"instances": [ROW], "inputs": [ROW]}, 400, "not both"),
        (":predict", {"instances": []}, 400, "at least one"),
        (":predict", {"instances": [ROW], "signature_name": "other"}, 400, '"other" not found'),
        (":predict", {"instances": [ROW], "signature_name": "__saved_model_init_op"}, 400, "not found"),
        (":predict", {"instances": [ROW], "signature_name": "gradients"}, 400, "needs its name"),
        (":predict", {"instances": [{"x": ROW}]}, 400, "takes the inputs ['inputs']"),
        (":predict", {"instances": [{"inputs": ROW}, ROW]}, 400, "same inputs"),
        (":predict", {"instances": [ROW, ROW[1:]]}, 400, "unequal lengths"),
        (":predict", {"instances": [ROW[1:]]}, 400, "shape (None, 12), not (1, 11)"),
        (":predict", {"instances": [["0.5"] * 12]}, 400, "holds a str"),
        (":predict", {"instances": [[None] * 12]}, 400, "holds a NoneType"),
        (":predict", {"instances": [[np.nan] * 12]}, 400, "must be finite"),
        (":predict", {"inputs": [[-np.inf] * 12]}, 400, "must be finite"),
        (":predict", {"inputs": [[1e39] * 12]}, 400, "must be finite"),
        (":predict", {"instances": [ROW] * 6000}, 413, "larger than 1,048,576 bytes"),
    ],
)
def test_a_bad_rest_request_gets_an_error_body(server, ending, body, status, message):
    data = json.dumps(body) if isinstance(body, dict | list) else body
    response = requests.request("GET" if body is None else "POST", server.rest_address + ending, data=data)
    assert (response.status_code, list(response.json())) == (status, ["error"])
    assert message in response.json()["error"]


def test_an_oversized_request_is_refused_before_it_has_arrived(server):
    parts = urlsplit(server.rest_address)
    connection = http.client.HTTPConnection(parts.netloc, timeout=30)
    connection.request("POST", f"{parts.path}:predict", headers={"content-length": str(10**12)})
    assert connection.getresponse().status == 413
    connection.close()
    of_unknown_length = (b" " * 2**16 for _ in range(20))
    assert requests.post(f"{server.rest_address}:predict", data=of_unknown_length).status_code == 413


def test_grpc_predict(channel):
    reply = predict(channel, inputs=X)
    spec = reply.model_spec
    assert (spec.name, spec.signature_name, spec.version.value) == ("linear", "serving_default", 2)
    np.testing.assert_allclose(reply.outputs["outputs"].float_val, PROBABILITIES.ravel(), atol=1e-6)

    # One value stands for a whole tensor.
    ones = tf.make_tensor_proto(1.0, shape=(2, 12))
    reply = predict(channel, signature="logits", version=1, inputs=ones)
    np.testing.assert_allclose(
        tf.make_ndarray(reply.outputs["logits"]), [-WEIGHTS.sum(0) - BIASES] * 2, atol=1e-5
    )

    inputs = {"inputs": X[:4], "logit_weights": np.eye(4, dtype="float32")}
    assert list(predict(channel, signature="gradients", output_filter=["logits"], **inputs).outputs) == [
        "logits"
    ]


def misshapen(rows):
    proto = tf.make_tensor_proto(X[:2])
    proto.tensor_shape.dim[0].size = rows
    return proto


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ({"name": "other", "inputs": X}, "NOT_FOUND"),
        ({"version": 7, "inputs": X}, "NOT_FOUND"),
        ({"name": "", "inputs": X}, "INVALID_ARGUMENT"),
        ({"signature": "other", "inputs": X}, "FAILED_PRECONDITION"),
        ({"output_filter": ["other"], "inputs": X}, "INVALID_ARGUMENT"),
        ({"x": X}, "INVALID_ARGUMENT"),
        ({"inputs": X[:, 1:]}, "INVALID_ARGUMENT"),
        ({"inputs": X.astype("float64")}, "INVALID_ARGUMENT"),
        ({"inputs": X * np.float32("nan")}, "INVALID_ARGUMENT"),
        ({"inputs": X * np.float32("inf")}, "INVALID_ARGUMENT"),
        ({"inputs": misshapen(3)}, "INVALID_ARGUMENT"),
        ({"inputs": misshapen(-1)}, "INVALID_ARGUMENT"),
        ({"inputs": tf.make_tensor_proto(1.0, shape=(10**10, 12))}, "INVALID_ARGUMENT"),
        ({"inputs": np.zeros((30_000, 12), "float32")}, "RESOURCE_EXHAUSTED"),
    ],
)
def test_a_bad_grpc_request_gets_its_status(channel, arguments, code):
    with pytest.raises(grpc.RpcError) as raised:
        predict(channel, **arguments)
    assert raised.value.code().name == code


def test_eight_clients_at_once_each_get_their_own_answers(server, channel):
    def client(number):
        version, sign = ((1, -1), (2, 1))[number // 4]
        for start in range(15):
            rows = slice(20 * number + start, 21 * number + 2 * start + 1)
            if number % 2:
                reply = predict(channel, signature="logits", version=version, inputs=X[rows])
                logits = tf.make_ndarray(reply.outputs["logits"])
            else:
                address = f"{server.rest_address}/versions/{version}"
                logits = post(address, signature_name="logits", inputs=X[rows].tolist())["outputs"]
            np.testing.assert_allclose(logits, sign * LOGITS[rows], atol=1e-5)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(client, range(8)))


def test_text_binary_and_integer_tensors_of_a_foreign_model(tmp_path):
    @tf.function(
        input_signature=[tf.TensorSpec([None], tf.string, "text"), tf.TensorSpec([None], tf.uint8, "n")]
    )
    def echo(text, n):
        return {
            "text": text,
            "text_bytes": text,
            "n": tf.cast(n, tf.int64),
            "half": tf.cast(n, tf.float16) / 2,
        }

    tf.saved_model.save(tf.Module(), str(tmp_path / "echo"), echo)
    with Server(tmp_path / "echo", rest_port=0, grpc_port=0) as server:
        reply = post(
            server.rest_address, instances=[{"text": "é", "n": 3}, {"text": {"b64": "bnVsbA=="}, "n": 4}]
        )
        assert reply["predictions"] == [
            {"text": "é", "text_bytes": {"b64": "w6k="}, "n": 3, "half": 1.5},
            {"text": "null", "text_bytes": {"b64": "bnVsbA=="}, "n": 4, "half": 2.0},
        ]
        for wrong in (256, -1, 0.5):
            body = {"instances": [{"text": "", "n": wrong}]}
            assert requests.post(f"{server.rest_address}:predict", json=body).status_code == 400
        with grpc.insecure_channel(urlsplit(server.grpc_address).netloc) as channel:
            outputs = predict(channel, "echo", text=["a"], n=np.uint8([3])).outputs
        found = {name: tf.make_ndarray(outputs[name]).tolist() for name in ("text", "n", "half")}
        assert found == {"text": [b"a"], "n": [3], "half": [1.5]}


@pytest.mark.parametrize(("taken", "free"), [("rest", "grpc"), ("grpc", "rest")])
def test_a_port_in_use_is_an_error(server, versions, taken, free):
    ports = {f"{taken}_port": urlsplit(getattr(server, f"{taken}_address")).port, f"{free}_port": 0}
    with pytest.raises(OSError, match="Can't listen on"), Server(versions, **ports):
        pass


def test_a_folder_with_no_model_is_refused(tmp_path):
    with pytest.raises(ValueError, match="holds no SavedModel"):
        Server(tmp_path)


def test_the_command_serves_a_version_until_it_is_stopped(versions, tmp_path):
    (tmp_path / "my model").mkdir()
    folder = (versions / "2").copy_into(tmp_path / "my model")
    command = [sys.executable, "-c", "import swat_tf_cli; swat_tf_cli.main()", "serve", folder]
    with subprocess.Popen(
        [*command, "--rest-port=0", "--grpc-port=0"], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            address = process.stdout.readline().split()[1]
            assert address.endswith("/v1/models/my%20model")
            np.testing.assert_allclose(
                post(address, instances=[ROW])["predictions"], PROBABILITIES[:1], atol=1e-6
            )
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0
