"""`fit` as Keras users know it: inputs, callbacks and saving."""

import gc
import json
import weakref
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import swat_tf
from swat_tf import methods
from tests.training.builders import X, Y, assert_same_weights, fit, mlp, wrap

FIXTURES = Path(__file__).parents[1] / "fixtures"


def dropout_model():
    classifier = mlp(keras.layers.BatchNormalization(), keras.layers.Dropout(0.3))
    return wrap(classifier, optimizer=keras.optimizers.Adam(0.01))


class Crash(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 2:
            raise KeyboardInterrupt


def test_arrays_are_reshuffled_every_epoch_and_each_example_comes_once():
    seen = []

    class Recorder(methods.Natural):
        def loss(self, batch):
            tf.numpy_function(lambda x: seen.extend(x[:, 0]), [batch.perturbed], [])
            return super().loss(batch)

    model = wrap(mlp(), Recorder())
    fit(model, epochs=2)
    fit(model)
    orders = np.reshape(seen, (3, len(X)))
    np.testing.assert_array_equal(np.sort(orders), np.tile(np.sort(X[:, 0]), (3, 1)))
    assert len({tuple(order) for order in orders}) == 3


def test_datasets_generators_and_fused_steps_train_as_arrays_do():
    def trained(x, y=None, steps_per_execution=1, **options):
        model = wrap(mlp(), methods.SWAT(warmup=0), steps_per_execution=steps_per_execution)
        fit(model, x, y, shuffle=False, **options)
        return model

    reference = trained(X, Y)
    dataset = tf.data.Dataset.from_tensor_slices((X, Y)).batch(11)
    assert_same_weights(trained(dataset, batch_size=None), reference)
    generator = ((X[i : i + 11], Y[i : i + 11]) for i in range(0, len(X), 11))
    assert_same_weights(trained(generator, batch_size=None), reference)
    assert_same_weights(trained(X, Y, steps_per_execution=2), reference, 1e-6)


def test_callbacks_select_on_robust_accuracy(tmp_path):
    model = dropout_model()
    monitor = {"monitor": "val_robust_accuracy"}
    callbacks = [
        keras.callbacks.EarlyStopping(**monitor, patience=2, restore_best_weights=True),
        keras.callbacks.ModelCheckpoint(tmp_path / "best.keras", **monitor, save_best_only=True),
        keras.callbacks.TensorBoard(tmp_path / "logs"),
    ]
    history = fit(model, epochs=8, validation_data=(X, Y), callbacks=callbacks)
    best = keras.saving.load_model(tmp_path / "best.keras")
    assert_same_weights(best.classifier, model.classifier)
    _, _, robust = best.evaluate(X, Y, batch_size=11, verbose=0)
    assert robust == history["val_robust_accuracy"][np.argmax(history["val_robust_score"])]
    assert history["attack_steps"][0] == 1
    events = next((tmp_path / "logs" / "validation").iterdir()).read_bytes()
    assert b"epoch_robust_accuracy" in events


@pytest.mark.parametrize("keeper", ["callback", "directory"])
def test_an_interrupted_run_ends_where_a_whole_one_does(tmp_path, keeper):
    def run(model, *extra):
        if keeper == "directory":
            return fit(model, epochs=4, directory=tmp_path, callbacks=list(extra))
        return fit(model, epochs=4, callbacks=[keras.callbacks.BackupAndRestore(tmp_path), *extra])

    whole, resumed = dropout_model(), dropout_model()
    fit(whole, epochs=4)
    with pytest.raises(KeyboardInterrupt):
        run(resumed if keeper == "directory" else dropout_model(), Crash())
    assert len(run(resumed)["loss"]) == (4 if keeper == "directory" else 2)
    assert_same_weights(resumed, whole)


def test_a_folder_of_another_run_is_refused_and_left_alone(tmp_path):
    fit(wrap(mlp(), "natural"), directory=tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for model, x, difference in [
        (wrap(mlp(), "natural"), X[::-1], "data"),
        (wrap(mlp(), "natural", epsilon=0.1), X, "threat"),
        (wrap(mlp(activation="softmax"), "natural"), X, "network"),
        (wrap(mlp(), "fast"), X, "method"),
        (wrap(mlp(), "natural", loss="hinge"), X, "loss"),
        (wrap(mlp(), "natural", keras.optimizers.SGD(0.2)), X, "optimizer"),
    ]:
        with pytest.raises(ValueError, match=f"differs in {difference}"):
            fit(model, x, directory=tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@keras.saving.register_keras_serializable(package="tests")
class Subclassed(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.dense = keras.layers.Dense(3, "softmax")

    def call(self, x):
        return self.dense(x)


@pytest.mark.parametrize("build", [Subclassed, lambda: keras.Sequential([keras.layers.Dense(3)])])
def test_unbuilt_classifiers_train_and_round_trip(tmp_path, build):
    options = {"bounds": None, "norm": "l2", "class_names": ["c", "a", "b"]}
    names = np.array(options["class_names"])[Y]
    model = wrap(build(), optimizer="adam", options=options, loss="sparse_categorical_crossentropy")
    fit(model, y=names)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.metadata == model.metadata
    fit(model, y=names)
    fit(loaded)
    assert_same_weights(loaded, model)


def test_sequences_of_any_length_with_text_labels_and_a_rounding_error(tmp_path):
    def build():
        keras.utils.set_random_seed(0)
        layers = [keras.Input((None, 2)), keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(3)]
        return wrap(keras.Sequential(layers), "fast", options={"class_names": ["c", "a", "b"]})

    long = np.minimum(2 * X, np.nextafter(1, 2, dtype="float32")).reshape(-1, 3, 2)
    named, numbered, fresh = build(), build(), build()
    dataset = tf.data.Dataset.from_tensor_slices((long, np.array(["c", "a", "b"])[Y])).batch(11)
    fit(named, dataset, None, validation_data=(long[:, :2], Y))
    fit(numbered, long, shuffle=False)
    named.save_weights(tmp_path / "model.weights.h5")
    fresh.load_weights(tmp_path / "model.weights.h5")
    assert_same_weights(fresh, numbered)


def test_a_wrapper_saved_in_format_1_opens_whole():
    model = keras.saving.load_model(FIXTURES / "wrapper_v1.keras")
    stored = np.load(FIXTURES / "wrapper_v1.npz")
    np.testing.assert_allclose(model.predict(X, verbose=0), stored["logits"], atol=1e-6)
    assert (model.threat.epsilon, model.method.weight, int(model.optimizer.iterations)) == (0.05, 3.0, 3)
    assert (int(model.progress.step), float(model.guard.steps)) == (3, 2)


def test_a_training_folder_in_format_1_goes_on(tmp_path):
    for path in (FIXTURES / "training_v1").iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    model = wrap(mlp(), "natural")
    assert len(fit(model, epochs=3, directory=tmp_path)["loss"]) == 1
    assert int(model.optimizer.iterations) == 9


def test_a_newer_format_is_refused(tmp_path):
    with zipfile.ZipFile(FIXTURES / "wrapper_v1.keras") as archive:
        config = json.loads(archive.read("config.json"))["config"]
    with pytest.raises(ValueError, match="format version 3"):
        swat_tf.AdversarialModel.from_config({**config, "format_version": 3})


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        (X * 255, Y, {}, "range from .* outside the bounds"),
        (np.where(X > 0.69, np.nan, X), Y, {}, "NaN"),
        (X, Y + 1, {}, "labels range from 1 to 3"),
        (X, Y[1:], {}, "33 examples but 32 labels"),
        (X[:0], Y[:0], {}, "no examples"),
        (X[:, :5], Y, {}, "shape"),
        (X, Y, {"sample_weight": -np.ones(33)}, "not negative"),
        (X, Y, {"validation_data": (X + 1, Y)}, "outside the bounds"),
        (X, Y, {"validation_split": 1.0}, "empty"),
        (lambda: tf.data.Dataset.from_tensors((X, Y)).repeat(), None, {}, "endless"),
        (lambda: tf.data.Dataset.from_tensor_slices((X, Y)), None, {}, "Batch it"),
        (lambda: tf.data.Dataset.from_tensors(X), None, {}, "batches of"),
    ],
)
def test_bad_data_is_refused_before_training(x, y, options, message):
    model = wrap(mlp())
    with pytest.raises(ValueError, match=message):
        fit(model, x() if callable(x) else x, y, **options)
    assert_same_weights(model.classifier, mlp())


def test_bursts_of_steps_end_where_single_steps_do():
    seen = []
    watcher = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: seen.append(logs["loss"]))
    single, burst = wrap(mlp()), wrap(mlp())
    expected = fit(single, batch_size=4, epochs=3, callbacks=[watcher])
    history = fit(burst, batch_size=4, epochs=3)

    assert len(set(seen)) == 27, "a callback that watches batches sees each one"
    assert burst._bursts is not None and int(burst.optimizer.iterations) == 27
    assert history["loss"] == expected["loss"]
    assert_same_weights(single, burst)


def test_a_dataset_that_declares_no_shapes_trains_as_one_that_does():
    dataset = tf.data.Dataset.from_tensor_slices((X, Y)).batch(11)
    shapeless = dataset.map(lambda x, y: (tf.numpy_function(lambda x: x, [x], x.dtype), y))
    first, second = wrap(mlp(), "natural"), wrap(mlp(), "natural")
    first.fit(dataset, verbose=0)
    second.fit(shapeless, verbose=0)
    assert_same_weights(first, second, 1e-6)


def test_bursts_allow_nested_logs_extra_steps_and_tracing_again():
    class Nested(swat_tf.AdversarialModel):
        def train_step(self, data):
            return super().train_step(data) | {"more": {"one": tf.ones(())}}

    model = Nested(mlp(), 0.1, method="natural")
    model.compile("sgd")
    extra = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: model.train_on_batch(X, Y))
    fit(model, callbacks=[extra])
    assert int(model.optimizer.iterations) == 4

    frozen = model.classifier.layers[0]
    frozen.trainable, kernel = False, frozen.kernel.numpy()
    model.make_train_function(force=True)
    fit(model)
    np.testing.assert_array_equal(frozen.kernel, kernel)


def test_a_burst_is_at_most_twice_as_long_as_the_last_of_the_same_fit():
    model, lengths = wrap(mlp(), "natural"), []
    fit(model, batch_size=1)
    burst = model._bursts._burst
    model._bursts._burst = lambda batches, count: lengths.append(int(count)) or burst(batches, count)
    fit(model, batch_size=1)
    assert sum(lengths) == len(X)
    assert all(length <= 2**number for number, length in enumerate(lengths))


def test_fit_lets_go_of_the_arrays():
    model, x = wrap(mlp(), "natural"), X.astype("float32")
    held = weakref.ref(x)
    gc.disable()
    try:
        fit(model, x, validation_split=0.2)
        del x
        assert held() is None
    finally:
        gc.enable()


def test_a_split_of_examples_sorted_by_class_leaves_out_no_class():
    model, labels = wrap(mlp()), np.repeat([0, 1, 2], 10)
    train, held = model._intake.with_validation(model._intake.checked(X[:30], labels, None), None, 0.3, None)
    assert np.bincount(train.y).tolist() == [7] * 3 and np.bincount(held.y).tolist() == [3] * 3
    assert sorted(np.concatenate([train.x, held.x]).tolist()) == sorted(X[:30].tolist())
    _, held = model._intake.with_validation(model._intake.checked(X, Y, None), None, 0.3, None)
    np.testing.assert_array_equal(held.x, X[23:])


def test_a_folder_of_the_users_own_checkpoints_is_left_alone(tmp_path):
    (tmp_path / "epoch.3.weights.h5").write_text("mine")
    with pytest.raises(ValueError, match="other work"):
        fit(wrap(mlp()), directory=tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_checkpoints_choose_by_the_balanced_figure_where_it_is_lower(tmp_path):
    y = (np.arange(len(X)) < 3).astype(int)
    constant = keras.Sequential([keras.Input((6,)), keras.layers.Dense(2)])
    constant.set_weights([np.tile([1e-3, 0], (6, 1)), np.array([1, 0])])
    best = keras.callbacks.ModelCheckpoint(
        tmp_path / "best.keras", "val_robust_accuracy", save_best_only=True
    )
    model = wrap(constant, "natural", keras.optimizers.SGD(0.0))
    history = fit(model, X, y, epochs=2, validation_data=(X, y), callbacks=[best])
    assert history["val_robust_accuracy"] == pytest.approx([30 / 33] * 2)
    assert history["val_balanced_robust_accuracy"] == [0.5, 0.5] and best.best == 0.5
    assert model.evaluate(X[3:], y[3:], return_dict=True, verbose=0)["robust_score"] == 1
