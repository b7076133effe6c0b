"""`fit(directory=...)`: whose work a folder holds, and what the callbacks remember."""

import csv
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from swat_tf.attacks import PGD
from tests.training.builders import X, Y, assert_same_weights, mlp, wrap


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y = x, y

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.x[index::2], self.y[index::2]


def shuffled(x, y):
    return tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x)).batch(8)


def augmented(x, y):
    return shuffled(x, y).map(lambda x, y: (x + tf.random.uniform(tf.shape(x), 0, 0.01), y))


def stop_before(epoch):
    def stop(number, logs):
        if number == epoch:
            raise KeyboardInterrupt

    return keras.callbacks.LambdaCallback(on_epoch_begin=stop)


def fit(folder, *data, epochs=2, **options):
    model = wrap(mlp(), "natural")
    return model, model.fit(*data, epochs=epochs, verbose=0, directory=folder, **options).history


@pytest.mark.parametrize("form", [shuffled, Batches])
def test_a_finished_fold_is_reused_for_the_same_examples_and_for_no_others(form, tmp_path):
    first, history = fit(tmp_path, form(X[:16], Y[:16]))
    again, replayed = fit(tmp_path, form(X[:16][::-1], Y[:16][::-1]))
    assert_same_weights(again, first)
    assert replayed == history
    for x, y in ((X[16:32], Y[:16]), (X[:16], np.roll(Y[:16], 1))):
        with pytest.raises(ValueError, match="differs in data"):
            fit(tmp_path, form(x, y))


@pytest.mark.parametrize(
    ("form", "options"),
    [
        (augmented, {}),
        (lambda x, y: shuffled(x, y).repeat(), {"steps_per_epoch": 1}),
        (lambda x, y: ((x, y) for _ in range(100)), {"steps_per_epoch": 1}),
    ],
)
def test_data_that_cant_be_compared_goes_on_but_is_never_taken_as_finished(form, options, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path, form(X[:16], Y[:16]), callbacks=[stop_before(1)], **options)
    if form is augmented:
        with pytest.raises(ValueError, match="differs in data"):
            fit(tmp_path, form(X[:16], 0 * Y[:16]))
    assert len(fit(tmp_path, form(X[:16], Y[:16]), **options)[1]["loss"]) == 2
    with pytest.raises(ValueError, match=r"can't be shown to be.*epoch\.2\.weights\.h5"):
        fit(tmp_path, form(X[16:32], Y[:16]), **options)


class Scores(keras.callbacks.Callback):
    """Logs a loss whose best is in the second epoch, and counts the epochs that it has seen."""

    def __init__(self, seen, scale=1.0):
        super().__init__()
        self.seen, self.scale, self._count = seen, scale, 0

    def on_epoch_end(self, epoch, logs=None):
        logs["score"] = self.scale * [1.5, 1.03, 2.33, 1.02, 3.0, 0.1][self._count]
        self._count += 1
        self.seen.append(epoch)


def test_callbacks_and_the_history_go_on_as_if_nothing_had_happened(tmp_path):
    def run(folder, *further):
        seen, watching = [], {"monitor": "score", "mode": "min"}
        callbacks = [
            Scores(seen),
            keras.callbacks.ModelCheckpoint(
                folder / "best.weights.h5", save_best_only=True, save_weights_only=True, **watching
            ),
            keras.callbacks.EarlyStopping(patience=3, min_delta=0.1, restore_best_weights=True, **watching),
            keras.callbacks.CSVLogger(folder / "log.csv"),
        ]
        model, history = fit(folder / "run", X, Y, epochs=6, callbacks=[*callbacks, *further])
        with (folder / "log.csv").open() as log:
            logged = [row["epoch"] for row in csv.DictReader(log)]
        return model.classifier.get_weights()[0].tolist(), history, seen, logged

    def best(folder):
        model = wrap(mlp(), "natural")
        model.load_weights(folder / "best.weights.h5")
        return int(model.progress.step) // 2

    whole, folder = run(tmp_path), tmp_path / "interrupted"
    assert whole[1]["score"] == [1.5, 1.03, 2.33, 1.02, 3.0] and best(tmp_path) == 4
    for epoch in (2, 3):
        with pytest.raises(KeyboardInterrupt):
            run(folder, stop_before(epoch))
        assert best(folder) == 2
    assert run(folder) == whole and best(folder) == 4
    # Early stopping finished it, so the sixth epoch never runs.
    assert run(folder) == whole


def test_a_fold_that_a_users_callback_ended_does_not_leak_into_the_next(tmp_path):
    stop = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: setattr(stop.model, "stop_training", True))
    fit(tmp_path, augmented(X[:16], Y[:16]), callbacks=[stop])
    with pytest.raises(ValueError, match="can't be shown to be"):
        fit(tmp_path, augmented(X[16:32], Y[:16]), callbacks=[stop])


def test_validation_figures_are_replayed_only_for_the_same_test(tmp_path):
    def run(epsilon=0.01, rows=slice(16), attack=None):
        model = wrap(
            mlp(), "natural", epsilon=epsilon, options={"training_epsilon": 0.05, "validation_attack": attack}
        )
        return model.fit(
            X, Y, validation_data=shuffled(X[rows], Y[rows]), verbose=0, directory=tmp_path
        ).history

    assert run() == run()
    for change in ({"epsilon": 0.3}, {"rows": slice(16, 32)}, {"attack": PGD(20)}):
        with pytest.raises(ValueError, match="differs in validation"):
            run(**change)


def test_a_generator_is_not_used_up_before_training(tmp_path):
    batches = ((X[:2], Y[:2]) for _ in range(12))
    specs = tf.TensorSpec((2, 6)), tf.TensorSpec((2,), tf.int64)
    model, _ = fit(
        tmp_path,
        tf.data.Dataset.from_generator(lambda: batches, output_signature=specs),
        epochs=1,
        steps_per_epoch=7,
    )
    assert int(model.optimizer.iterations) == 7


def test_a_callbacks_variables_stay_variables(tmp_path):
    class Averaging(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.watched, self.count = self.model.trainable_weights, tf.constant(0)
            self.sums = [keras.Variable(np.zeros(weight.shape, "float32")) for weight in self.watched]

        def on_epoch_end(self, epoch, logs=None):
            self.count += 1
            for total, weight in zip(self.sums, self.watched, strict=True):
                total.assign_add(weight)

    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path / "a", X, Y, epochs=3, callbacks=[Averaging(), stop_before(2)])
    resumed, whole = Averaging(), Averaging()
    fit(tmp_path / "a", X, Y, epochs=3, callbacks=[resumed])
    fit(tmp_path / "b", X, Y, epochs=3, callbacks=[whole])
    assert resumed.count.numpy() == 3 and np.array_equal(resumed.sums[0], whole.sums[0])


def test_a_best_file_whose_score_a_released_folder_lacks_is_kept(tmp_path):
    folder = (Path(__file__).parents[1] / "fixtures" / "training_v1").copy(tmp_path / "run")
    (tmp_path / "best.keras").write_text("the best")
    best = keras.callbacks.ModelCheckpoint(tmp_path / "best.keras", "loss", save_best_only=True)
    with pytest.warns(UserWarning, match="a copy is kept"):
        fit(folder, X, Y, epochs=3, batch_size=11, callbacks=[best])
    assert (tmp_path / "before-resume-best.keras").read_text() == "the best"
