import numpy as np
import ot
import pytest
import tensorflow as tf
from scipy.special import logsumexp, xlogy

from swat_tf import distances

RANDOM = np.random.default_rng(0)
A = RANDOM.normal(size=(14, 3))
B = RANDOM.normal(size=(14, 3)) * [1.5, 1, 0.5] + 0.3
LABELS = RANDOM.permutation(np.repeat([0, 1, 2], [8, 5, 1]))
DIRECTIONS = distances.random_directions(6, 3, [1, 2]).numpy().astype("float64")
CLASSES = [label == LABELS for label in range(3)]

sinkhorn = tf.function(distances.sinkhorn_divergence)


def by_class(distance):
    return sum(rows.mean() * distance(A[rows], B[rows]) for rows in CLASSES)


def debiased(transport, a, b):
    return transport(a, b) - (transport(a, a) + transport(b, b)) / 2


def test_sliced_equals_pot():
    def pot(a, b):
        return ot.sliced_wasserstein_distance(a, b, projections=DIRECTIONS.T) ** 2

    assert float(distances.squared_sliced_wasserstein(A, B, DIRECTIONS)) == pytest.approx(pot(A, B))
    assert float(distances.squared_sliced_wasserstein(A, B, DIRECTIONS, LABELS)) == pytest.approx(
        by_class(pot)
    )


def test_large_labels_cost_no_precision():
    a, b = np.float32(A * 1e-6), np.float32(B * 1e-6)
    found = distances.squared_sliced_wasserstein(a, b, DIRECTIONS, LABELS[:, None] + 2**30)
    expected = 1e-12 * distances.squared_sliced_wasserstein(A, B, DIRECTIONS, LABELS)
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_directions_are_uniform_on_the_sphere():
    directions = distances.random_directions(20_000, 3, [0, 1]).numpy()
    np.testing.assert_allclose(np.linalg.norm(directions, axis=1), 1, rtol=1e-6)
    # Archimedes: each coordinate of a uniform point on the 2-sphere is uniform.
    np.testing.assert_allclose(np.sort(directions, axis=0).T, [np.linspace(-1, 1, 20_000)] * 3, atol=0.03)


def test_exact_equals_pot():
    def pot(a, b):
        return ot.emd2([], [], ot.dist(a, b))

    assert distances.exact_wasserstein(A, B) == pytest.approx(pot(A, B))
    assert distances.exact_wasserstein(A, B, LABELS) == pytest.approx(by_class(pot))


@pytest.mark.parametrize("features", [2, 100])
def test_max_sliced_finds_a_shift(features):
    a, shift = np.random.default_rng(1).normal(size=(20, features)), np.linspace(-1, 2, features)
    assert float(distances.max_sliced_wasserstein(a, a + shift)) == pytest.approx(shift @ shift, rel=1e-3)


def test_optimised_directions_match_a_dense_search_by_pot():
    def cubic(x):
        return np.stack([x[:, 0] ** power * x[:, 1] ** (3 - power) for power in range(4)], axis=1)

    for found, (a, b) in [
        (distances.max_sliced_wasserstein(A, B), (A, B)),
        (distances.generalized_sliced_wasserstein(A[:, :2], B[:, :2]), (cubic(A), cubic(B))),
    ]:
        searched = ot.max_sliced_wasserstein_distance(a, b, n_projections=5000, seed=0) ** 2
        assert searched * 0.999 <= found <= searched * 1.02


@pytest.mark.parametrize("form", ["transport", "entropic"])
def test_converged_sinkhorn_equals_pot(form):
    def pot(a, b):
        cost = ot.dist(a, b)
        plan = ot.sinkhorn([], [], cost, 3.0, stopThr=1e-12)
        return (plan * cost).sum() + (form == "entropic") * 3.0 * xlogy(plan, plan * plan.size).sum()

    assert float(sinkhorn(A, B[:9], 3.0, form=form)) == pytest.approx(debiased(pot, A, B[:9]))
    found = sinkhorn(A, B, 3.0, labels=LABELS, form=form, sweeps=400)
    assert float(found) == pytest.approx(by_class(lambda a, b: debiased(pot, a, b)), rel=1e-4)


def test_unconverged_sinkhorn_follows_the_sweeps_of_sat():
    def transport(a, b):
        cost, v = ot.dist(a, b), np.zeros(len(b))
        for _ in range(50):
            u = np.log(1 / len(a)) - logsumexp(v - cost, axis=1)
            v = np.log(1 / len(b)) - logsumexp(u[:, None] - cost, axis=0)
        return (np.exp(u[:, None] + v - cost) * cost).sum()

    found = sinkhorn(np.float32(5 * A), np.float32(5 * B))
    assert float(found) == pytest.approx(debiased(transport, 5 * A, 5 * B), rel=1e-4)


def test_moments_equal_their_formulas():
    def coral(a, b):
        return np.abs(np.cov(a.T, bias=True) - np.cov(b.T, bias=True)).mean() * len(a)

    def mmd(a, b):
        return np.abs(a.mean(axis=0) - b.mean(axis=0)).mean()

    assert float(distances.coral(A, B)) == pytest.approx(coral(A, B))
    assert float(distances.coral(A, B, LABELS)) == pytest.approx(sum(coral(A[c], B[c]) for c in CLASSES))
    assert float(distances.mmd(A, B)) == pytest.approx(mmd(A, B))
    assert float(distances.mmd(A, B, LABELS)) == pytest.approx(by_class(mmd))
    assert float(distances.paired_squared_distance(A, B)) == pytest.approx(((A - B) ** 2).mean())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((A[:, 0], B[:, 0], DIRECTIONS), "count, features"),
        ((A, B[:1], DIRECTIONS), "must match"),
        ((A, B, DIRECTIONS.T), "directions"),
        ((A, B, DIRECTIONS, np.eye(3)[LABELS]), "argmax"),
    ],
)
def test_bad_shapes_are_refused_not_broadcast(arguments, message):
    with pytest.raises(ValueError, match=message):
        distances.squared_sliced_wasserstein(*arguments)


def test_too_many_monomials_are_refused():
    with pytest.raises(ValueError, match="monomials"):
        distances.generalized_sliced_wasserstein(*np.zeros((2, 2, 1000)))
