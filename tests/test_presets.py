import copy

import keras
import numpy as np
import pytest
import tensorflow as tf

from swat_tf import data, presets
from swat_tf.attacks import FGSM
from tests.support import two_replicas

SHAPES = {"fashion-mnist": ((28, 28, 1), 10), "cifar100": ((32, 32, 3), 100)}


def random_data(name, count):
    shape, classes = SHAPES.get(name, ((32, 32, 3), 10))
    random = np.random.default_rng(0)
    train = random.random((count, *shape), "float32"), random.integers(classes, size=count, dtype="int32")
    return data.Data(train, None, class_names=tuple(map(str, range(classes))), bounds=(0.0, 1.0))


@pytest.mark.parametrize("name", presets.NAMES)
def test_every_preset_trains_on_data_of_its_shape(name):
    preset = presets.get(name).replace(epochs=1, batch_size=2)
    if preset.method == "sat":  # One attack step in place of seven, for the large networks' sake.
        preset = preset.replace(method_options={**preset.method_options, "attack": FGSM()})
    if name == "sat-cifar10-wide-resnet":  # Its CIFAR-100 twin runs the wide network, which takes seconds.
        preset = preset.replace(network="small-cnn")
    examples = random_data(preset.data, 4)
    if name == "sat-cifar100-wide-resnet":  # Eager steps on whole images take it a minute.
        examples = copy.replace(examples, train=(examples.train[0][:, :8, :8], examples.train[1]))
    model = preset.build_model(examples, seed=0)
    model.run_eagerly = True  # Tracing would take longer than the steps.
    before = model.classifier.layers[-1].kernel.numpy()
    history = preset.fit(model, *examples.train, verbose=0).history
    assert np.isfinite(history["loss"]).all()
    assert int(model.optimizer.iterations) == 2
    assert not np.array_equal(model.classifier.layers[-1].kernel.numpy(), before)
    assert model.threat.epsilon == preset.epsilon


def test_the_papers_settings():
    swat = [presets.get(f"swat-paper-{name}") for name in ("fashion-mnist", "svhn", "cifar10")]
    assert [(p.build_method().weight, p.epsilon) for p in swat] == [(0.5, 0.1), (0.5, 0.02), (1, 8 / 255)]
    assert [p.test_epsilons[-1] for p in swat] == pytest.approx([0.25, 0.025, 10 / 255])
    assert [p.replace(method="pgd").build_method().attack.steps for p in swat] == [40, 20, 7]
    assert not any({"epochs", "optimizer"} & p.stated for p in swat)
    sat = presets.get("sat-cifar10-resnet-20")
    assert np.array(sat.test_epsilons) * 255 == pytest.approx(range(0, 31, 2))
    assert (sat.build_method().attack_in_force.steps, sat.build_method().warmup) == (7, 0)


def test_a_changed_setting_is_no_longer_the_papers():
    preset = presets.get("swat-paper-cifar10")
    assert preset.replace(epsilon=None, method="swat-paper") == preset
    assert preset.stated - preset.replace(epsilon=[0.1] * 3, epochs=1).stated == {"epsilon"}
    assert preset.replace(method="swat").build_method().weight == 0.5
    assert preset.replace(method="swat-star-paper").build_method().weight == 1
    assert preset.replace(learning_rate=0.5).optimizer.learning_rate == 0.5
    assert set(presets.get("fashion-mnist-wide").replace(network="mlp").network_options) == {"mean", "std"}
    with pytest.raises(ValueError, match="swat-paper-cifar10"):
        presets.get("cifar")


def rates(optimizer, steps):
    schedule = keras.optimizers.schedules.deserialize(optimizer.get_config()["learning_rate"])
    return [float(schedule(step)) for step in steps]


def test_schedules():
    adam = (
        presets.get("fashion-mnist").replace(optimizer=presets.WarmCosineAdam(6e-3)).build_optimizer(12_700)
    )
    assert rates(adam, [0, 100, 550, 1000]) == pytest.approx([6e-3 / 101, 6e-3, 3e-3, 0], abs=1e-9)
    assert rates(presets.WarmCosineAdam().build(steps=1), [0]) == pytest.approx([3e-3])
    adamw = presets.WarmCosineAdamW(6e-3).build(steps=1000)
    assert (rates(adamw, [0, 550]), adamw.weight_decay) == (rates(adam, [0, 550]), 0.05)
    sgd = presets.get("sat-cifar10-resnet-20").build_optimizer(examples=1280)
    assert rates(sgd, [199, 200, 399, 400]) == pytest.approx([0.1, 0.01, 0.01, 0.001])


@pytest.mark.parametrize("make_strategy", [tf.distribute.get_strategy, two_replicas])
def test_weight_decay_passes_through_the_momentum(make_strategy):
    strategy = make_strategy()
    with strategy.scope():
        optimizer = presets.CoupledSGD(0.5, learning_rate=0.1, momentum=0.9)
        optimizer = keras.optimizers.deserialize(keras.optimizers.serialize(optimizer))
        weight = keras.Variable(2.0)
        optimizer.build([weight])
    step = tf.function(
        lambda: strategy.run(
            lambda: optimizer.apply([tf.constant(1 / strategy.num_replicas_in_sync)], [weight])
        )
    )
    expected, velocity = 2.0, 0.0
    for _ in range(3):
        step()
        velocity = 0.9 * velocity + 1 + 0.5 * expected
        expected -= 0.1 * velocity
    assert float(weight.numpy()) == pytest.approx(expected)


def test_augmentation_gives_every_shift_and_mirror_and_nothing_else():
    image = np.random.default_rng(0).random((6, 7, 2), "float32")
    padded = np.pad(image, [(4, 4), (4, 4), (0, 0)])
    crops = [padded[top : top + 6, left : left + 7] for top in range(9) for left in range(9)]
    found = presets.crop_and_flip(tf.constant([image] * 3000), tf.constant([1, 2])).numpy()
    assert {x.tobytes() for x in found} == {x.tobytes() for crop in crops for x in (crop, crop[:, ::-1])}


@pytest.mark.parametrize(("flip", "shift"), [(False, 2), (True, 0), (True, 1)])
def test_flips_and_shifts_are_chosen_apart(flip, shift):
    image, augment = np.random.default_rng(0).random((6, 7), "float32"), presets.Augmentation(flip, shift)
    padded, offsets = np.pad(image, shift, "reflect"), range(2 * shift + 1)
    crops = [padded[top : top + 6, left : left + 7] for top in offsets for left in offsets]
    expected = {x.tobytes() for crop in crops for x in (crop, crop[:, ::-1])[: 1 + flip]}
    assert {x.tobytes() for x in augment(tf.constant([image] * 500), tf.constant([1, 2])).numpy()} == expected
    assert len(expected) == augment.variants


def test_an_augmented_run_has_new_crops_in_every_batch_and_resumes_exactly(tmp_path, monkeypatch):
    preset = presets.get("fashion-mnist").replace(method="natural", augment=True, epochs=2, batch_size=4)
    examples, seeds = random_data("fashion-mnist", 8), set()

    def recorded(x, seed):
        note = tf.numpy_function(lambda value: seeds.add(tuple(value)) or 0, [seed], "int64")
        with tf.control_dependencies([note]):
            return presets.crop_and_flip(x, seed)

    def run(train=examples.train, **options):
        model = preset.build_model(examples, seed=3)
        preset.fit(model, *train, verbose=0, **options)
        return model.classifier.get_weights()[0]

    monkeypatch.setattr(presets.recipe, "crop_and_flip", recorded)
    whole = run()
    assert len(seeds) == 2 * 2
    stop = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: setattr(stop.model, "stop_training", True))
    assert not np.array_equal(run(directory=tmp_path, callbacks=[stop]), whole)
    with pytest.raises(ValueError, match="differs in data"):
        run((examples.train[0] / 2, examples.train[1]), directory=tmp_path)
    np.testing.assert_array_equal(run(directory=tmp_path), whole)


def test_the_default_for_a_table_standardises_its_columns():
    x = np.float32([[1000, 0.1, 5], [3000, 0.3, 5]])
    table = data.Data((x, np.int32([0, 1])), None)
    model = presets.default(table, epsilon=[10, 0.01, 0]).build_model(table)
    np.testing.assert_allclose(model.classifier.layers[1](x), [[-1, -1, 0], [1, 1, 0]], atol=1e-5)
    assert model.threat.bounds is None
    assert presets.default(random_data("svhn", 1), epsilon=0.1).network == "small-cnn"
