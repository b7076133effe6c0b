import contextlib
import resource
import signal

import keras
import numpy as np
import pytest
import tensorflow as tf

import swat_tf
from swat_tf import methods
from tests.support import two_replicas
from tests.training.builders import X, Y, assert_same_weights, fit, mlp, wrap


class Overflowing(methods.Natural):
    """Its extra term is NaN on a batch of one."""

    def loss(self, batch):
        return super().loss(batch) | {"spread": 0 / tf.cast(tf.size(batch.labels) - 1, tf.float32)}


def batches(*parts):
    dataset = tf.data.Dataset.from_tensors(parts[0]).unbatch().batch(100)
    for part in parts[1:]:
        dataset = dataset.concatenate(tf.data.Dataset.from_tensors(part).unbatch().batch(100))
    return dataset


@pytest.mark.parametrize("setting", ["plain", "xla", "replicas"])
def test_a_loss_that_is_not_finite_stops_training_at_the_last_good_weights(setting):
    def build():
        with two_replicas().scope() if setting == "replicas" else contextlib.nullcontext():
            classifier = mlp(keras.layers.BatchNormalization())
            return wrap(classifier, Overflowing(), keras.optimizers.Adam(), jit_compile=setting == "xla")

    good, bad = (X[:8], Y[:8]), (X[:1], Y[:1])
    stopped, reference = build(), build()
    fit(reference, batches(good, good), None)
    with pytest.raises(swat_tf.TrainingDiverged, match="loss term 'spread' is not finite"):
        fit(stopped, batches(good, good, bad, good), None)
    assert_same_weights(stopped.classifier, reference.classifier)
    for kept, expected in zip(stopped.optimizer.variables, reference.optimizer.variables, strict=True):
        np.testing.assert_array_equal(kept.numpy(), expected.numpy())


def test_bad_data_deep_in_a_stream_is_named():
    model = wrap(mlp(), "natural")
    for x, y, message in [(X * 255, Y, "outside `bounds`"), (X * np.nan, Y, "NaN"), (X, Y + 1, "labels")]:
        with pytest.raises(ValueError, match=message):
            fit(model, batches((X, Y), (x, y)), None)
    assert int(model.optimizer.iterations) == 3


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path):
    model = wrap(mlp(), "natural")
    fit(model)
    model.save(tmp_path / "model.keras")
    saved = (tmp_path / "model.keras").read_bytes()
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(saved) // 2, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            model.save(tmp_path / "model.keras")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [saved]


@pytest.mark.parametrize(
    ("labels", "last", "message"), [(np.eye(3)[Y], [1, 0, 1], "one class"), (1.0 * Y, 0.5, "class numbers")]
)
def test_a_row_without_one_class_is_refused_deep_in_a_dataset(labels, last, message):
    labels = labels.copy()
    labels[-1] = last
    with pytest.raises(ValueError, match=message):
        wrap(mlp(), "natural").fit(tf.data.Dataset.from_tensor_slices((X, labels)).batch(11), verbose=0)
