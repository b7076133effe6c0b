"""Each method's loss, perturbation and state, against a NumPy statement of its formula."""

import numpy as np
import ot
import pytest
import tensorflow as tf
from scipy.special import softmax

from swat_tf import distances, methods
from swat_tf.attacks import Task
from swat_tf.core import seeds
from swat_tf.core.reach import ball_around
from swat_tf.core.threat import Threat
from tests.support import distance_to_boundary, linear_problem

rng = np.random.default_rng(0)
COUNT, CLASSES = 12, 4
Y = np.arange(COUNT) % CLASSES
OWN = np.eye(CLASSES, dtype=bool)[Y]
Z, Z_ADV = (0.4 * rng.normal(size=(2, COUNT, CLASSES))).astype("float32")
P, P_ADV = softmax(Z, axis=1), softmax(Z_ADV, axis=1)
FEATURES = rng.normal(size=(COUNT, 5)).astype("float32")
CE, CE_ADV = -np.log(P[OWN]).mean(), -np.log(P_ADV[OWN]).mean()
KL = (P * np.log(P / P_ADV)).sum(axis=1)


def prepared(name, **options):
    method = methods.get(name, **options)
    method.build_state((3,), CLASSES, [5])
    passes = {
        name: methods.Pass(tf.constant(loss), tf.constant(logits), [tf.constant(FEATURES)])
        for name, loss, logits in [("clean", CE, Z), ("adversarial", CE_ADV, Z_ADV)]
    }
    return method, methods.Batch(
        lambda: (tf.constant(Y, tf.int32), None), seeds.fold(0), None, None, passes.get
    )


def total(method, batch):
    return float(sum(method.loss(batch).values()))


def sliced(groups):
    directions = distances.random_directions(10, CLASSES, seeds.fold(0)).numpy()
    a, b = Z @ directions.T, Z_ADV @ directions.T
    return sum(((np.sort(a[g], 0) - np.sort(b[g], 0)) ** 2).sum() for g in groups) / a.size


def transport(a, b):
    return ot.sinkhorn2(np.ones(COUNT) / COUNT, np.ones(COUNT) / COUNT, ot.dist(a, b), 1.0)


def squared_distances(points, centers):
    return ((points[:, None] - centers) ** 2).sum(axis=2)


FORMULAS = {
    "swat": lambda: CE_ADV + 0.5 * sliced(OWN.T),
    "swat-paper": lambda: CE + CE_ADV + 0.5 * sliced([slice(None)]),
    "swat-star-paper": lambda: CE + CE_ADV + 0.5 * sliced(OWN.T),
    "natural": lambda: CE,
    "mixed": lambda: (CE + CE_ADV) / 2,
    "alp": lambda: (CE + CE_ADV) / 2 + 0.5 * np.mean((Z - Z_ADV) ** 2),
    "trades": lambda: CE + 6 * KL.mean(),
    "mart": lambda: CE_ADV + np.mean(-np.log(1.0001 - (P_ADV * ~OWN).max(axis=1)) + 5 * (1 - P[OWN]) * KL),
    **dict.fromkeys(["pgd", "free", "fast", "ssat", "n-fgsm", "gaussian"], lambda: CE_ADV),
}


def test_every_name_has_a_formula_here():
    assert set(methods.NAMES) == {*FORMULAS, "sat", "atda", "pc"}


@pytest.mark.parametrize("name", FORMULAS)
def test_loss(name):
    assert total(*prepared(name)) == pytest.approx(FORMULAS[name](), rel=1e-5)


def test_sat_loss():
    def authors_transport(a, b):
        cost, u, v = squared_distances(a.astype("float64"), b), np.zeros(COUNT), np.zeros(COUNT)
        for _ in range(50):
            u, before = -np.log(COUNT * np.exp(v - cost).sum(axis=1)), u
            v = -np.log(COUNT * np.exp(u[:, None] - cost).sum(axis=0))
            if np.abs(u - before).sum() < 0.1:
                break
        return (np.exp(u[:, None] + v - cost) * cost).sum()

    for cost, tolerance in [(authors_transport, 1e-4), (transport, 5e-3)]:
        expected = CE_ADV + cost(Z, Z_ADV) - (cost(Z, Z) + cost(Z_ADV, Z_ADV)) / 2
        assert total(*prepared("sat")) == pytest.approx(expected, rel=tolerance)


def test_atda_loss_and_centers():
    method, batch = prepared("atda")
    centers = rng.normal(size=(CLASSES, CLASSES))
    method.centers.assign(centers)
    both, labels = np.concatenate([Z, Z_ADV]), np.tile(Y, 2)
    coral = np.abs(COUNT * (np.cov(Z.T, bias=True) - np.cov(Z_ADV.T, bias=True))).mean()
    mmd = np.abs(Z.mean(axis=0) - Z_ADV.mean(axis=0)).mean()
    margin = np.mean(
        [
            np.log1p(np.exp(np.abs(z - centers[y]).sum() - np.abs(z - centers[k]).sum()))
            for z, y in zip(both, labels, strict=True)
            for k in set(range(CLASSES)) - {y}
        ]
    )
    assert total(method, batch) == pytest.approx(CE + CE_ADV + (coral + mmd + margin) / 3, rel=1e-5)
    moved = [
        c - 0.1 * (c - both[labels == j]).sum(0) / (1 + np.sum(labels == j)) for j, c in enumerate(centers)
    ]
    np.testing.assert_allclose(method.update(batch)[0][1], moved, atol=1e-6)


def test_pc_loss_and_prototypes():
    method, batch = prepared("pc", repulsion=0.1)
    a, b = method.attractors[0].numpy(), method.repellers[0].numpy()
    expected = (
        CE + squared_distances(FEATURES, a)[OWN].mean() - 0.1 * squared_distances(FEATURES, b)[~OWN].mean()
    )
    assert total(method, batch) == pytest.approx(expected, rel=1e-5)
    (_, new_a), (_, new_b) = method.update(batch)
    for k in range(CLASSES):
        np.testing.assert_allclose(
            new_a[k], a[k] - 0.5 * 2 * (a[k] - FEATURES[k == Y]).sum(0) / COUNT, atol=1e-5
        )
        push = 2 * (b[k] - FEATURES[k != Y]).sum(0) / (COUNT * (CLASSES - 1))
        np.testing.assert_allclose(new_b[k], b[k] + 0.1 * push, atol=1e-5)


WEIGHTS, BIASES, INPUTS, LABELS = linear_problem(count=500, features=6, classes=2)
UPHILL = np.sign(WEIGHTS.T[1 - LABELS] - WEIGHTS.T[LABELS])


def perturbation(name, labels=LABELS):
    method = methods.get(name)
    ball = ball_around(tf.constant(INPUTS), Threat(0.05))
    task = Task(
        lambda x: x @ WEIGHTS + BIASES, ball, tf.constant(labels, tf.int32), seeds.fold(0), training=True
    )
    attack = method.attack_in_force.perturb if method.attack_in_force else lambda task: task.ball.center
    noise = ball.noise(task.seed).numpy()
    return method.perturb(methods.Shard(task, attack, None, None)).numpy() - INPUTS, noise


def test_single_step_perturbations():
    fast, noise = perturbation("fast")
    np.testing.assert_allclose(fast, np.clip(noise + 1.25 * 0.05 * UPHILL, -0.05, 0.05), atol=1e-6)
    np.testing.assert_allclose(perturbation("n-fgsm")[0], 2 * noise + 0.05 * UPHILL, atol=1e-6)
    # ATDA attacks the predicted class, whatever the labels say.
    np.testing.assert_allclose(perturbation("atda", 1 - LABELS)[0], 0.05 * UPHILL, atol=1e-6)
    assert perturbation("gaussian")[0].std() == pytest.approx(0.25, rel=0.05)


def test_trades_reaches_a_corner_that_maximises_the_divergence():
    found, _ = perturbation("trades")
    np.testing.assert_allclose(
        found, 0.05 * UPHILL * np.sign((found * UPHILL).sum(1, keepdims=True)), atol=1e-6
    )


def test_ssat_stops_at_the_first_checkpoint_that_fools():
    fast, noise = perturbation("fast")
    fooled = [
        distance_to_boundary(WEIGHTS, BIASES, INPUTS + d, LABELS) <= 0
        for d in (noise, fast / 3, 2 * fast / 3)
    ]
    scale = np.select(fooled, [0, 1 / 3, 2 / 3], 1)
    assert len(set(scale)) == 4
    np.testing.assert_allclose(perturbation("ssat")[0], scale[:, None] * fast, atol=1e-6)
