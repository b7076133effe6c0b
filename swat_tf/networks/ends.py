"""The input and output that every network shares."""

from collections.abc import Sequence

import keras
import numpy as np
from keras import KerasTensor as Tensor

type PerChannel = float | Sequence[float] | np.ndarray | None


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
