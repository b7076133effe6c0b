"""Keras models and plain functions in this process."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from swat_tf.classifiers import graphs, predicting
from swat_tf.classifiers.base import TOKENS, check_input
from swat_tf.classifiers.local import LocalClassifier
from swat_tf.classifiers.logits import single_output
from swat_tf.core.layout import Layout
from swat_tf.pretrained import hub
from swat_tf.pretrained.preprocessing import Preprocessing
from swat_tf.storage import fingerprint
from swat_tf.storage.exports import Metadata


class LiveClassifier(LocalClassifier):
    def __init__(
        self,
        model: Callable[..., Any],
        metadata: Metadata | None = None,
        *,
        output: str | int | None = None,
        probabilities: bool | None = None,
        preprocessing: Preprocessing | None = None,
    ) -> None:
        metadata = metadata or Metadata(details=hub.resizing_of(model))
        super().__init__(metadata, declared_input_shape(model), probabilities, preprocessing)
        self.model, self.inputs = model, declared_inputs(model)
        self._output = output
        self._forward = on_floats(model)

    def answer(self, inputs: Any) -> tf.Tensor:
        inputs = as_given(inputs, self.layout) if self.layout else inputs
        in_inference = {"training": False} if isinstance(self.model, keras.Layer) else {}
        names = getattr(self.model, "output_names", None) or ()
        return single_output(self._forward(inputs, **in_inference), self._output, names)

    def check_predictions(self, x: Any) -> None:
        def given(rows: np.ndarray) -> Any:
            rows = tf.constant(rows.reshape(-1, *self._model_shape))
            return as_given(self.layout.unpack(rows), self.layout) if self.layout else self.preprocess(rows)

        predicting.check(self.model, self._forward, x, given, self._output)

    def fingerprint(self) -> str:
        # The graph shows a change to the model's code, which its weights don't.
        weights = self.model.get_weights() if hasattr(self.model, "get_weights") else self._probe_answers
        return fingerprint.of_arrays([str(self._output), *graphs.outline(self._traced_outputs), *weights])

    def check_default_bounds(self) -> None:
        # Images scaled to [0, 1] all look black to a model that divides by 255 itself.
        layer = _layer_for_grey_levels(self.model)
        if (
            layer
            and not self.packing.has_several_inputs
            and self.metadata.threat is None
            and self.preprocessing is None
        ):
            raise ValueError(
                f"The model has a {type(layer).__name__} layer, so it seems to take values from 0 to 255. "
                "Say so with `bounds` 0,255 and give epsilon in those units (8, not 8/255). Or give its true "
                "range, such as 0,1."
            )

    def _inspect(self) -> None:
        # Most models that declare a batch size take any, and run faster that way.
        inputs = getattr(self.model, "inputs", None)
        size = inputs[0].shape[0] if inputs else None
        if size is not None:
            try:
                takes_any = len(self.outputs(tf.gather(self._model_samples, [0] * (size + 1)))) == size + 1
            except ValueError, tf.errors.InvalidArgumentError:
                takes_any = False
            self.batch_size = None if takes_any else size
        super()._inspect()

    def _trace(self, spec: tf.TensorSpec) -> Any:
        try:
            return super()._trace(spec)
        except tf.errors.OperatorNotAllowedInGraphError:  # It branches on a tensor, which takes AutoGraph.
            self._forward = tf.function(self._forward)
            return super()._trace(spec)


def on_floats(model: Callable[..., Any]) -> Callable[..., Any]:
    """The model, with the same weights, as a function that gradients can reach.

    It takes one array, or several in the order of `declared_inputs`. The model may declare uint8 inputs, take
    them in a list or a dictionary, or have a preprocessor.
    """
    if isinstance(model, tf.types.experimental.PolymorphicFunction):
        return getattr(model, "python_function", model)  # A nested graph would hide a final softmax.
    if not isinstance(model, keras.Model) or not getattr(model, "inputs", None):
        return model
    if hub.converter_of(model):
        return with_preprocessor(model)
    declared = keras.tree.flatten(structure := input_structure(model))

    def packed(x: Any) -> Any:
        inputs = list(x.values()) if isinstance(x, dict) else x if isinstance(x, list) else [x]
        return keras.tree.pack_sequence_as(structure, inputs)

    types = [_attacked_type(each, len(declared)) for each in declared]
    if types != [each.dtype for each in declared]:
        real = [
            keras.Input(batch_shape=each.shape, dtype=dtype, name=each.name)
            for each, dtype in zip(declared, types, strict=True)
        ]
        model = keras.models.clone_model(
            model, input_tensors=packed(real), clone_function=lambda layer: layer
        )
    return lambda x, **arguments: model(packed(x), **arguments)


def as_given(inputs: dict[str, Any], layout: Layout) -> Any:
    return list(inputs.values()) if layout.form == "list" else inputs


def input_structure(model: Any) -> Any:
    return model.inputs[0] if isinstance(model, keras.Sequential) else model.input


def _attacked_type(tensor: Any, count: int) -> str:
    """Pixels become real numbers. One uint8 column among `count` inputs is more likely a code."""
    dtype = tf.as_dtype(tensor.dtype).name
    return "float32" if dtype == "uint8" and (count == 1 or len(tensor.shape) > 2) else dtype


def declared_inputs(model: Any) -> dict[str, tf.TensorSpec] | None:
    """By their keys in a dictionary, else by their names. None if the model doesn't say what it takes."""
    if not (hasattr(model, "layers") and getattr(model, "inputs", None)):
        return {"input": tf.TensorSpec(None)} if isinstance(model, keras.Sequential) else None
    return {
        path[-1] if path and isinstance(path[-1], str) else tensor.name: tf.TensorSpec(
            tensor.shape, _attacked_type(tensor, len(model.inputs))
        )
        for path, tensor in keras.tree.flatten_with_path(input_structure(model))
    }


def with_preprocessor(model: Any) -> Callable[..., Any]:
    """A KerasHub task runs its preprocessor in `predict`, and not when it is called."""
    if hub.converter_of(model):
        return lambda x, **arguments: model(model.preprocess_samples(x), **arguments)
    return model


def _layer_for_grey_levels(model: Any) -> keras.Layer | None:
    """The model's first layer that scales, if that one brings values from 0 to 255 to about 1."""
    is_for_images = len(declared_input_shape(model) or ()) == 3
    converter = hub.converter_of(model)
    for layer in [converter, *all_layers(model)] if converter else all_layers(model):
        if isinstance(layer, keras.layers.Normalization) and is_for_images and layer.built:
            scale = 1 / np.sqrt(np.maximum(layer.variance, 1e-12))
        elif isinstance(layer, keras.layers.Rescaling) or layer is converter:
            scale = np.asarray(layer.scale, float)  # None becomes NaN.
        else:
            continue
        # A deviation of 50 grey levels is usual, and a table's features may be scaled by anything.
        return layer if np.all((scale > 1 / 300) & (scale < (1 / 20 if is_for_images else 1 / 100))) else None
    return None


def all_layers(layer: Any) -> list[keras.Layer]:
    return [layer, *(inner for child in getattr(layer, "layers", []) for inner in all_layers(child))]


def declared_input_shape(model: Any) -> tuple[int | None, ...] | None:
    """The shape of one example, if the model declares it. Refuses models whose input can't be perturbed."""
    inputs = getattr(model, "inputs", None) if hasattr(model, "layers") else None
    if inputs:
        check_input([tensor.name for tensor in inputs], [tensor.dtype for tensor in inputs])
    first = model
    while isinstance(first, keras.Sequential) and first.layers:
        first = first.layers[0]
    if isinstance(first, keras.layers.Embedding | keras.layers.TextVectorization):
        raise ValueError(TOKENS)
    if inputs and hub.resizing_of(model):
        return (None, None, inputs[0].shape[-1])
    return tuple(inputs[0].shape[1:]) if inputs and len(inputs) == 1 else None
