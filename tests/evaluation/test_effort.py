"""Where an evaluation spends its passes, on a linear model whose every margin is known."""

import numpy as np
import pytest
import tensorflow as tf

import swat_tf
from swat_tf.attacks import APGD, FGSM, PGD, Task
from swat_tf.core.ball import Ball
from swat_tf.evaluation import suites
from swat_tf.session import Session
from tests.support import distance_to_boundary, linear_problem


def watched(attack, weights, biases, x, y):
    """A function from a batch size to the attack's points, and the rows of each batch that the model saw."""
    sizes = []

    def logits(x):
        tf.numpy_function(lambda size: sizes.append(size), [tf.shape(x)[0]], [])
        return x @ weights + biases

    @tf.function(autograph=False)
    def perturb(size):
        ball, labels = Ball(tf.constant(x), "linf", 0.02, 0.0, 1.0), tf.constant(y, tf.int32)
        return attack.perturb(
            Task(logits, ball, labels, tf.constant([1, 2]), stop_early=True, batch_size=size)
        )

    def run(size):
        sizes.clear()
        return perturb(tf.constant(size)).numpy(), list(sizes)

    return run


def test_runs_share_batches_and_find_what_they_would_in_turn():
    weights, biases, x, y = linear_problem(count=40, classes=10)
    run = watched(APGD(100, targets=9, give_up=True), weights, biases, x, y)
    (apart, _), (together, sizes) = run(0), run(100)
    assert max(sizes) == 100
    np.testing.assert_allclose(together, apart, atol=1e-6)
    robust = (together @ weights + biases).argmax(axis=1) == y
    assert np.array_equal(robust, distance_to_boundary(weights, biases, x, y) > 0.02)


def test_a_run_ends_once_its_gradient_promises_no_mistake():
    weights, biases, x, y = linear_problem(classes=2)
    closed = 0.02 / distance_to_boundary(weights, biases, x, y)
    # These are never behind, and the first step takes them as far as they can go.
    rows = (closed > 0.7) & (closed < 0.9)
    _, sizes = watched(APGD(100, targets=1, give_up=True), weights, biases, x[rows], y[rows])(0)
    assert sizes == [rows.sum()] * 4  # The clean examples, the start, and two visits to the best corner.


@pytest.mark.parametrize(
    ("first_step", "focus", "nearest_left_out"),
    [
        # Each mistake lowers the bar, until it is 0.15 below the furthest that was broken.
        (0.7, suites.Focus(0.9), 0.55 / 0.7),
        # No example is near, but the scout breaks some that seemed far.
        (0.3, suites.Focus(2.0, FGSM(step_size=0.5), promising=2.0), 0.15 / 0.3),
        (1e-4, suites.Focus(2.0), 0.0),  # Scores that stay still may be saturated.
    ],
)
def test_a_focused_attack_widens_until_it_finds_nothing(first_step, focus, nearest_left_out, monkeypatch):
    weights, biases, x, y = linear_problem(count=600, classes=2)
    closed = 0.02 / distance_to_boundary(weights, biases, x, y)
    # The nearest are left out, so that the first step alone breaks none.
    x, y, closed = (values[closed < 1 / first_step] for values in (x, y, closed))
    last, attacked, attack = PGD(5), np.zeros(len(x), bool), Session.attack
    stages = [suites.Stage(FGSM(step_size=first_step)), suites.Stage(last, focus=focus)]

    def noted(self, which, examples, threat, **options):
        attacked[examples.indices] |= which is last and threat == self.threat
        return attack(self, which, examples, threat, **options)

    monkeypatch.setitem(suites.SUITES, "standard", lambda: stages)
    monkeypatch.setattr(Session, "attack", noted)
    result = swat_tf.evaluate(lambda x: x @ weights + biases, x, y, epsilon=0.02)
    assert np.array_equal(result.robust, closed < 1)
    assert not attacked[(closed < nearest_left_out) & (first_step * closed > 0.021)].any()
    assert attacked[result.robust & (closed > nearest_left_out + 0.1)].all()
