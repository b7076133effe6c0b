"""The figures that `fit` and `evaluate` report."""

from collections.abc import Sequence

import keras
import tensorflow as tf

MOST_PARTS = 16


class LossParts(keras.metrics.Metric):
    """Running means whose names are known only once a method's loss has been traced."""

    def __init__(self) -> None:
        super().__init__(name="loss_parts", dtype="float32")
        self.totals = self.add_weight(shape=(MOST_PARTS,), initializer="zeros", name="totals")
        self.count = self.add_weight(shape=(), initializer="zeros", name="count")
        self.names: tuple[str, ...] = ()

    def update_state(self, parts: dict[str, tf.Tensor], examples: tf.Tensor) -> None:
        if len(parts) > MOST_PARTS:
            raise ValueError(f"A method's loss has at most {MOST_PARTS} parts. This one has {len(parts)}.")
        self.names = tuple(parts)
        examples = tf.cast(examples, tf.float32)
        padded = tf.pad(tf.stack(list(parts.values())), [[0, MOST_PARTS - len(parts)]])
        self.totals.assign_add(examples * padded)
        self.count.assign_add(examples)

    def result(self) -> dict[str, tf.Tensor]:
        means = tf.unstack(tf.math.divide_no_nan(self.totals.value, self.count.value))
        return {f"{name}_loss": mean for name, mean in zip(self.names, means, strict=False)}


class Fraction(keras.metrics.Mean):
    """The share of examples of which something holds."""

    def count_in(self, holds: tf.Tensor) -> None:
        self.total.assign_add(tf.reduce_sum(tf.cast(holds, tf.float32)))
        self.count.assign_add(tf.cast(tf.size(holds), tf.float32))


class RobustByClass:
    """Counts for the balanced figure. It is no Keras metric, as a saved model would then have to hold it."""

    NAMES = ("balanced_robust_accuracy", "robust_score", "robust_recall")

    def __init__(self, num_classes: int, target: int | None) -> None:
        self._target = target
        self._counts = keras.Variable(
            "zeros",
            (num_classes, 2),
            "float32",
            trainable=False,
            aggregation="sum",
            synchronization="on_read",
            name="robust_by_class",
        )

    def count_in(self, labels: tf.Tensor, robust: tf.Tensor) -> None:
        robust = tf.cast(robust, tf.float32)
        members = tf.one_hot(labels, self._counts.shape[0])
        self._counts.assign_add(
            tf.matmul(members, tf.stack([robust, tf.ones_like(robust)], 1), transpose_a=True)
        )

    def reset(self) -> None:
        self._counts.assign(tf.zeros(self._counts.shape))

    def results(self) -> dict[str, tf.Tensor]:
        counts = tf.convert_to_tensor(self._counts.value)
        overall, balanced = _shares(counts)
        figures = [balanced, tf.minimum(overall, balanced)]
        if self._target is not None:
            recall, mean_recall = _shares(
                counts * tf.one_hot(self._target, counts.shape[0], 0.0, 1.0)[:, None]
            )
            figures = [balanced, tf.reduce_min([overall, balanced, recall, mean_recall]), recall]
        return dict(zip(self.NAMES, figures, strict=False))


def _shares(counts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Of the robust examples: overall, and as a mean over the classes that have any."""
    (robust, examples), divide, total = tf.unstack(counts, axis=1), tf.math.divide_no_nan, tf.reduce_sum
    return divide(total(robust), total(examples)), divide(
        total(divide(robust, examples)), total(tf.sign(examples))
    )


def aim_callbacks(callbacks: Sequence[keras.callbacks.Callback]) -> None:
    """Makes callbacks that watch robust accuracy choose by the score, which a constant answer can't win."""
    for callback in callbacks:
        monitored = getattr(callback, "monitor", "").removeprefix("val_")
        # Keras knows which way is better only for compiled metrics, so `mode="auto"` would fail on ours.
        is_ours = monitored in ("accuracy", "robust_accuracy", *RobustByClass.NAMES)
        if is_ours and getattr(callback, "mode", None) == "auto":
            callback.mode = "max"
        if monitored == "robust_accuracy":
            callback.monitor = "val_robust_score"


class Logs(keras.layers.Layer):
    def __init__(self) -> None:
        super().__init__(dtype="float32", name="logs")
        self.loss = keras.metrics.Mean(name="loss", dtype="float32")
        self.parts = LossParts()
        self.accuracy = Fraction(name="accuracy", dtype="float32")
        self.robust_accuracy = Fraction(name="robust_accuracy", dtype="float32")
        self.without_gradient = Fraction(name="without_gradient", dtype="float32")
        self.built = True

    def _users(self, metrics: Sequence[keras.Metric]) -> list[keras.Metric]:
        return [m for m in metrics if m.name != "loss" and not any(m is own for own in self.metrics)]

    def names(self, metrics: Sequence[keras.Metric]) -> list[str]:
        """The validation figures' names. Reads no value, which would need all workers to take part."""
        users = [
            inner.name for metric in self._users(metrics) for inner in getattr(metric, "metrics", [metric])
        ]
        return list(dict.fromkeys(["loss", *users, "accuracy", "robust_accuracy"]))

    def results(self, metrics: Sequence[keras.Metric], validating: bool) -> dict[str, tf.Tensor]:
        """Our figures and those of the user's `metrics`, whose own `accuracy` replaces ours."""
        results = {"loss": self.loss.result()}
        for metric in self._users(metrics):
            result = metric.result()
            results |= result if isinstance(result, dict) else {metric.name: result}
        results.setdefault("accuracy", self.accuracy.result())
        return results | (
            {"robust_accuracy": self.robust_accuracy.result()} if validating else self.parts.result()
        )
