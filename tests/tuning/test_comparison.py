"""`compare`, against the closed form of a linear model."""

import shutil

import keras
import numpy as np
import pytest

import swat_tf
from swat_tf.experiments.comparing import _labelled
from swat_tf.experiments.experiment import describe_failure
from swat_tf.methods import SWAT, Method, Mixed
from swat_tf.results import Comparison
from swat_tf.results.measurement import Measurement
from swat_tf.storage.fingerprint import of_config
from tests.support import distance_to_boundary
from tests.tuning.problem import EPSILON, X, Y, compare, epoch_log, search, snapshot


class Broken(Method):
    default_attack = None

    def loss(self, batch):
        return {"clean": batch.clean.loss / 0.0}


LABELS = ["Broken", "Mixed(warmup=0.0)", "Mixed(warmup=1.0)"]
OPTIONS = {
    "methods": [Broken(), Mixed(warmup=0.0), Mixed(warmup=1.0)],
    "seeds": [3, 4],
    "epsilons": [0.04, 0.02],
}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("comparison")
    with pytest.warns(UserWarning, match=r"Broken, seed \d, failed"):
        return folder, compare(folder, **OPTIONS)


def exact_curve(folder, method, seed, epsilons):
    (path,) = folder.glob(f"runs/*-{of_config(method)[:12]}/seed-{seed}/training/*.weights.h5")
    model = swat_tf.AdversarialModel(keras.Sequential([keras.Input((6,)), keras.layers.Dense(3)]), EPSILON)
    model.build((None, 6))
    model.load_weights(path)
    distances = distance_to_boundary(*model.classifier.get_weights(), X[200:], Y[200:])
    return [np.mean(distances > epsilon) for epsilon in epsilons]


def test_the_table_and_the_curves_equal_the_closed_form(finished):
    folder, result = finished
    assert list(result.table.index) == LABELS and result.epsilons == [0, 0.02, 0.04]
    for label, method in zip(LABELS[1:], OPTIONS["methods"][1:], strict=True):
        exact = np.array([exact_curve(folder, method, seed, result.epsilons) for seed in (3, 4)])
        np.testing.assert_array_equal(result.curves[label], exact)
        row = result.table.loc[label]
        assert row["clean_accuracy"] == pytest.approx(exact[:, 0].mean())
        assert row["robust_accuracy"] == pytest.approx(exact[:, 1].mean())
        assert row["robust_accuracy_std"] == pytest.approx(exact[:, 1].std(ddof=1)) != 0
        assert row["auac"] == pytest.approx(np.trapezoid(exact.mean(axis=0), result.epsilons) / 0.04)
        assert row["clean_accuracy"] > row["fgsm_accuracy"] >= row["robust_accuracy"]
        assert row["training_seconds"] > 0 and row["seeds"] == 2
    assert Comparison.load(folder / "comparison.json").table.equals(result.table)


def test_a_failure_is_in_the_table_and_only_it_is_tried_again(finished, tmp_path, monkeypatch):
    folder, result = finished
    row = result.table.loc["Broken"]
    assert (row["seeds"], row["failed"]) == (0, 2) and np.isnan(row["robust_accuracy"])
    assert row["error"].startswith("TrainingDiverged") and "Broken, seed 3, failed" in repr(result)

    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    log = epoch_log(monkeypatch)
    with pytest.warns(UserWarning, match="Broken"):
        again = compare(tmp_path, **OPTIONS | {"seeds": [4]})
    assert again.records == [run for run in result.records if run.seed == 4] and log == [0]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"test_data": (X[:50], Y[:50])}, "data"),
        ({"epsilon": 0.01}, "epsilon"),
        ({"attacks": "quick"}, "attacks"),
    ],
)
def test_a_folder_of_another_comparison_is_refused_untouched(finished, change, named):
    before = snapshot(finished[0])
    with pytest.raises(ValueError, match=f"differs in {named}"):
        compare(finished[0], **OPTIONS | change)
    with pytest.raises(ValueError, match=r"other work \(comparison\)"):
        search(finished[0])
    assert snapshot(finished[0]) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"methods": ["swat", "swot"]}, "Unknown method 'swot'"),
        ({"methods": "swat"}, "must be a list"),
        ({"seeds": [1, 1]}, "different seeds"),
        ({"test_data": (255 * X, Y)}, "outside the bounds"),
        ({"test_data": X}, "must be a pair"),
        ({"epsilons": [0.5, 8]}, "whole input range"),
        ({"attacks": "fgsm"}, "'standard', 'quick'"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        compare(tmp_path / "new", **change)
    assert not (tmp_path / "new").exists()


def test_methods_that_replay_get_the_same_number_of_updates(closed_form, monkeypatch):
    optimizers = []
    monkeypatch.setattr(
        swat_tf.experiments.comparing._Clock,
        "on_train_end",
        lambda self, _: optimizers.append(self.model.optimizer),
    )
    result = compare(None, methods=["natural", swat_tf.methods.Free(replays=2)], curve=False)
    assert list(result.runs["epochs"]) == [2, 1] and [int(each.iterations) for each in optimizers] == [4, 4]
    assert optimizers[0].get_config()["learning_rate"] == optimizers[1].get_config()["learning_rate"]


def test_labels_tell_methods_apart():
    methods = ["pgd", "pgd", SWAT(weight=1), SWAT(weight=2), Mixed()]
    assert list(_labelled(methods)) == ["pgd", "pgd #2", "SWAT(weight=1)", "SWAT(weight=2)", "Mixed"]
    assert list(_labelled({"mine": SWAT()})) == ["mine"]


def test_editing_a_methods_code_makes_it_another_method():
    def define(source):
        return type("Mine", (Method,), {"loss": eval(source), "__module__": __name__})()

    sources = [f"lambda self, batch: {{'clean': {factor} * batch.clean.loss}}" for factor in (1, 1, 2)]
    first, same, edited = (of_config(define(source)) for source in sources)
    assert first == same != edited


def test_a_failures_text_has_no_absolute_path():
    error = ValueError('File "/home/me/project/model.py", line 3:\n\x1b[1m8/255\x1b[0m is </b>')
    assert describe_failure(error) == 'ValueError: File "model.py", line 3: 8/255 is </b>'


def test_an_edited_attack_is_run_again_on_the_trained_model(tmp_path, monkeypatch):
    class Mine(swat_tf.attacks.Attack):
        def perturb(self, task):
            return task.ball.center

    log = epoch_log(monkeypatch)

    def robust_if_measured(value):
        found = Measurement(clean_accuracy=1.0, fgsm_accuracy=value, robust_accuracy=value)
        monkeypatch.setattr("swat_tf.experiments.measuring.measure", lambda *_: found)
        result = compare(tmp_path, methods=["natural"], attacks=[Mine()], curve=False)
        return result.table.loc["natural", "robust_accuracy"]

    assert robust_if_measured(0.9) == robust_if_measured(0.5) == 0.9
    Mine.perturb = lambda self, task: task.random_start()
    assert robust_if_measured(0.5) == 0.5 and log == [0, 1]
