"""Stored searches and comparisons of format 1, and how they are shown."""

import copy
import csv
import html
import json
from pathlib import Path

import keras_tuner
import pytest

import swat_tf
from swat_tf.results import Comparison, SearchResult
from swat_tf.results.comparison import Run
from swat_tf.results.measurement import write_csv
from swat_tf.storage import documents, workspace
from swat_tf.tuning import tuner
from swat_tf.tuning.folder import SearchFolder
from tests.support import holds_all_of

FIXTURES = Path(__file__).parents[1] / "fixtures"
SEARCH, COMPARISON = FIXTURES / "search-folder", FIXTURES / "comparison-folder"
NAME = '=1+1,"<script>alert(1)</script>[red]$\\x$\x1b[2J'


def test_a_search_folder_of_format_1_opens():
    result, folder = swat_tf.results.load(SEARCH / "search.json"), SearchFolder(SEARCH)
    stored = json.loads((SEARCH / "search.json").read_text())
    assert (result.best_trial.number, result.best_score) == (stored["best_trial"], stored["best_score"])
    assert folder.trials() == result.records and folder.has_finished(2) and not folder.has_finished(3)
    assert folder.identity["epsilon"] == result.threat.epsilon
    oracle = tuner.make_oracle("bayesian", keras_tuner.Objective("score", "max"), 3, 2, 3, seed=0)
    oracle.folder = folder
    oracle.reload()
    assert [trial.score for trial in oracle.trials.values()] == list(result.trials["score"])


def test_a_comparison_folder_of_format_1_opens():
    result = swat_tf.results.load(COMPARISON / "comparison.json")
    assert holds_all_of(result.to_dict(), json.loads((COMPARISON / "comparison.json").read_text()))
    runs = [
        Run.from_dict(documents.read(path, "comparison run")) for path in sorted(COMPARISON.rglob("run.json"))
    ]
    assert runs == result.records and workspace.Workspace(COMPARISON).identity


@pytest.mark.parametrize(
    ("kind", "path"), [(SearchResult, SEARCH / "search.json"), (Comparison, COMPARISON / "comparison.json")]
)
def test_a_newer_format_is_refused(kind, path, tmp_path):
    (tmp_path / "newer.json").write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2}))
    with pytest.raises(ValueError, match="Upgrade swat-tf"):
        kind.load(tmp_path / "newer.json")


def named_search():
    result = SearchResult.load(SEARCH / "search.json")
    result.records = [
        copy.replace(trial, hyperparameters=trial.hyperparameters | {NAME: NAME, "score": 5})
        for trial in result.records
    ]
    result.records.append(
        copy.replace(result.records[0], number=2, status="failed", score=None, measurement=None, reason=NAME)
    )
    assert list(result.trials["hp/score"]) == [5] * 3
    return result, result.trials, swat_tf.report.write_search, 5


def named_comparison():
    result = Comparison.load(COMPARISON / "comparison.json")
    result.records = [copy.replace(run, method=NAME) for run in result.records]
    result.records.append(Run(method="other", seed=0, epochs=2, error=NAME))
    return result, result.table, swat_tf.report.write_comparison, 1


@pytest.mark.parametrize("make", [named_search, named_comparison])
def test_names_stay_text_in_html_csv_and_the_terminal(make, tmp_path):
    result, table, write_report, charts = make()
    page = write_report(tmp_path / "report.html", result).read_text()
    assert page.count("data:image/svg+xml") == charts and "\x1b" not in page
    for text in (page, result._repr_html_()):
        assert "<script" not in text and "<script>alert(1)</script>[red]" in html.unescape(text)
    assert "\x1b" not in repr(result) and "[red]$\\x$\\x1b[2J" in repr(result)
    write_csv(table, tmp_path / "table.csv")
    with (tmp_path / "table.csv").open(newline="") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert f"'{NAME}" in cells and not any(cell.startswith("=") for cell in cells)
