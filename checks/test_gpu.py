"""Confirms training and evaluation on this machine's GPUs: `make test-gpu`.

One GPU is split into two logical ones. `make test-gpu DEVICE=CPU` rehearses on two logical CPUs.
"""

import os

import keras
import numpy as np
import pytest
import tensorflow as tf

import swat_tf
from swat_tf.core import devices
from tests.devices import agreement
from tests.support import linear_model
from tests.training.builders import X, Y, mlp, wrap

KIND = os.environ.get("DEVICE") or "GPU"
FOUND = tf.config.list_physical_devices(KIND)
if not FOUND:
    pytest.exit(f"Could not run: TensorFlow sees no {KIND}, so nothing was confirmed.", returncode=2)
if len(FOUND) == 1:
    half = tf.config.LogicalDeviceConfiguration(memory_limit=2048 if KIND == "GPU" else None)
    tf.config.set_logical_device_configuration(FOUND[0], [half, half])


@pytest.fixture(scope="module")
def strategy():
    return tf.distribute.MirroredStrategy([f"{KIND}:0", f"{KIND}:1"])


@pytest.mark.parametrize("name", swat_tf.methods.NAMES)
def test_a_method_under_xla_on_two_devices_agrees_with_the_plain_run(name, strategy):
    with devices.full_float32():
        model = agreement.check_training(name, strategy, tolerance=1e-4)
    assert name != "swat" or agreement.collective_calls(model) <= 4


@pytest.mark.parametrize("suite", ["quick", "standard"])
def test_a_suite_gives_the_closed_form_with_and_without_xla(suite, strategy):
    agreement.check_evaluation(suite, strategy)


def test_the_defaults_take_nearest_neighbour_resizing_and_text_labels():
    resizing = [
        keras.layers.Reshape((2, 4, 1)),
        keras.layers.Resizing(4, 5, "nearest"),
        keras.layers.Flatten(),
    ]
    for middle, labels in ((resizing, Y), ([], np.array(list("abc"))[Y])):
        model = wrap(mlp(*middle), options={"class_names": list("abc")})
        history = model.fit(tf.data.Dataset.from_tensor_slices((X, labels)).batch(11), verbose=0).history
        assert np.isfinite(history["loss"]).all()
        assert swat_tf.evaluate(model, X, Y, epsilon=0.01, attacks="quick").complete


def test_close_answers_are_judged_as_in_float64():
    """Each lead is under what TF32 rounds away, and far over what float32 does."""
    rng = np.random.default_rng(0)
    weights, x = rng.normal(size=(512, 8)).astype("float32"), rng.uniform(0.3, 0.7, (256, 512))
    gap = (weights[:, 0] - weights[:, 1]).astype("float64")
    x = (x - np.outer(x @ gap - rng.choice([-1e-3, 1e-3], 256), gap) / (gap @ gap)).astype("float32")
    model = linear_model(weights, np.array([0, 0, *[-1000] * 6]))
    result = swat_tf.evaluate(model, x, (x @ gap < 0).astype(int), epsilon=0, attacks="quick")
    assert result.clean_accuracy == 1
