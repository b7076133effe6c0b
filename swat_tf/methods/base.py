"""The base class of training methods, and what the training step shows one."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, TypedDict

import keras
import tensorflow as tf

from swat_tf.attacks import Attack, Task
from swat_tf.core.checks import positive_number
from swat_tf.core.configurable import constructor_arguments
from swat_tf.storage.workspace import Workspace


@dataclasses.dataclass(frozen=True)
class Shard:
    """This replica's part of the batch, for `Method.perturb`. On one device it is the whole batch.

    Attributes:
        task: The examples, their labels, the budget at this point of the warm-up, and the model.
        attack: Runs the attack in force on a task: the method's own, the user's or the guard's.
        positions: Each example's place in the global batch.
        gather: Joins one row per example from all replicas.
        previous: The last replay of this batch, if any.
    """

    task: Task
    attack: Callable[[Task], tf.Tensor]
    positions: tf.Tensor
    gather: Callable[[tf.Tensor], tf.Tensor]
    previous: Batch | None = None


@dataclasses.dataclass(frozen=True)
class Pass:
    """A forward pass in training mode, joined over all replicas.

    Attributes:
        loss: The compiled loss (cross-entropy by default), with sample weights.
        logits: Shape (examples, classes).
        features: One flat tensor for each of the method's `hidden_features`.
    """

    loss: tf.Tensor
    logits: tf.Tensor
    features: list[tf.Tensor]


@dataclasses.dataclass
class Batch:
    """The global batch, for `Method.loss` and `Method.update`. A pass runs only if the method reads it.

    Attributes:
        examples: Gives `labels`, which are class indices, and `sample_weight`.
        seed: A stateless seed, new in each step and the same on all replicas.
        perturbed: What `Method.perturb` returned on this replica.
        input_gradient: The loss's gradient at `perturbed`, after the backward pass of a method with replays.
    """

    examples: Callable[[], tuple[tf.Tensor, tf.Tensor | None]]
    seed: tf.Tensor
    shard: Shard
    perturbed: tf.Tensor
    run_pass: Callable[[str], Pass]
    input_gradient: tf.Tensor | None = None

    @property
    def labels(self) -> tf.Tensor:
        return self.examples()[0]

    @property
    def sample_weight(self) -> tf.Tensor | None:
        return self.examples()[1]

    @functools.cached_property
    def clean(self) -> Pass:
        return self.run_pass("clean")

    @functools.cached_property
    def adversarial(self) -> Pass:
        return self.run_pass("adversarial")

    def mean(self, values: tf.Tensor) -> tf.Tensor:
        """The mean of one value per example, weighted as Keras weights a loss."""
        return tf.reduce_mean(values if self.sample_weight is None else values * self.sample_weight)

    def distance(self, layer: Callable[..., tf.Tensor], by_label: bool = False) -> tf.Tensor:
        """A `swat_tf.layers` distance between the clean and the adversarial logits.

        Examples of weight zero add nothing, and the distance is scaled by the mean weight of the others.
        """
        adversarial, clean = self.adversarial.logits, self.clean.logits
        count = tf.shape(clean)[0]
        adversarial, labels = adversarial[:count], self.labels[:count]
        if self.sample_weight is None:
            return layer(clean, adversarial, labels=labels if by_label else None, seed=self.seed)
        weights = self.sample_weight[:count]
        counts = weights > 0
        groups = tf.where(counts, labels if by_label else 0, clean.shape[-1])
        clean, adversarial = (tf.where(counts[:, None], logits, 0.0) for logits in (clean, adversarial))
        scale = tf.math.divide_no_nan(tf.reduce_sum(weights), tf.reduce_sum(tf.cast(counts, tf.float32)))
        return scale * layer(clean, adversarial, labels=groups, seed=self.seed)


GUARDED: Literal["guarded"] = "guarded"

type AttackChoice = Attack | Literal["guarded"] | None
type Updates = list[tuple[keras.Variable, tf.Tensor]]


class Tuned(float):
    """A default that a later release may improve. A folder records it under `name`, and keeps to it."""

    name: str
    for_pretrained: float | None


def tuned(name: str, value: float, for_pretrained: float | None = None) -> float:
    default = Tuned(value)
    default.name, default.for_pretrained = name, for_pretrained
    return default


_WARMUP = tuned("warmup", 0.05, for_pretrained=0.5)


class MethodOptions(TypedDict, total=False):
    """What every method takes. See `Method`."""

    attack: AttackChoice
    warmup: float
    weight_perturbation: float


class Method(keras.layers.Layer):
    """A way to train: how to perturb a batch, and which loss to take on it.

    A subclass implements `loss`, and keeps each constructor argument in an attribute of the same name.

    Args:
        attack: The attack that makes the training examples. `"guarded"` starts with one step and adds more
            when the model learns to defeat it. None is the method's own.
        warmup: The fraction of the first `fit` over which epsilon rises, up to five epochs or 500 steps. The
            default is 0.05, or 0.5 for a pretrained network.
        weight_perturbation: Takes each gradient with every kernel moved uphill by this fraction of its norm
            (adversarial weight perturbation, Wu et al. 2020, who use 0.005 to 0.01).

    Attributes:
        default_attack: What `attack=None` means. With no attack at all, the collapse probe doesn't run.
        attacks_in_training_mode: Whether the attack sees batch statistics, dropout and augmentation layers.
        clean_share: The leading part of each batch that `Batch.clean` and the training logs cover.
        joint_pass: Whether clean and adversarial examples go through the network as one batch.
        reads_both_passes: Whether the loss always does, so that replicas can exchange them in one call.
        replays: Weight updates per batch. If set, the batch also gets an `input_gradient`.
    """

    default_attack: AttackChoice = GUARDED
    attacks_in_training_mode = True
    clean_share = 1.0
    joint_pass = False
    reads_both_passes = False
    replays: int | None = None

    def __init__(
        self, *, attack: AttackChoice = None, warmup: float = _WARMUP, weight_perturbation: float = 0.0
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

    @property
    def is_attacked(self) -> bool:
        """Whether it trains on adversarial examples."""
        return self.attack_in_force is not None or bool(self.replays)

    def defaults_of(self, workspace: Workspace) -> dict[str, float]:
        """The settings that were left to us, where the folder began with other values than today's."""
        settings = constructor_arguments(self, Method)
        left = {name: value for name, value in settings.items() if isinstance(value, Tuned)}
        begun = {name: workspace.default(value.name, float(value)) for name, value in left.items()}
        return {name: value for name, value in begun.items() if value != left[name]}

    def suit_pretrained(self) -> None:
        """Turns the settings that were left to us to those that keep a pretrained network's features."""
        for name, value in constructor_arguments(self, Method).items():
            if isinstance(value, Tuned) and value.for_pretrained is not None:
                setattr(self, name, tuned(value.name, value.for_pretrained))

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
