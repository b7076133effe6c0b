"""Loss layers: how far a batch's adversarial logits lie from its clean ones."""

from typing import Any

import keras
import tensorflow as tf

from swat_tf import distances

_serializable = keras.saving.register_keras_serializable(package="swat_tf")


class Distance(keras.layers.Layer):
    """Base class of the loss layers. A subclass overrides `distance`, and `get_config` if it has options.

    Call arguments:
        clean_logits, adversarial_logits: Of shape (batch, classes).
        labels: Integers of shape (batch,). If given, each class is compared only with itself.
        seed: A stateless int32[2] seed. Without it, a random layer draws from its own generator.

    The result is a float32 scalar, computed in float32 under any mixed-precision policy.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})

    def distance(
        self, a: tf.Tensor, b: tf.Tensor, labels: tf.Tensor | None, seed: tf.Tensor | None
    ) -> tf.Tensor:
        """The differentiable distance between two float32 batches of logits."""
        raise NotImplementedError(f"{type(self).__name__} must define `distance(a, b, labels, seed)`.")

    def call(
        self,
        clean_logits: tf.Tensor,
        adversarial_logits: tf.Tensor,
        labels: tf.Tensor | None = None,
        seed: tf.Tensor | None = None,
    ) -> tf.Tensor:
        a, b = tf.cast(clean_logits, tf.float32), tf.cast(adversarial_logits, tf.float32)
        return self.distance(a, b, labels, seed)

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> keras.KerasTensor:
        return keras.KerasTensor((), "float32")


class _RandomDistance(Distance):
    def __init__(self, seed: int | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed)

    def _given_or_next(self, seed: tf.Tensor | None) -> tf.Tensor:
        return tf.cast(self.seed_generator.next() if seed is None else seed, tf.int32)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "seed": self.seed}


def _positive(name: str, value: int) -> int:
    if value < 1 or value != int(value):
        raise ValueError(f"`{name}` must be a positive integer. Received: {value}.")
    return int(value)


@_serializable
class SlicedWasserstein(_RandomDistance):
    """`distances.squared_sliced_wasserstein` along directions drawn afresh at each call.

    Args:
        num_directions: How many to draw.
        reduction: Over the batch. "mean" keeps the term's weight independent of the batch size; "sum" is
            equation 14 of the SWAT paper.
        seed: For the layer's own generator.
    """

    def __init__(
        self, num_directions: int = 10, reduction: str = "mean", seed: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(seed, **kwargs)
        if reduction not in ("mean", "sum"):
            raise ValueError(f'`reduction` must be "mean" or "sum". Received: {reduction!r}.')
        self.num_directions = _positive("num_directions", num_directions)
        self.reduction = reduction

    def distance(self, a: tf.Tensor, b: tf.Tensor, labels: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        count, features = tf.shape(a)[0], tf.shape(a)[-1]
        directions = distances.random_directions(self.num_directions, features, self._given_or_next(seed))
        mean = distances.squared_sliced_wasserstein(a, b, directions, labels)
        return mean * tf.cast(count, mean.dtype) if self.reduction == "sum" else mean

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "num_directions": self.num_directions, "reduction": self.reduction}


@_serializable
class MaxSlicedWasserstein(_RandomDistance):
    """`distances.max_sliced_wasserstein`, from starts drawn afresh at each call."""

    def __init__(self, starts: int = 10, steps: int = 20, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(seed, **kwargs)
        self.starts = _positive("starts", starts)
        self.steps = _positive("steps", steps)

    def distance(self, a: tf.Tensor, b: tf.Tensor, labels: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        return distances.max_sliced_wasserstein(
            a, b, labels, starts=self.starts, steps=self.steps, seed=self._given_or_next(seed)
        )

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "starts": self.starts, "steps": self.steps}


@_serializable
class GeneralizedSlicedWasserstein(MaxSlicedWasserstein):
    """`distances.generalized_sliced_wasserstein`. The other options are those of `MaxSlicedWasserstein`."""

    def __init__(self, degree: int = 3, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        distances.check_degree(degree)
        self.degree = degree

    def distance(self, a: tf.Tensor, b: tf.Tensor, labels: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        seed = self._given_or_next(seed)
        return distances.generalized_sliced_wasserstein(
            a, b, labels, degree=self.degree, starts=self.starts, steps=self.steps, seed=seed
        )

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "degree": self.degree}


@_serializable
class Sinkhorn(Distance):
    """`distances.sinkhorn_divergence`."""

    def __init__(
        self, regularization: float = 1.0, form: str = "transport", sweeps: int = 50, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        distances.check_options(regularization, form, sweeps)
        self.regularization = float(regularization)
        self.form = form
        self.sweeps = sweeps

    def distance(self, a: tf.Tensor, b: tf.Tensor, labels: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        return distances.sinkhorn_divergence(
            a, b, self.regularization, labels=labels, form=self.form, sweeps=self.sweeps
        )

    def get_config(self) -> dict[str, Any]:
        options = {"regularization": self.regularization, "form": self.form, "sweeps": self.sweeps}
        return {**super().get_config(), **options}


@_serializable
class Coral(Distance):
    """`distances.coral`."""

    def distance(self, a: tf.Tensor, b: tf.Tensor, labels: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        return distances.coral(a, b, labels)


@_serializable
class MMD(Distance):
    """`distances.mmd`."""

    def distance(self, a: tf.Tensor, b: tf.Tensor, labels: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        return distances.mmd(a, b, labels)


@_serializable
class LogitPairing(Distance):
    """`distances.paired_squared_distance`. Each row meets its own counterpart, so labels change nothing."""

    def distance(self, a: tf.Tensor, b: tf.Tensor, labels: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        return distances.paired_squared_distance(a, b)
