"""The commands on a table with text, under a threat from a file."""

import json
import subprocess
import sys

import keras
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import swat_tf
from swat_tf.experiments.setup import for_testing
from swat_tf_cli import app, setup

THREAT = 'target = "fine"\n[epsilon]\n"Sum, €" = {down = 2000, up = 0, step = 1000}\n"how/where" = "any"\n'


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The class depends on a large column, a tiny one and a text."""
    folder, rng = tmp_path_factory.mktemp("payments"), np.random.default_rng(0)
    table = pd.DataFrame({"id": range(1500), "Sum, €": rng.integers(0, 50_000, 1500)})
    table["rate"], table["how/where"] = rng.uniform(0, 1e-3, 1500), rng.choice(["<b>app", "wéb"], 1500)
    table["zone"] = rng.choice(["01", "02"], 1500)
    risk = table["Sum, €"] / 50_000 + 1000 * table["rate"] + 0.5 * (table["zone"] == "02")
    table["label"] = np.where(risk > 1.4, "fraud", "fine")
    table.to_csv(folder / "payments.csv", index=False)
    (folder / "threat.toml").write_text(THREAT)
    data = ("--data", folder / "payments.csv", "--threat", folder / "threat.toml", "--text-column", "zone")
    outcome = invoke("train", *data, "--threshold", 0.4, "--output", folder / "model", "--json")
    assert outcome.exit_code == 0, outcome.output
    return folder, table, json.loads(outcome.stdout)


def test_train_builds_a_sound_model_whose_export_takes_the_columns_as_they_are(trained):
    folder, table, result = trained
    assert result["clean_accuracy"] > 0.93
    assert result["robust_recall"] > 0.8
    row = table[table["label"] == "fraud"].sort_values("rate").iloc[-1]
    program = (
        f"import tensorflow as tf; model = tf.saved_model.load({str(folder / 'model' / '1')!r}); "
        f"inputs = dict(sum___=[{row['Sum, €']}.], rate=[{row['rate']}], how_where=['new'], zone=['02']); "
        "scores = model.signatures['serving_default'](**{k: tf.constant(v) for k, v in inputs.items()}); "
        "print(scores['outputs'].numpy().argmax())"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "1\n"


def test_evaluate_scores_the_same_held_out_rows_in_any_order_and_gates_a_class(trained):
    folder, table, expected = trained
    table.iloc[::-1, ::-1].to_parquet(folder / "again.parquet")
    command = ("evaluate", folder / "model", "--data", folder / "again.parquet", "--json")
    threat = ("--threat", folder / "threat.toml", "--threshold", 0.4)
    outcome = invoke(
        *command, *threat, "--fail-under", "fraud=50%", "--report", folder / "r.html", "--gallery"
    )
    assert outcome.exit_code == 0, outcome.output
    result = json.loads(outcome.stdout)
    assert (result["robust"][::-1], result["threshold"]) == (expected["robust"], 0.4)
    page = (folder / "r.html").read_text()
    assert page.index("Robust recall of fraud") < page.index("Robust accuracy")
    assert "down by at most 2,000, in steps of 1,000" in page and "<b>app" not in page

    assert invoke(*command, *threat, "--fail-under", "50%,fine=100%").exit_code == 3
    assert "--threshold too" in invoke(*command, *threat[:2], "--fail-under", "50%").stderr
    padded = table.assign(**{"how/where": table["how/where"] + " "})
    again = swat_tf.evaluate(
        folder / "model", padded, padded["label"], epsilon={"zone": swat_tf.AnyCategory()}
    )
    assert again.indices.tolist() == (1499 - np.array(result["indices"]))[::-1].tolist()
    unstated = invoke(*command, "--epsilon", 1, "--fail-under", "50%")
    assert unstated.exit_code == 1 and "--untargeted" in unstated.stderr


def test_a_table_with_bounds_is_standardised_too(tmp_path):
    (tmp_path / "t.csv").write_text(
        "a,b,label\n" + "".join(f"{i % 7}.5,{999 * i},{i % 2}\n" for i in range(60))
    )
    job = setup.prepare(setup.Request(data=str(tmp_path / "t.csv"), epsilon="0.1,5", bounds="0,inf"))
    scaled = job.build_classifier().layers[1](job.train[0].to_numpy())
    assert np.std(scaled, axis=0) == pytest.approx([1, 1], abs=1e-4)


def test_keras_own_export_of_several_inputs_is_attacked_through_its_softmax(tmp_path):
    inputs = {"kind": keras.Input((1,), dtype="string", name="kind"), "size": keras.Input((1,), name="size")}
    kinds = keras.layers.StringLookup(vocabulary=["a", "b"], output_mode="multi_hot")(inputs["kind"])
    last = keras.layers.Dense(2, "softmax", use_bias=False)
    model = keras.Model(
        inputs, last(keras.ops.concatenate([keras.ops.cast(kinds, "float32"), inputs["size"]], 1))
    )
    last.set_weights([np.array([[0, 0], [0, 0], [0, -200], [0, 1000]])])
    model.export(tmp_path, verbose=False)
    x = pd.DataFrame({"size": [0.25, 0.29, 0.31, 0.9], "kind": "a"})
    budgets = {"size": 0.1, "kind": swat_tf.AnyCategory(among=["b"])}
    result = swat_tf.evaluate(tmp_path, x, [1] * 4, epsilon=budgets, attacks=[swat_tf.attacks.PGD(5)])
    assert (result.robust.tolist(), result.reliable) == ([False, False, True, True], True)


def test_large_labels_are_positions_for_a_model_with_that_many_outputs(tmp_path):
    (tmp_path / "t.csv").write_text("a,label\n0.5,3\n0.25,140\n")
    model = swat_tf.classifiers.load(keras.Sequential([keras.Input((1,)), keras.layers.Dense(150)]))
    assert for_testing(model, str(tmp_path / "t.csv"))[0].evaluation[1].tolist() == [3, 140]
