"""The prototype conformity loss."""

from typing import Unpack

import keras
import tensorflow as tf

from swat_tf.methods.base import Batch, Method, MethodOptions, Pass, Updates, not_negative

PULL_RATE = 0.5


@keras.saving.register_keras_serializable(package="swat_tf.methods")
class PC(Method):
    """The prototype conformity loss (Mustafa et al. 2019), as in its authors' code.

    On the inputs of the last two dense layers, it draws each example to a prototype of its class and pushes
    it, by `repulsion`, from a second set of prototypes of the other classes. With an attack it trains on
    clean and adversarial examples together. Strong attacks break this defence: it is here as a baseline.
    """

    default_attack = None
    attacks_in_training_mode = False

    def __init__(self, repulsion: float = 1e-4, **options: Unpack[MethodOptions]) -> None:
        super().__init__(**options)
        self.repulsion = not_negative("repulsion", repulsion)
        self.joint_pass = self.attack is not None

    def hidden_features(self, classifier: keras.Model) -> list[keras.KerasTensor]:
        dense = [layer for layer in classifier.layers if isinstance(layer, keras.layers.Dense)]
        if not dense or not getattr(classifier, "inputs", None):
            raise ValueError(
                "The method 'pc' needs a Sequential or Functional classifier with a dense layer."
            )
        return [layer.input for layer in dense[-2:]]

    def build_state(self, example_shape: tuple[int, ...], num_classes: int, feature_sizes: list[int]) -> None:
        def prototypes(name: str, seed: int) -> list[keras.Variable]:
            normal = keras.initializers.RandomNormal(stddev=1.0, seed=seed)
            return [
                self.add_state(f"{name}_{i}", (num_classes, n), normal) for i, n in enumerate(feature_sizes)
            ]

        self.attractors = prototypes("attractors", seed=0)
        self.repellers = prototypes("repellers", seed=1)

    def loss(self, batch: Batch) -> dict[str, tf.Tensor]:
        passes = self._passes(batch)
        own = tf.one_hot(batch.labels, self.attractors[0].shape[0])
        others = (1 - own) / (own.shape[1] - 1)
        pull = push = 0.0
        for each in passes:
            for features, attractors, repellers in zip(
                each.features, self.attractors, self.repellers, strict=True
            ):
                pull += batch.mean(tf.reduce_sum(own * _squared_distances(features, attractors.value), 1))
                push += batch.mean(tf.reduce_sum(others * _squared_distances(features, repellers.value), 1))
        parts = {
            "classification": tf.add_n([each.loss for each in passes]),
            "pull": pull,
            "push": -self.repulsion * push,
        }
        return {name: part / len(passes) for name, part in parts.items()}

    def update(self, batch: Batch) -> Updates:
        # The prototypes follow plain SGD at rates of their own, whatever the user's optimizer is.
        own = tf.transpose(tf.one_hot(batch.labels, self.attractors[0].shape[0]))
        others = (1 - own) / (own.shape[0] - 1)
        passes = self._passes(batch)
        updates = []
        for layer, (attractors, repellers) in enumerate(zip(self.attractors, self.repellers, strict=True)):
            features = tf.add_n([each.features[layer] for each in passes]) / len(passes)
            for prototypes, members, rate in (
                (attractors, own, PULL_RATE),
                (repellers, others, -self.repulsion),
            ):
                excess = tf.reduce_sum(members, 1, keepdims=True) * prototypes.value - members @ features
                gradient = 2 * excess / tf.cast(tf.shape(features)[0], tf.float32)
                updates.append((prototypes, prototypes.value - rate * gradient))
        return updates

    def _passes(self, batch: Batch) -> list[Pass]:
        return [batch.clean, batch.adversarial] if self.attack else [batch.clean]


def _squared_distances(features: tf.Tensor, prototypes: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.square(features[:, None] - prototypes), axis=2)
