"""What a network expects to be done to an image first, folded in so that epsilon stays in pixel units."""

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

type PerChannel = float | Sequence[float]
type Preprocessing = str | tuple[PerChannel, PerChannel]

_MODES = ("caffe", "tf", "torch")


def with_preprocessing(model: keras.Model, preprocessing: Preprocessing) -> keras.Model:
    """A model with the same weights that takes pixels from 0 to 1, and preprocesses them itself.

    Args:
        preprocessing: A family or a network of `keras.applications`, such as `"resnet50"` or
            `"MobileNetV2"`; one of Keras's modes `"caffe"`, `"tf"` and `"torch"`; or `(mean, deviation)`.
    """
    inputs = getattr(model, "inputs", None)
    if not inputs or len(inputs) > 1:
        raise ValueError("To be given `preprocessing`, a model must declare one input, with `keras.Input`.")
    pixels = keras.Input(inputs[0].shape[1:], name="pixels")
    return keras.Model(pixels, model(as_function(preprocessing)(pixels)), name=f"{model.name}_on_pixels")


def as_function(preprocessing: Preprocessing) -> Callable[[Any], Any]:
    """From pixels in [0, 1], with the channels last, to what the network takes."""
    is_named = isinstance(preprocessing, str)
    scale, offset, reverses = _of_family(str(preprocessing)) if is_named else _of_statistics(preprocessing)
    # Half precision would round a small perturbation away.
    rescale = keras.layers.Rescaling(scale.tolist(), offset.tolist(), dtype="float32")

    def preprocess(x: Any) -> Any:
        if {scale.size, offset.size} - {1, x.shape[-1]}:
            raise ValueError(
                f"`preprocessing` is for images of {max(scale.size, offset.size)} channels, and the examples "
                f"have shape {tuple(x.shape[1:])}."
            )
        return rescale(keras.ops.flip(x, -1) if reverses else x)

    return preprocess


def _of_statistics(statistics: Any) -> tuple[np.ndarray, np.ndarray, bool]:
    try:
        mean, deviation = (np.asarray(values, float).squeeze() for values in statistics)
        is_valid = (
            np.isfinite(mean + deviation).all() and (deviation > 0).all() and (mean + deviation).ndim < 2
        )
    except TypeError, ValueError:
        is_valid = False
    if not is_valid:
        raise ValueError(
            "`preprocessing` takes a family's name, or a mean and a positive deviation, each one number or "
            f"one per channel. Received: {statistics!r}."
        )
    # Pixels from 0 to 1 have no mean or deviation above 1, so larger ones are in grey levels.
    unit = 255 if max(mean.max(), deviation.max()) > 1 else 1
    return unit / deviation, -mean / deviation, False


def _of_family(name: str) -> tuple[np.ndarray, np.ndarray, bool]:
    """Keras's own function is linear in each pixel, so black and the three primaries show all of it."""
    primaries = 255 * np.eye(4, 3, k=-1, dtype="float32")[None, None]
    black, *others = np.asarray(_family(name)(primaries), float)[0, 0]
    matrix = np.array(others) - black
    return matrix.sum(axis=0), black, bool(matrix[0, 0] == 0)


def _family(name: str) -> Callable[[np.ndarray], Any]:
    applications, wanted = keras.applications, re.sub("[-_ ]", "", name.lower())
    if wanted in _MODES:
        return functools.partial(applications.imagenet_utils.preprocess_input, mode=wanted)
    families = []
    for known, member in vars(applications).items():
        function = getattr(inspect.getmodule(member), "preprocess_input", None)
        if function and known != "imagenet_utils":
            if known.lower().replace("_", "") == wanted:
                return function
            families += [known] if inspect.ismodule(member) else []
    raise ValueError(
        f"`preprocessing` has no family {name!r}. Choose one of: {', '.join([*sorted(families), *_MODES])}."
    )
