import functools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from swat_tf import distances

FEATURES = 3
DIRECTIONS = np.linalg.qr(np.random.default_rng(0).normal(size=(FEATURES, FEATURES)))[0]
DISTANCES = {
    "sliced": lambda a, b, labels: distances.squared_sliced_wasserstein(a, b, DIRECTIONS, labels),
    "max-sliced": functools.partial(distances.max_sliced_wasserstein, steps=100),
    "generalized": functools.partial(distances.generalized_sliced_wasserstein, steps=100),
    "transport": lambda a, b, labels: distances.sinkhorn_divergence(a, b, labels=labels),
    "entropic": lambda a, b, labels: distances.sinkhorn_divergence(a, b, labels=labels, form="entropic"),
    "coral": distances.coral,
    "mmd": distances.mmd,
    "paired": lambda a, b, labels: distances.paired_squared_distance(a, b),
}
quick = settings(max_examples=15, deadline=None, derandomize=True, database=None)


@functools.cache
def graph(name):
    """The value and both gradients, traced once for any batch size."""

    @tf.function(input_signature=[tf.TensorSpec([None, FEATURES])] * 2 + [tf.TensorSpec([None], tf.int64)])
    def run(a, b, labels):
        with tf.GradientTape() as tape:
            tape.watch([a, b])
            value = DISTANCES[name](a, b, labels)
        return value, tf.stack(tape.gradient(value, [a, b]))

    return lambda a, b, labels: [found.numpy() for found in run(np.float32(a), np.float32(b), labels)]


@st.composite
def samples(draw):
    """Three samples and their labels. A coarse grid makes ties common."""
    count = draw(st.integers(1, 8))
    points = draw(arrays("int8", (3, count, FEATURES), elements=st.integers(-4, 4), fill=st.nothing())) / 8
    return *points, draw(arrays("int64", count, elements=st.integers(0, 2)))


@pytest.mark.parametrize("name", DISTANCES)
def test_gradient_equals_finite_differences(name):
    random = np.random.default_rng(2)
    pair, labels = random.normal(size=(2, 8, FEATURES)), np.arange(8) % 2
    if name in ("max-sliced", "generalized"):
        # Holding the best direction fixed gives the true gradient only if no projections tie there.
        pair[0, :, 0] = np.linspace(-2, 2, 8)
        pair[1] = pair[0] + 0.1 * pair[1] + [0.5, 0, 0]
    gradient = graph(name)(*pair, labels)[1]
    for step in 1e-3 * random.normal(size=(3, *pair.shape)):
        slope = (graph(name)(*pair + step, labels)[0] - graph(name)(*pair - step, labels)[0]) / 2
        np.testing.assert_allclose(slope, (gradient * step).sum(), atol=3e-6 * np.linalg.norm(gradient))


@pytest.mark.parametrize("name", DISTANCES)
@pytest.mark.parametrize(("count", "scale"), [(1, 1), (1, 1000), (32, 1000), (32, 0)])
def test_finite_on_one_example_huge_logits_and_identical_inputs(name, count, scale):
    a, b = scale * np.random.default_rng(0).normal(size=(2, count, FEATURES))
    for other in (b, a + 0.1, a):
        value, gradient = graph(name)(a, other, np.arange(count) % 2)
        assert np.isfinite(value)
        assert np.isfinite(gradient).all()
    assert value == 0


@pytest.mark.parametrize("name", DISTANCES)
@quick
@given(samples())
def test_zero_on_itself_symmetric_and_not_negative(name, sample):
    a, b, _, labels = sample
    value = graph(name)(a, b, labels)[0]
    assert graph(name)(a, a, labels)[0] == 0
    assert value == pytest.approx(graph(name)(b, a, labels)[0], rel=1e-3, abs=1e-5)
    assert value >= -1e-5 or name == "transport"


@pytest.mark.parametrize("name", ["sliced", "transport", "entropic", "coral", "mmd"])
@quick
@given(samples())
def test_order_within_a_class_does_not_matter(name, sample):
    a, b, _, labels = sample
    shuffled = b.copy()
    for label in set(labels):
        shuffled[labels == label] = b[labels == label][::-1]
    assert graph(name)(a, shuffled, labels)[0] == pytest.approx(graph(name)(a, b, labels)[0], abs=1e-5)


@pytest.mark.parametrize(("name", "power"), [("sliced", 0.5), ("paired", 0.5), ("coral", 1), ("mmd", 1)])
@quick
@given(samples())
def test_triangle_inequality(name, power, sample):
    a, b, c, labels = sample
    direct, first, second = (graph(name)(*pair, labels)[0] ** power for pair in ((a, c), (a, b), (b, c)))
    assert direct <= first + second + 1e-5


@quick
@given(samples())
def test_freer_matchings_cost_less(sample):
    a, b, _, labels = sample
    exact = distances.exact_wasserstein(a, b, labels)
    # The directions are an orthonormal basis, so their mean keeps 1/FEATURES of any squared length.
    chain = [graph("sliced")(a, b, 0 * labels)[0], graph("sliced")(a, b, labels)[0], exact / FEATURES]
    assert (np.diff([*chain, graph("paired")(a, b, labels)[0]]) >= -1e-6).all()
    assert graph("max-sliced")(a, b, labels)[0] <= exact + 1e-6
