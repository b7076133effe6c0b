"""Times an evaluation locally and over the wire, and puts the local server under load.

python benchmarks/serving.py --data fashion-mnist
"""

import argparse
import concurrent.futures
import json
import statistics
import tempfile
import time
from urllib.parse import urlsplit

import commands
import grpc
import numpy as np
import requests
import tensorflow as tf
from subjects import trained
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

import swat_tf


def time_evaluations(subjects, x, y, epsilon, repeats):
    """The subjects take turns. The first turn includes tracing the attacks' graphs."""
    seconds, results = {name: [] for name in subjects}, {}
    for _ in range(repeats):
        for name, subject in subjects.items():
            start = time.perf_counter()
            results[name] = swat_tf.evaluate(subject, x, y, epsilon=epsilon, attacks="quick")
            seconds[name].append(round(time.perf_counter() - start, 1))
    return {
        name: {
            "seconds": seconds[name],
            "times_local": round(statistics.median(seconds[name]) / statistics.median(seconds["local"]), 2),
            "robust_accuracy": result.robust_accuracy,
            "verdicts_unlike_local": int(np.sum(result.robust != results["local"].robust)),
        }
        for name, result in results.items()
    }


def rest_client(address):
    session = requests.Session()
    return lambda x: session.post(f"{address}:predict", json={"instances": x.tolist()}).json()["predictions"]


def grpc_client(address):
    stub = prediction_service_pb2_grpc.PredictionServiceStub(grpc.insecure_channel(urlsplit(address).netloc))

    def predict(x):
        request = predict_pb2.PredictRequest(model_spec={"name": "model"})
        request.inputs["inputs"].CopyFrom(tf.make_tensor_proto(x))
        return tf.make_ndarray(stub.Predict(request).outputs["outputs"])

    return predict


def large_request(server, address, x):
    """How far one request of 2,000 examples raises the server's memory. Each value is one digit."""
    url, rows = f"{address}:predict", np.resize(x.round().astype(int), (2000, *x.shape[1:])).tolist()
    requests.post(url, json={"instances": rows[:1]}).raise_for_status()
    body = json.dumps({"instances": rows}, separators=(",", ":"))
    before = peak = server.memory_info().rss
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        reply = pool.submit(requests.post, url, data=body)
        while concurrent.futures.wait([reply], timeout=0.002).not_done:
            peak = max(peak, server.memory_info().rss)
    reply.result().raise_for_status()
    return {"request_megabytes": round(len(body) / 1e6, 1), "added_megabytes": round((peak - before) / 1e6)}


def load_test(server, clients, x, expected, seconds):
    """Every client sends batches of 1 to 32 examples, and checks every answer."""
    end = time.monotonic() + seconds

    def run(number):
        rng, right = np.random.default_rng(number), []
        while time.monotonic() < end:
            rows = rng.integers(len(x), size=rng.integers(1, 33))
            right.append(np.allclose(clients[number](x[rows]), expected[rows], atol=1e-4))
        return right

    megabytes = []
    with concurrent.futures.ThreadPoolExecutor(len(clients)) as pool:
        running = pool.map(run, range(len(clients)))
        for _ in range(6):
            time.sleep(seconds / 6)
            megabytes.append(server.memory_info().rss // 2**20)
        right = np.concatenate(list(running))
    return {"requests": len(right), "wrong_answers": int(np.sum(~right)), "server_megabytes": megabytes}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", nargs="?", help="A .keras file. By default, the small CNN trained with swat."
    )
    parser.add_argument("--data", default="fashion-mnist")
    parser.add_argument("--epsilon", type=float, default=0.1)
    parser.add_argument("--examples", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rest", action="store_true", help="Time the evaluation over REST too.")
    parser.add_argument("--load-seconds", type=float, default=60)
    arguments = parser.parse_args()
    x, y = (part[: arguments.examples] for part in swat_tf.data.load(arguments.data).evaluation)
    model = arguments.model or trained("swat", arguments)

    with tempfile.TemporaryDirectory() as folder:
        path = swat_tf.export(model, folder, gradients=True)
        with commands.serving(folder) as (server, rest, over_grpc):
            print(json.dumps(large_request(server, rest, x)), flush=True)
            subjects = {"local": path, "grpc": over_grpc, **({"rest": rest} if arguments.rest else {})}
            if arguments.repeats:
                print(
                    json.dumps(time_evaluations(subjects, x, y, arguments.epsilon, arguments.repeats)),
                    flush=True,
                )
            if arguments.load_seconds:
                loaded = tf.saved_model.load(path)
                expected = loaded.signatures["serving_default"](inputs=x)["outputs"].numpy()
                clients = [make(to) for make, to in [(rest_client, rest), (grpc_client, over_grpc)] * 4]
                print(json.dumps(load_test(server, clients, x, expected, arguments.load_seconds)))


if __name__ == "__main__":
    main()
