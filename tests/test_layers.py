import keras
import numpy as np
import pytest
import tensorflow as tf

from swat_tf import distances, layers

RANDOM = np.random.default_rng(0)
A, B = RANDOM.normal(size=(2, 12, 4)).astype("float32")
LABELS = RANDOM.integers(3, size=12)
SEED = np.array([3, 4], "int32")

CASES = {
    "sliced": (
        lambda: layers.SlicedWasserstein(7, reduction="sum"),
        lambda: (
            12 * distances.squared_sliced_wasserstein(A, B, distances.random_directions(7, 4, SEED), LABELS)
        ),
    ),
    "max-sliced": (
        lambda: layers.MaxSlicedWasserstein(starts=2, steps=3),
        lambda: distances.max_sliced_wasserstein(A, B, LABELS, starts=2, steps=3, seed=SEED),
    ),
    "generalized": (
        lambda: layers.GeneralizedSlicedWasserstein(degree=5, steps=3),
        lambda: distances.generalized_sliced_wasserstein(A, B, LABELS, degree=5, steps=3, seed=SEED),
    ),
    "sinkhorn": (
        lambda: layers.Sinkhorn(0.5, form="entropic", sweeps=3),
        lambda: distances.sinkhorn_divergence(A, B, 0.5, labels=LABELS, form="entropic", sweeps=3),
    ),
    "coral": (layers.Coral, lambda: distances.coral(A, B, LABELS)),
    "mmd": (layers.MMD, lambda: distances.mmd(A, B, LABELS)),
    "pairing": (layers.LogitPairing, lambda: distances.paired_squared_distance(A, B)),
}


@pytest.fixture
def mixed_precision():
    keras.config.set_dtype_policy("mixed_float16")
    yield
    keras.config.set_dtype_policy("float32")


@pytest.mark.parametrize("name", CASES)
def test_a_restored_layer_gives_its_function_in_float32(name, mixed_precision):
    build, expected = CASES[name]
    layer = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(build()))
    assert layer(A, B, LABELS, SEED) == expected()
    assert layer(tf.cast(A, tf.float16), tf.cast(B, tf.float16)).dtype == tf.float32


@pytest.mark.parametrize("name", CASES)
def test_xla_gives_the_eager_value_and_gradient_with_an_unknown_batch_size(name):
    layer = CASES[name][0]()

    def value_and_gradients(a, b, labels):
        with tf.GradientTape() as tape:
            tape.watch([a, b])
            value = layer(a, b, labels=labels, seed=tf.constant(SEED))
        return [value, *tape.gradient(value, [a, b])]

    signature = [tf.TensorSpec([None, 4])] * 2 + [tf.TensorSpec([None], tf.int64)]
    compiled = tf.function(value_and_gradients, input_signature=signature, jit_compile=True)
    arguments = [tf.constant(array) for array in (A, B, LABELS)]
    for found, expected in zip(compiled(*arguments), value_and_gradients(*arguments), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


def test_own_generator_moves_on_and_repeats_from_its_seed():
    first, second = (tf.function(layers.SlicedWasserstein(seed=1)) for _ in range(2))
    values = [float(first(A, B)) for _ in range(3)]
    assert len(set(values)) == 3
    assert values == [float(second(A, B)) for _ in range(3)]


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        (layers.SlicedWasserstein, {"num_directions": 0}),
        (layers.SlicedWasserstein, {"reduction": "max"}),
        (layers.GeneralizedSlicedWasserstein, {"degree": 2}),
        (layers.Sinkhorn, {"regularization": 0}),
        (layers.Sinkhorn, {"form": "exact"}),
    ],
)
def test_bad_options_are_named(layer, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        layer(**options)
