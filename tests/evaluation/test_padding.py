"""Sequences behind `Masking`. The model is linear in the mean of the real steps, so the answer is known."""

import keras
import numpy as np
import pytest

import swat_tf
from swat_tf.attacks import PGD
from swat_tf.serving.server import Server
from tests.support import distance_to_boundary, linear_model, linear_problem

WEIGHTS, BIASES, MEANS, Y = linear_problem(count=60, features=4, classes=3)
REAL = np.arange(6) <= (np.arange(60) % 5)[:, None]
ROBUST = distance_to_boundary(WEIGHTS, BIASES, MEANS, Y) > 0.03


def problem(value=0.0):
    layers = [
        keras.layers.Masking(value),
        keras.layers.GlobalAveragePooling1D(),
        linear_model(WEIGHTS, BIASES),
    ]
    x = np.where(REAL[..., None], MEANS[:, None], value).astype("float32")
    return keras.Sequential([keras.Input((None, 4)), *layers]), x


def test_the_padding_is_not_attacked():
    model, x = problem()
    result = swat_tf.evaluate(model, x, Y, epsilon=0.03)
    assert list(result.robust) == list(ROBUST) and 0.2 < ROBUST.mean() < 0.8
    assert not result.warnings and not result.adversarial_examples[~REAL].any()
    assert type(result).from_dict(result.to_dict()).threat.padding == 0


@pytest.mark.parametrize("served", [False, True])
def test_exports_keep_another_padding_value(served, tmp_path):
    model, x = problem(-1.0)
    options = {"epsilons": [0.03], "bounds": None, "attacks": [PGD(10, targets=2)]}
    if served:
        swat_tf.export(model, tmp_path / "padded", gradients=True)
        with Server(tmp_path / "padded", rest_port=0, grpc_port=0) as server:
            curve = swat_tf.accuracy_curve(server.grpc_address, x, Y, **options)
    else:
        model.export(tmp_path, verbose=False)
        curve = swat_tf.accuracy_curve(tmp_path, x, Y, **options)
    assert list(curve.robust[:, 0]) == list(ROBUST)


def test_the_nearest_mistake_moves_only_the_real_steps():
    model, x = problem()
    result = swat_tf.minimal_distortion(model, x, Y, attack=swat_tf.attacks.CarliniWagner(50, search_steps=4))
    nearest = distance_to_boundary(WEIGHTS, BIASES, MEANS, Y, "l2") * np.sqrt(REAL.sum(axis=1))
    assert result.l2 == pytest.approx(nearest.mean(), rel=0.05)


def test_training_and_its_validation_leave_the_padding_alone():
    classifier, x = problem()
    attack = PGD(10, targets=2)
    method = swat_tf.methods.Madry(attack=PGD(5), warmup=0)
    losses = []
    for network, inputs in ((classifier, x), (linear_model(WEIGHTS, BIASES), MEANS)):
        model = swat_tf.AdversarialModel(network, 0.03, method=method, validation_attack=attack)
        model.compile(keras.optimizers.SGD(0.0))
        logs = model.fit(inputs, Y, batch_size=60, validation_data=(inputs, Y), verbose=0).history
        assert logs["val_robust_accuracy"] == pytest.approx([ROBUST.mean()])
        losses += logs["loss"]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


def test_steps_are_attacked_if_the_model_drops_their_mask():
    model = keras.Sequential(
        [keras.Input((6, 4)), keras.layers.Masking(), keras.layers.Flatten(), keras.layers.Dense(3)]
    )
    assert swat_tf.evaluate(model, problem()[1], Y, epsilon=0).threat.padding is None
