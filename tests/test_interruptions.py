"""A real Ctrl-C and a real limit on writing, in the middle of training, an evaluation and an export."""

import contextlib
import resource
import signal

import keras
import numpy as np
import pytest

import swat_tf
from swat_tf.storage import atomic
from tests.support import linear_model, linear_problem

WEIGHTS, BIASES, X, Y = linear_problem(count=40)


@pytest.fixture(params=["Ctrl-C", "full disk"])
def fault(request):
    """A context that expects the fault's error, and yields a function that causes the fault."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    is_signal = request.param == "Ctrl-C"

    def strike():
        if is_signal:
            signal.raise_signal(signal.SIGINT)
        else:
            resource.setrlimit(resource.RLIMIT_FSIZE, (64, limits[1]))

    @contextlib.contextmanager
    def expected():
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with pytest.raises(KeyboardInterrupt if is_signal else OSError):
                yield strike
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.signal(signal.SIGINT, previous)

    return expected()


def test_training_goes_on_from_its_last_epoch(fault, tmp_path):
    def train(folder, *callbacks):
        model = swat_tf.AdversarialModel(linear_model(WEIGHTS, BIASES), 0.02, method="natural", seed=0)
        model.compile()
        history = model.fit(X, Y, epochs=3, verbose=0, callbacks=callbacks, directory=tmp_path / folder)
        return history.epoch, model.classifier.get_weights()[0]

    with fault as strike:
        train("run", keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: epoch == 1 and strike()))
    epochs, weights = train("run")
    assert epochs == [1, 2]
    np.testing.assert_array_equal(weights, train("whole")[1])


def test_an_evaluation_keeps_its_finished_batches(fault, tmp_path):
    model = linear_model(WEIGHTS, BIASES)

    def evaluate(**options):
        attacks = [swat_tf.attacks.PGD(5)]
        return swat_tf.evaluate(model, X, Y, epsilon=0.02, attacks=attacks, batch_size=10, **options)

    def batches():
        return {(path.name, path.stat().st_mtime_ns) for path in tmp_path.glob("batches/*.npz")}

    with fault as strike:
        evaluate(directory=tmp_path, progress=lambda *_: len(batches()) >= 6 and strike())
    kept = batches()
    assert evaluate(directory=tmp_path).to_dict() == evaluate().to_dict()
    assert len(kept) >= 6 and kept < batches()


def test_an_export_leaves_the_last_version_whole(fault, tmp_path, monkeypatch):
    def strike_before_the_metadata(*arguments):
        strike()
        write_bytes(*arguments)

    model, write_bytes = linear_model(WEIGHTS, BIASES), atomic.write_bytes
    swat_tf.export(model, tmp_path)
    with monkeypatch.context() as patch, fault as strike:
        patch.setattr(atomic, "write_bytes", strike_before_the_metadata)
        swat_tf.export(model, tmp_path)
    assert list(tmp_path.iterdir()) == [tmp_path / "1"]
    assert swat_tf.classifiers.load(tmp_path).version == 1
    assert swat_tf.export(model, tmp_path).name == "2"
