"""Plain Python functions: in TensorFlow operations if they can be traced, and else on NumPy arrays."""

import contextlib
from typing import Any

import numpy as np
import tensorflow as tf

from swat_tf.classifiers import graphs
from swat_tf.classifiers.live import LiveClassifier, as_given
from swat_tf.classifiers.logits import single_output


class FunctionClassifier(LiveClassifier):
    """A function of NumPy arrays gives no gradients. It may run PyTorch, scikit-learn or anything else."""

    def outputs(self, x: tf.Tensor) -> tf.Tensor:
        if self.is_in_tensorflow:
            return super().outputs(x)
        x = self.preprocess(x)
        if tf.executing_eagerly():
            return tf.constant(self._scores(x.numpy()))
        # Writes to a variable keep calls from overlapping, also between an attack's loops. Few runtimes allow
        # that, and two calls that used TensorFlow could wait for ever for each other's thread.
        with tf.control_dependencies([self._turn.assign(True, read_value=False)]):
            scores = tf.numpy_function(self.noting_errors(self._scores), [x], tf.float32, stateful=True)
        with tf.control_dependencies([scores]):
            self._turn.assign(False, read_value=False)
        return tf.ensure_shape(scores, [x.shape[0], *self._probe_answers[0].shape[1:]])

    def _scores(self, x: np.ndarray) -> np.ndarray:
        if not len(x):  # Most libraries refuse an empty batch.
            return np.zeros((0, *self._probe_answers[0].shape[1:]), "float32")
        answer = self.model(self._given(x))
        is_rows = isinstance(answer, list) and len(answer) == len(x)
        scores = np.asarray(answer if is_rows else single_output(answer, self._output))
        return scores.astype("float32") if scores.dtype.kind == "f" else scores

    def _given(self, x: np.ndarray) -> Any:
        # A copy, since the function may change its argument.
        return self.layout.restore(x) if self.layout else x.copy()

    def _inspect(self) -> None:
        self.is_in_tensorflow = self._can_be_traced()
        if not self.is_in_tensorflow:
            self._turn = tf.Variable(False, trainable=False)
            try:
                self.model(self._given(self.preprocess(tf.constant(self._model_samples)).numpy()))
            except Exception as error:
                raise ValueError(
                    f"The model failed on {self._described_inputs}. It must take a "
                    f"batch of them, as a tensor or a NumPy array. The cause: {error}"
                ) from error
        super()._inspect()

    def _can_be_traced(self) -> bool:
        def scores(x: tf.Tensor) -> Any:
            return self._forward(
                as_given(self.layout.unpack(x), self.layout) if self.layout else self.preprocess(x)
            )

        # Each library has its own way to refuse a symbolic tensor.
        with contextlib.suppress(Exception):
            return bool(graphs.traced(scores, tf.TensorSpec([None, *self._model_shape])))
        return False
