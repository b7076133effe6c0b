"""Image classifiers from KerasHub's presets, which include those of timm and Transformers."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import orjson

_SCHEMES = ("hf://", "kaggle://")
# As a mean and a deviation: a task takes values from 0 to 255.
FROM_PIXELS = (0.0, 1 / 255)


def is_preset(source: str | os.PathLike[str]) -> bool:
    """Whether this names a preset. An unzipped `.keras` file has a `config.json` too, of another kind."""
    if str(source).startswith(_SCHEMES):
        return True
    config = Path(source).expanduser() / "config.json"
    if "://" in str(source) or not config.is_file() or config.with_name("saved_model.pb").exists():
        return False
    registered = orjson.loads(config.read_bytes())
    return "class_name" not in registered or str(registered["class_name"]).endswith("Backbone")


def load(
    preset: str | os.PathLike[str], num_classes: int | None = None, image_shape: Sequence[int] | None = None
) -> keras.Model:
    """A pretrained classifier that takes pixels from 0 to 1. It needs the extra `hub`.

    Args:
        preset: Such as `"hf://timm/resnet18.a1_in1k"`, or a folder that holds a preset.
        num_classes: Puts a new head of this size on the pretrained backbone. None keeps its own head.
        image_shape: `(height, width)`. By default, the size that it was trained on.
    """
    return on_pixels(task(preset, num_classes), image_shape)


def task(preset: str | os.PathLike[str], num_classes: int | None = None) -> Any:
    """KerasHub's own `ImageClassifier`."""
    try:
        import keras_hub
    except ModuleNotFoundError:
        raise ImportError("Pretrained models need KerasHub: pip install 'swat-tf[hub]'.") from None
    name = str(preset) if str(preset).startswith(_SCHEMES) else str(Path(preset).expanduser().resolve())
    head = {} if num_classes is None else {"num_classes": num_classes}
    try:
        return keras_hub.models.ImageClassifier.from_preset(name, **head)
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise ValueError(f"Can't open {preset} as a pretrained image classifier: {error}") from error


def on_pixels(task: Any, image_shape: Sequence[int] | None = None) -> keras.Model:
    """The task as a plain model of one image size, with its preprocessor's scaling folded in."""
    converter = converter_of(task)
    if converter is None:
        raise ValueError("The preset doesn't say how its images are scaled, so it can't be given pixels.")
    shape = (*(image_shape or converter.image_size or (None, None))[:2], task.input_shape[-1])
    if any(size not in (None, wanted) for size, wanted in zip(task.input_shape[1:], shape, strict=True)):
        raise ValueError(f"This preset takes only images of shape {task.input_shape[1:]}, not {shape}.")
    scale = 255 * np.asarray(1.0 if converter.scale is None else converter.scale)
    offset = np.asarray(0.0 if converter.offset is None else converter.offset)
    pixels = keras.Input(shape, name="pixels")
    scaled = keras.layers.Rescaling(scale.tolist(), offset.tolist(), dtype="float32")(pixels)
    return keras.Model(pixels, keras.Model(task.input, task.output, name="pretrained")(scaled))


def converter_of(model: Any) -> Any:
    """The layer with which a KerasHub task resizes and scales images before `predict`, or None."""
    return getattr(getattr(model, "preprocessor", None), "image_converter", None)


def resizing_of(model: Any) -> dict[str, Any]:
    """How a KerasHub task resizes, as arguments for `swat_tf.data.load`. Empty for any other model."""
    converter = converter_of(model)
    if converter is None or converter.image_size is None:
        return {}
    crop = {"crop": 1.0} if converter.crop_to_aspect_ratio else {}
    return {"image_shape": [*converter.image_size, 3], "interpolation": converter.interpolation, **crop}
