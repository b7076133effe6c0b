import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog

from swat_tf import classifiers, networks
from swat_tf.attacks import (
    APGD,
    EAD,
    FAB,
    FGSM,
    PGD,
    CarliniWagner,
    DeepFool,
    FiniteDifferences,
    ShrinkingPGD,
    Square,
    Task,
)
from swat_tf.attacks.apgd import _checkpoint_intervals
from swat_tf.attacks.fab import move_onto_plane
from swat_tf.classifiers.traces import Graphs, View
from swat_tf.core.ball import Ball
from swat_tf.core.reach import ball_around
from swat_tf.core.threat import Threat
from swat_tf.tf_compat import onednn, rewriting
from tests.support import distance_to_boundary, linear_model, linear_problem

ATTACKS = [
    FGSM(random_start=True),
    PGD(3, restarts=2, targets=2),
    APGD(6, targets=2, give_up=True),
    FAB(4, targets=2, give_up=True),
    Square(20, give_up=True),
    FiniteDifferences(16, max_cells=6),
    ShrinkingPGD(5, targets=2, give_up=True),
    CarliniWagner(5, search_steps=2, constant=10),
    EAD(5, search_steps=1, constant=10),
    DeepFool(3),
]
each_attack = pytest.mark.parametrize("attack", ATTACKS, ids=lambda attack: attack.name)


def two_layers(x):
    flat = tf.reshape(x, [-1, x.shape[1:].num_elements()])
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(flat.shape[1], 8)), rng.normal(size=(8, 4))
    return tf.tanh(flat @ first.astype("float32")) @ second.astype("float32")


@each_attack
@pytest.mark.parametrize(
    ("norm", "shape"), [("linf", (4, 5, 3)), ("l2", (4, 5, 3)), ("linf", (5,)), ("l2", (3, 4))]
)
def test_attacks_stay_within_budget_and_bounds_by_themselves(attack, norm, shape):
    """`perturb` is called directly: training relies on it without the check that evaluation adds."""
    limits = [tf.TensorSpec(shape)] * 3

    @tf.function(input_signature=[tf.TensorSpec([None, *shape]), *limits], autograph=False)
    def perturb(x, *limits):
        labels = tf.argmax(two_layers(x), axis=1, output_type=tf.int32)
        return attack.perturb(
            Task(two_layers, Ball(x, norm, *limits), labels, tf.constant([1, 2]), stop_early=True)
        )

    @settings(max_examples=12, derandomize=True, deadline=None, database=None)
    @given(
        st.integers(1, 5), st.sampled_from([1e-3, 0.3, 5]), st.booleans(), st.booleans(), st.integers(0, 99)
    )
    def check(count, size, bounded, per_feature, seed):
        rng = np.random.default_rng(seed)
        epsilon = size * (rng.choice([0, 0.5, 1], shape) if per_feature else np.ones(shape))
        lower, upper = rng.uniform(-1, 0, shape).astype("float32"), rng.uniform(0, 1, shape).astype("float32")
        x = np.clip(rng.uniform(-1, 1, (count, *shape)).astype("float32"), lower, upper)
        if not bounded:
            lower, upper = lower - np.inf, upper + np.inf
        found = perturb(x, epsilon.astype("float32"), lower, upper).numpy()
        assert np.all((lower <= found) & (found <= upper))
        assert np.all(found[:, epsilon == 0] == x[:, epsilon == 0])
        moves = (found - x)[:, epsilon > 0] / epsilon[epsilon > 0]
        assert np.all(np.linalg.norm(moves, {"linf": np.inf, "l2": 2}[norm], axis=1) <= 1.001)

    check()


@pytest.mark.parametrize("attack", ATTACKS[:7], ids=lambda attack: attack.name)
def test_attacks_train_under_xla(attack):
    weights, biases, x, y = linear_problem(count=16, classes=2)

    @tf.function(jit_compile=True)
    def perturb(x, labels):
        ball = ball_around(x, Threat(0.1))
        return attack.perturb(
            Task(lambda x: x @ weights + biases, ball, labels, tf.constant([1, 2]), training=True)
        )

    found = perturb(x, y.astype("int32")).numpy()
    before, after = (distance_to_boundary(weights, biases, each, y) for each in (x, found))
    assert np.abs(found - x).max() <= 0.1 + 1e-6
    assert np.mean(before - after) > (0.01 if isinstance(attack, FAB) else 0.05)


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize(
    "attack", [FGSM(), PGD(60), APGD(20), FiniteDifferences()], ids=lambda attack: attack.name
)
def test_generate_goes_on_to_the_highest_loss(attack, norm):
    weights, biases, x, y = linear_problem(classes=2)
    found = attack.generate(linear_model(weights, biases, "softmax"), x, y, epsilon=0.2, norm=norm)
    before, after = (distance_to_boundary(weights, biases, each, y, norm) for each in (x, found))
    np.testing.assert_allclose(before - after, 0.2, rtol=1e-3)


def test_generate_takes_a_dataset():
    weights, biases, x, y = linear_problem()
    model, dataset = linear_model(weights, biases), tf.data.Dataset.from_tensor_slices((x, y)).batch(7)
    from_arrays = PGD(5).generate(model, x, y, epsilon=0.05)
    np.testing.assert_allclose(PGD(5).generate(model, dataset, epsilon=0.05, batch_size=9), from_arrays)


def test_padding_the_batch_keeps_the_short_cuts():
    model = networks.small_cnn((8, 8, 1), 3, filters=[2], units=4)
    classifier = classifiers.load(model)
    classifier.prepare((8, 8, 1))
    x = tf.random.stateless_uniform([3, 8, 8, 1], [0, 0])

    def gradient(logits_of, x):
        return Task(logits_of, ball_around(x, Threat(0.1)), tf.range(3), tf.constant([1, 2])).gradient(x)[1]

    forward = Graphs(classifier, View((8, 8, 1))).forward
    graph = tf.function(lambda x: gradient(forward, x), autograph=False).get_concrete_function(x)
    kinds = {node.op for node in rewriting.all_nodes(graph.graph.as_graph_def())}
    assert ("_MklNativeFusedConv2D" in kinds) == onednn.suits_machine()
    np.testing.assert_allclose(graph(x), gradient(model, x), atol=1e-6)


def test_apgd_has_the_papers_checkpoints():
    assert np.flatnonzero(_checkpoint_intervals(100)).tolist() == [22, 41, 57, 70, 80, 87, 93, 99]


def test_fab_projection_matches_a_linear_program():
    rng = np.random.default_rng(0)
    x, gradient = rng.uniform(0, 1, (2, 1, 30)).astype("float32") - np.float32([0, 0.5])[:, None, None]
    move = move_onto_plane(
        Ball(tf.constant(x), "linf", 0.1, 0.0, 1.0), tf.constant(x), tf.constant(gradient), [[1.5]]
    )
    caps = np.block([[np.eye(30), -np.ones((30, 1))], [-np.eye(30), -np.ones((30, 1))]])
    bounds = [*zip(-x[0], 1 - x[0], strict=True), (0, None)]
    least = linprog(np.eye(31)[30], caps, np.zeros(60), [[*gradient[0], 0]], [1.5], bounds).fun
    assert np.abs(move).max() == pytest.approx(least, rel=1e-2)
    assert np.sum(move * gradient) == pytest.approx(1.5, rel=1e-2)


@each_attack
def test_attacks_survive_keras_serialization(attack):
    copy = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(attack))
    assert (type(copy), vars(copy)) == (type(attack), vars(attack))


@pytest.mark.parametrize(
    "make",
    [lambda: PGD(0), lambda: PGD(2.5), lambda: PGD(step_size=-1), lambda: EAD(rule="l0"), lambda: Square(0)],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(ValueError, match="must be"):
        make()
