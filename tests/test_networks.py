import keras
import numpy as np
import pytest
import tensorflow as tf

from swat_tf import networks

COLOUR = (32, 32, 3)


@pytest.mark.parametrize(
    ("name", "shape", "options", "parameters"),
    [
        ("small-cnn", (28, 28, 1), {}, 166_406),
        ("deep-cnn", (28, 28, 1), {}, 10 * 16 + (257 + 289) * 32 + (513 + 577) * 64 + 3137 * 256 + 2570),
        ("all-convolutional", COLOUR, {}, 1_369_738 + 2 * (3 * 96 + 5 * 192)),  # All-CNN-C, and GroupNorm
        ("resnet-18", COLOUR, {}, 11_689_512 - 513 * 990),  # torchvision has 1,000 classes.
        ("resnet-20", COLOUR, {}, 272_474),
        # Published without the two 1×1 shortcuts and their BatchNorm.
        ("resnet-110", COLOUR, {}, 1_727_962 + (16 + 2) * 32 + (32 + 2) * 64),
        ("wide-resnet-28-10", COLOUR, {}, 36_479_194),
        ("preact-resnet-18", COLOUR, {}, 11_172_170),
        ("mlp", (5, 3), {"units": [4]}, 16 * 4 + 5 * 10),
    ],
)
def test_parameter_counts(name, shape, options, parameters):
    model = networks.build(name, shape, 10, **options)
    assert sum(np.prod(weight.shape) for weight in model.trainable_weights) == parameters
    assert model.output_shape == (None, 10)
    norms = [layer for layer in model.layers if isinstance(layer, keras.layers.BatchNormalization)]
    assert all(layer.momentum == 0.9 for layer in norms)


def test_the_bottleneck_resnet_has_its_blocks_and_wide_head():
    model = networks.resnet110(COLOUR, 10, bottleneck=True)
    convolutions = [layer for layer in model.layers if isinstance(layer, keras.layers.Conv2D)]
    assert len(convolutions) == 1 + 3 * 18 * 3 + 3
    assert [tuple(layer.kernel.shape) for layer in model.layers[-2:]] == [(256, 1024), (1024, 10)]


@pytest.mark.parametrize("shape", [(28, 28, 1), (9, 14, 3)])
def test_the_small_cnn_pads_by_one_at_any_size(shape):
    model = networks.small_cnn(shape, 3)
    x = expected = np.random.default_rng(0).random((2, *shape), "float32")
    kernels = model.get_weights()[::2]  # The biases start at zero.
    for kernel in kernels[:2]:
        expected = tf.nn.relu(tf.nn.conv2d(expected, kernel, 2, [[0, 0], [1, 1], [1, 1], [0, 0]])).numpy()
    expected = np.maximum(expected.reshape(2, -1) @ kernels[2], 0) @ kernels[3]
    np.testing.assert_allclose(model(x), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["small-cnn", "resnet-20", "mlp"])
def test_normalisation_is_inside_the_model_and_survives_saving(name, tmp_path):
    mean, std = np.float32([0.1, 0.5, 0.7]), 0.25
    model, plain = networks.build(name, (8, 8, 3), 4, mean=mean, std=std), networks.build(name, (8, 8, 3), 4)
    plain.set_weights(model.get_weights())
    model.save(tmp_path / "model.keras")
    x = np.random.default_rng(0).random((2, 8, 8, 3), "float32")
    loaded = keras.saving.load_model(tmp_path / "model.keras", safe_mode=True)
    np.testing.assert_allclose(loaded(x), plain((x - mean) / std), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("resnet", COLOUR, 10), {}, "resnet-20"),
        (("small-cnn", (20,), 10), {}, "mlp"),
        (("small-cnn", (3, 3, 1), 10), {}, "at least 4×4"),
        (("mlp", (3,), 1), {}, "at least 2 classes"),
        (("mlp", (3,), 2), {"std": [1, 0, 1]}, "positive"),
        (("mlp", (3,), 2), {"mean": [1, 2]}, "one number or 3"),
    ],
)
def test_bad_arguments(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        networks.build(*arguments, **options)
