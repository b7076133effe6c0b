import keras
import numpy as np
import pytest
import tensorflow as tf

import swat_tf


@pytest.mark.parametrize(("shape", "options"), [((6, 4, 4, 3), {}), ((1, 1, 1, 3), {"scale": False})])
def test_a_step_through_batch_norm_equals_stock_keras(shape, options):
    rng = np.random.default_rng(0)
    x, y = rng.uniform(size=shape).astype("float32"), rng.integers(0, 3, shape[0])

    def classifier():
        keras.utils.set_random_seed(0)
        return keras.Sequential(
            [
                keras.Input(shape[1:]),
                keras.layers.Conv2D(4, 1),
                keras.layers.BatchNormalization(momentum=0.5, **options),
                keras.layers.ReLU(),
                keras.layers.Flatten(),
                keras.layers.Dense(3),
            ]
        )

    stock = classifier()
    stock.compile(keras.optimizers.SGD(1.0), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    stock.train_on_batch(x, y)
    model = swat_tf.AdversarialModel(classifier(), 0.1, method="natural")
    model.compile(keras.optimizers.SGD(1.0))
    model.train_on_batch(x, y)

    for ours, expected in zip(model.classifier.get_weights(), stock.get_weights(), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-4)
    step = tf.function(lambda x: model.network(x, {}, training=True).logits).get_concrete_function(x)
    assert "FusedBatchNormV3" in {op.type for op in step.graph.get_operations()}
    assert not any("call" in vars(layer) for layer in model.classifier.layers)
