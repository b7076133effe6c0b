import keras
import numpy as np
import pytest
import tensorflow as tf

from swat_tf.optimizers import DECAY_PER_WEIGHT, Muon, ScheduledMuon

rng = np.random.default_rng(0)


def orthogonalised(gradient):
    """What three Newton-Schulz steps do to each singular value, through NumPy's SVD."""
    matrix = gradient.reshape(-1, gradient.shape[-1]).astype("float64")
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(3):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return 0.2 * np.sqrt(max(matrix.shape)) * (left * values @ right).reshape(gradient.shape)


def variable(name, shape, fill=0.0):
    return keras.Variable(np.full(shape, fill, "float32"), name=name)


@pytest.mark.parametrize("shape", [(3, 3, 4, 8), (1, 1, 8, 64), (5, 2, 10), (12, 10), (400, 100)])
@pytest.mark.parametrize("rank", [None, 2])
def test_a_kernel_moves_along_its_orthogonalised_nesterov_momentum(shape, rank):
    kernel, head = variable("kernel", shape), variable("kernel", (2, 2))
    optimizer = keras.optimizers.deserialize(keras.optimizers.serialize(Muon(0.1)))
    rows, inner = np.prod(shape[:-1]), rank or 500
    momentum, expected = 0.0, 0.0
    for _ in range(2):
        gradient = np.float32(rng.normal(size=(rows, inner)) @ rng.normal(size=(inner, shape[-1])))
        optimizer.apply([tf.reshape(gradient, shape), tf.ones((2, 2))], [kernel, head])
        momentum = 0.9 * momentum + gradient
        expected -= 0.1 * orthogonalised(gradient + 0.9 * momentum)
    np.testing.assert_allclose(kernel.numpy(), expected.reshape(shape), atol=2e-4)


def test_the_last_kernel_and_what_is_no_matrix_get_keras_s_adam():
    def layers():
        shapes = {"embeddings": (9, 4), "alpha": (4, 4), "bias": (4,)}
        others = [variable(name, shape) for name, shape in shapes.items()]
        return [
            variable("kernel", (3, 3, 4, 1)),
            variable("kernel_of_mine", (4, 4)),
            *others,
            variable("kernel", (4, 3)),
        ]

    ours, theirs = layers(), layers()
    muon, adam = Muon(exclude_layers=["mine"]), keras.optimizers.Adam(0.005, beta_2=0.99)
    for _ in range(3):
        gradients = [tf.constant(rng.normal(size=each.shape), "float32") for each in ours]
        muon.apply(gradients, ours)
        adam.apply(gradients, theirs)
    for one, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(one.numpy(), other.numpy(), atol=1e-7)


def test_weight_decay_follows_the_scheduled_rate_and_spares_what_is_excluded():
    weights = [variable(name, (2, 2), 1.0) for name in ("kernel", "kernel_spared", "kernel")]
    optimizer = ScheduledMuon(0.1, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_names=["spared"])
    optimizer.build(weights)
    optimizer.plan(650, 1000)
    optimizer.apply([tf.zeros((2, 2))] * 3)
    assert [float(each[0, 0]) for each in weights] == pytest.approx([1 - 0.5 * 0.1 * 0.5, 1, 1])


def test_decay_grows_with_each_pass_and_spares_pretrained_kernels():
    drawn = keras.initializers.GlorotUniform(0)((100, 50)).numpy()
    learnt = drawn + np.float32(0.05 * rng.normal(size=(100, 5)) @ rng.normal(size=(5, 50)))
    weights = [keras.Variable(value, name="kernel") for value in (drawn, learnt, drawn)]
    optimizer = ScheduledMuon(0.1)
    optimizer.build(weights)
    optimizer.plan(100, 1000)
    for _ in range(3):
        optimizer.count_pass(10)
    optimizer.apply([tf.zeros((100, 50))] * 3)
    shrunk = 1 - 0.1 * 3 * DECAY_PER_WEIGHT * 5000 / 10
    for weight, expected in zip(weights, (shrunk * drawn, learnt, drawn), strict=True):
        np.testing.assert_allclose(weight.numpy(), expected, rtol=1e-6)
