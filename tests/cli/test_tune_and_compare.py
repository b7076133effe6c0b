import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import swat_tf
from swat_tf.data import held_out
from swat_tf_cli import app
from tests.support import distance_to_boundary, linear_model, linear_problem

WEIGHTS, BIASES, X, Y = linear_problem(count=300, features=5, classes=3)
NAMES = ["=ant", "[red]bee", "cat"]


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def printed(*arguments):
    outcome = invoke(*arguments, "--json")
    assert outcome.exit_code == 0, (outcome.output, outcome.exception)
    return json.loads(outcome.stdout)


def test_a_search_on_a_table_exports_a_winner_whose_score_the_command_reproduces(tmp_path):
    frame = pd.DataFrame(X, columns=list("abcde")).assign(label=np.array(NAMES)[Y])
    frame.to_csv(tmp_path / "table.csv", index=False)
    arguments = (
        *("tune", "--data", tmp_path / "table.csv", "--output", tmp_path / "out", "--max-trials", 1),
        *("--epochs", 5, "--method", "mixed", "--range", "lambda=1,2", "--min-clean-accuracy", "50%"),
    )
    search = printed(
        *arguments, "--epsilon", "1/50", "--held-out", 40, "--save-held-out", tmp_path / "held.npz"
    )
    assert search["best_hyperparameters"] == {"lambda": 1, "training_epsilon": 0.02, "learning_rate": 0.01}
    held = held_out.is_held_out(X, 0.2).sum()
    assert (search["training_examples"], search["test"]["winner"]["num_examples"]) == (260 - held, held)
    record = swat_tf.classifiers.load(search["path"]).metadata
    assert (list(record.class_names), record.details["feature_names"]) == (NAMES, list("abcde"))
    again = printed(
        "evaluate", tmp_path / "out" / "best", "--data", tmp_path / "held.npz", "--attacks", "quick"
    )
    assert 0 < again["robust_score"] == search["best_score"] < again["clean_accuracy"]
    page = (tmp_path / "out" / "report.html").read_text()
    assert "On the test set" in page and str(tmp_path) not in page

    refused = invoke(*arguments, "--epsilon", 0.03)
    assert refused.exit_code == 1 and "holds another search" in refused.stderr


def test_a_comparison_of_a_frozen_model_gives_the_closed_form(tmp_path):
    np.savez(tmp_path / "data.npz", x_train=X[:200], y_train=Y[:200], x_test=X[200:], y_test=Y[200:])
    linear_model(WEIGHTS, BIASES).save(tmp_path / "mine.keras")
    arguments = (
        *("compare", "--data", tmp_path / "data.npz", "--model", tmp_path / "mine.keras", "--epsilon", 0.02),
        *("--methods", "natural", "--learning-rate", 0, "--epochs", 1, "--attacks", "quick"),
        *("--output", tmp_path / "out"),
    )
    result = printed(*arguments)
    distances = distance_to_boundary(WEIGHTS, BIASES, X[200:], Y[200:])
    exact = [np.mean(distances > epsilon) for epsilon in result["epsilons"]]
    assert result["runs"][0]["measurement"]["accuracies"] == exact and result["epsilons"][-1] == 0.04
    assert result["table"][0]["robust_accuracy"] == np.mean(distances > 0.02)

    assert f"{np.mean(distances > 0.02):.1%}" in invoke(*arguments, "--export-models").stdout
    (path,) = (tmp_path / "out").glob("runs/Natural-*/seed-0/model")
    assert swat_tf.classifiers.load(path).metadata.threat.epsilon == 0.02
    assert "Accuracy by epsilon" in (tmp_path / "out" / "report.html").read_text()


@pytest.mark.parametrize(
    ("name", "shape"), [("fashion_mnist", (28, 28, 1)), ("svhn", (32, 32, 3)), ("cifar10", (32, 32, 3))]
)
def test_each_definition_starts_from_its_preset(name, shape, tmp_path, monkeypatch):
    """Runs each as far as its first trial, which would take too long here."""

    class Reached(Exception):
        pass

    def train(hypermodel, hp, model, *_, **__):
        raise Reached(hypermodel.space.preset_for(hp.values), model)

    images, labels = (
        np.random.default_rng(0).integers(256, size=(20, *shape), dtype="uint8"),
        np.arange(20) % 10,
    )
    np.savez(tmp_path / "data.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    folder = Path(__file__).parents[2] / "tuning"
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(
        sys, "argv", [name, "--data", str(tmp_path / "data.npz"), "--output", str(tmp_path / "out")]
    )
    monkeypatch.setattr(swat_tf.tuning.SWATHyperModel, "train", train)
    with pytest.raises(Reached) as reached:
        runpy.run_path(folder / f"{name}.py", run_name="__main__")
    (first, model), preset = reached.value.args, swat_tf.presets.get(name.replace("_", "-"))
    assert (first.epsilon, first.epochs, first.optimizer) == (preset.epsilon, preset.epochs, preset.optimizer)
    assert model.classifier.count_params() == swat_tf.networks.build(preset.network, shape, 10).count_params()
