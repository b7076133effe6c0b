import json
import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from typer.testing import CliRunner

import swat_tf
from swat_tf.data import held_out
from swat_tf.experiments.setup import for_testing
from swat_tf.storage import exports, fingerprint, workspace
from swat_tf.storage.exports import Metadata
from swat_tf_cli import app, setup
from swat_tf_cli.train import _folder_name
from tests.support import distance_to_boundary, linear_model, linear_problem

WEIGHTS, BIASES, X, Y = linear_problem(count=300, features=5, classes=3)


@pytest.fixture
def table(tmp_path):
    frame = pd.DataFrame(X, columns=list("abcde")).assign(label=np.array(["ant", "bee", "cat"])[Y])
    frame.to_csv(tmp_path / "table.csv", index=False)
    return tmp_path / "table.csv"


def invoke(*arguments):
    return CliRunner().invoke(app, ["train", *map(str, arguments)])


def prepare(folder=None, **options):
    return setup.prepare(setup.Request(**options), folder=folder)


def test_a_users_model_is_exported_and_attacked(tmp_path):
    np.savez(tmp_path / "data.npz", x_train=X[:200], y_train=Y[:200], x_test=X[200:], y_test=Y[200:])
    linear_model(WEIGHTS, BIASES).save(tmp_path / "mine.keras")
    outcome = invoke(
        *("--data", tmp_path / "data.npz", "--model", tmp_path / "mine.keras", "--output", tmp_path / "out"),
        *("--epsilon", "8/255", "--learning-rate", 0, "--epochs", 2, "--json"),
    )
    assert outcome.exit_code == 0, outcome.output
    result = json.loads(outcome.stdout)
    assert result["robust"] == list(distance_to_boundary(WEIGHTS, BIASES, X[200:], Y[200:]) > 8 / 255)
    assert [Path(result["path"])] == list((tmp_path / "out").iterdir()) == [tmp_path / "out" / "1"]


def test_a_second_command_is_told_that_the_folder_is_in_use(tmp_path, table):
    arguments = [
        "--data",
        table,
        "--epsilon",
        "0.02",
        "--epochs",
        "9999",
        "--method",
        "natural",
        "--output",
        tmp_path / "out",
    ]
    command = [Path(sys.executable).parent / "swat-tf", "train", *arguments]
    environment = {name: value for name, value in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as first:
        try:
            lines = [first.stderr.readline() for _ in range(5)]
            second = invoke(*arguments)
        finally:
            first.kill()
    assert [line.split(":")[0] for line in lines] == [
        "Data",
        "Data",
        "Device",
        "Epoch 1/9999",
        "Epoch 2/9999",
    ]
    assert second.exit_code == 1 and "is in use by another run" in second.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "--data and --epsilon"),
        (["--epsilon", "much"], "takes numbers"),
        (["--epsilon", "0.1,0.2"], "shape"),
        (["--epsilon", "0.1", "--method", "swot"], "Unknown method"),
        (["--epsilon", "0.1", "--method", "pgd", "--weight", "1"], "no --weight"),
        (["--epsilon", "0.1", "--bounds", "0,0.5"], "outside the bounds"),
        (["--epsilon", "0.1", "--bounds", "0:1,0"], "LOWEST:HIGHEST"),
        (["--epsilon", "0.1", "--image-shape", "big"], "such as 64x64"),
        (["--epsilon", "0.1", "--label-column", "a"], "whole number"),
        (["--epsilon", "0.1", "--class-names", "ant,ant"], "--class-names must not repeat"),
        (["--epsilon", "0.1", "--model", "missing.keras"], "no model"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(tmp_path, table, arguments, message):
    outcome = invoke("--data", table, "--output", tmp_path / "out", *arguments)
    assert outcome.exit_code == 1
    (line,) = outcome.stderr.splitlines()
    assert message in line
    assert not (tmp_path / "out").exists()


def test_a_table_takes_bounds_per_feature_and_codes_as_classes(tmp_path):
    (tmp_path / "t.csv").write_text("age,debt,label\n" + "20,5,1\n70,900,2\n" * 5)
    job = prepare(data=str(tmp_path / "t.csv"), epsilon="1,0", bounds="18:90,0:inf", class_names="2,1")
    assert job.data.bounds == ([18, 0], [90, np.inf])
    x, y = job.data.train
    assert job.data.num_classes == 2 and np.array_equal(y, x.iloc[:, 0] == 20)


def test_a_later_table_is_read_by_the_recorded_columns(tmp_path):
    (tmp_path / "old.csv").write_text("id,a,b,paid\n" + "k,0.1,0.2,1\nk,0.3,0.4,0\n" * 3)
    (tmp_path / "new.csv").write_text("paid,b,a,id\n1,0.5,0.25,k\n")
    job = prepare(data=str(tmp_path / "old.csv"), epsilon="0.1", label_column="paid", ignore_columns=["id"])
    classifier = swat_tf.classifiers.load(linear_model(WEIGHTS[:2], BIASES))
    classifier.metadata = Metadata(details=job.details)
    x, y = for_testing(classifier, str(tmp_path / "new.csv"))[0].evaluation
    assert (x.to_numpy().tolist(), y.tolist()) == ([[0.25, 0.5]], [1])


def test_photos_are_brought_to_one_size_and_never_scaled_twice(tmp_path):
    for number in range(6):
        folder = tmp_path / "photos" / "ab"[number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (9 + number, 9), "white").save(folder / f"{number}.png")
    photos = {"data": str(tmp_path / "photos"), "epsilon": "8/255"}
    outcome = invoke("--data", photos["data"], "--epsilon", "8/255", "--output", tmp_path / "out")
    assert "Give --image-shape" in outcome.stderr
    assert prepare(**photos, image_shape="8x4").data.input_shape == (8, 4, 3)

    model_file = str(tmp_path / "mine.keras")
    keras.Sequential([keras.Input((4, 4, 3)), keras.layers.Rescaling(1 / 255)]).save(model_file)
    with pytest.raises(ValueError, match="`bounds` 0,255"):
        prepare(**photos, model_file=model_file)
    job = prepare(**photos | {"epsilon": "8"}, model_file=model_file, bounds="0,255")
    assert job.data.train[0].min() == 255


def test_photos_can_be_flipped_and_shifted_and_a_table_cannot(tmp_path, table):
    photos = {"data": "fashion-mnist-sample", "epsilon": "0.1"}
    assert prepare(**photos).preset.augment is False
    assert prepare(**photos, shift=2).preset.augment == swat_tf.presets.Augmentation(flip=False, shift=2)
    outcome = invoke("--data", table, "--epsilon", 0.1, "--flip", "--output", tmp_path / "out")
    assert "--flip and --shift are for images" in str(outcome.exception) + outcome.output


def test_help_does_not_import_tensorflow():
    check = "import sys, swat_tf_cli; sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0


def evaluate(model, data, *options):
    line = ["evaluate", model, "--data", data, "--epsilon", 0, "--json", *options]
    return json.loads(CliRunner().invoke(app, list(map(str, line))).stdout)


def test_nothing_is_published_before_it_has_passed_its_attack(tmp_path, table, monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    output = tmp_path / "out"
    arguments = ("--data", table, "--epsilon", 0.02, "--epochs", 1, "--method", "fast", "--output", output)
    with monkeypatch.context() as patch:
        patch.setattr("swat_tf.experiments.release.evaluate", interrupted)
        assert invoke(*arguments).exit_code != 0
    assert not exports.versions(output)
    failed = invoke(*arguments, "--fail-under", "100%", "--json")
    assert failed.exit_code == 3 and not exports.versions(output)
    assert exports.is_saved_model(Path(json.loads(failed.stdout)["path"]))
    result = json.loads(invoke(*arguments, "--json").stdout)
    assert result["history"] == json.loads(failed.stdout)["history"] and list(output.iterdir()) == [
        output / "1"
    ]
    metadata = swat_tf.classifiers.load(output).metadata
    assert (metadata.class_names, metadata.details["feature_names"]) == (("ant", "bee", "cat"), list("abcde"))
    later = evaluate(output, table)
    assert (later["correct"], later["class_counts"]["examples"]) == (
        result["correct"],
        result["class_counts"]["examples"],
    )


def test_no_change_to_the_table_lets_a_training_row_be_scored(tmp_path, table):
    job = prepare(data=str(table), epsilon="0.1")
    options = {"class_names": job.data.class_names, "details": job.details}
    model = swat_tf.export(linear_model(WEIGHTS, BIASES), tmp_path / "model", **options)
    held = {row.tobytes() for row in job.data.test[0].to_numpy()}
    assert 40 < len(held) < 80

    frame = pd.read_csv(table)
    changed = pd.concat([frame[:250], frame[:1].assign(label="cat")]).sort_values("c")
    changed[changed.columns[::-1]].to_csv(table, index=False)
    x = changed[list("abcde")].to_numpy("float32")
    expected = [number for number, row in enumerate(x) if row.tobytes() in held]
    assert evaluate(model, table)["indices"] == expected
    assert list(swat_tf.evaluate(model, x, changed["label"], epsilon=0).indices) == expected
    assert evaluate(model, table, "--unseen")["num_examples"] == 251
    with pytest.raises(ValueError, match="trained on every one"):
        swat_tf.evaluate(model, *job.data.train, epsilon=0)


def test_the_last_digits_do_not_move_an_example_to_the_other_side():
    levels = np.random.default_rng(0).integers(0, 256, (200, 8, 8, 3)).astype("float32")
    for x, again in ((levels / 255, levels * np.float32(1 / 255)), (X, X.round(7))):
        assert not np.array_equal(x, again)
        np.testing.assert_array_equal(held_out.is_held_out(x, 0.2), held_out.is_held_out(again, 0.2))


def test_an_export_that_holds_out_by_position_fails_the_gate_on_changed_data(tmp_path):
    rule = {"fraction": 0.2, "of": fingerprint.of_arrays([X, Y.astype("int32")])}
    model = swat_tf.export(linear_model(WEIGHTS, BIASES), tmp_path / "model", details={"held_out": rule})
    np.savez(tmp_path / "same.npz", x=X, y=Y)
    np.savez(tmp_path / "changed.npz", x=X[::-1], y=Y[::-1])
    same, changed = (
        evaluate(model, tmp_path / f"{name}.npz", "--fail-under", 0, "--labels")
        for name in ("same", "changed")
    )
    held = np.sort(swat_tf.data.hold_out((np.arange(len(Y)), Y), 0.2)[1][0])
    assert same["gate"]["passed"] and (same["indices"], same["labels"]) == (list(held), list(Y[held]))
    assert not changed["gate"]["passed"] and "may include training examples" in changed["gate"]["reason"]


def test_a_stored_folder_goes_on_with_the_examples_that_it_began_with(tmp_path, table):
    x, y = swat_tf.data.hold_out(swat_tf.data.load(table).train, 0.2)[0]
    with workspace.Workspace(tmp_path / "old").claimed("search", {"data": [fingerprint.of_arrays([x, y])]}):
        job = prepare(data=str(table), epsilon="0.1", folder=tmp_path / "old")
    np.testing.assert_array_equal(job.data.train[0], x)


def test_a_stored_training_folder_keeps_its_name():
    assert _folder_name(setup.Request(data="a.csv", epsilon="0.1"), None, None, 0) == ".training-88c193080300"
