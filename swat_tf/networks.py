"""The papers' architectures, and ours. Each function returns a Functional model that outputs logits.

All take `input_shape` (without the batch axis, channels last) and `num_classes`. Given `mean` and `std`, each
a number or one value per channel, the model normalises its own input, so epsilon stays in input units.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
import pandas as pd
from keras import KerasTensor as Tensor
from keras import layers

type PerChannel = float | Sequence[float] | np.ndarray | None

# Of one column. Rarer texts have too few examples to learn from.
_MOST_TEXTS = 256


def normalized_input(input_shape: Sequence[int], mean: PerChannel, std: PerChannel) -> tuple[Tensor, Tensor]:
    """The model's input, and (input − mean) / std along the last axis."""
    inputs = keras.Input(tuple(input_shape), name="x")
    if mean is None and std is None:
        return inputs, inputs
    channels = input_shape[-1]
    means, stds = np.ravel(0.0 if mean is None else mean), np.ravel(1.0 if std is None else std)
    if {means.size, stds.size} - {1, channels}:
        raise ValueError(f"`mean` and `std` must each be one number or {channels}. Received: {mean}, {std}.")
    if not (np.isfinite(means).all() and np.isfinite(stds).all() and (stds > 0).all()):
        raise ValueError(f"`mean` and `std` must be finite, and `std` positive. Received: {mean}, {std}.")
    normalize = keras.layers.Normalization(
        mean=np.resize(means, channels).tolist(),
        variance=np.resize(np.square(stds, dtype=float), channels).tolist(),
        dtype="float32",  # Half precision would round a small perturbation away.
    )
    return inputs, normalize(inputs)


def image_input(input_shape: Sequence[int], mean: PerChannel, std: PerChannel) -> tuple[Tensor, Tensor]:
    if len(input_shape) not in (2, 3):
        raise ValueError(
            f"This network takes images of shape (height, width, channels), not {tuple(input_shape)}. "
            'For other inputs use "mlp".'
        )
    inputs, x = normalized_input(input_shape, mean, std)
    return inputs, x if len(input_shape) == 3 else keras.layers.Reshape((*input_shape, 1))(x)


def classifier(inputs: Tensor, features: Tensor, num_classes: int, name: str) -> keras.Model:
    """End the network with one logit per class."""
    if num_classes < 2:
        raise ValueError(f"A classifier needs at least 2 classes. Received: num_classes={num_classes}.")
    logits = keras.layers.Dense(int(num_classes), name="logits", dtype="float32")(features)
    return keras.Model(inputs, logits, name=name)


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


def with_text_columns(table: pd.DataFrame, build: Callable[[tuple[int]], keras.Model]) -> keras.Model:
    """A model with an input for each of the table's columns, around the network that `build(shape)` gives.

    Numbers are standardised and texts become one-hot, inside the model. Rare and new texts share one place.
    """
    texts = [name for name in table if not pd.api.types.is_numeric_dtype(table[name])]
    inputs = {
        name: keras.Input(
            (), dtype="string" if name in texts else "float32", name=None if "/" in name else name
        )
        for name in table
    }
    parts = []
    if (numbers := table.drop(columns=texts).astype(float)).size:
        variance = numbers.var(ddof=0).where(numbers.nunique() > 1, 1.0)
        scale = layers.Normalization(
            mean=numbers.mean().tolist(), variance=variance.tolist(), dtype="float32"
        )
        parts.append(scale(keras.ops.stack([inputs[name] for name in numbers], axis=1)))
    for name in texts:
        common = table[name].value_counts(sort=False).sort_index().nlargest(_MOST_TEXTS).index
        lookup = layers.StringLookup(vocabulary=sorted(set(common) - {"[UNK]"}), output_mode="multi_hot")
        parts.append(keras.ops.cast(lookup(layers.Reshape((1,))(inputs[name])), "float32"))
    features = layers.Concatenate()(parts) if len(parts) > 1 else parts[0]
    network = build(features.shape[1:])
    return keras.Model(inputs, network(features), name=network.name)


def _check_size(input_shape: Sequence[int], halvings: int) -> None:
    smallest = 2**halvings
    if min(input_shape[:2]) < smallest:
        raise ValueError(f'Images must be at least {smallest}×{smallest}, not {input_shape}. Use "mlp".')


def _halve(x: Tensor, width: int) -> Tensor:
    # On even sizes "same" is a padding of 1, without a copy of the input.
    even = x.shape[1] % 2 == x.shape[2] % 2 == 0
    x = x if even else layers.ZeroPadding2D(1)(x)
    return layers.Conv2D(width, 4, strides=2, padding="same" if even else "valid", activation="relu")(x)


def resnet20(
    input_shape: Sequence[int], num_classes: int, *, mean: PerChannel = None, std: PerChannel = None
) -> keras.Model:
    """ResNet-20 (He et al., 2016), with a 1×1 convolution as the shortcut where the shape changes."""
    inputs, x = image_input(input_shape, mean, std)
    return classifier(inputs, _resnet(x, _basic_block, depth=3), num_classes, "resnet20")


def resnet18(
    input_shape: Sequence[int], num_classes: int, *, mean: PerChannel = None, std: PerChannel = None
) -> keras.Model:
    """ResNet-18 (He et al., 2016) for photos, as in torchvision and timm, whose stem has a stride of 4."""
    inputs, x = image_input(input_shape, mean, std)
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(_activate(_convolve(x, 64, 7, 2))))
    x = _stages(x, _basic_block, (64, 128, 256, 512), depth=2)
    return classifier(inputs, _pool(x), num_classes, "resnet18")


def resnet110(
    input_shape: Sequence[int],
    num_classes: int,
    *,
    bottleneck: bool = False,
    mean: PerChannel = None,
    std: PerChannel = None,
) -> keras.Model:
    """ResNet-110 (He et al., 2016): `resnet20` with 18 blocks a stage.

    `bottleneck=True` gives the network that the PC loss (Mustafa et al., 2019) and the SAT paper call by this
    name: bottleneck blocks, and a linear layer of 1,024 before the logits.
    """
    inputs, x = image_input(input_shape, mean, std)
    x = _resnet(x, _bottleneck_block if bottleneck else _basic_block, depth=18)
    return classifier(inputs, layers.Dense(1024)(x) if bottleneck else x, num_classes, "resnet110")


def wide_resnet_28_10(
    input_shape: Sequence[int],
    num_classes: int,
    *,
    dropout: float = 0.3,
    mean: PerChannel = None,
    std: PerChannel = None,
) -> keras.Model:
    """WRN-28-10 (Zagoruyko and Komodakis, 2016)."""
    inputs, x = image_input(input_shape, mean, std)
    x = _stages(_convolve(x, 16, 3), partial(_preactivation_block, dropout=dropout), (160, 320, 640), depth=4)
    return classifier(inputs, _pool(_activate(x)), num_classes, "wide_resnet_28_10")


def preact_resnet18(
    input_shape: Sequence[int], num_classes: int, *, mean: PerChannel = None, std: PerChannel = None
) -> keras.Model:
    """ResNet-18 with pre-activation blocks (He et al., 2016), as in fast adversarial training."""
    inputs, x = image_input(input_shape, mean, std)
    x = _stages(_convolve(x, 64, 3), _preactivation_block, (64, 128, 256, 512), depth=2)
    return classifier(inputs, _pool(_activate(x)), num_classes, "preact_resnet18")


type Block = Callable[[Tensor, int, int], Tensor]


def _resnet(x: Tensor, block: Block, depth: int) -> Tensor:
    return _pool(_stages(_activate(_convolve(x, 16, 3)), block, (16, 32, 64), depth))


def _stages(x: Tensor, block: Block, widths: Sequence[int], depth: int) -> Tensor:
    for stage, width in enumerate(widths):
        for index in range(depth):
            x = block(x, width, 2 if stage > 0 and index == 0 else 1)
    return x


def _basic_block(x: Tensor, width: int, stride: int) -> Tensor:
    branch = _activate(_convolve(x, width, 3, stride))
    return _join(x, _convolve(branch, width, 3), stride)


def _bottleneck_block(x: Tensor, width: int, stride: int) -> Tensor:
    branch = _activate(_convolve(_activate(_convolve(x, width, 1)), width, 3, stride))
    return _join(x, _convolve(branch, 4 * width, 1), stride)


def _join(x: Tensor, branch: Tensor, stride: int) -> Tensor:
    if stride != 1 or x.shape[-1] != branch.shape[-1]:
        x = _batch_norm(_convolve(x, branch.shape[-1], 1, stride))
    return layers.Activation("relu")(layers.Add()([x, _batch_norm(branch)]))


def _preactivation_block(x: Tensor, width: int, stride: int, dropout: float = 0.0) -> Tensor:
    activated = _activate(x)
    branch = _activate(_convolve(activated, width, 3, stride))
    if dropout:
        branch = layers.Dropout(dropout)(branch)
    if stride != 1 or x.shape[-1] != width:
        x = _convolve(activated, width, 1, stride)
    return layers.Add()([x, _convolve(branch, width, 3)])


def _convolve(x: Tensor, width: int, size: int, stride: int = 1) -> Tensor:
    padding = "same"
    if stride > 1 and size > 1:
        # "same" would pad one side only, and shift the branch by a pixel against its shortcut.
        x, padding = layers.ZeroPadding2D(size // 2)(x), "valid"
    he_normal = keras.initializers.VarianceScaling(2.0, "fan_out", "untruncated_normal")
    return layers.Conv2D(width, size, stride, padding, use_bias=False, kernel_initializer=he_normal)(x)


def _batch_norm(x: Tensor) -> Tensor:
    # With Keras's momentum of 0.99 the running statistics lag far behind the weights in a short run.
    return layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(x)


def _activate(x: Tensor) -> Tensor:
    return layers.Activation("relu")(_batch_norm(x))


def _pool(x: Tensor) -> Tensor:
    return layers.GlobalAveragePooling2D()(x)


_BUILDERS: dict[str, Callable[..., keras.Model]] = {
    "small-cnn": small_cnn,
    "deep-cnn": deep_cnn,
    "all-convolutional": all_convolutional,
    "resnet-18": resnet18,
    "resnet-20": resnet20,
    "resnet-110": resnet110,
    "wide-resnet-28-10": wide_resnet_28_10,
    "preact-resnet-18": preact_resnet18,
    "mlp": mlp,
}
NAMES = tuple(_BUILDERS)


def build(name: str, input_shape: Sequence[int], num_classes: int, **options: Any) -> keras.Model:
    """Build the network that `name`, one of `NAMES`, stands for."""
    if name not in _BUILDERS:
        raise ValueError(f"Unknown network {name!r}. Choose one of: {', '.join(NAMES)}.")
    return _BUILDERS[name](input_shape, num_classes, **options)


__all__ = [
    "NAMES",
    "all_convolutional",
    "build",
    "deep_cnn",
    "mlp",
    "preact_resnet18",
    "resnet18",
    "resnet20",
    "resnet110",
    "small_cnn",
    "wide_resnet_28_10",
]
