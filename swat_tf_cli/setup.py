"""Turns the options of the commands that train into data, a recipe and a classifier."""

import copy
import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from swat_tf_cli import options, sharing, subject

if TYPE_CHECKING:
    import keras
    import tensorflow as tf

    from swat_tf.classifiers.live import LiveClassifier
    from swat_tf.data import Data, Split
    from swat_tf.presets import Preset

DataOrPreset = Annotated[
    str | None, typer.Option("--data", help=f"{options.DATA_HELP} By default, the preset's.")
]
Network = Annotated[str | None, typer.Option(help="small-cnn (for images), mlp (for tables), resnet-20...")]
TrainExamples = Annotated[int | None, typer.Option(min=1, help="Train on a stratified sample of this size.")]


@dataclasses.dataclass(kw_only=True)
class Request:
    """The options of every command that trains."""

    data: DataOrPreset = None
    epsilon: options.Epsilon = None
    preset: Annotated[str | None, typer.Option(help="Named settings, such as sat-cifar10-resnet-20.")] = None
    network: Network = None
    model_file: Annotated[
        Path | None, typer.Option("--model", help="Your own classifier, as a .keras file.")
    ] = None
    epochs: Annotated[int | None, typer.Option(min=1, help="Passes over the data: 10, or the preset's.")] = (
        None
    )
    batch_size: options.BatchSize = None
    learning_rate: Annotated[
        float | None, typer.Option(min=0, help="The peak rate: 0.003, or the preset's.")
    ] = None
    norm: options.Norm = None
    bounds: options.Bounds = None
    label_column: options.LabelColumn = None
    ignore_columns: options.IgnoreColumns = None
    train_examples: TrainExamples = None
    image_shape: options.ImageShape = None
    class_names: Annotated[
        str | None, typer.Option(help="The classes in the order of the outputs, with commas.")
    ] = None


taking_request = sharing.taking(Request, 3, {"ignore_columns": "--ignore-column"})


@dataclasses.dataclass(frozen=True)
class Setup:
    """`data` always has a training part and a test part."""

    data: Data
    preset: Preset
    norm: str
    model_file: Path | None
    label_column: str | None = None
    held_out: dict[str, Any] | None = None

    def build_classifier(self) -> keras.Model:
        return (
            _open_model(self.model_file).model if self.model_file else self.preset.build_classifier(self.data)
        )

    @property
    def details(self) -> dict[str, Any]:
        """What an export must record for `swat-tf evaluate` to read data in the same way."""
        columns = {"feature_names": self.data.feature_names, "label_column": self.label_column}
        details = {**(columns if self.data.feature_names else {}), "held_out": self.held_out}
        return {name: value for name, value in details.items() if value}


def prepare(
    *,
    data: str | None,
    preset: str | None = None,
    epsilon: str | None = None,
    norm: str | None = None,
    bounds: str | None = None,
    network: str | None = None,
    model_file: Path | None = None,
    label_column: str | None = None,
    ignore_columns: list[str] | None = None,
    train_examples: int | None = None,
    image_shape: str | None = None,
    class_names: str | None = None,
    folder: Path | None = None,
    **changes: Any,
) -> Setup:
    """Loads and checks everything. `changes` are for `Preset.replace`, where None keeps a setting.

    `folder` is where the work resumes from, if it has begun.
    """
    if preset is None and (data is None or epsilon is None):
        raise ValueError("Give --data and --epsilon, or a --preset.")
    if network and model_file:
        raise ValueError("Give --network or --model, not both.")
    budget = None if epsilon is None else options.epsilon(epsilon)
    limits = options.bounds(bounds, default=None)
    shape: Any = options.image_shape(image_shape)

    import swat_tf
    from swat_tf.core.threat import Threat
    from swat_tf.data import held_out
    from swat_tf.data.examples import as_labels
    from swat_tf.storage.exports import Metadata

    Threat(budget or 0.0, norm or "linf", limits)
    recipe = swat_tf.presets.get(preset) if preset else None
    saved = _open_model(model_file) if model_file else None
    shape = shape or (saved and subject.image_shape(saved.input_shape))
    recorded = saved.metadata if saved else Metadata()
    norm = norm or (recorded.threat.norm if recorded.threat else "linf")
    if bounds is None and recorded.threat:
        limits = recorded.threat.bounds
    elif bounds is None and saved:
        saved.check_default_bounds()
    loaded = swat_tf.data.load(
        data or (recipe and recipe.data) or "",
        class_names=options.class_names(class_names, recorded.class_names),
        label_column=label_column,
        ignore_columns=ignore_columns or (),
        pixel_range=options.pixel_range(limits),
        image_shape=shape,
    )
    if loaded.train is None:
        raise ValueError("The data has a test part only. Give a source with training examples.")
    recipe = (recipe or swat_tf.presets.default(loaded, budget)).replace(
        epsilon=budget, network=network, **changes
    )
    recipe.build_method()
    train, test, rule = loaded.train, loaded.test, None
    if test is None:
        rule = _held_out_rule(train, train_examples, folder)
        train, test = held_out.divide(train, rule)
    loaded = copy.replace(
        loaded,
        train=swat_tf.data.subsample(train, train_examples),
        test=test,
        bounds=limits if bounds or recorded.threat else loaded.bounds,
    )
    # A fault in the test part would otherwise come to light only after training.
    threat = Threat(recipe.epsilon, norm, loaded.bounds)
    threat.check_inputs(test[0])
    as_labels(test[1], len(test[0]), loaded.num_classes)
    return Setup(loaded, recipe, norm, model_file, label_column, rule)


def _held_out_rule(examples: Split, count: int | None, folder: Path | None) -> dict[str, Any]:
    """A stored folder that began with the examples divided by position goes on that way."""
    from swat_tf import data
    from swat_tf.data import held_out
    from swat_tf.storage import fingerprint, workspace

    if folder and (begun := workspace.data_fingerprints(folder)):
        earlier = held_out.by_position(examples)
        if fingerprint.of_arrays(data.subsample(held_out.divide(examples, earlier)[0], count)) in begun:
            return earlier
    return held_out.rule_for(examples)


def _open_model(path: Path) -> LiveClassifier:
    from swat_tf import classifiers
    from swat_tf.classifiers.live import LiveClassifier

    loaded = classifiers.load(path)
    if not isinstance(loaded, LiveClassifier):
        raise ValueError(f"{path} can't be trained. --model takes a .keras file.")
    return loaded


def strategy() -> tf.distribute.Strategy:
    """Every visible GPU, and every worker in `TF_CONFIG`. Call it before TensorFlow does any work."""
    import swat_tf  # noqa: F401 (it sets what TensorFlow reads on import)

    import tensorflow as tf  # isort: skip

    if "TF_CONFIG" in os.environ:
        return tf.distribute.MultiWorkerMirroredStrategy()
    several = len(tf.config.list_logical_devices("GPU")) > 1
    return tf.distribute.MirroredStrategy() if several else tf.distribute.get_strategy()
