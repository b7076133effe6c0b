"""Keras models and TensorFlow callables in this process."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from swat_tf.classifiers.base import Classifier
from swat_tf.classifiers.logits import single_output
from swat_tf.formats import fingerprint
from swat_tf.formats.metadata import Metadata


class LiveClassifier(Classifier):
    def __init__(
        self,
        model: Callable[..., Any],
        metadata: Metadata | None = None,
        *,
        output: str | int | None = None,
        probabilities: bool | None = None,
    ) -> None:
        super().__init__(metadata, declared_input_shape(model), probabilities)
        # Tracing the Python function shows a final softmax, which a nested graph would hide.
        self.model = getattr(model, "python_function", model)
        self._output = output

    def outputs(self, x: tf.Tensor) -> tf.Tensor:
        result = self.model(x, training=False) if isinstance(self.model, keras.Layer) else self.model(x)
        if self._output is None:
            return single_output(result)
        names = list(result) if isinstance(result, dict) else list(range(len(tf.nest.flatten(result))))
        if self._output not in names:
            raise ValueError(f"The model has no output {self._output!r}. Its outputs are {names}.")
        return result[self._output] if isinstance(result, dict) else tf.nest.flatten(result)[self._output]

    def fingerprint(self) -> str:
        if isinstance(self.model, keras.Layer):
            return fingerprint.of_arrays([fingerprint.of_network(self.model), *self.model.get_weights()])
        # A plain function shows only what it computes.
        probes = np.random.default_rng(0).uniform(0, 1, (8, *self._model_shape))
        return fingerprint.of_arrays([self.outputs(tf.constant(probes, tf.float32))])


def declared_input_shape(model: Any) -> tuple[int | None, ...] | None:
    """The shape of one example, if the model declares it. Refuses models whose input can't be perturbed."""
    if not isinstance(model, keras.Model):
        return None
    inputs = getattr(model, "inputs", None) or []
    if len(inputs) > 1:
        raise ValueError(f"The model has {len(inputs)} inputs. Only models with one input are supported.")
    first = next((layer for layer in model.layers if not isinstance(layer, keras.layers.InputLayer)), None)
    takes_tokens = isinstance(first, keras.layers.Embedding | keras.layers.TextVectorization)
    if takes_tokens or (
        inputs and not (keras.backend.is_float_dtype(inputs[0].dtype) or inputs[0].dtype == "uint8")
    ):
        raise ValueError(
            "The model takes tokens, and a small change to a token's number means nothing. "
            "Use the part of the model after the embedding, with embedded inputs."
        )
    return tuple(inputs[0].shape[1:]) if inputs else None
