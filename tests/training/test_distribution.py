import json
import os
import socket
import subprocess
import sys
from unittest import mock

import keras
import numpy as np
import pytest

from swat_tf import methods
from tests.support import two_replicas
from tests.training.builders import X, Y, assert_same_weights, fit, mlp, noiseless_swat, wrap
from tests.training.worker import train

SUMMED = keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction="sum")
WEIGHTED = keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction="mean_with_sample_weight")

CASES = {
    "swat": lambda: wrap(mlp(), noiseless_swat(), metrics=["sparse_categorical_accuracy"]),
    "synchronized": lambda: wrap(
        mlp(keras.layers.BatchNormalization(synchronized=True)), noiseless_swat(), keras.optimizers.SGD(1e-3)
    ),
    "atda": lambda: wrap(mlp(), "atda", loss=WEIGHTED),
    "free": lambda: wrap(mlp(), methods.Free(replays=2, memory=5), keras.optimizers.SGD(0.01), loss=SUMMED),
    "own loss": lambda: wrap(
        mlp(keras.layers.ActivityRegularization(l2=0.1), activation="softmax"),
        noiseless_swat(weight_perturbation=0.01),
        loss="sparse_categorical_crossentropy",
    ),
}


@pytest.mark.parametrize(("case", "batch_size"), [(case, 8) for case in CASES] + [("swat", 5)])
def test_two_replicas_learn_what_one_device_does(case, batch_size):
    # 33 examples end in a batch of one at size 8, and split unevenly at size 5.
    options = {"epochs": 2, "batch_size": batch_size, "sample_weight": X[:, 0], "validation_data": (X, Y)}
    single = CASES[case]()
    expected = fit(single, **options)
    with two_replicas().scope():
        mirrored = CASES[case]()
    history = fit(mirrored, **options)
    assert_same_weights(mirrored, single, 1e-5)
    assert history.keys() == expected.keys()
    for name in expected.keys() - {"val_robust_accuracy"}:
        assert history[name] == pytest.approx(expected[name], rel=1e-4, abs=1e-6), name


def test_two_processes_learn_what_one_does_and_only_the_chief_writes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in (first, second)]}
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.training.worker", tmp_path / str(index)],
            env={
                **os.environ,
                "TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}),
            },
        )
        for index in range(2)
    ]
    try:
        single = train(tmp_path / "single")
        assert [worker.wait(timeout=240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    assert_same_weights(keras.saving.load_model(tmp_path / "0" / "model.keras"), single, 1e-5)
    for index in range(2):
        learnt = np.load(tmp_path / f"{index}.npy")
        np.testing.assert_allclose(learnt, single.classifier.get_weights()[0], atol=1e-5)
    assert {path.name for path in (tmp_path / "0").iterdir()} == {"model.keras", "export", "run"}
    assert not (tmp_path / "1").exists()


def test_a_short_last_batch_needs_no_second_trace(monkeypatch):
    with two_replicas().scope():
        model = wrap(mlp(), "natural")
    monkeypatch.setattr(model, "train_step", step := mock.Mock(wraps=model.train_step))
    fit(model, X[:9], Y[:9], batch_size=8)
    assert model.optimizer.iterations.numpy() == 2
    assert step.call_count == two_replicas().num_replicas_in_sync


def test_a_classifier_made_outside_the_scope_is_refused():
    classifier = mlp()
    with two_replicas().scope():
        model = wrap(classifier)
    with pytest.raises(ValueError, match="inside the same"):
        fit(model)
