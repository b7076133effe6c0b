import keras
import numpy as np
import pytest
import tensorflow as tf

import swat_tf
from swat_tf.attacks import PGD
from swat_tf.serving.server import Server

RNG = np.random.default_rng(0)
SEQUENCES = [RNG.normal(size=(length, 2)).astype("float32") for length in RNG.integers(1, 7, 60)]
SUMS = np.array([(each @ [1.0, -2.0]).sum() for each in SEQUENCES])
Y = (SUMS > 0).astype(int)
LENGTHS = np.array([len(each) for each in SEQUENCES])


def summing():
    """Any step of padding would change its answer."""
    inputs = keras.Input((None, 2))
    steps = keras.layers.Dense(1, use_bias=False)
    model = keras.Model(inputs, keras.ops.sum(steps(inputs), axis=1))
    steps.set_weights([np.array([[1.0], [-2.0]])])
    return model


def by_length():
    rows = tf.data.Dataset.from_tensor_slices((tf.ragged.constant(SEQUENCES, ragged_rank=1), Y))
    return rows.map(lambda x, y: (x, y)).bucket_by_sequence_length(
        lambda x, _: tf.shape(x)[0], list(range(2, 7)), [8] * 6
    )


@pytest.mark.parametrize("form", ["live", "exported", "served"])
def test_each_sequence_is_attacked_at_its_own_length(form, tmp_path):
    path = swat_tf.export(summing(), tmp_path, gradients=True)
    with Server(tmp_path, rest_port=0, grpc_port=0) as server:
        model = {"live": summing(), "exported": path, "served": server.grpc_address}[form]
        result = swat_tf.evaluate(model, SEQUENCES, Y, epsilon=0.2, bounds=None, attacks=[PGD(5)])
    assert result.robust.tolist() == (np.abs(SUMS) > 0.2 * 3 * LENGTHS).tolist()
    assert [len(each) for each in result.adversarial_examples] == LENGTHS.tolist()
    assert result.reliable


def test_batches_of_several_lengths_train_and_are_evaluated():
    method = swat_tf.methods.get("pgd", warmup=0.0, attack=PGD(2, step_size=1))
    model = swat_tf.AdversarialModel(summing(), 0.2, bounds=None, method=method)
    model.compile(keras.optimizers.SGD(0.0))
    leads = np.abs(SUMS) - 0.2 * 3 * LENGTHS
    assert model.fit(by_length(), verbose=0).history["loss"] == pytest.approx(
        [np.logaddexp(0, -leads).mean()]
    )
    assert swat_tf.evaluate(model, by_length(), epsilon=0.2, attacks=[PGD(5)]).robust_accuracy == np.mean(
        leads > 0
    )
    with pytest.raises(ValueError, match="bucket_by_sequence_length"):
        model.fit(SEQUENCES, Y)
