"""Writes a classifier as the next version of a SavedModel."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

import keras
import numpy as np
import tensorflow as tf

from swat_tf import classifiers
from swat_tf.classifiers.local import LocalClassifier
from swat_tf.storage import atomic, documents, exports
from swat_tf.storage.exports import Metadata, check_details
from swat_tf.training import replicas

# The length at which to try an axis that the model leaves open. Pretrained backbones need about this much.
_TRIAL_LENGTH = 96


def export(
    model: Any,
    folder: atomic.Location,
    *,
    gradients: bool = False,
    class_names: Sequence[str] | None = None,
    input_shape: Sequence[int | None] | None = None,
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
    shape = _input_shape(model, classifier, input_shape)
    trial_shape = tuple(size or _TRIAL_LENGTH for size in shape)
    classifier.prepare(trial_shape)
    if not classifier.is_in_tensorflow:
        raise ValueError("Only a model that runs in TensorFlow operations can be exported.")
    classifier.check_predictions(np.random.default_rng(0).random((4, *trial_shape), "float32"))
    if gradients and not classifier.has_gradients:
        raise ValueError(
            "The model has no gradient with respect to its input. Export it without `gradients`."
        )
    document = _document(classifier, shape, gradients, class_names, details)
    archive = _archive(classifier, shape, gradients, document)
    with atomic.scratch_folder(folder) as scratch:
        try:
            archive.write_out(str(scratch), verbose=False)
        except tf.errors.OpError as error:
            raise OSError(f"Can't write the export to {folder}: {error.message}") from None
        atomic.write_bytes(scratch / exports.METADATA_FILE, document)
        atomic.flush(scratch)
        return publish(scratch, folder)


def _input_shape(
    model: Any, classifier: LocalClassifier, given: Sequence[int | None] | None
) -> tuple[int | None, ...]:
    declared = classifier.input_shape
    if given is None:
        given = declared or getattr(model, "example_shape", None) or _built_shape(classifier)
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


def _document(
    classifier: LocalClassifier,
    shape: tuple[int | None, ...],
    gradients: bool,
    class_names: Sequence[str] | None,
    details: dict[str, Any] | None,
) -> bytes:
    recorded, count = classifier.metadata, classifier.num_classes
    names = recorded.class_names if class_names is None else tuple(map(str, class_names))
    if names is not None and not len(names) == len(set(names)) == count:
        raise ValueError(f"The model has {count} classes, so it needs {count} different names. Got {names}.")
    weights: list[np.ndarray] = getattr(classifier.model, "get_weights", list)()
    if any(array.dtype.kind == "f" and np.isnan(array).any() for array in weights):
        raise ValueError("The model's weights hold NaN, so it can't classify. Export an earlier checkpoint.")
    contents = {
        **Metadata(recorded.threat, names, {**recorded.details, **(details or {})}).to_dict(),
        "input_shape": shape,
        "num_classes": count,
        "gradients": gradients,
        "padding": classifier.padding,
        "precision": classifier.precision,
        "fingerprint": classifier.fingerprint(),
    }
    return documents.dumps(documents.stamp(exports.KIND, contents, exports.FORMAT_VERSION))


def _archive(
    classifier: LocalClassifier, shape: tuple[int | None, ...], gradients: bool, document: bytes
) -> keras.export.ExportArchive:
    def own_outputs(x: tf.Tensor) -> dict[str, tf.Tensor]:
        # TensorFlow Serving's JSON has no half precision.
        return {exports.OUTPUTS: tf.cast(classifier.scores(x), tf.float32)}

    def logits(x: tf.Tensor) -> dict[str, tf.Tensor]:
        return {exports.LOGITS: tf.ensure_shape(classifier.plain_logits(x), per_class.shape)}

    def input_gradients(x: tf.Tensor, weights: tf.Tensor) -> dict[str, tf.Tensor]:
        values, backward = classifier.logits_and_backward(x)
        return {exports.LOGITS: values, exports.GRADIENTS: backward(weights)}

    # TensorFlow Serving's REST API can't call a signature that has no input.
    def metadata(unused: tf.Tensor) -> dict[str, tf.Tensor]:
        return {exports.METADATA: tf.constant([document])}

    inputs = tf.TensorSpec([None, *shape], tf.float32, exports.INPUTS)
    per_class = tf.TensorSpec([None, classifier.num_classes], tf.float32, exports.LOGIT_WEIGHTS)
    endpoints: list[tuple[str, Any, list[tf.TensorSpec]]] = [
        (exports.DEFAULT_SIGNATURE, own_outputs, [inputs]),
        (exports.LOGITS_SIGNATURE, logits, [inputs]),
        (exports.METADATA_SIGNATURE, metadata, [tf.TensorSpec([1], tf.string, exports.UNUSED)]),
    ]
    if gradients:
        endpoints.append((exports.GRADIENTS_SIGNATURE, input_gradients, [inputs, per_class]))
    archive = keras.export.ExportArchive()
    layer = classifier.model
    if isinstance(layer, keras.Layer):
        archive.track(layer)
    for name, function, specs in endpoints:
        traced = tf.function(function, input_signature=specs, autograph=False)
        traced.get_concrete_function()
        archive.add_endpoint(name, traced)
    return archive


def publish(scratch: Path, folder: Path) -> Path:
    """Renames `scratch` to the next version. A rename fails if another export took the name first."""
    while True:
        target = folder / str(1 + max(exports.version_of(path) or 0 for path in folder.iterdir()))
        try:
            return scratch.rename(target)
        except OSError:
            if not target.exists():
                raise
