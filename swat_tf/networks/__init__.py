"""The papers' architectures, and ours. Each function returns a Functional model that outputs logits.

All take `input_shape` (without the batch axis, channels last) and `num_classes`. Given `mean` and `std`, each
a number or one value per channel, the model normalises its own input, so epsilon stays in input units.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras

from swat_tf.networks.plain import all_convolutional, deep_cnn, mlp, small_cnn
from swat_tf.networks.residual import preact_resnet18, resnet20, resnet110, wide_resnet_28_10

_BUILDERS: dict[str, Callable[..., keras.Model]] = {
    "small-cnn": small_cnn,
    "deep-cnn": deep_cnn,
    "all-convolutional": all_convolutional,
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
    "resnet20",
    "resnet110",
    "small_cnn",
    "wide_resnet_28_10",
]
