"""Training, saving and searching under a threat by name, on several inputs."""

import json

import keras
import numpy as np
import pandas as pd
import pytest
import requests
import tensorflow as tf

import swat_tf
from swat_tf import AdversarialModel, AnyCategory, Change, methods
from swat_tf.attacks import PGD
from swat_tf.serving.server import Server
from tests.support import two_replicas
from tests.tables import problems
from tests.tables.problems import BUDGETS, log_odds

X = problems.payments(64)
Y = (log_odds(X) > 0).astype(int)


def frozen(**options):
    """Its weights never move, so its logs have closed forms."""
    method = methods.get("pgd", warmup=0.0, attack=PGD(2, step_size=1))
    model = AdversarialModel(problems.linear_model(None), BUDGETS, method=method, **options)
    model.compile(keras.optimizers.SGD(0.0))
    return model


def worst_loss(x, y, attacked):
    lead = np.where(y == 1, 1, -1) * log_odds(x) - problems.swing(x, y, BUDGETS) * attacked
    return np.logaddexp(0, -lead).mean()


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return {name: values[index::4] for name, values in X.items()}, Y[index::4]


@pytest.mark.parametrize("form", ["arrays", "dataset", "PyDataset", "two replicas"])
def test_the_training_attack_finds_the_worst_case_of_the_attacked_class_alone(form):
    with two_replicas().scope() if form == "two replicas" else tf.distribute.get_strategy().scope():
        model = frozen(target="good", class_names=["good", "bad"], threshold=0.3)
    # The first batch lacks some categories.
    dataset = tf.data.Dataset.from_tensor_slices((X, Y)).batch(2)
    data = {"dataset": [dataset], "PyDataset": [Batches()]}.get(form, [X, Y])
    logs = model.fit(*data, validation_data=(X, Y), verbose=0).history
    assert logs["loss"] == pytest.approx([worst_loss(X, Y, Y == 1)], rel=1e-4)
    assert logs["accuracy"] == pytest.approx([np.mean((log_odds(X) > np.log(0.3 / 0.7)) == Y)])
    recall = problems.survivors(X, Y, BUDGETS, threshold=0.3)[Y == 1].mean()
    assert logs["val_robust_recall"] == pytest.approx([recall])
    assert logs["val_robust_score"][0] <= recall + 1e-6


@pytest.mark.parametrize("method", ["swat", methods.Free(replays=2), "ssat", "n-fgsm"])
def test_every_kind_of_method_shows_the_model_only_what_the_rules_allow(method, tmp_path):
    class Strict(keras.layers.Layer):
        def call(self, x):
            is_allowed = tf.reduce_all((x[:, 0] == 3) | (x[:, 0] == 5)) & tf.reduce_all(x[:, 1] == 7)
            is_one_hot = tf.reduce_all(tf.sort(x[:, 2:4]) == [0, 1])
            with tf.control_dependencies([tf.Assert(is_allowed & is_one_hot, [x], summarize=40)]):
                return tf.identity(x)

        def compute_output_shape(self, shape):
            return shape

    frame = pd.DataFrame({"n": 3.0, "fixed": 7.0, "c_a": Y, "c_b": 1 - Y, "free": X["amount"] / 100})
    budgets = {"n": Change(down=0, up=3, step=2), "c": AnyCategory(), "free": 0.1}
    classifier = keras.Sequential([keras.Input((5,)), Strict(), keras.layers.Dense(2)])
    model = AdversarialModel(classifier, budgets, method=method)
    model.compile(jit_compile=False)
    before = classifier.get_weights()[0]
    model.fit(frame, Y, epochs=2, validation_split=0.25, verbose=0)
    assert not np.array_equal(before, classifier.get_weights()[0])
    if method == "swat":
        model.save(tmp_path / "model.keras")
        model = keras.saving.load_model(tmp_path / "model.keras", {"Strict": Strict})
        assert swat_tf.evaluate(model, frame, Y, epsilon=budgets, attacks="quick").num_examples == 64


def test_a_saved_model_and_its_export_keep_the_threat_and_the_categories(tmp_path):
    model = frozen(target=0, threshold=0.45)
    model.fit(X, Y, verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.threat == model.threat
    assert loaded.fit(X, Y, verbose=0).history == model.fit(X, Y, verbose=0).history
    np.testing.assert_allclose(loaded.predict(X, verbose=0).ravel(), log_odds(X), atol=1e-4)

    # These examples lack the channel that suits an attacker best.
    x = {name: values[X["channel"] != "shop"] for name, values in X.items()}
    y = Y[X["channel"] != "shop"]
    path = swat_tf.export(loaded, tmp_path / "export")
    result = swat_tf.evaluate(path, x, y, epsilon={"channel": AnyCategory()})
    assert (result.threat.target, result.threat.threshold) == (0, 0.45)
    assert result.robust_recall == problems.survivors(x, y, ["channel"], 0.45)[y == 1].mean() < 1
    with Server(tmp_path / "export", rest_port=0, grpc_port=0) as server:
        served = swat_tf.evaluate(server.grpc_address, x, y, epsilon={"channel": AnyCategory()})
    assert (result.doubts, served.doubts) == ([], ["missing-categories"])
    result.save(tmp_path / "result.json")
    assert repr(swat_tf.results.load(tmp_path / "result.json")) == repr(result)


def test_columns_are_matched_by_name_and_a_server_does_not_tell_them(tmp_path):
    frame = pd.DataFrame({"secret_b": X["amount"] / 200, "secret_a": X["age"] / 70, "secret_c": Y})
    classifier = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    classifier.set_weights([np.array([[0.5], [-0.2], [2.0]]), np.array([-1.0])])
    budgets = {"secret_b": 1.5}
    model = AdversarialModel(classifier, budgets, bounds={"secret_c": (0, 1)})
    model.compile(keras.optimizers.SGD(0.0))
    model.fit(frame, Y, verbose=0)
    scores = frame.to_numpy() @ [0.5, -0.2, 2.0] - 1
    shuffled = frame[["secret_c", "secret_b", "secret_a"]]
    np.testing.assert_allclose(model.predict(shuffled, verbose=0).ravel(), scores, atol=1e-6)

    path = swat_tf.export(model, tmp_path, gradients=True, details={"label_column": "secret_y"})
    record = json.loads((path / "assets.extra" / "swat_tf.json").read_text())
    assert (record["details"]["feature_names"], record["threat"]["epsilon"]) == (list(frame), budgets)
    assert b"secret" not in (path / "saved_model.pb").read_bytes()
    with Server(tmp_path, rest_port=0, grpc_port=0) as server:
        for form, x in (
            (model, frame.to_numpy()),
            (path, shuffled.assign(id=0)),
            (server.rest_address, shuffled),
        ):
            result = swat_tf.evaluate(form, x, Y, epsilon=budgets, attacks=[PGD(5)])
            assert result.robust.tolist() == (np.abs(scores) > 0.75).tolist()
        with pytest.raises(ValueError, match="not the 3 columns"):
            swat_tf.evaluate(server.rest_address, shuffled.assign(id=0), Y, epsilon=budgets)
    with pytest.raises(ValueError, match="by position could mean either"):
        swat_tf.evaluate(path, shuffled, Y, epsilon=[0, 1.5, 0])
    with pytest.raises(ValueError, match=r"takes \['secret_a'\], which the data lacks"):
        swat_tf.evaluate(path, frame.drop(columns="secret_a"), Y, epsilon=budgets)


def test_small_numbers_keep_their_meaning_when_the_validation_data_has_large_ones():
    model, x = frozen(), X | {"day": X["day"] % 100}
    logs = model.fit(x, Y, validation_data=(X, Y), verbose=0).history
    assert logs["loss"] == pytest.approx([worst_loss(x, Y, True)], rel=1e-4)


def test_a_client_sends_several_inputs_by_name(tmp_path):
    swat_tf.export(problems.linear_model(None), tmp_path, examples=X)
    row = {name.lower().replace(" ", "_"): np.ravel(values[0]).tolist() for name, values in X.items()}
    with Server(tmp_path, rest_port=0, grpc_port=0) as server:
        reply = requests.post(f"{server.rest_address}:predict", json={"instances": [row]}, timeout=30).json()
    assert reply["predictions"] == [[pytest.approx(log_odds(X)[0], abs=1e-4)]]


def test_a_search_scores_robust_recall_and_exports_the_threat(tmp_path):
    search = swat_tf.tune(
        problems.linear_model,
        X,
        Y,
        validation_data=(X, Y),
        epsilon={name: BUDGETS[name] for name in ("channel", "age")},
        target=0,
        objective="auac",
        max_trials=1,
        epochs=1,
        directory=tmp_path,
        verbose=False,
    )
    found = search.records[0].measurement
    again = swat_tf.evaluate(search.best_path, *search.validation_data, epsilon=search.threat.epsilon)
    assert found.robust_recall == again.robust_recall == search.trials.loc[0, "robust_recall"]
    assert search.best_score == min(found.auac, found.balanced_auac, found.recall_auac)
    assert swat_tf.results.load(tmp_path / "search.json").threat == search.threat


@pytest.mark.parametrize(
    ("loss", "labels"),
    [
        ("binary_crossentropy", 0.1 + 0.8 * Y),
        ("hinge", 2 * Y - 1),
        ("binary_crossentropy", {"score": Y[:, None].astype(bool)}),
    ],
)
def test_fit_takes_the_labels_that_the_loss_takes(loss, labels):
    x = log_odds(X).astype("float32")[:, None]
    last = keras.layers.Dense(
        1, None if loss == "hinge" else "sigmoid", name="score", kernel_initializer="ones"
    )
    classifier = keras.Sequential([keras.Input((1,)), last])
    model = AdversarialModel(classifier, 0.1, bounds=None, method="natural")
    model.compile(keras.optimizers.SGD(0.0), loss)
    logs = model.fit(x, labels, verbose=0).history
    classifier.compile(loss=loss)
    expected = classifier.evaluate(x, labels["score"] if isinstance(labels, dict) else labels, verbose=0)
    assert (logs["loss"], logs["accuracy"]) == (pytest.approx([expected], rel=1e-4), [1.0])
