"""One update, against answers worked out by hand or by stock Keras."""

import keras
import numpy as np
import pytest
from scipy.special import log_softmax, softmax

import swat_tf
from swat_tf import attacks, layers, methods
from tests.support import distance_to_boundary, linear_model, linear_problem, without_gradient
from tests.training.builders import BIASES, WEIGHTS, X, Y, assert_same_weights, fit, mlp, noiseless_swat, wrap

ONE_HOT = np.eye(3)[Y]


def fgsm_step(weights, biases, x):
    return np.sign((softmax(x @ weights + biases, axis=1) - ONE_HOT) @ weights.T)


def cross_entropy(logits):
    return -(log_softmax(logits, axis=1) * ONE_HOT).sum(axis=1).mean()


def cross_entropy_gradients(weights, biases, x):
    error = (softmax(x @ weights + biases, axis=1) - ONE_HOT) / len(x)
    return x.T @ error, error.sum(axis=0)


def after_one_batch(method, **options):
    model = wrap(linear_model(WEIGHTS, BIASES), method)
    history = fit(model, batch_size=len(X), shuffle=False, **options)
    return model, history


def test_swat_descends_the_whole_loss_by_finite_differences():
    adversarial = X + 0.05 * fgsm_step(WEIGHTS, BIASES, X)

    def loss(weights):
        clean, attacked = X @ weights + BIASES, adversarial @ weights + BIASES
        return cross_entropy(clean) + cross_entropy(attacked) + 2 * np.mean((clean - attacked) ** 2)

    nudges = 1e-5 * np.eye(WEIGHTS.size).reshape(-1, *WEIGHTS.shape)
    gradient = np.array([(loss(WEIGHTS + n) - loss(WEIGHTS - n)) / 2e-5 for n in nudges]).reshape(
        WEIGHTS.shape
    )
    method = methods.SWAT(
        2.0, clean_weight=1, clean_share=1, distance=layers.LogitPairing(), attack=attacks.FGSM(), warmup=0
    )
    model, history = after_one_batch(method)
    np.testing.assert_allclose(model.classifier.get_weights()[0], WEIGHTS - 0.1 * gradient, atol=1e-6)
    assert history["loss"] == pytest.approx([loss(WEIGHTS)], rel=1e-5)


def test_free_moves_weights_and_perturbation_in_each_replay():
    weights, biases, delta = WEIGHTS, BIASES, np.zeros_like(X)
    for _ in range(2 * 3):
        weight_gradient, bias_gradient = cross_entropy_gradients(weights, biases, X + delta)
        delta = np.clip(delta + 0.05 * fgsm_step(weights, biases, X + delta), -0.05, 0.05)
        weights, biases = weights - 0.1 * weight_gradient, biases - 0.1 * bias_gradient
    model, _ = after_one_batch(methods.Free(replays=3, warmup=0), epochs=2)
    np.testing.assert_allclose(model.classifier.get_weights()[0], weights, atol=1e-6)


def test_weight_perturbation_takes_the_gradient_uphill_and_steps_from_the_start():
    uphill, _ = cross_entropy_gradients(WEIGHTS, BIASES, X)
    moved = WEIGHTS + 0.2 * np.linalg.norm(WEIGHTS) * uphill / np.linalg.norm(uphill)
    model, _ = after_one_batch(methods.Natural(weight_perturbation=0.2))
    expected = WEIGHTS - 0.1 * cross_entropy_gradients(moved, BIASES, X)[0]
    np.testing.assert_allclose(model.classifier.get_weights()[0], expected, atol=1e-6)


def test_epsilon_warms_up_once_and_validation_uses_all_of_it():
    weights, biases, x, y = linear_problem(count=40, features=6, classes=2)
    model = wrap(linear_model(weights, biases), methods.Fast(warmup=0.5), keras.optimizers.SGD(0.0))
    fractions = []
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda *_, **__: fractions.append(float(model.progress.epsilon_fraction()))
    )
    options = {"batch_size": 20, "callbacks": [watch], "validation_data": (x, y)}
    history = fit(model, x, y, epochs=4, **options)
    fit(model, x, y, **options)
    assert fractions == [0.25, 0.5, 0.75] + [1.0] * 7
    truth = np.mean(distance_to_boundary(weights, biases, x, y) > 0.05)
    assert 0.1 < truth < 0.9
    assert history["val_robust_accuracy"] == pytest.approx([truth] * 4)
    assert history["val_accuracy"] == [1.0] * 4


@pytest.mark.parametrize(
    ("loss", "y", "weighting"),
    [
        ("sparse_categorical_crossentropy", Y, {"class_weight": {0: 3.0, 1: 1.0, 2: 0.5}}),
        (keras.losses.CategoricalCrossentropy(label_smoothing=0.1), ONE_HOT, {"sample_weight": X[:, 0]}),
    ],
)
def test_natural_training_is_stock_keras(loss, y, weighting):
    def classifier():
        regularized = keras.layers.Dense(
            8,
            kernel_initializer=keras.initializers.GlorotUniform(3),
            kernel_regularizer="l2",
            activity_regularizer="l1",
        )
        return mlp(regularized, keras.layers.BatchNormalization(), activation="softmax")

    compiling = {"loss": loss, "metrics": ["accuracy"], "weighted_metrics": ["acc"]}
    options = {"epochs": 2, "shuffle": False, "validation_split": 1 / 3, **weighting}
    stock = classifier()
    stock.compile(keras.optimizers.SGD(0.1), **compiling)
    expected = fit(stock, y=y, **options)
    model = wrap(classifier(), "natural", **compiling)
    history = fit(model, y=y, **options)
    assert_same_weights(model.classifier, stock, 1e-5)
    for name, values in expected.items():
        assert history[name] == pytest.approx(values, rel=1e-4), name
    np.testing.assert_allclose(model.predict(X, verbose=0), stock.predict(X, verbose=0), atol=1e-5)


def test_examples_of_weight_zero_teach_nothing():
    weight = (np.arange(len(X)) % 3 > 0).astype("float32")
    models = [wrap(mlp(), noiseless_swat()) for _ in range(2)]
    fit(models[0], sample_weight=weight)
    fit(models[1], np.where(weight[:, None] > 0, X, 1 - X), np.where(weight > 0, Y, 0), sample_weight=weight)
    assert_same_weights(*models, 1e-7)


def test_heads_and_label_forms_train_alike():
    reference = wrap(mlp())
    fit(reference)
    for activation, y in [("softmax", ONE_HOT), ("log_softmax", Y[:, None].astype("float64"))]:
        model = wrap(mlp(activation=activation))
        fit(model, X.astype("float64"), y)
        assert_same_weights(model.classifier, reference.classifier, 1e-5)


def test_one_sigmoid_unit_trains_as_its_logit():
    logit, sigmoid = wrap(mlp(units=1)), wrap(mlp(units=1, activation="sigmoid"), loss="binary_crossentropy")
    fit(logit, y=Y == 1)
    fit(sigmoid, y=Y == 1)
    assert_same_weights(logit.classifier, sigmoid.classifier, 1e-5)


def test_a_zero_epsilon_holds_its_feature_fixed():
    class Shift(methods.Method):
        default_attack = attacks.FGSM()

        def loss(self, batch):
            moved = keras.ops.max(keras.ops.abs(batch.perturbed - batch.shard.task.ball.center), axis=0)
            return {"adversarial": batch.adversarial.loss, "first": moved[0], "last": moved[-1]}

    history = fit(wrap(mlp(), Shift(warmup=0), epsilon=[0, 0.1, 0.1, 0.1, 0.1, 0.2]))
    assert (history["first_loss"], history["last_loss"]) == ([0], pytest.approx([0.2]))


def test_spectral_normalisation_trains_as_in_stock_keras():
    def classifier():
        keras.utils.set_random_seed(0)
        return mlp(keras.layers.SpectralNormalization(keras.layers.Dense(4)))

    stock, model = classifier(), wrap(classifier(), "natural")
    stock.compile(keras.optimizers.SGD(0.1), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    fit(stock, shuffle=False)
    fit(model, shuffle=False)
    assert_same_weights(model.classifier, stock, 1e-5)


def test_mixed_precision_gets_loss_scaling_and_learns_as_float32_does():
    reference = wrap(mlp(), noiseless_swat())
    fit(reference, epochs=2)
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        assert isinstance(wrap(mlp()).optimizer, keras.optimizers.LossScaleOptimizer)
        scaled = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), initial_scale=256.0)
        model = wrap(mlp(), noiseless_swat(), scaled)
        fit(model, epochs=2)
    finally:
        keras.mixed_precision.set_global_policy("float32")
    assert_same_weights(model.classifier, reference.classifier, 5e-3)


def test_a_model_without_gradients_is_neither_validated_as_robust_nor_trained():
    blind = keras.Sequential(
        [keras.Input((6,)), keras.layers.Lambda(without_gradient, (6,)), linear_model(WEIGHTS, BIASES)]
    )
    with pytest.warns(UserWarning, match="no gradient"):
        results = wrap(blind).evaluate(X, Y, verbose=0, return_dict=True)
    assert (results["accuracy"], results["robust_accuracy"]) == (1, 0)
    with pytest.raises(ValueError, match="training attack would do nothing"):
        fit(wrap(blind))


def test_weak_attacks_are_refused_for_validation():
    with pytest.raises(ValueError, match="multi-step"):
        swat_tf.AdversarialModel(mlp(), 0.1, validation_attack=attacks.PGD(2, step_size=0.01))


def test_results_come_in_the_order_compiled_and_the_loss_counts_attacked_examples():
    top_two = keras.metrics.SparseTopKCategoricalAccuracy(2, name="top_two")
    model = wrap(linear_model(WEIGHTS[:, :2], BIASES[:2]), metrics=[top_two])
    y = (X @ WEIGHTS[:, :2] + BIASES[:2]).argmax(axis=1)
    slope = np.abs(WEIGHTS[:, 0] - WEIGHTS[:, 1]).sum()
    distances = distance_to_boundary(WEIGHTS[:, :2], BIASES[:2], X, y)
    loss = np.logaddexp(0, -slope * np.array([distances, distances - 0.05])).mean()
    expected = pytest.approx([loss, 1, 1, np.mean(distances > 0.05)], rel=1e-4)
    assert model.test_on_batch(X, y) == expected
    assert model.evaluate(X, y, batch_size=len(X), verbose=0) == expected
    assert model.metrics_names == ["loss", "top_two", "accuracy", "robust_accuracy"]
    with pytest.raises(ValueError, match="outside the bounds"):
        model.test_on_batch(X * 255, y)


def test_colour_augmentation_does_not_switch_the_attack_off():
    class Reach(methods.Madry):
        def loss(self, batch):
            moved = keras.ops.abs(batch.perturbed - batch.shard.task.ball.center)
            return super().loss(batch) | {"reach": keras.ops.mean(moved)}

    layers_ = [keras.layers.RandomSaturation(0.1, (0, 1)), keras.layers.Flatten(), keras.layers.Dense(3)]
    model = wrap(keras.Sequential([keras.Input((2, 1, 3)), *layers_]), Reach(attack=attacks.FGSM(), warmup=0))
    with pytest.warns(UserWarning, match="blocks gradients"):
        history = fit(model, X.reshape(-1, 2, 1, 3))
    assert history["reach_loss"] == pytest.approx([0.05], rel=1e-4)
