"""A linear problem, on which every figure of a search or a comparison has a closed form."""

import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np

import swat_tf
from swat_tf.results.measurement import Measurement
from swat_tf.training.checkpoints import Checkpoints
from tests.support import distance_to_boundary, linear_model, linear_problem, score

WEIGHTS, BIASES, X, Y = linear_problem(count=300, features=6, classes=3)
EPSILON = 0.02
# The method with a lambda that is quickest to trace.
SEARCH = {"epsilon": EPSILON, "epochs": 2, "learning_rate": 0.03, "method": "mixed", "verbose": False}
COMPARISON = {
    "test_data": (X[200:], Y[200:]),
    "epsilon": EPSILON,
    "epochs": 2,
    "learning_rate": 0.03,
    "attacks": [swat_tf.attacks.APGD(10, targets=2)],
    "verbose": False,
}


def build():
    """Starts near the right answer, so that a few steps make a useful model."""
    noise = keras.random.normal(WEIGHTS.shape, stddev=0.2).numpy()
    return linear_model(WEIGHTS + noise, BIASES - 0.5 * noise.sum(axis=0))


def search(directory, build=build, x=X, y=Y, **options):
    return swat_tf.tune(build, x, y, directory=directory, **SEARCH | options)


def compare(directory, build=build, x=X[:200], y=Y[:200], **options):
    return swat_tf.compare(build, x, y, directory=directory, **COMPARISON | options)


def exact_accuracy(model, x, y, epsilon=EPSILON):
    return np.mean(distance_to_boundary(*model.classifier.get_weights(), x, y) > epsilon)


def exact_score(model, x, y):
    return score(distance_to_boundary(*model.classifier.get_weights(), x, y) > EPSILON, y)


def measure_exactly(model, test, *_):
    """Stands in for `measuring.measure` in tests of other things, since tracing attacks takes seconds."""
    clean, robust = (float(exact_accuracy(model, *test, epsilon)) for epsilon in (0, EPSILON))
    return Measurement(clean_accuracy=clean, fgsm_accuracy=robust, robust_accuracy=robust)


def snapshot(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.suffix != ".lock")
    return {str(path.relative_to(folder)): (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


def epoch_log(patch):
    """Lists the epochs that start in any workspace."""
    epochs = []
    patch.setattr(Checkpoints, "on_epoch_begin", lambda _, epoch, logs=None: epochs.append(epoch))
    return epochs


def start(code, *arguments, **environment):
    """Runs `code` in a new process, with this module's names."""
    command = [sys.executable, "-c", f"from tests.tuning.problem import *\n{code}", *map(str, arguments)]
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], env=os.environ | environment)
