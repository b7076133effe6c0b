"""Finds, inside the graph, a step that must not be taken, and explains it afterwards."""

import keras
import tensorflow as tf

from swat_tf.core.threat import Threat
from swat_tf.data.examples import ONE_HOT_TOLERANCE, SEVERAL_LABELS
from swat_tf.training.replicas import Replicas


class TrainingDiverged(FloatingPointError):
    """The loss or its gradient stopped being finite. The weights are those from before that step."""


# Each cause comes with whether it holds on this replica.
type Checks = list[tuple[Exception, tf.Tensor]]


def of_data(
    x: tf.Tensor, threat: Threat, label_rows: tf.Tensor, num_classes: int, lowest_label: float | None
) -> Checks:
    """Arrays are checked before training starts. These catch the same faults deep inside a stream."""
    _, lower, upper = threat.arrays()
    least, most = tf.reduce_min(x, axis=0), tf.reduce_max(x, axis=0)
    outside = tf.reduce_any((least < lower - threat.rounding) | (most > upper + threat.rounding))
    one_hot = tf.shape(label_rows)[1] > 1
    is_class = (label_rows >= 0) & (label_rows < num_classes) & (label_rows == tf.round(label_rows))
    if lowest_label is not None:
        is_class = (label_rows >= lowest_label) & (label_rows <= 1)
    sums_to_one = tf.abs(tf.reduce_sum(label_rows, axis=1, keepdims=True) - 1) <= ONE_HOT_TOLERANCE
    unknown = ~one_hot & ~tf.reduce_all(is_class)
    several = one_hot & ~tf.reduce_all(sums_to_one & (label_rows >= 0))
    return [
        (ValueError("A batch of inputs holds NaN or infinite values."), ~_is_finite(x)),
        (ValueError("A batch of inputs lies outside `bounds`. Rescale it, or give the true range."), outside),
        (ValueError(f"A batch has labels that are not class numbers from 0 to {num_classes - 1}."), unknown),
        (ValueError(SEVERAL_LABELS), several),
    ]


def of_numbers(named: dict[str, tf.Tensor]) -> Checks:
    advice = "Lower the learning rate or the method's weight, or clip the gradients."
    return [
        (TrainingDiverged(f"The {name} is not finite. {advice}"), ~_is_finite(value))
        for name, value in named.items()
    ]


def _is_finite(values: tf.Tensor) -> tf.Tensor:
    return tf.math.is_finite(tf.reduce_sum(values))


class FaultRecord:
    """Remembers the first fault until Python next looks, so that no step has to wait for the device."""

    def __init__(self) -> None:
        self._causes: list[Exception] = []
        self._code = keras.Variable(0, dtype="int64", trainable=False, name="fault")

    def all_clear(self, checks: Checks, replicas: Replicas) -> tf.Tensor:
        """Whether no check has failed on any replica, now or since `raise_if_any` last ran."""
        codes = tf.constant([self._code_of(cause) for cause, _ in checks], tf.int64)
        failed = replicas.sum(tf.cast(tf.stack([holds for _, holds in checks]), tf.float32))() > 0
        # Not `codes[index]`: XLA would compile the whole step again for every batch.
        first = tf.where(tf.reduce_any(failed), tf.gather(codes, tf.argmax(tf.cast(failed, tf.float32))), 0)
        code = tf.where(self._code.value > 0, self._code.value, first)
        self._code.assign(code)
        return code == 0

    def _code_of(self, cause: Exception) -> int:
        self._causes.append(cause)
        return len(self._causes)

    def raise_if_any(self) -> None:
        code = int(self._code.numpy())
        if code:
            self._code.assign(0)
            cause = self._causes[code - 1]
            raise type(cause)(f"{cause} The model keeps its last good weights.")
