"""The base class of training methods."""

from typing import Any, Literal

import keras
import tensorflow as tf

from swat_tf.arguments import positive_number
from swat_tf.attacks import Attack
from swat_tf.configurable import constructor_arguments
from swat_tf.methods.batch import Batch, Shard

GUARDED: Literal["guarded"] = "guarded"

type AttackChoice = Attack | Literal["guarded"] | None
type Updates = list[tuple[keras.Variable, tf.Tensor]]


class Method(keras.layers.Layer):
    """A way to train: how to perturb a batch, and which loss to take on it.

    A subclass implements `loss`, and keeps each constructor argument in an attribute of the same name.

    Args:
        attack: The attack that makes the training examples. `"guarded"` starts with one step and adds more
            when the model learns to defeat it. None is the method's own.
        warmup: The fraction of the first `fit` over which epsilon rises from zero, up to five epochs.
        weight_perturbation: Takes each gradient with every kernel moved uphill by this fraction of its norm
            (adversarial weight perturbation, Wu et al. 2020, who use 0.005 to 0.01).

    Attributes:
        default_attack: What `attack=None` means. With no attack at all, the collapse probe doesn't run.
        attacks_in_training_mode: Whether the attack sees batch statistics, dropout and augmentation layers.
        joint_pass: Whether clean and adversarial examples go through the network as one batch.
        replays: Weight updates per batch. If set, the batch also gets an `input_gradient`.
    """

    default_attack: AttackChoice = GUARDED
    attacks_in_training_mode = True
    joint_pass = False
    replays: int | None = None

    def __init__(
        self, *, attack: AttackChoice = None, warmup: float = 0.2, weight_perturbation: float = 0.0
    ) -> None:
        super().__init__(dtype="float32")
        if not (attack is None or attack == GUARDED or isinstance(attack, Attack)):
            raise ValueError(f"`attack` must be an Attack, 'guarded' or None. Received: {attack!r}.")
        if not 0 <= warmup <= 1:
            raise ValueError(f"`warmup` is a fraction of training, from 0 to 1. Received: {warmup!r}.")
        self.in_use = False
        self.attack = attack
        self.warmup = warmup
        self.weight_perturbation = not_negative("weight_perturbation", weight_perturbation)

    @property
    def attack_in_force(self) -> AttackChoice:
        return self.attack or self.default_attack

    def perturb(self, shard: Shard) -> tf.Tensor:
        """The examples to train on."""
        return shard.attack(shard.task)

    def loss(self, batch: Batch) -> dict[str, tf.Tensor]:
        """The named parts of the loss. The step minimises their sum and logs each. Changes no state."""
        raise NotImplementedError

    def hidden_features(self, classifier: keras.Model) -> list[keras.KerasTensor]:
        """The tensors inside the classifier that the loss needs."""
        return []

    def build_state(self, example_shape: tuple[int, ...], num_classes: int, feature_sizes: list[int]) -> None:
        """Makes the method's variables, with `add_state`."""

    def add_state(self, name: str, shape: tuple[int, ...], initializer: Any = "zeros") -> keras.Variable:
        return self.add_weight(shape=shape, initializer=initializer, trainable=False, name=name)

    def update(self, batch: Batch) -> Updates:
        """New values for the method's variables. The step assigns them together with the weights."""
        return []

    def get_config(self) -> dict[str, Any]:
        return keras.saving.serialize_keras_object(constructor_arguments(self, Method))

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Method:
        return cls(**{name: keras.saving.deserialize_keras_object(value) for name, value in config.items()})


def not_negative(name: str, value: float) -> float:
    """The value as given: a resume folder tells 2 from 2.0."""
    positive_number(name, value, or_zero=True)
    return value
