"""What live and exported models share: their graph is at hand, so it can be read."""

import abc
import functools
from typing import Any

import numpy as np
import tensorflow as tf

from swat_tf.classifiers import graphs, straight_through
from swat_tf.classifiers.base import TOKENS, Classifier, in_batches
from swat_tf.classifiers.logits import exact_logits, is_lone_logit
from swat_tf.core.ball import feature_axes
from swat_tf.tf_compat import rewriting


class LocalClassifier(Classifier):
    """A model that runs in this process."""

    @abc.abstractmethod
    def answer(self, inputs: Any) -> tf.Tensor:
        """The class scores for one array, or for several inputs by name."""

    def outputs(self, x: tf.Tensor) -> tf.Tensor:
        return self.answer(self.layout.unpack(x) if self.layout else self.preprocess(x))

    def logits_of_inputs(self, inputs: dict[str, tf.Tensor]) -> tuple[tf.Tensor, Any]:
        """As `logits_and_backward`, for several inputs. The gradients of the real ones make one row."""
        real = [name for name, tensor in inputs.items() if tensor.dtype.is_floating]
        if not real:
            return self._to_logits(self.answer(inputs)), None
        parts = [
            tf.reshape(tf.cast(inputs[name], tf.float32), [tf.shape(inputs[name])[0], -1]) for name in real
        ]

        def logits(x: tf.Tensor) -> tf.Tensor:
            pieces = zip(real, tf.split(x, [tf.shape(part)[1] for part in parts], 1), strict=True)
            output = self.answer(inputs | {name: _like(inputs[name], piece) for name, piece in pieces})
            return self._to_logits(straight_through.with_ramps(x, output) if self.has_ramps else output)

        return self._with_backward(graphs.traced(logits, tf.TensorSpec([None, None])), tf.concat(parts, 1))

    def plain_logits(self, x: tf.Tensor, ramps: bool = False) -> tf.Tensor:
        """The logits of inputs in the shape that the model declares, with no scaling of their gradient."""
        if ramps and self.has_ramps:
            return in_batches(self._ramped_logits, x, self.batch_size)
        if tf.executing_eagerly():  # Only a graph shows what comes before a softmax.
            # Calling the `tf.function` itself would warn of retracing after a few models.
            spec = tf.TensorSpec([None, *x.shape[1:]])
            return self._traced_logits.get_concrete_function(spec)(tf.convert_to_tensor(x, tf.float32))
        if self._flat_logits is None:
            return super()._logits(x)
        return in_batches(self._flat_logits, x, self.batch_size)

    def logits_and_backward(self, x: tf.Tensor, ramps: bool = True) -> tuple[tf.Tensor, Any]:
        """`plain_logits`, and a function from weights on them to the gradient of their weighted sum."""
        return self._with_backward(functools.partial(self.plain_logits, ramps=ramps), x)

    def _with_backward(self, logits_of: Any, x: tf.Tensor) -> tuple[tf.Tensor, Any]:
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(x)
            logits = logits_of(x)

        def backward(weights: tf.Tensor) -> tf.Tensor:
            if not self._float16:
                return tf.convert_to_tensor(tape.gradient(logits, x, weights))
            # Float16 gradients underflow unless scaled up, and then some overflow: take the better of two.
            largest = tf.reduce_max(tf.abs(weights), axis=1, keepdims=True)
            unit = tf.math.divide_no_nan(weights, largest)
            fine, safe = (tape.gradient(logits, x, unit * scale) / scale for scale in (4096.0, 0.25))
            finite = tf.reduce_all(tf.math.is_finite(fine), feature_axes(x), keepdims=True)
            return tf.where(finite, fine, safe) * tf.reshape(largest, tf.shape(finite))

        return logits, backward

    def _logits(self, x: tf.Tensor, ramps: bool = False) -> tf.Tensor:
        if not (self._float16 and self.has_gradients):
            return self.plain_logits(x, ramps)
        logits, backward = self.logits_and_backward(x, ramps)
        attach = tf.custom_gradient(lambda _, value: (tf.identity(value), lambda up: (backward(up), None)))
        return attach(x, tf.stop_gradient(logits))

    def _inspect(self) -> None:
        spec = tf.TensorSpec([self.batch_size, *(self.input_shape or self._model_shape)])
        try:
            super()._inspect()
            traced = self._trace(spec)
        except (tf.errors.InvalidArgumentError, TypeError, NotImplementedError, AttributeError) as error:
            raise ValueError(
                f"The model failed on {self._described_inputs}. It must take a batch of "
                f"them, in TensorFlow operations that `tf.function` can trace. The cause: {error}"
            ) from error
        self._traced_outputs = traced
        nodes = rewriting.all_nodes(traced.graph.as_graph_def())
        self.has_convolutions = any(node.op == "Conv2D" for node in nodes)
        self.has_calls = rewriting.has_calls(traced)
        halves = graphs.half_precisions(nodes)
        self._float16 = tf.float16 in halves
        if halves:
            self.precision = 2e-2 if tf.bfloat16 in halves else 2e-3
        flat = functools.cache(lambda: rewriting.flattened(traced) if self.has_calls else None)
        may_be_logit = self._probabilities and not self._stated_probabilities and self.num_classes == 2
        if may_be_logit and is_lone_logit((flat() or traced).outputs[0]):
            self._probabilities = False
        self._flat_logits = None
        self._traced_logits = tf.function(self.plain_logits, autograph=False)
        self._has_exact_logits = self._shows_logits(traced)
        if not self._has_exact_logits and self._may_saturate() and flat() and self._shows_logits(flat()):
            self._has_exact_logits = True
            self._flat_logits = graphs.with_ending(flat(), self._to_logits)
        self.padding = graphs.padding_value(flat() or traced) if graphs.may_have_padding(nodes) else None
        self.has_blind_route = straight_through.may_be_blind(nodes) and straight_through.has_blind_route(
            flat() or traced
        )
        self.has_ramps = False
        self.has_own_gradients = self._is_differentiable(ramps=False)
        if straight_through.may_apply(nodes):
            self._add_ramps(flat() and rewriting.plain_copy(flat()), spec)
        self.has_gradients = self.has_own_gradients or self.has_ramps
        if not (self.has_gradients or self.layout) and graphs.takes_tokens(flat() or traced):
            raise ValueError(TOKENS)

    @property
    def _described_inputs(self) -> str:
        return (
            f"the inputs {list(self.layout.names)}"
            if self.layout
            else f"float32 examples of shape {self._model_shape}"
        )

    def _add_ramps(self, flat: Any, spec: tf.TensorSpec) -> None:
        def logits(x: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
            ramped = straight_through.with_ramps(x, output)
            self.has_ramps = ramped is not output
            return self._to_logits(ramped)

        self._ramped_logits = (
            graphs.with_ending(flat, functools.partial(logits, flat.inputs[0]))
            if flat
            else graphs.traced(lambda x: logits(x, self.outputs(x)), spec)
        )
        self.has_ramps = self.has_ramps and self._is_differentiable(ramps=True)

    def _trace(self, spec: tf.TensorSpec) -> Any:
        return tf.function(self.outputs, autograph=False).get_concrete_function(spec)

    def _shows_logits(self, function: Any) -> bool:
        with function.graph.as_default():
            output = tf.ensure_shape(function.outputs[0], [None, *self._probe_answers[0].shape[1:]])
            return exact_logits(output, bool(self._probabilities)) is not None

    def _may_saturate(self) -> bool:
        """Probabilities and their logarithms have one sign."""
        answers = self._probe_answers[0].astype("float32")
        return not (np.any(answers < 0) and np.any(answers > 0))

    def _is_differentiable(self, ramps: bool) -> bool:
        def gradient(x: tf.Tensor) -> tf.Tensor | None:
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(x)
                logits = self.plain_logits(x, ramps)
            return tape.gradient(logits, x)

        try:
            traced = tf.function(gradient, autograph=False).get_concrete_function(
                tf.TensorSpec([None, *self._model_shape])
            )
        except LookupError:  # An operation has no gradient.
            return False
        return traced.structured_outputs is not None


def _like(original: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    return tf.ensure_shape(tf.reshape(tf.cast(rows, original.dtype), tf.shape(original)), original.shape)
