"""The signatures of an export."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from swat_tf.classifiers.base import fit_shape
from swat_tf.classifiers.local import LocalClassifier
from swat_tf.storage import exports

# Smaller examples travel about as fast as JSON numbers.
_FEWEST_VALUES_AS_BYTES = 64


def archive(
    classifier: LocalClassifier, shape: tuple[int | None, ...], gradients: bool, document: bytes
) -> keras.export.ExportArchive:
    names = classifier.layout.names if classifier.layout else ()
    written = keras.export.ExportArchive()
    if isinstance(classifier.model, keras.Layer):
        _track(written, classifier.model)

    def add(name: str, function: Any, specs: list[tf.TensorSpec]) -> Any:
        traced = tf.function(function, input_signature=specs, autograph=False)
        concrete = traced.get_concrete_function()
        written.add_endpoint(name, traced)
        return concrete

    def by_name(tensors: Sequence[tf.Tensor]) -> dict[str, tf.Tensor]:
        return dict(zip(names, tensors, strict=True))

    def own_outputs(*x: tf.Tensor) -> dict[str, tf.Tensor]:
        scores = classifier.answer(by_name(x)) if names else classifier.scores(*x)
        # TensorFlow Serving's JSON has no half precision.
        return {exports.OUTPUTS: tf.cast(scores, tf.float32)}

    def logits(*x: tf.Tensor) -> dict[str, tf.Tensor]:
        values = classifier.logits_of_inputs(by_name(x))[0] if names else classifier.plain_logits(*x)
        return {exports.LOGITS: tf.ensure_shape(values, per_class.shape)}

    def input_gradients(*given: tf.Tensor) -> dict[str, tf.Tensor]:
        *x, weights = given
        values, backward = (
            classifier.logits_of_inputs(by_name(x)) if names else classifier.logits_and_backward(*x)
        )
        return {exports.LOGITS: values, exports.GRADIENTS: backward(weights)}

    # TensorFlow Serving's REST API can't call a signature that has no input, and its batching wants one row
    # of output for each row of input.
    def metadata(unused: tf.Tensor) -> dict[str, tf.Tensor]:
        return {exports.METADATA: tf.fill(tf.shape(unused), document)}

    inputs = _input_specs(classifier, shape)
    per_class = tf.TensorSpec([None, classifier.num_classes], tf.float32, exports.LOGIT_WEIGHTS)
    add(exports.DEFAULT_SIGNATURE, own_outputs, inputs)
    add(exports.METADATA_SIGNATURE, metadata, [tf.TensorSpec([None], tf.string, exports.UNUSED)])
    for_attacks: list[tuple[str, Any, list[tf.TensorSpec]]] = [(exports.LOGITS_SIGNATURE, logits, [])]
    if gradients:
        for_attacks.append((exports.GRADIENTS_SIGNATURE, input_gradients, [per_class]))
    packed = [
        tf.TensorSpec([None], tf.string, exports.INPUTS + exports.BYTES),
        tf.TensorSpec([None, len(shape)], tf.int32, exports.SHAPES),
    ]
    is_large = math.prod(size or math.inf for size in shape) >= _FEWEST_VALUES_AS_BYTES
    for name, function, more in for_attacks:
        concrete = add(name, function, [*inputs, *more])
        if is_large and not names:
            add(name + exports.BYTES, _on_bytes(concrete, shape), [*packed, *more])
    return written


def samples(classifier: LocalClassifier, shape: tuple[int | None, ...]) -> dict[str, np.ndarray]:
    """Inputs for the signatures, by name."""
    x, layout = classifier.samples, classifier.layout
    rows = (
        layout.unpack(tf.constant(x)).values() if layout else [x.reshape(-1, *fit_shape(x.shape[1:], shape))]
    )
    given = {
        spec.name: np.asarray(it) for spec, it in zip(_input_specs(classifier, shape), rows, strict=True)
    }
    return given | {exports.LOGIT_WEIGHTS: np.ones((len(x), classifier.num_classes), "float32")}


def _track(written: keras.export.ExportArchive, layer: keras.Layer) -> None:
    written.track(layer)
    # Under a strategy the graphs read each variable's first copy, which would be saved beside the variable.
    for name in ("variables", "trainable_variables", "non_trainable_variables"):
        copies = [getattr(each, "values", [each])[0] for each in getattr(written, name)]
        written.add_variable_collection(name, copies)


def _on_bytes(function: Any, shape: tuple[int | None, ...]) -> Any:
    """`function`, with each example and each gradient as one string of little-endian float32."""

    def on_bytes(*given: tf.Tensor) -> dict[str, tf.Tensor]:
        rows, shapes, *more = given
        # A server may put the requests of several clients in one batch.
        with tf.control_dependencies([tf.debugging.assert_equal(shapes, shapes[:1], "The shapes differ.")]):
            x = tf.reshape(tf.io.decode_raw(rows, tf.float32), tf.concat([tf.shape(rows), shapes[0]], 0))
        x = tf.debugging.check_numerics(tf.ensure_shape(x, [None, *shape]), "The inputs must be finite")
        outputs = function(x, *more)
        if exports.GRADIENTS in outputs:
            return {exports.GRADIENTS + exports.BYTES: _as_strings(outputs[exports.GRADIENTS])}
        return outputs

    return on_bytes


def _as_strings(x: tf.Tensor) -> tf.Tensor:
    """The inverse of `decode_raw`, which TensorFlow lacks. A serialized tensor ends in its raw values."""
    size = 4 * tf.size(x[0])
    whole = tf.io.serialize_tensor(x)
    starts = tf.strings.length(whole) - size * tf.range(tf.shape(x)[0], 0, -1)
    return tf.strings.substr(whole, starts, tf.fill(tf.shape(starts), size))


def _input_specs(classifier: LocalClassifier, shape: tuple[int | None, ...]) -> list[tf.TensorSpec]:
    if not (layout := classifier.layout):
        return [tf.TensorSpec([None, *shape], tf.float32, exports.INPUTS)]
    declared, specs = classifier.inputs or {}, []
    for field, key in zip(layout.fields, exports.signature_keys(layout.names), strict=True):
        own = declared[field.name].shape[1:] if field.name in declared else field.shape
        specs.append(tf.TensorSpec([None, *own], field.dtype, key))
    return specs
