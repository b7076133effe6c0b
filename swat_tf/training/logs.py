"""Running means whose names are known only once a method's loss has been traced."""

from __future__ import annotations

import keras
import tensorflow as tf

MOST_PARTS = 16


class LossParts(keras.metrics.Metric):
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
        self.totals.assign_add(
            examples * tf.pad(tf.stack(list(parts.values())), [[0, MOST_PARTS - len(parts)]])
        )
        self.count.assign_add(examples)

    def result(self) -> dict[str, tf.Tensor]:
        means = tf.unstack(tf.math.divide_no_nan(self.totals.value, self.count.value))
        return {f"{name}_loss": mean for name, mean in zip(self.names, means, strict=False)}
