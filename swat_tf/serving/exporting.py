"""Writes a classifier as the next version of a SavedModel."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

import keras
import numpy as np
import tensorflow as tf

from swat_tf import classifiers
from swat_tf.classifiers.local import LocalClassifier
from swat_tf.classifiers.logits import made_up
from swat_tf.core.threat import Threat
from swat_tf.data.packing import (
    CATEGORIES,
    CATEGORY_COUNTS,
    COLUMNS,
    HIDDEN_COLUMNS,
    INPUTS,
    Packing,
    category_counts,
    hidden,
)
from swat_tf.data.stream import Source
from swat_tf.serving import signatures, stock_server
from swat_tf.storage import atomic, documents, exports
from swat_tf.storage.exports import Metadata, check_details
from swat_tf.tf_compat.exporting import gpus_hidden_from_keras
from swat_tf.training import AdversarialModel, replicas

# The length at which to try an axis that the model leaves open. Pretrained backbones need about this much.
_TRIAL_LENGTH = 96
_PRIVATE = (COLUMNS, CATEGORIES, "label_column")


def export(
    model: Any,
    folder: atomic.Location,
    *,
    gradients: bool = False,
    class_names: Sequence[str] | None = None,
    input_shape: Sequence[int | None] | None = None,
    examples: Any = None,
    details: dict[str, Any] | None = None,
    **loading: Unpack[classifiers.LoadOptions],
) -> Path:
    """Writes the classifier alone, as a SavedModel that TensorFlow Serving can serve.

    The version appears whole or not at all, and exports that run at once each get their own.

    Args:
        model: An `AdversarialModel`, whose threat and class order are recorded, or any Keras classifier.
        folder: The parent of the numbered versions.
        gradients: Adds the signature `gradients`: white-box access for anyone who can reach the server.
        class_names: The name of each class, in the order of the outputs.
        input_shape: The shape of one example, for a model that doesn't declare it.
        examples: A few inputs to try the model on, for one that refuses made-up values. A DataFrame also
            gives the columns' names. A model that was just fitted needs none.
        details: More to record, fit for JSON. Clients of the served model can read it.
        **loading: Such as `output` and `probabilities`, as in `evaluate`.

    Returns:
        The new version's folder. Under `MultiWorkerMirroredStrategy` only the chief writes, and the other
        workers get `folder` itself.
    """
    folder = Path(folder).expanduser()
    if exports.is_saved_model(folder):
        raise ValueError(f"{folder} is itself a SavedModel. Give the folder that holds the versions.")
    check_details(details)
    classifier = classifiers.load(model, **loading)
    if not isinstance(classifier, LocalClassifier):
        raise ValueError("A served model can't be exported: its weights are on the server.")
    if not replicas.is_chief(getattr(model, "distribute_strategy", None) or tf.distribute.get_strategy()):
        return folder
    if isinstance(model, keras.Layer) and not model.built and not model.weights:
        raise ValueError("The model has no weights yet. Train it, or load its weights, before exporting it.")
    packing = _packing(model, classifier, examples)
    shape = packing.split.shape if packing.split else _input_shape(model, classifier, input_shape, packing)
    if packing.samples is None:
        trial_shape = tuple(size or _TRIAL_LENGTH for size in shape)
        # Zero is the one code that every list of categories has.
        samples = made_up(trial_shape) * (packing.split.is_real if packing.split else 1)
        packing = copy.replace(packing, samples=samples)
    assert packing.samples is not None
    with gpus_hidden_from_keras(classifier.model):
        classifier.prepare(packing.samples.shape[1:], packing)
    if not classifier.is_in_tensorflow:
        raise ValueError("Only a model that runs in TensorFlow operations can be exported.")
    classifier.check_predictions(classifier.samples)
    if gradients and not classifier.has_gradients:
        raise ValueError(
            "The model has no gradient with respect to its input. Export it without `gradients`."
        )
    inputs = {INPUTS: list(packing.split.names)} if packing.split else {}
    contents = _record(classifier, shape, gradients, class_names, packing.record | inputs | (details or {}))
    document, told = (
        documents.dumps(documents.stamp(exports.KIND, each, exports.FORMAT_VERSION))
        for each in (contents, _for_clients(contents))
    )
    with gpus_hidden_from_keras(classifier.model):
        archive = signatures.archive(classifier, shape, gradients, told)
    with atomic.scratch_folder(folder) as scratch:
        try:
            with gpus_hidden_from_keras(classifier.model):  # Saving traces the model again.
                archive.write_out(str(scratch), verbose=False)
        except tf.errors.OpError as error:
            raise OSError(f"Can't write the export to {folder}: {error.message}") from None
        stock_server.adapt(scratch, lambda: signatures.samples(classifier, shape))
        atomic.write_bytes(scratch / exports.METADATA_FILE, document)
        atomic.flush(scratch)
        return publish(scratch, folder)


def _packing(model: Any, classifier: LocalClassifier, examples: Any) -> Packing:
    packing = model.packing if isinstance(model, AdversarialModel) else classifier.packing
    return packing if examples is None else Source(examples, None, Threat(0.0), packing=packing).packing


def _input_shape(
    model: Any, classifier: LocalClassifier, given: Sequence[int | None] | None, packing: Packing
) -> tuple[int | None, ...]:
    declared = classifier.input_shape
    if given is None:
        given = declared or getattr(model, "example_shape", None) or _built_shape(classifier)
    if given is None and packing.samples is not None:
        given = packing.samples.shape[1:]
    if given is None:
        raise ValueError(
            "The model doesn't say what it takes. Pass the shape of one example as `input_shape`."
        )
    if not tf.TensorShape(declared).is_compatible_with(given):
        raise ValueError(f"The model takes examples of shape {declared}, but `input_shape` is {given}.")
    return tuple(tf.TensorShape(declared).merge_with(given))


def _built_shape(classifier: LocalClassifier) -> Sequence[int | None] | None:
    layer = classifier.model
    config = layer.get_build_config() if isinstance(layer, keras.Layer) else None
    return config["input_shape"][1:] if config and config.get("input_shape") else None


def _record(
    classifier: LocalClassifier,
    shape: tuple[int | None, ...],
    gradients: bool,
    class_names: Sequence[str] | None,
    details: dict[str, Any],
) -> dict[str, Any]:
    recorded, count = classifier.metadata, classifier.num_classes
    names = recorded.class_names if class_names is None else tuple(map(str, class_names))
    if names is not None and not len(names) == len(set(names)) == count:
        raise ValueError(f"The model has {count} classes, so it needs {count} different names. Got {names}.")
    weights: list[np.ndarray] = getattr(classifier.model, "get_weights", list)()
    if any(array.dtype.kind == "f" and np.isnan(array).any() for array in weights):
        raise ValueError("The model's weights hold NaN, so it can't classify. Export an earlier checkpoint.")
    return {
        **Metadata(recorded.threat, names, recorded.details | details).to_dict(),
        "input_shape": shape,
        "num_classes": count,
        "gradients": gradients,
        "padding": classifier.padding,
        "precision": classifier.precision,
        "fingerprint": classifier.fingerprint(),
    }


def _for_clients(contents: dict[str, Any]) -> dict[str, Any]:
    """The record without the names of columns and categories. Only the folder holds those."""
    details = {key: value for key, value in contents["details"].items() if key not in _PRIVATE}
    if COLUMNS in contents["details"] and INPUTS not in details:
        details[HIDDEN_COLUMNS] = hidden(contents["details"][COLUMNS])
    if counts := category_counts(contents["details"]):
        details[CATEGORY_COUNTS] = counts
    threat = contents["threat"] and dict(contents["threat"])
    for name, nothing in (("epsilon", 0.0), ("bounds", None)):
        if threat and isinstance(threat[name], dict):
            threat[name] = nothing
    return contents | {"details": details, "threat": threat}


def publish(scratch: Path, folder: Path) -> Path:
    """Renames `scratch` to the next version. A rename fails if another export took the name first."""
    while True:
        target = folder / str(1 + max(exports.version_of(path) or 0 for path in folder.iterdir()))
        try:
            return scratch.rename(target)
        except OSError:
            if not target.exists():
                raise
