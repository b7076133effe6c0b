"""`swat-tf evaluate` and `swat-tf certify`, on linear models whose right answers are known."""

import copy
import json
import os
import shutil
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
from swat_tf.core.threat import Threat
from swat_tf.results import Curve, Distortion, Evaluation, ResultWarning
from swat_tf.serving.server import Server
from swat_tf_cli import app, shell
from swat_tf_cli import options as parsing
from tests.support import distance_to_boundary, linear_model, linear_problem, score

WEIGHTS, BIASES, X, Y = linear_problem(count=60, features=5, classes=3)
NAMES = ["zebra", "[red]ant", "moth"]
COLUMNS = list("abcde")
LINF, L2 = (distance_to_boundary(WEIGHTS, BIASES, X, Y, norm) for norm in ("linf", "l2"))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """An export that records L2 0.08, its classes and its columns; the bare model; and the data twice."""
    folder = tmp_path_factory.mktemp("files")
    model = linear_model(WEIGHTS, BIASES)
    model.save(folder / "plain.keras")
    wrapper = swat_tf.AdversarialModel(model, 0.08, norm="l2")
    swat_tf.export(wrapper, folder / "export", class_names=NAMES, details={"feature_names": COLUMNS})
    np.savez(folder / "data.npz", x_test=X, y_test=Y)
    table = pd.DataFrame(X, columns=COLUMNS).assign(label=np.array(NAMES)[Y], id=range(len(X)))
    table[table.columns[::-1]].to_csv(folder / "data.csv", index=False)
    return folder


def invoke(command, model, data, *arguments):
    return CliRunner().invoke(app, [command, *map(str, (model, "--data", data, *arguments))])


def printed(outcome, status=0):
    assert outcome.exit_code == status, (outcome.output, outcome.exception)
    return json.loads(outcome.stdout)


def test_every_figure_equals_the_closed_form_and_a_second_run_resumes(files, tmp_path):
    arguments = (
        *("evaluate", files / "plain.keras", files / "data.npz", "--epsilon", "8/255", "--attacks", "quick"),
        *("--curve", "--distortion", "deepfool", "--json", "--directory", tmp_path / "work"),
    )
    saving = ("--output", tmp_path / "result.json", "--report", tmp_path / "new" / "report.html")
    result = printed(invoke(*arguments, *saving, "--fail-under", "99%"), shell.FAILED_STATUS)

    assert result["robust"] == list(LINF > 8 / 255)
    assert 0 < result["robust_accuracy"] == np.mean(LINF > 8 / 255) < result["clean_accuracy"] == 1
    assert result["complete"] and result["warnings"] == [] and "fgsm" in result["accuracy_by_attack"]
    curve = result["curve"]
    assert (curve["epsilons"][0], curve["epsilons"][-1]) == (0, 16 / 255)
    assert curve["accuracies"] == [np.mean(epsilon < LINF) for epsilon in curve["epsilons"]]
    assert result["minimal_distortion"]["l2"] == pytest.approx(L2.mean(), rel=0.05)
    assert result["gate"]["passed"] is False
    assert json.loads((tmp_path / "result.json").read_text()) == result
    assert swat_tf.results.load(tmp_path / "result.json").robust_accuracy == result["robust_accuracy"]
    page = (tmp_path / "new" / "report.html").read_text()
    assert "Release gate failed" in page and "AUAC" in page and "plain.keras" in page
    assert str(files) not in page and 'class="gallery"' not in page

    def journal():
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "work").rglob("*.npz")}

    before = journal()
    assert printed(invoke(*arguments))["robust"] == result["robust"]
    assert before and journal() == before
    assert "differs in seed" in invoke(*arguments, "--seed", 1).stderr


def test_the_example_gate_reads_the_data_by_the_record_and_shows_no_log_noise(files, tmp_path):
    script = Path(__file__).parents[2] / "examples" / "release_gate.sh"
    expected = np.mean(L2 > 0.08)
    environment = {name: value for name, value in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
    command = [
        script,
        files / "export",
        files / "data.csv",
        f"{score(L2 > 0.08, Y) - 1e-9}",
        "--attacks",
        "quick",
    ]
    command += ["--epsilon", "0.08", "--norm", "l2"]
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)

    assert run.returncode == 0, run.stderr
    assert [line.split(":")[0] for line in run.stderr.splitlines()] == ["Data", "Device", "Report", "Passed"]
    assert run.stdout.startswith(f"Robust accuracy {expected:.1%}") and "[red]ant" in run.stdout
    result = swat_tf.results.load(tmp_path / "robustness" / "result.json")
    assert result.threat == Threat(0.08, "l2") and list(result.robust) == list(L2 > 0.08)


def test_a_served_model_that_runs_out_of_queries_never_passes(files, tmp_path):
    (tmp_path / "headers").write_text("Authorization: Bearer hunter2\n")
    with Server(files / "export", rest_port=0, grpc_port=0) as server:
        outcome = invoke(
            *(
                "evaluate",
                server.rest_address,
                files / "data.csv",
                "--json",
                "--query-budget",
                600,
                *("--epsilon", 0.08, "--norm", "l2"),
                "--curve",
            ),
            *(
                "--header",
                f"@{tmp_path / 'headers'}",
                "--fail-under",
                0,
                "--report",
                tmp_path / "report.html",
            ),
        )
    result = printed(outcome, shell.FAILED_STATUS)
    assert result["clean_accuracy"] == 1 and not result["complete"] and result["queries"] <= 600
    assert "query-budget" in outcome.stderr and "incomplete" in outcome.stderr
    everything = outcome.output + (tmp_path / "report.html").read_text()
    assert "hunter2" not in everything and "127.0.0.1" not in everything


def test_certified_radii_are_just_under_the_true_distance(files, tmp_path):
    outcome = invoke(
        *("certify", files / "export", files / "data.csv", "--sigma", "1/10", "--draws", 20_000, "--json"),
        *(
            "--max-examples",
            12,
            "--fail-under",
            "100%",
            "--radius",
            0.2,
            "--report",
            tmp_path / "report.html",
        ),
    )
    result = printed(outcome, shell.FAILED_STATUS)
    truth = L2[result["indices"]]
    assert len(truth) == 12 and np.all(result["radii"] <= truth)
    assert np.mean(result["radii"]) > 0.7 * truth.mean()
    assert "Certified accuracy at radius 0.2" in outcome.stderr
    assert "Release gate failed" in (tmp_path / "report.html").read_text()


@pytest.fixture
def images(tmp_path):
    """Large colour pictures of two of three classes, and a model of 4×4 grey levels from 0 to 255."""
    for name, level in (("bright", 250), ("mid", 128)):
        (tmp_path / "images" / name).mkdir(parents=True)
        Image.new("RGB", (9, 7), (level,) * 3).save(tmp_path / "images" / name / "1.png")
    model = keras.Sequential([keras.Input((4, 4, 1)), keras.layers.Flatten(), keras.layers.Dense(3)])
    model.set_weights([np.tile([0, 1, 2], (16, 1)) / 16, np.array([0, -64, -256])])
    return model, tmp_path / "images"


def test_image_files_get_the_recorded_shape_range_and_class_order(images, tmp_path):
    model, folder = images
    wrapper = swat_tf.AdversarialModel(model, 8, bounds=(0, 255))
    path = swat_tf.export(wrapper, tmp_path / "export", class_names=["dark", "mid", "bright"])
    result = printed(invoke("evaluate", path, folder, "--epsilon", 0, "--json", "--labels"))
    assert result["labels"] == result["predictions"] == [2, 1]


def test_a_folder_that_lacks_a_class_needs_the_order(images, tmp_path):
    model, folder = images
    model.save(tmp_path / "model.keras")
    arguments = ("evaluate", tmp_path / "model.keras", folder, "--epsilon", 0, "--bounds", "0,255", "--json")
    refused = invoke(*arguments)
    assert refused.exit_code == 1 and "2 classes and the model has 3" in refused.stderr
    result = printed(invoke(*arguments, "--class-names", "dark, mid, bright", "--labels"))
    assert result["labels"] == result["predictions"] == [2, 1]

    (folder / "bright").rename(folder / "10")
    (folder / "mid").rename(folder / "9")
    shutil.copytree(folder / "9", folder / "8")
    assert "as text and as numbers" in invoke(*arguments).stderr


def test_one_of_several_outputs_is_picked(files, tmp_path):
    inputs = keras.Input((5,))
    scores = linear_model(WEIGHTS, BIASES)(inputs)
    keras.Model(inputs, {"other": -scores, "scores": scores}).save(tmp_path / "two.keras")
    arguments = ("evaluate", tmp_path / "two.keras", files / "data.npz", "--epsilon", 0, "--json")
    assert "--model-output" in invoke(*arguments).stderr
    assert printed(invoke(*arguments, "--model-output", "scores"))["clean_accuracy"] == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("evaluate missing data.npz", "no model at"),
        ("evaluate plain.keras data.npz", "records no epsilon"),
        ("evaluate export data.npz --norm linf", "Give --epsilon too"),
        ("evaluate plain.keras data.npz --epsilon 8", "whole input range"),
        ("evaluate plain.keras data.npz --epsilon 0.1 --epsilons 0.5,2", "whole input range"),
        ("evaluate plain.keras data.npz --epsilon 0.1 --bounds 0,0.5", "true range as --bounds"),
        ("evaluate plain.keras data.npz --epsilon 0.1 --transfer-from missing", "no model at"),
        ("evaluate plain.keras data.npz --epsilon 0.1 --query-budget 5", "don't apply"),
        ("evaluate export data.npz --epsilon eight", "takes numbers"),
        ("evaluate export data.npz --header hunter2", "'Name: value'"),
        ("evaluate export data.npz --fail-under 70", "with its sign"),
        ("evaluate export data.npz --report data.npz/report.html", "can't be written"),
        ("evaluate export data.npz --report export", "is a folder"),
        ("evaluate export data.npz --report data.npz", "would overwrite"),
        ("certify export data.npz --sigma 0", "--sigma"),
        ("certify export data.npz --sigma 0.1 --alpha 2", "--alpha"),
        ("certify export data.npz --sigma 0.1 --fail-under 0.5", "go together"),
        ("certify export data.npz --sigma 0.1 --fail-under 0.5 --radius 1", "no radius can pass"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(files, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(files)
    outcome = invoke(*arguments.split(), "--output", tmp_path / "a" / "b.json", "--directory", tmp_path / "c")
    assert (outcome.exit_code, outcome.stdout) == (1, "")
    assert len(outcome.stderr.splitlines()) == 1 and cause in outcome.stderr
    assert "hunter2" not in outcome.stderr and not list(tmp_path.iterdir())


def test_a_missing_extra_is_named_before_the_model_is_opened(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    outcome = invoke("evaluate", "missing", "missing", "--report", tmp_path / "report.html")
    assert outcome.exit_code == 1 and 'pip install ".[report]"' in outcome.stderr


def test_wrong_usage_has_its_own_status():
    assert invoke("evaluate", "model", "data", "--attacks", "fgsm").exit_code == 2 != shell.FAILED_STATUS


def test_thresholds():
    assert [parsing.threshold(text) for text in ("0.7", "70%", "0.7%", "100%")] == [0.7, 0.7, 0.007, 1]
    for text in ("1", "1.0", "70", "101%", "-0.1", "nan", ""):
        with pytest.raises(ValueError, match="--fail-under"):
            parsing.threshold(text)


@pytest.fixture
def seven_of_ten():
    zeros = np.zeros(10, int)
    return Evaluation(
        threat=Threat(0.1),
        suite="quick",
        accuracy_by_attack={},
        correct=zeros == 0,
        robust=np.arange(10) < 7,
        **dict.fromkeys(("labels", "indices", "predictions", "adversarial_predictions"), zeros),
    )


@pytest.mark.parametrize(
    ("least", "code", "allowed", "complete", "passes"),
    [
        (0.7, None, (), True, True),
        (0.7001, None, (), True, False),
        (0.7, "fgsm-gap", (), True, True),
        (0.7, "black-box-beats-white-box", (), True, False),
        (0.7, "a-future-warning", (), True, False),
        (0.7, "random-outputs", ["random-outputs"], True, True),
        (0.0, "no-gradients", ["no-gradients"], False, False),
    ],
)
def test_the_gate(seven_of_ten, least, code, allowed, complete, passes):
    warnings = [ResultWarning(code, "")] if code else []
    result = copy.replace(seven_of_ten, warnings=warnings, complete=complete)
    shared = {
        name: getattr(result, name)
        for name in ("threat", "labels", "indices", "correct", "warnings", "complete")
    }
    seven_of_ten.include(
        Distortion(**shared, attack="", success=result.labels > 0, distances=np.ones((10, 3)))
    )
    for each in (result, seven_of_ten):
        assert each.gate(least, allowed).passed is passes
        headline = repr(each).splitlines()[0]
        assert (
            each.reliable
            is each.to_dict()["reliable"]
            is ("doubt" not in headline and "not established" not in headline)
        )
        assert each.reliable is bool(each.gate(0))


def test_a_common_class_cannot_carry_the_gate(seven_of_ten):
    result = copy.replace(seven_of_ten, labels=np.arange(10) // 6)
    assert (result.robust_accuracy, result.balanced_robust_accuracy) == (0.7, 0.625)
    assert result.gate(0.625) and "62.50% as a mean over the classes, under 63%" in result.gate(0.63).reason
    assert result.to_dict()["balanced_robust_accuracy"] == 0.625
    # Nor can a rare one.
    result = copy.replace(seven_of_ten, labels=np.sign(np.arange(10)))
    assert result.balanced_robust_accuracy > 0.8 and not result.gate(0.71)


@pytest.mark.parametrize(("given", "missing"), [((), "--epsilon"), (("--epsilon", 0.1), "--norm")])
def test_an_export_cannot_choose_its_own_gate(files, given, missing):
    outcome = invoke("evaluate", files / "export", files / "data.csv", "--fail-under", 0, *given)
    assert outcome.exit_code == 1 and missing in outcome.stderr


def test_mistakes_that_the_curve_or_the_distortion_found_within_epsilon_count(seven_of_ten):
    shared = {name: getattr(seven_of_ten, name) for name in ("threat", "labels", "indices", "correct")}
    survives = np.ones((10, 2), bool)
    survives[0], survives[:, 1] = False, False
    curve = Curve(
        **shared | {"threat": Threat(0.2)},
        epsilons=[0.1, 0.2],
        suite="quick",
        protocol="worst-case",
        robust=survives,
    )
    distances = np.full((10, 3), np.nan)
    distances[1:3] = [[1, 0.5, 0.09], [1, 0.5, 0.11]]
    distortion = Distortion(**shared, attack="", success=distances[:, 0] > 0, distances=distances)
    seven_of_ten.include(distortion)
    seven_of_ten.include(curve)
    assert seven_of_ten.robust_accuracy == curve.accuracies[0] == 0.5
    assert repr(seven_of_ten).startswith("Robust accuracy 50.0%") and "1 more" in seven_of_ten.notes[1]


def test_a_curve_that_runs_out_of_queries_fails_the_gate(files, monkeypatch):
    def out_of_queries(*_, **__):
        raise swat_tf.classifiers.QueryBudgetExceeded("None are left.")

    monkeypatch.setattr("swat_tf.experiments.release.accuracy_curve", out_of_queries)
    options = ("--epsilon", 0, "--epsilons", 0.1, "--json", "--fail-under", 0, "--norm", "l2")
    result = printed(invoke("evaluate", files / "export", files / "data.csv", *options), shell.FAILED_STATUS)
    assert not result["complete"] and not result["gate"]["passed"]


def test_a_model_of_any_size_takes_an_image_shape(images, tmp_path):
    _, folder = images
    Image.new("RGB", (5, 5), "white").save(folder / "bright" / "2.png")
    model = keras.Sequential([keras.Input((None, None, 3)), keras.layers.GlobalAveragePooling2D()])
    model.add(keras.layers.Dense(2))
    model.set_weights([np.tile([1, 0], (3, 1)), np.array([0, 2])])
    model.save(tmp_path / "model.keras")
    arguments = ("evaluate", tmp_path / "model.keras", folder, "--epsilon", 0, "--json")
    assert "--image-shape" in invoke(*arguments).stderr
    assert printed(invoke(*arguments, "--image-shape", "4x4x3", "--labels"))["predictions"] == [0, 0, 1]
