import json
from pathlib import Path

import numpy as np
import pytest
import scipy.stats

import swat_tf
from swat_tf import results
from swat_tf.core.threat import Threat
from tests.support import holds_all_of

FIXTURES = Path(__file__).parents[1] / "fixtures"
MARKUP = "<script>[bold]\x1b[2J"


def evaluation():
    return results.Evaluation(
        threat=Threat(0.1, bounds=(0, np.inf)),
        labels=np.array([0, 0, 1, 1]),
        indices=np.arange(4),
        class_names=("cat", MARKUP),
        warnings=[results.ResultWarning("fgsm-gap", "A message.")],
        suite="quick",
        accuracy_by_attack={"fgsm": 0.5, "apgd-ce": 0.25},
        correct=np.array([True, True, True, False]),
        robust=np.array([True, False, False, False]),
        predictions=np.array([0, 0, 1, 0]),
        adversarial_predictions=np.array([0, 1, 0, 0]),
        adversarial_examples=np.full((4, 2), 0.123456),
    )


@pytest.mark.parametrize(("hits", "count"), [(0, 10), (7, 10), (370, 500), (500, 500)])
def test_intervals_are_wilsons(hits, count):
    expected = scipy.stats.binomtest(hits, count).proportion_ci(method="wilson")
    assert results.interval(hits / count, count) == pytest.approx(tuple(expected))


def test_accuracy_by_class():
    assert evaluation().accuracy_by_class == {
        "cat": {"examples": 2, "clean": 1.0, "robust": 0.5},
        MARKUP: {"examples": 2, "clean": 0.5, "robust": 0.0},
    }


def test_class_names_stay_text():
    text, page = str(evaluation()), evaluation()._repr_html_()
    assert r"<script>[bold]\x1b[2J" in text
    assert "&lt;script&gt;" in page
    assert "<script>" not in page
    assert all("25.0%" in shown and "fgsm-gap" in shown for shown in (text, page))


def test_saving_keeps_everything_but_the_inputs(tmp_path):
    evaluation().save(tmp_path / "result.json")
    loaded = results.Evaluation.load(tmp_path / "result.json")
    assert loaded.to_dict() == evaluation().to_dict()
    assert (loaded.threat, loaded.warnings) == (evaluation().threat, evaluation().warnings)
    assert "0.123456" not in (tmp_path / "result.json").read_text()


@pytest.mark.parametrize(
    ("name", "figure"),
    [
        ("evaluation", "robust_accuracy"),
        ("curve", "auac"),
        ("distortion", "l2"),
        ("certification", "mean_radius"),
    ],
)
def test_stored_results_open(name, figure):
    path = FIXTURES / f"{name}-result.json"
    stored, result = json.loads(path.read_text()), results.load(path)
    assert getattr(result, figure) == stored[figure] > 0
    assert holds_all_of(result.to_dict(labels=True), stored | {"format_version": 2})
    assert str(result).startswith(result.blocks()[0])


@pytest.mark.parametrize("name", ["evaluation", "curve", "distortion", "certification"])
def test_the_figures_are_saved_without_any_examples_label(name, tmp_path):
    result, path = results.load(FIXTURES / f"{name}-result.json"), tmp_path / "result.json"
    result.save(path)
    assert not {"labels", "predictions", "adversarial_predictions"} & set(json.loads(path.read_text()))
    loaded = results.load(path)
    assert loaded.labels is None and str(loaded) == str(result)
    assert loaded.to_dict() == loaded.to_dict(labels=True) == result.to_dict()
    assert swat_tf.report.render(loaded) == swat_tf.report.render(result)
    result.save(path, labels=True)
    assert np.array_equal(results.load(path).labels, result.labels)


def test_a_saved_evaluation_is_gated_by_its_counts():
    result = evaluation()
    result.labels = np.array([0, 0, 0, 1])
    loaded = results.Evaluation.from_dict(result.to_dict())
    assert loaded.robust_score == pytest.approx(1 / 6) and loaded.gate(0.16) and not loaded.gate(0.2)
    with pytest.raises(ValueError, match="labels=True"):
        loaded.include(results.load(FIXTURES / "curve-result.json"))


def test_a_newer_version_is_refused(tmp_path):
    (tmp_path / "new.json").write_text(json.dumps(evaluation().to_dict() | {"format_version": 99}))
    with pytest.raises(ValueError, match="Upgrade"):
        results.load(tmp_path / "new.json")


def test_an_accuracy_is_never_rounded_up_to_all():
    assert [results.display.percent(value) for value in (0.9996, 1, 0.12345)] == ["99.9%", "100.0%", "12.3%"]
