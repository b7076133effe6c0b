"""Residual networks, in their forms for small images."""

from collections.abc import Callable, Sequence
from functools import partial

import keras
from keras import KerasTensor as Tensor
from keras import layers

from swat_tf.networks.ends import PerChannel, classifier, image_input


def resnet20(
    input_shape: Sequence[int], num_classes: int, *, mean: PerChannel = None, std: PerChannel = None
) -> keras.Model:
    """ResNet-20 (He et al., 2016), with a 1×1 convolution as the shortcut where the shape changes."""
    inputs, x = image_input(input_shape, mean, std)
    return classifier(inputs, _resnet(x, _basic_block, depth=3), num_classes, "resnet20")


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
