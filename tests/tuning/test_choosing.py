"""How trials are proposed and ranked. Nothing is trained."""

import keras_tuner
import numpy as np
import pytest

import swat_tf
from swat_tf.core.threat import Threat
from swat_tf.results import ResultWarning, SearchResult
from swat_tf.results.measurement import Measurement
from swat_tf.results.trials import Trial
from swat_tf.tuning import tuner
from swat_tf.tuning.folder import SearchFolder
from tests.tuning.problem import build


def ranked(monkeypatch, *trials, floor=None):
    """Judges (clean, robust, warning code) as a search would."""
    scorer = swat_tf.tuning.SWATHyperModel(build, 0.1, min_clean_accuracy=floor).scorer
    records, guidance = [], []
    for number, (clean, robust, code) in enumerate(trials):
        found = Measurement(
            clean_accuracy=clean,
            fgsm_accuracy=clean,
            robust_accuracy=robust,
            predicts_one_class=code == "one-class",
            warnings=[ResultWarning(code, "")] if code else [],
        )
        monkeypatch.setattr("swat_tf.experiments.measuring.measure", lambda *_, found=found: found)
        records.append(
            Trial(number=number, hyperparameters={}, epochs=1, seconds=0, **scorer(None, None)._asdict())
        )
        guidance.append(scorer.guidance(records[-1].status, found))
    settings = {"algorithm": "random", "max_trials": 1, "seed": 0, "training_examples": 1, **scorer.settings}
    result = SearchResult(threat=Threat(0.1), held_out_indices=[0], records=records, **settings)
    assert result.best_trial is None or guidance[result.best_trial.number] == max(guidance)
    return result


@pytest.mark.parametrize("code", ["collapse", "zero-gradients", "one-step-beats-many", "unbounded-accuracy"])
def test_a_suspect_trial_cannot_win_even_alone(monkeypatch, code):
    assert ranked(monkeypatch, (0.9, 0.8, code), (0.7, 0.1, "fgsm-gap")).best_trial.number == 1
    assert ranked(monkeypatch, (0.9, 0.8, code)).best_trial is None


def test_always_answering_with_the_majority_class_wins_only_alone(monkeypatch):
    assert ranked(monkeypatch, (0.9, 0.9, "one-class"), (0.95, 0.6, "")).best_trial.number == 1
    assert ranked(monkeypatch, (0.9, 0.9, "one-class")).best_trial.status == "one class"


def test_the_floor_ties_and_the_pareto_front(monkeypatch):
    trials = [(0.79, 0.75, ""), (0.8, 0.7, ""), (0.85, 0.7, ""), (0.9, 0.5, ""), (0.95, 0.9, "collapse")]
    result = ranked(monkeypatch, *trials, floor=0.8)
    assert result.best_trial.number == 2
    assert list(result.trials["status"]) == ["below floor", "completed", "completed", "completed", "suspect"]
    assert [trial.number for trial in result.pareto_front] == [0, 2, 3]


def make_oracle(algorithm, folder, max_trials):
    oracle = tuner.make_oracle(algorithm, keras_tuner.Objective("score", "max"), max_trials, 9, 1, seed=0)
    oracle.folder = SearchFolder(folder)
    space = keras_tuner.HyperParameters()
    space.Float("x", 0, 1, default=0.1)
    oracle.update_space(space)
    return oracle


def finish(oracle, trial):
    oracle.update_trial(trial.trial_id, {"score": 1 - (trial.hyperparameters["x"] - 0.6) ** 2})
    trial.status = "COMPLETED"
    oracle.end_trial(trial)


def test_a_bayesian_search_of_the_default_length_finds_a_peak(tmp_path):
    oracle = make_oracle("bayesian", tmp_path, 12)
    while (trial := oracle.create_trial("tuner0")).status == "RUNNING":
        finish(oracle, trial)
    tried = np.array([trial.hyperparameters["x"] for trial in oracle.trials.values()])
    assert tried[0] == 0.1 and np.abs(tried[3:] - 0.6).min() < 0.02 < np.abs(tried[:3] - 0.6).min()


@pytest.mark.parametrize("algorithm", ["bayesian", "hyperband", "random"])
def test_a_chief_killed_after_a_trials_end_hands_out_only_the_unfinished(algorithm, tmp_path):
    oracle = make_oracle(algorithm, tmp_path, 3)
    ended, unfinished = oracle.create_trial("tuner0"), oracle.create_trial("tuner1")
    finish(oracle, ended)
    revived = make_oracle(algorithm, tmp_path, 3)
    revived.reload()
    handed = [revived.create_trial(f"tuner{number}") for number in range(3)]
    assert [(trial.trial_id, trial.status) for trial in handed[:2]] == [("1", "RUNNING"), ("2", "RUNNING")]
    assert (
        handed[0].hyperparameters.values == unfinished.hyperparameters.values
        and handed[2].status == "STOPPED"
    )
