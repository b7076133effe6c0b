"""Reads a source of data to fit a model: one that is to be trained, or one that records how it was."""

import copy
import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd

from swat_tf import classifiers, presets, pretrained
from swat_tf.classifiers.live import LiveClassifier
from swat_tf.core.configurable import constructor_arguments
from swat_tf.core.progress import Progress
from swat_tf.core.threat import Threat
from swat_tf.data import Data, Split, held_out, load, subsample
from swat_tf.data.packing import Packing
from swat_tf.data.readers.pixels import LATEST_READING
from swat_tf.data.sampling import take
from swat_tf.data.stream import Source
from swat_tf.methods import Method
from swat_tf.pretrained import hub
from swat_tf.pretrained.preprocessing import Preprocessing
from swat_tf.storage.atomic import Location
from swat_tf.storage.exports import IMAGE_READING, RECORDED, Metadata
from swat_tf.storage.workspace import Workspace

# The arguments of `load` that a model's record may hold, and their defaults.
_READING = {"image_shape": None, "crop": None, "interpolation": "bilinear", IMAGE_READING: LATEST_READING}
# A folder's default: whether a table that has bounds is standardised.
_SCALING = "scales_bounded_tables"
_FEW = 256


@dataclasses.dataclass(frozen=True)
class Start:
    """The user's model to go on from: a `.keras` file, or a pretrained preset that gets a new head."""

    source: Path | str
    preprocessing: Preprocessing | None = None
    freeze: float | None = None

    def open(self) -> LiveClassifier:
        """As it is, for what it records and takes."""
        loaded = classifiers.load(self.source, preprocessing=self.preprocessing)
        if not isinstance(loaded, LiveClassifier) or not isinstance(loaded.model, keras.Model):
            raise ValueError(f"{self.source} can't be trained. `model_file` takes a .keras file or a preset.")
        return loaded

    def build(self, data: Data) -> keras.Model:
        if hub.is_preset(self.source):
            model = pretrained.load(self.source, data.num_classes, data.input_shape)
        elif self.preprocessing is None:
            model = self.open().model
        else:
            model = pretrained.with_preprocessing(self.open().model, self.preprocessing)
        return pretrained.freeze(model, self.freeze or 0)


@dataclasses.dataclass(frozen=True)
class Setup:
    """Data, a recipe and a classifier, ready to train. `data` has a training part and a test part.

    `goal` holds `target` and `threshold`.
    """

    data: Data
    preset: presets.Preset
    norm: str
    start: Start | None
    label_column: str | None = None
    held_out: held_out.Rule | None = None
    reading: dict[str, Any] = dataclasses.field(default_factory=dict)
    goal: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def train(self) -> Split:
        assert self.data.train is not None
        return self.data.train

    @property
    def threat(self) -> Threat:
        return Threat(self.preset.epsilon, self.norm, self.data.bounds, **self.goal)

    def build_classifier(self) -> keras.Model:
        return self.start.build(self.data) if self.start else self.preset.build_classifier(self.data)

    @property
    def details(self) -> dict[str, Any]:
        """What an export must record for `for_testing` to read data in the same way."""
        columns = {"feature_names": self.data.feature_names, "label_column": self.label_column}
        details: dict[str, Any] = {**(columns if self.data.feature_names else {}), "held_out": self.held_out}
        if len(self.data.input_shape) > 1:
            details |= {name: value for name, value in self.reading.items() if value != _READING[name]}
        return {name: value for name, value in details.items() if value}


def for_training(
    *,
    data: str | None,
    preset: str | None = None,
    epsilon: Any = None,
    norm: str | None = None,
    bounds: Any = RECORDED,
    target: Any = RECORDED,
    threshold: Any = RECORDED,
    network: str | None = None,
    model_file: Path | str | None = None,
    preprocessing: Preprocessing | None = None,
    freeze: float | None = None,
    label_column: str | None = None,
    ignore_columns: Sequence[str] | None = None,
    text_columns: Sequence[str] | None = None,
    train_examples: int | None = None,
    image_shape: Sequence[int] | None = None,
    crop: float | None = None,
    class_names: Sequence[str] | Path | None = None,
    weight: float | None = None,
    flip: bool = False,
    shift: int | None = None,
    folder: Location | None = None,
    progress: Progress | None = None,
    **changes: Any,
) -> Setup:
    """Loads and checks everything. `changes` are for `Preset.replace`, where None keeps a setting.

    `folder` is where the work resumes from, if it has begun.
    """
    if preset is None and (data is None or epsilon is None):
        raise ValueError("Give `data` and `epsilon` (or a `threat` file), or a `preset`.")
    if network and model_file:
        raise ValueError("Give `network` or `model_file`, not both.")
    recipe = presets.get(preset) if preset else None
    if not model_file and (preprocessing is not None or freeze is not None):
        raise ValueError("`preprocessing` and `freeze` are for a `model_file` of your own.")
    start = Start(model_file, preprocessing, freeze) if model_file else None
    saved = start.open() if start else None
    recorded = saved.metadata if saved else Metadata()
    bounds_are_known = bounds is not RECORDED or recorded.threat is not None
    if saved:
        saved.threat_at(0.0, norm, bounds)
    threat = recorded.threat_at(epsilon or 0.0, norm, bounds if bounds_are_known else None, target, threshold)
    reading = _reading(saved, image_shape, crop)
    if folder:
        reading[IMAGE_READING] = Workspace.at(folder).default(IMAGE_READING, reading[IMAGE_READING])
    loaded = _load(
        data or (recipe and recipe.data) or "",
        class_names=class_names or recorded.class_names,
        label_column=label_column,
        ignore_columns=ignore_columns or (),
        **_columns(saved, text_columns),
        pixel_range=_pixel_range(threat.bounds),
        on_disk=True,
        progress=progress,
        **reading,
    )
    # The export declares its size itself, unless the model takes any.
    if not saved or None not in (saved.input_shape or ()) or (start and hub.is_preset(start.source)):
        reading["image_shape"] = None
    if loaded.train is None:
        raise ValueError("The data has a test part only. Give a source with training examples.")
    if flip or shift:
        if loaded.bounds is None:
            raise ValueError("`flip` and `shift` are for images, and this data holds none.")
        changes["augment"] = presets.Augmentation(flip, shift or 0)
    if start and hub.is_preset(start.source) and not (recipe or changes.get("batch_size")):
        # Fine-tuning has few photos, so it needs more steps, and large ones need less memory.
        changes["batch_size"] = 64 if math.prod(loaded.input_shape[:2]) <= 128**2 else 32
    recipe = (recipe or presets.default(loaded, epsilon)).replace(epsilon=epsilon, network=network, **changes)
    settings = constructor_arguments(recipe.build_method(), Method)
    if weight is not None:
        if "weight" not in settings:
            raise ValueError(f"The method {recipe.method} has no `weight`.")
        recipe = recipe.replace(method_options={**recipe.method_options, "weight": weight})
    limits = threat.bounds if bounds_are_known else loaded.bounds
    if folder and limits and loaded.feature_names and not Workspace.at(folder).default(_SCALING, True):
        recipe = recipe.replace(network_options={"mean": None, **recipe.network_options})
    train, test, rule = loaded.train, loaded.test, None
    if test is None:
        rule, held = _held_out_rule(train, train_examples, folder)
        train, test = held_out.divide(train, rule, held)
    loaded = copy.replace(loaded, train=subsample(train, train_examples), test=test, bounds=limits)
    # A fault in the test part would otherwise come to light only after training.
    stated = Threat(recipe.epsilon, threat.norm, limits)
    Source(*test, stated, packing=saved.packing if saved else None).read_all(loaded.num_classes, None)
    goal = {"target": threat.target, "threshold": threat.threshold}
    return Setup(loaded, recipe, threat.norm, start, label_column, rule, reading, goal)


def for_testing(
    classifier: classifiers.Classifier,
    source: str,
    *,
    bounds: Any = RECORDED,
    class_names: Sequence[str] | Path | None = None,
    image_shape: Sequence[int] | None = None,
    crop: float | None = None,
    label_column: str | None = None,
    ignore_columns: Sequence[str] | None = None,
    text_columns: Sequence[str] | None = None,
    unseen: bool = False,
    progress: Progress | None = None,
) -> tuple[Data, list[str]]:
    """The data, read as the model's record says, and notes on what had to be assumed."""
    record = classifier.metadata
    bounds = classifier.threat_at(0.0, bounds=bounds).bounds
    names, pixel_range = class_names or record.class_names, _pixel_range(bounds, record.threat_at(0.0).bounds)
    data = _load(
        source,
        test_only=True,
        class_names=names,
        pixel_range=pixel_range,
        label_column=label_column or record.details.get("label_column"),
        **_columns(classifier, text_columns),
        ignore_columns=ignore_columns or (),
        on_disk=True,
        progress=progress,
        **_reading(classifier, image_shape, crop),
    )
    x, y = data.evaluation
    few = Source(take(x, slice(_FEW), len(y)), None, Threat(0.0), packing=classifier.packing)
    classifier.prepare(few.example_shape, few.packing)
    notes = []
    if names is None:
        data = _with_positions(data, classifier.num_classes)
    if names is None and data.class_names:
        _check_class_order(data.class_names, classifier.num_classes)
        if not data.public:
            notes.append("The model records no class order, so the data's is assumed: alphabetical for text.")
    if data.test is None and not (unseen or record.details.get("held_out")):
        notes.append(
            "All of the data was used, as it has no test part. Training examples would flatter the model."
        )
    if data.bounds and pixel_range != bounds:
        notes.append("Any 8-bit images were scaled to [{:g}, {:g}].".format(*pixel_range))
    return data, notes


def _load(source: str, **options: Any) -> Data:
    """A table keeps its columns' names, by which a model and a threat know them."""
    data = load(source, **options)

    def named(split: Split | None) -> Split | None:
        return split and (pd.DataFrame(split[0], columns=data.feature_names, copy=False), split[1])

    return copy.replace(data, train=named(data.train), test=named(data.test)) if data.feature_names else data


def _columns(model: classifiers.Classifier | None, texts: Sequence[str] | None) -> dict[str, Any]:
    """Which of a table's columns the model takes, and which as text."""
    packing = model.packing if model else Packing()
    if not packing.split:
        return {"feature_columns": packing.columns, "text_columns": texts or ()}
    fields = packing.split.fields
    # Several inputs are held out by their sorted names, and the table must give the same sides.
    names = sorted(field.name for field in fields)
    return {
        "feature_columns": names,
        "text_columns": [each.name for each in fields if each.dtype == "string"],
    }


def _held_out_rule(examples: Split, count: int | None, folder: Location | None) -> tuple[held_out.Rule, Any]:
    """A stored folder that began with the examples divided by position goes on that way."""
    if folder and (begun := Workspace(folder).identity.get("data")):
        earlier = held_out.by_position(examples)
        rest = subsample(held_out.divide(examples, earlier)[0], count)
        if held_out.by_position(rest)["of"] in begun:
            return earlier, None
    return held_out.rule_for(examples)


def _reading(
    model: classifiers.Classifier | None, shape: Sequence[int] | None, crop: float | None
) -> dict[str, Any]:
    """How to read image files: as the user says, else as the model takes or records them."""
    recorded = model.metadata.details if model else {}
    reading = {name: recorded.get(name, default) for name, default in _READING.items()}
    shape = shape or _image_shape(model and model.input_shape) or reading["image_shape"]
    return reading | {"image_shape": shape, "crop": reading["crop"] if crop is None else crop or None}


def _with_positions(data: Data, num_classes: int) -> Data:
    """A table's few large labels look like codes, but are outputs' positions for a model that has so many."""
    codes = data.class_names or ()
    if not (
        data.feature_names and codes and all(each.isdecimal() and int(each) < num_classes for each in codes)
    ):
        return data
    positions = np.array(codes).astype("int32")
    train, test = (part and (part[0], positions[part[1]]) for part in (data.train, data.test))
    return copy.replace(data, train=train, test=test, class_names=None)


def _check_class_order(found: tuple[str, ...], num_classes: int) -> None:
    """Refuses the data's own order where it can't be the model's, or where two orders are as likely."""
    if len(found) != num_classes:
        cause = f"The data has {len(found)} classes and the model has {num_classes}"
    elif all(map(str.isdecimal, found)) and list(found) != sorted(found, key=int):
        cause = "The classes' names sort differently as text and as numbers"
    else:
        return
    raise ValueError(
        f"{cause}, and the model doesn't record which output is which class. List all its classes, in the "
        "order of its outputs, with `class_names`."
    )


def _image_shape(declared: Any) -> tuple[int, ...] | None:
    """What image files are brought to, if the model takes images of one size."""
    if declared is None or len(declared) not in (2, 3) or None in declared:
        return None
    shape = (*declared, 1)[:3]
    return shape if shape[2] in (1, 3) else None


def _pixel_range(*choices: Any) -> tuple[float, float]:
    """What 8-bit images are scaled to: the first of these bounds that is one finite range, else (0, 1)."""
    finite = (
        c
        for c in choices
        if isinstance(c, tuple) and all(isinstance(end, float) and math.isfinite(end) for end in c)
    )
    return next(finite, (0.0, 1.0))
