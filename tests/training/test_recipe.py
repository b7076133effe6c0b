"""`compile()` with no optimizer. Under a gradient that never changes, Adam moves a weight by its rate."""

import json
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf

import swat_tf
from swat_tf import methods, optimizers
from swat_tf.storage.workspace import MANIFEST
from swat_tf.training import recipe
from tests.support import two_replicas
from tests.training.builders import X, Y, assert_same_weights, fit, mlp, noiseless_swat

PEAK = 0.005


def default(classifier, method="swat", **compiling):
    model = swat_tf.AdversarialModel(classifier, 0.05, method=method, seed=0)
    model.compile(**compiling)
    return model


class Sloping(keras.layers.Layer):
    """Its weight has a slope of -1 in every step, so it adds up the rates."""

    def build(self, _):
        self.travelled = self.add_weight((), "zeros", regularizer=lambda weight: -weight)

    def call(self, x):
        return x


class Rates(keras.callbacks.Callback):
    """Each step's rate as a share of the peak, and where the weight was after each step and each epoch."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.shares, self.raw, self.shown = layer, [], [], []

    def on_train_batch_begin(self, batch, logs=None):
        self.before = float(self.layer.travelled)

    def on_train_batch_end(self, batch, logs=None):
        self.raw.append(float(self.layer.travelled))
        self.shares.append((self.raw[-1] - self.before) / PEAK)

    def on_epoch_end(self, epoch, logs=None):
        self.shown.append(float(self.layer.travelled))


def planned(length):
    step = np.arange(length)
    rising = (step + 1) / (optimizers.RISES_UNTIL * length + 1)
    return np.minimum(np.minimum(rising, (length - step) / ((1 - optimizers.FALLS_FROM) * length)), 1)


@pytest.fixture(scope="module")
def sloping():
    layer = Sloping()
    return default(mlp(layer), "natural"), layer


def test_every_fit_lays_the_schedule_over_its_own_length(sloping):
    model, layer = sloping
    for epochs in (20, 4):
        fit(model, epochs=epochs, callbacks=[rates := Rates(layer)])
        np.testing.assert_allclose(rates.shares, planned(3 * epochs), atol=1e-3)
    before = float(layer.travelled)
    model.train_on_batch(X[:11], Y[:11])
    assert float(layer.travelled) > before


@pytest.mark.filterwarnings("ignore:Your input ran out")
def test_a_stream_is_scheduled_once_it_has_shown_its_length(sloping):
    model, layer = sloping
    stream = tf.data.Dataset.from_tensor_slices((X, Y)).batch(11).filter(lambda *_: True)
    model.fit(stream, epochs=5, verbose=0, callbacks=[rates := Rates(layer)])
    np.testing.assert_allclose(rates.shares[3:], planned(15)[3:], atol=1e-3)


def test_a_run_that_stops_early_ends_on_the_average_that_was_validated(sloping):
    model, layer = sloping
    average, rates = float(layer.travelled), Rates(layer)
    validated = []
    stop = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, _: setattr(model, "stop_training", epoch == 9)
    )
    stop.on_test_end = lambda _: validated.append(float(layer.travelled))
    fit(model, epochs=40, callbacks=[rates, stop], validation_data=(X, Y))
    np.testing.assert_allclose(np.diff(rates.raw) / PEAK, planned(120)[1:30], atol=1e-3)
    for step, (share, raw) in enumerate(zip(planned(120), rates.raw, strict=False)):
        average += (raw - average) / (share * step * optimizers.AVERAGED_SHARE + 1)
    assert float(layer.travelled) == pytest.approx(average, abs=1e-5) and average < rates.raw[-1] - PEAK
    assert validated == rates.shown


def test_a_callback_s_weights_and_rate_are_kept(sloping):
    model, layer = sloping

    def meddle(epoch, _):
        layer.travelled.assign(5.0)
        model.optimizer.learning_rate = 0.005

    fit(
        model,
        epochs=2,
        callbacks=[rates := Rates(layer), keras.callbacks.LambdaCallback(on_epoch_end=meddle)],
    )
    model.optimizer.learning_rate = 0.01
    np.testing.assert_allclose(rates.shares[3:], planned(6)[3:] / 2, atol=1e-3)
    assert rates.raw[3] == pytest.approx(5.0, abs=2 * PEAK)


def test_it_resumes_exactly_from_a_folder_and_from_a_saved_model(tmp_path):
    whole, first, second = (default(mlp(), jit_compile=True) for _ in range(3))
    fit(whole, epochs=8)
    stop = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, _: setattr(first, "stop_training", epoch == 3)
    )
    fit(first, epochs=8, directory=tmp_path / "run", callbacks=[stop])
    fit(second, epochs=8, directory=tmp_path / "run")
    assert_same_weights(second, whole)
    first.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    fit(loaded, epochs=8, initial_epoch=4)
    assert_same_weights(loaded, whole)


def test_two_replicas_learn_what_one_device_does_with_a_clean_pass_on_part_of_the_batch():
    x, y = np.tile(X, (5, 1)), np.tile(Y, 5)
    options = {"epochs": 6, "batch_size": 131, "sample_weight": x[:, 0]}
    single = default(mlp(), noiseless_swat())
    expected = fit(single, x, y, **options)
    with two_replicas().scope():
        mirrored = default(mlp(), noiseless_swat())
    history = fit(mirrored, x, y, **options)
    assert_same_weights(mirrored, single, 1e-4)
    assert history["loss"] == pytest.approx(expected["loss"], rel=1e-3)


def test_half_precision_learns_what_full_precision_does():
    def trained(dtype):
        initial = keras.initializers.GlorotUniform(3)
        model = default(mlp(keras.layers.Dense(8, kernel_initializer=initial, dtype=dtype)), noiseless_swat())
        fit(model, epochs=4)
        return model

    half = trained("mixed_float16")
    assert isinstance(half.optimizer, keras.optimizers.LossScaleOptimizer)
    assert_same_weights(half.classifier, trained("float32").classifier, 0.01)


def test_a_folder_from_before_the_recipe_goes_on_with_adam_and_the_old_loss(tmp_path):
    released = methods.SWAT(2.0, clean_weight=0.25, clean_share=1.0, warmup=0.2)
    x, y = np.tile(X, (3, 1)), np.tile(Y, 3)
    old = default(mlp(), released, optimizer="adam")
    keep = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, _: epoch == 1 and shutil.copytree(tmp_path / "old", tmp_path / "kept")
    )
    fit(old, x, y, epochs=2, batch_size=None, directory=tmp_path / "old", callbacks=[keep])
    manifest = json.loads((tmp_path / "kept" / MANIFEST).read_text()) | {"format_version": 1, "defaults": {}}
    (tmp_path / "kept" / MANIFEST).write_text(json.dumps(manifest))
    new = default(mlp(), metrics=[lambda _, logits: logits[:, 0]])
    today = new.optimizer, new.method.weight, dict(new.identity)
    with pytest.raises(ValueError, match="differs in epochs"):
        fit(new, x, y, epochs=3, batch_size=None, directory=tmp_path / "kept")
    assert (new.optimizer, new.method.weight, new.identity) == today
    fit(new, x, y, epochs=2, batch_size=None, directory=tmp_path / "kept")
    assert_same_weights(new, old)


def test_a_clean_pass_on_part_of_the_batch_leaves_no_statistics():
    x, y = np.tile(X, (4, 1))[:128], np.tile(Y, 4)[:128]
    with two_replicas().scope():
        norm = keras.layers.BatchNormalization(momentum=0.5)
        classifier = keras.Sequential([keras.Input((6,)), norm, keras.layers.Dense(3)])
        model = swat_tf.AdversarialModel(classifier, 1e-6)
        model.compile()
    fit(model, x, y, batch_size=128, shuffle=False)
    np.testing.assert_allclose(norm.moving_mean.numpy(), x.mean(0) / 2, atol=1e-4)


def test_a_subclass_with_its_own_arguments_loads():
    class Doubled(methods.SWAT):
        def __init__(self, half=1.0):
            super().__init__(2 * half)
            self.half = half

    assert Doubled.from_config(Doubled(3.0).get_config()).weight == 6


def test_the_clean_terms_cover_the_first_part_of_the_batch():
    x, y = np.tile(X, (5, 1))[:160], np.tile(Y, 5)[:160]
    method = methods.SWAT(1.0, clean_weight=1.0, clean_share=0.25, attack=swat_tf.attacks.FGSM(), warmup=0)
    logs = [
        default(mlp(), each, optimizer="sgd").train_on_batch(x[:count], y[:count], return_dict=True)
        for each, count in [
            (method, 160),
            (methods.get(method, clean_share=1), 40),
            (methods.get(method, clean_share=1), 160),
        ]
    ]
    for name in ("clean_loss", "distance_loss", "accuracy"):
        assert logs[0][name] == pytest.approx(logs[1][name], rel=1e-5)
    assert logs[0]["adversarial_loss"] == pytest.approx(logs[2]["adversarial_loss"], rel=1e-5)


def test_augmentation_is_noticed_wherever_it_is():
    batches = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(33).batch(11).map(lambda x, y: (x / 2, y))
    noisy = batches.map(lambda x, y: (tf.function(lambda: x + tf.random.uniform(()))(), y)).prefetch(1)
    flipping = keras.Sequential([keras.Input((4, 4, 1)), keras.layers.RandomFlip()])
    scaling = mlp(keras.layers.Rescaling(2.0), keras.layers.Dropout(0.5))
    assert recipe.variants(scaling, batches, None, None) == 1
    assert recipe.variants(scaling, batches, swat_tf.presets.Augmentation(True, 1), None) == 18
    for arguments in [
        (scaling, noisy, None, None),
        (flipping, batches, None, None),
        (scaling, batches, None, 2),
    ]:
        assert recipe.variants(*arguments) == 50
