"""Networks without shortcuts."""

from collections.abc import Sequence

import keras
from keras import KerasTensor as Tensor
from keras import layers

from swat_tf.networks.ends import PerChannel, classifier, image_input, normalized_input


def small_cnn(
    input_shape: Sequence[int],
    num_classes: int,
    *,
    filters: Sequence[int] = (16, 32),
    units: int = 100,
    mean: PerChannel = None,
    std: PerChannel = None,
) -> keras.Model:
    """C16-C32-FC100 of the SWAT and ATDA papers: 4×4 convolutions with stride 2 and zero padding 1."""
    inputs, x = image_input(input_shape, mean, std)
    _check_size(input_shape, halvings=len(filters))
    for width in filters:
        x = _halve(x, width)
    x = layers.Dense(units, activation="relu")(layers.Flatten()(x))
    return classifier(inputs, x, num_classes, "small_cnn")


def deep_cnn(
    input_shape: Sequence[int],
    num_classes: int,
    *,
    filters: Sequence[int] = (16, 32, 64),
    units: int = 256,
    mean: PerChannel = None,
    std: PerChannel = None,
) -> keras.Model:
    """`small_cnn` with a 3×3 convolution at each size. The first of `filters` is for the full size."""
    inputs, x = image_input(input_shape, mean, std)
    _check_size(input_shape, halvings=len(filters) - 1)
    for stage, width in enumerate(filters):
        x = layers.Conv2D(width, 3, padding="same", activation="relu")(_halve(x, width) if stage else x)
    x = layers.Dense(units, activation="relu")(layers.Flatten()(x))
    return classifier(inputs, x, num_classes, "deep_cnn")


def all_convolutional(
    input_shape: Sequence[int], num_classes: int, *, mean: PerChannel = None, std: PerChannel = None
) -> keras.Model:
    """All-CNN-C (Springenberg et al., 2015) with the GroupNorm and ELU of ATDA (Song et al., 2019)."""
    inputs, x = image_input(input_shape, mean, std)
    plan = [
        (96, 3, 1),
        (96, 3, 1),
        (96, 3, 2),
        (192, 3, 1),
        (192, 3, 1),
        (192, 3, 2),
        (192, 3, 1),
        (192, 1, 1),
    ]
    for width, size, stride in plan:
        x = layers.Conv2D(width, size, stride, padding="same")(x)
        x = layers.Activation("elu")(layers.GroupNormalization(32, epsilon=1e-5)(x))
        if stride == 2:
            x = layers.Dropout(0.5)(x)
    # Pooling and then a dense layer is the same function as the papers' 1×1 convolution and then pooling.
    return classifier(inputs, layers.GlobalAveragePooling2D()(x), num_classes, "all_convolutional")


def mlp(
    input_shape: Sequence[int],
    num_classes: int,
    *,
    units: Sequence[int] = (256, 256),
    mean: PerChannel = None,
    std: PerChannel = None,
) -> keras.Model:
    """Dense ReLU layers, for tables. Inputs of any other shape are flattened."""
    inputs, x = normalized_input(input_shape, mean, std)
    if len(input_shape) > 1:
        x = layers.Flatten()(x)
    for width in units:
        x = layers.Dense(width, activation="relu")(x)
    return classifier(inputs, x, num_classes, "mlp")


def _check_size(input_shape: Sequence[int], halvings: int) -> None:
    smallest = 2**halvings
    if min(input_shape[:2]) < smallest:
        raise ValueError(f'Images must be at least {smallest}×{smallest}, not {input_shape}. Use "mlp".')


def _halve(x: Tensor, width: int) -> Tensor:
    # On even sizes "same" is a padding of 1, without a copy of the input.
    even = x.shape[1] % 2 == x.shape[2] % 2 == 0
    x = x if even else layers.ZeroPadding2D(1)(x)
    return layers.Conv2D(width, 4, strides=2, padding="same" if even else "valid", activation="relu")(x)
