"""Time budgets and estimates, on a clock that the tests move."""

import types

import numpy as np
import pytest
import tensorflow as tf

import swat_tf
from swat_tf.core import pacing, progress
from swat_tf.evaluation.runner import SuiteRunner
from swat_tf.results import Evaluation
from tests.support import distance_to_boundary, linear_model, linear_problem

WEIGHTS, BIASES, X, Y = linear_problem(count=400)
X, Y = X[np.argsort(Y)], np.sort(Y)
MODEL, ROBUST = linear_model(WEIGHTS, BIASES), distance_to_boundary(WEIGHTS, BIASES, X, Y) > 0.01


@pytest.fixture
def clock(monkeypatch):
    """Each example takes a second."""
    clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    for module in (pacing, progress):
        monkeypatch.setattr(module, "time", clock)
    clean_logits = SuiteRunner.clean_logits

    def slowly(runner, chunk):
        clock.now += len(chunk.x)
        return clean_logits(runner, chunk)

    monkeypatch.setattr(SuiteRunner, "clean_logits", slowly)
    return clock


def within(seconds, x=X, y=Y, **options):
    return swat_tf.evaluate(MODEL, x, y, epsilon=0.01, attacks="quick", time_budget=seconds, **options)


def test_a_budget_buys_a_fair_sample_attacked_in_full(clock):
    result = within(100)
    assert 96 <= result.num_examples == clock.now <= 100 and result.left_out == 400 - result.num_examples
    assert np.array_equal(result.robust, ROBUST[result.indices]) and result.reliable
    assert np.abs(np.bincount(result.labels) - np.bincount(Y) * result.num_examples / 400).max() <= 1
    assert np.array_equal(result.gallery.clean, X[result.indices[result.gallery.rows]])


def test_with_time_to_spare_every_example_is_in_its_place(clock):
    result = within(1e4)
    assert np.array_equal(result.robust, ROBUST) and not result.left_out


def test_a_few_lucky_examples_pass_no_gate(clock):
    x, y = X[ROBUST & (Y[200] == Y)], Y[ROBUST & (Y[200] == Y)]
    result = Evaluation.from_dict(within(1, x, y).to_dict())
    assert (result.num_examples, result.robust_accuracy) == (4, 1)
    assert result.gate(0.5) and "as low as 51.01%" in result.gate(0.6).reason  # Wilson's bound for 4 of 4.


def test_a_class_that_time_left_out_is_a_doubt(clock):
    rows = [*np.flatnonzero(Y[200] == Y), np.flatnonzero(Y[200] != Y)[0]]
    assert "missing-classes" in within(8, X[rows], Y[rows]).doubts


def test_what_a_budget_cannot_honour_is_refused(tmp_path):
    dataset = tf.data.Dataset.from_tensor_slices((X, Y))
    for call in (lambda: within(0), lambda: within(9, directory=tmp_path), lambda: within(9, dataset, None)):
        with pytest.raises(ValueError, match="`time_budget`"):
            call()


def test_a_long_job_tells_the_time_left_and_a_short_one_is_silent(clock):
    lines = []
    report = progress.Lines(lines.append)
    clock.now = 5  # Tracing, which says nothing of the pace.
    for done in range(1, 41):
        clock.now += 2
        report(done, 300, "Work")
    assert lines == ["Work: 1%, about 10 min left", "Work: 11%, about 9 min left"]


def test_top_k_counts_the_clean_examples():
    ranked = np.argsort(-(X @ WEIGHTS + BIASES), axis=1)
    y = ranked[np.arange(400), np.arange(400) % 4]
    result = swat_tf.evaluate(MODEL, X, y, epsilon=0.01, attacks="quick", top_k=3)
    assert (result.clean_accuracy, result.top_k_accuracy) == (0.25, 0.75) and "clean, top 3" in str(result)
