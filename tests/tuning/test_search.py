"""`tune`, against the closed form of a linear model."""

import gc
import random
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf

import swat_tf
from swat_tf.results import SearchResult
from tests.support import linear_model, score, two_replicas, with_slope
from tests.tuning.problem import (
    BIASES,
    EPSILON,
    WEIGHTS,
    X,
    Y,
    build,
    epoch_log,
    exact_accuracy,
    exact_score,
    search,
    snapshot,
    start,
)

OPTIONS = {"max_trials": 2, "method": "swat", "class_names": ["a", "b", "c"]}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return search(tmp_path_factory.mktemp("search"), **OPTIONS)


def test_trials_start_from_the_default_and_are_scored_at_the_users_epsilon(finished):
    trials = finished.trials
    default = [swat_tf.methods.SWAT().weight, EPSILON, 0.03]
    assert list(trials.loc[0, ["lambda", "training_epsilon", "learning_rate"]]) == default
    exact = [exact_score(finished.model(number), *finished.validation_data) for number in trials.index]
    assert list(trials["score"]) == pytest.approx(exact) and finished.best_score == pytest.approx(max(exact))
    at_its_own = exact_accuracy(finished.model(1), *finished.validation_data, trials["training_epsilon"][1])
    assert at_its_own != exact_accuracy(finished.model(1), *finished.validation_data)
    trained = finished.model(1)
    assert trained.method.weight == trials["lambda"][1] and int(trained.optimizer.iterations) == 4
    assert finished.best_preset.epsilon == finished.best_hyperparameters["training_epsilon"]


def test_the_export_reproduces_its_score_and_records_its_settings(finished):
    stored = SearchResult.load(finished.directory / "search.json")
    rows = stored.held_out_indices
    assert (len(rows), stored.training_examples) == (60, 240)
    assert stored.trials.equals(finished.trials) and np.array_equal(X[rows], finished.validation_data[0])
    result = swat_tf.evaluate(finished.best_path, X[rows], Y[rows], epsilon=EPSILON, attacks="quick")
    assert result.robust_score == finished.best_score
    record = swat_tf.classifiers.load(finished.directory / "best").metadata
    assert (record.threat.epsilon, record.class_names) == (EPSILON, ("a", "b", "c"))
    assert record.details["search"]["hyperparameters"] == finished.best_hyperparameters
    assert record.details["search"]["score"] == finished.best_score


def test_the_same_call_trains_nothing_and_a_longer_one_only_adds(
    finished, tmp_path, monkeypatch, closed_form
):
    shutil.copytree(finished.directory, tmp_path, dirs_exist_ok=True)
    before, log = snapshot(tmp_path / "trials" / "1"), epoch_log(monkeypatch)
    again = search(tmp_path, **OPTIONS)
    assert again.records == finished.records and again.best_path == tmp_path / "best" / "1" and not log
    longer = search(tmp_path, **OPTIONS | {"max_trials": 3})
    assert longer.records[:2] == finished.records and len(longer.records) == 3 and log == [0, 1]
    assert snapshot(tmp_path / "trials" / "1") == before


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"x": X[::-1], "y": Y[::-1]}, "data"),
        ({"epsilon": 0.03}, "epsilon"),
        ({"build": lambda: linear_model(WEIGHTS, BIASES)}, "network"),
        ({"build": lambda: swat_tf.networks.mlp((6,), 3, units=(4,))}, "network"),
        ({"epochs": 3}, "epochs"),
        ({"space": {"lambda": (1, 2)}}, "space"),
        ({"method": swat_tf.methods.SWAT(by_label=False)}, "method"),
    ],
)
def test_a_folder_of_another_search_is_refused_untouched(finished, change, named):
    before = snapshot(finished.directory)
    with pytest.raises(ValueError, match=f"another search: it differs in {named}"):
        search(finished.directory, **OPTIONS | change)
    assert snapshot(finished.directory) == before


def test_a_folder_of_someone_elses_files_is_refused_untouched(tmp_path):
    (tmp_path / "trials.csv").write_text("mine")
    with pytest.raises(ValueError, match="holds other work"):
        search(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["trials.csv"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": 255 * X}, "outside the bounds"),
        ({"y": Y + 1}, "has 3 classes"),
        ({"validation_data": (X[:, :5], Y)}, "shape"),
        ({"epsilon": 0}, "above zero"),
        ({"attacks": [swat_tf.attacks.FGSM()]}, "'quick' or 'standard'"),
        ({"objective": "fgsm_accuracy"}, "'robust_accuracy' or 'auac'"),
        ({"min_clean_accuracy": 85}, "fraction"),
        ({"algorithm": "grid"}, "bayesian, hyperband, random"),
        ({"max_trials": 0}, "at least 1"),
        ({"space": {"weight": 1}}, "It varies: lambda"),
        ({"space": {"training_epsilon": (0.1, 2)}}, "whole input range"),
        ({"details": {"when": object()}}, "fit for JSON"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        search(tmp_path / "new", **change)
    assert not (tmp_path / "new").exists()


def test_a_builder_must_make_a_new_model_each_time(tmp_path):
    model = build()
    with pytest.raises(ValueError, match="same weights twice"):
        search(tmp_path, lambda: model)
    with pytest.raises(ValueError, match="must be a function"):
        search(tmp_path, model)


def test_diverged_and_masking_trials_never_win(tmp_path):
    def build_kind(hp):
        kind = hp.Choice("kind", ["diverges", "masks", "honest"])
        model = linear_model(WEIGHTS, BIASES + (kind == "honest") * np.array([0.4, 0, 0], "float32"))
        front = {
            "diverges": lambda x: x * 1e38 * 2,
            "masks": lambda x: with_slope(lambda _: -1.0)(x),  # The same answers, with the gradient reversed.
            "honest": tf.identity,
        }[kind]
        return keras.Sequential([keras.Input((6,)), keras.layers.Lambda(front), model])

    fixed = {"lambda": 0.5, "training_epsilon": EPSILON, "learning_rate": 1e-6}
    found = search(tmp_path, build_kind, algorithm="random", space=fixed, epochs=1)
    trials = found.trials.set_index("kind")
    assert trials["status"].to_dict() == {"diverges": "failed", "masks": "suspect", "honest": "completed"}
    assert "not finite" in trials["reason"]["diverges"] and np.isnan(trials["score"]["diverges"])
    assert trials["score"]["masks"] > trials["score"]["honest"] == found.best_score
    assert found.best_hyperparameters["kind"] == "honest"


def test_auac_on_two_replicas_with_a_shuffled_dataset_and_a_budget_per_feature(tmp_path):
    budget = np.array([0.02, 0.04, 0, 0.02, 0.01, 0.02])
    dataset = tf.data.Dataset.from_tensor_slices((X[:200], Y[:200])).shuffle(200).batch(32)
    options = {"epsilon": budget, "objective": "auac", "max_trials": 1, "validation_data": (X[200:], Y[200:])}
    strategy = two_replicas()
    found = search(tmp_path, x=dataset, y=None, strategy=strategy, **options)
    assert found.best_model.distribute_strategy is strategy

    weights, biases = found.best_model.classifier.get_weights()
    logits, rows, labels = X[200:] @ weights + biases, np.arange(100), Y[200:]
    reach = np.abs(weights.T[labels][:, None] - weights.T[None]) @ budget
    gaps = logits[rows, labels][:, None] - logits + np.eye(3)[labels]
    grid = [0, 0.25, 0.5, 0.75, 1]
    areas = np.trapezoid([(gaps > multiple * reach).all(axis=1) * 1.0 for multiple in grid], grid, axis=0)
    assert found.best_trial.measurement.auac == pytest.approx(areas.mean())
    assert found.best_score == pytest.approx(score(areas, labels))
    assert search(tmp_path, x=dataset, y=None, **options).records == found.records


def test_a_trial_on_two_replicas_leaves_no_graph_behind(tmp_path, closed_form):
    counts = []

    def count_graphs(*_):
        gc.collect()
        counts.append(sum(issubclass(type(each), tf.Graph) for each in gc.get_objects()))

    strategy = two_replicas()
    search(tmp_path, max_trials=2, epochs=1, method="natural", strategy=strategy, progress=count_graphs)
    assert counts[1] <= counts[0]


def test_with_no_trial_above_the_floor_nothing_is_exported(tmp_path, closed_form):
    with pytest.raises(swat_tf.tuning.NoWinner, match="1 below floor") as raised:
        search(tmp_path, y=np.roll(Y, 1), max_trials=1, min_clean_accuracy=0.9, method="natural")
    assert list(raised.value.search.trials["status"]) == ["below floor"]
    assert (tmp_path / "trials.csv").exists() and not (tmp_path / "best").exists()


def test_a_trial_that_hyperband_promotes_learns_as_if_it_had_never_stopped(tmp_path, closed_form):
    found = search(tmp_path, algorithm="hyperband", epochs=3, max_trials=5, batch_size=16)
    trials = found.trials
    assert list(trials["epochs"]) == [3, 1, 1, 1, 3]
    assert trials["score"][trials["parent"][4]] == trials["score"][1:4].max()

    preset = found.hypermodel.space.preset_for(found.records[4].hyperparameters)
    rest = np.setdiff1d(np.arange(len(X)), found.held_out_indices)
    keras.utils.set_random_seed(0)
    straight = preset.build_model(swat_tf.data.Data((X[rest], Y[rest]), None, bounds=(0, 1)), build(), seed=0)
    preset.fit(straight, X[rest], Y[rest], verbose=0)
    np.testing.assert_array_equal(
        found.model(4).classifier.get_weights()[0], straight.classifier.get_weights()[0]
    )


def test_no_seed_means_a_fresh_one_and_the_users_generators_are_left_alone(tmp_path, closed_form):
    def run(folder, seed):
        keras.utils.set_random_seed(5)
        found = (
            search(tmp_path / folder, seed=seed, max_trials=1, epochs=1, method="natural") if folder else None
        )
        draws = (
            random.random(),
            np.random.rand(),
            float(tf.random.uniform(())),
            float(keras.random.uniform(())),
        )
        return found, draws

    (first, after), (second, _), (resumed, _) = run("a", None), run("b", None), run("a", None)
    assert after == run("", None)[1]
    assert (
        second.seed != first.seed == resumed.seed == swat_tf.results.load(tmp_path / "a" / "search.json").seed
    )
    assert run("c", first.seed)[0].records[0].measurement == first.records[0].measurement


def test_with_no_directory_the_export_lasts_until_the_program_ends(tmp_path):
    code = """import gc, swat_tf.experiments.measuring as measuring
measuring.measure = measure_exactly
path = search(None, max_trials=1, epochs=1, method="natural").best_path
gc.collect()
assert path.is_relative_to(sys.argv[1]) and (path / "saved_model.pb").exists()"""
    assert start(code, tmp_path, TMPDIR=str(tmp_path)).wait(300) == 0
    assert not list(tmp_path.glob("swat-tf-*"))
