import keras
import numpy as np
import pytest

from swat_tf import attacks, layers, methods
from tests.support import two_replicas
from tests.training.builders import X, Y, assert_same_weights, fit, mlp, wrap

# The others differ from one of these only in settings, or in an attack that another of these has too.
DISTINCT = [name for name in methods.NAMES if name not in ("swat-star-paper", "pgd", "mixed", "fast")]


def build(name, **compiling):
    classifier = mlp(keras.layers.BatchNormalization(), keras.layers.Dropout(0.2))
    method = methods.get(name, **({"replays": 2} if name == "free" else {}))
    return wrap(classifier, method, keras.optimizers.SGD(0.01, momentum=0.9), **compiling)


def assert_everything_moved(model):
    start = mlp(keras.layers.BatchNormalization()).get_weights()
    for before, after in zip(start, model.classifier.get_weights(), strict=True):
        assert np.isfinite(after).all()
        assert not np.array_equal(before, after)


@pytest.mark.parametrize("name", DISTINCT)
def test_trains_under_xla_and_goes_on_unchanged_after_saving(name, tmp_path):
    model = build(name, jit_compile=True)
    fit(model)
    assert model.jit_compile
    assert_everything_moved(model)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert fit(loaded) == fit(model)
    assert_same_weights(loaded, model)


# tests/training/test_distribution.py holds these three to what one device learns, with an empty shard too.
@pytest.mark.parametrize("name", [name for name in DISTINCT if name not in ("swat", "atda", "free")])
def test_trains_on_two_replicas_with_an_empty_shard(name):
    with two_replicas().scope():
        model = build(name)
    fit(model, X[:9], Y[:9], batch_size=8)
    assert_everything_moved(model)
    for variable in model.weights:
        first, second = variable.value.values
        np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize(
    "method",
    [
        lambda: methods.PC(attack="guarded"),
        lambda: methods.Free(replays=2, attack=attacks.FGSM()),
        lambda: methods.TRADES(attack=attacks.APGD(steps=3), weight_perturbation=0.01),
        lambda: methods.SWAT(
            0.01, distance=layers.GeneralizedSlicedWasserstein(steps=2), attack=attacks.PGD(2, restarts=2)
        ),
    ],
)
def test_attacks_and_distances_combine_with_methods(method):
    model = build(method())
    fit(model)
    assert_everything_moved(model)
    assert methods.get(model.method).get_config().keys() == model.method.get_config().keys()
