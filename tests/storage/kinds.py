"""One small piece of work for every kind of workspace. Each returns what an uninterrupted run must match."""

import contextlib
import json
import os
import signal
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from typer.testing import CliRunner

import swat_tf
from swat_tf.attacks import PGD
from swat_tf.storage.workspace import Workspace
from swat_tf_cli import app
from tests.support import linear_model
from tests.tuning import problem
from tests.tuning.problem import BIASES, WEIGHTS

X, Y = problem.X[:60], problem.Y[:60]
MODEL = linear_model(WEIGHTS, BIASES)


@contextlib.contextmanager
def closed_form():
    with mock.patch("swat_tf.experiments.measuring.measure", problem.measure_exactly):
        yield


def training(folder, data=(X, Y)):
    model = swat_tf.AdversarialModel(linear_model(WEIGHTS, BIASES), 0.02, method="natural", seed=0)
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9))
    slower = keras.callbacks.ReduceLROnPlateau("loss", mode="max", patience=2)
    history = model.fit(*data, epochs=6, verbose=0, callbacks=[slower], directory=folder)
    return history.epoch, history.history, model.classifier.get_weights()[0].tolist()


def evaluation(folder):
    result = swat_tf.evaluate(MODEL, X, Y, epsilon=0.02, attacks=[PGD(5)], batch_size=6, directory=folder)
    return result.to_dict(), result.adversarial_examples.tolist()


@closed_form()
def search(folder):
    found = problem.search(folder, x=X, y=Y, max_trials=2, method="natural")
    return [
        (each.hyperparameters, each.measurement) for each in found.records
    ], found.best_model.get_weights()[0].tolist()


@closed_form()
def comparison(folder):
    found = problem.compare(folder, x=X, y=Y, methods=["natural"], seeds=2, curve=False)
    return [each.measurement for each in found.records]


def command(folder):
    """`swat-tf train`, whose workspace is a hidden folder in its output."""
    data, model = Path(f"{folder}.npz"), Path(f"{folder}.keras")
    if not model.exists():
        np.savez(data, x_train=X, y_train=Y, x_test=X[:5], y_test=Y[:5])
        MODEL.save(model)
    line = ["--data", data, "--model", model, "--output", folder, "--epsilon", 0, "--method", "natural"]
    outcome = CliRunner().invoke(app, ["train", *map(str, line), "--epochs", "6", "--json"])
    if outcome.exit_code:
        errors = {130: KeyboardInterrupt, 1: ValueError if "in use" in outcome.stderr else OSError}
        raise errors[outcome.exit_code](outcome.stderr)
    return json.loads(outcome.stdout) | {"path": [path.name for path in folder.iterdir()]}


KINDS = {
    "training": training,
    "training on a dataset": lambda folder: training(
        folder, [tf.data.Dataset.from_tensor_slices((X, Y)).batch(20)]
    ),
    "evaluation": evaluation,
    "curve": lambda folder: swat_tf.accuracy_curve(
        MODEL, X, Y, epsilons=[0.01, 0.02], attacks=[PGD(5)], batch_size=10, directory=folder
    ).to_dict(),
    "distortion": lambda folder: swat_tf.minimal_distortion(
        MODEL, X, Y, attack="deepfool", batch_size=6, directory=folder
    ).to_dict(),
    "certification": lambda folder: swat_tf.certify(
        MODEL, X, Y, sigma=0.1, draws=50, directory=folder
    ).to_dict(),
    "generation": lambda folder: (
        PGD(5).generate(MODEL, X, Y, epsilon=0.02, batch_size=6, directory=folder).tolist()
    ),
    "search": search,
    "comparison": comparison,
    "command": command,
}
_REPLACING = Workspace.replacing


@contextlib.contextmanager
def watching(strike_at=None, strike=None):
    """Lists the names that workspaces write, and calls `strike` in the middle of one of those writes."""
    written = []

    @contextlib.contextmanager
    def replacing(self, name):
        with _REPLACING(self, name) as scratch:
            if len(written) == strike_at:
                scratch.write_bytes(b"half")
                strike()
            yield scratch
        written.append(name)

    with mock.patch.object(Workspace, "replacing", replacing):
        yield written


def kill_all_halfway(root, *kinds, writes=3):
    """Each kind of work starts the next from inside a write, so that one process and one kill serve all."""
    if not kinds:
        os.kill(os.getpid(), signal.SIGKILL)
    with watching(writes, lambda: kill_all_halfway(root, *kinds[1:])):
        KINDS[kinds[0]](Path(root, kinds[0]))
