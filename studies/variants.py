"""The ways to train that the ablation compares. Each changes one thing in the default recipe."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import swat_tf
from studies.study import WARMUP
from swat_tf import layers
from swat_tf.attacks import Task
from swat_tf.data import Data
from swat_tf.methods import SWAT, Batch, Madry, Method, Shard
from swat_tf.presets import WarmCosineAdam
from swat_tf.storage import fingerprint


class WholeBatchSWAT(SWAT):
    """SWAT with a clean pass on every example, so that each term sees all there is."""

    def __init__(self, weight: float = 2.0, **options: Any) -> None:
        super().__init__(weight, **{"clean_weight": 0.25, "clean_share": 1.0, "warmup": WARMUP, **options})


@dataclasses.dataclass(frozen=True)
class Variant:
    """A method, and how it is trained with Adam.

    Attributes:
        method: Makes the method, given the training inputs.
        length: Multiplies the epochs, so that a cheaper or dearer step trains for as long as the default.
        averaging: The momentum of a moving average of the weights, which replaces them at the end.
    """

    name: str
    method: Callable[[np.ndarray], Method] = lambda _: WholeBatchSWAT()
    length: float = 1.0
    epsilon_factor: float = 1.0
    learning_rate: float = WarmCosineAdam.learning_rate
    averaging: float | None = None
    label_smoothing: float = 0.0

    def at_twice_the_rate(self) -> Variant:
        return copy.replace(self, learning_rate=2 * self.learning_rate)

    @property
    def label(self) -> str:
        return f"{self.name}, rate {self.learning_rate:g}"

    def folder_name(self, x: np.ndarray) -> str:
        """Changes with any setting, so that an edited variant never gets an old result."""
        digest = fingerprint.of_config({**vars(self), "method": self.method(x[:1])})
        return f"{self.name.replace(' ', '-')}-{digest[:12]}"

    def train(self, data: Data, epsilon: float, epochs: int, seed: int) -> swat_tf.AdversarialModel:
        assert data.train is not None
        x, y = data.train
        preset = swat_tf.presets.default(data, epsilon * self.epsilon_factor).replace(
            method=self.method(x),
            epochs=round(epochs * self.length),
            optimizer=WarmCosineAdam(self.learning_rate),
        )
        model = preset.build_model(data, seed=seed)
        optimizer, loss = model.optimizer, None
        if self.averaging:
            averaged = {"use_ema": True, "ema_momentum": self.averaging}
            optimizer = optimizer.from_config(optimizer.get_config() | averaged)
        if self.label_smoothing:
            loss = keras.losses.CategoricalCrossentropy(True, self.label_smoothing)
            y = keras.utils.to_categorical(y, data.num_classes).astype("float32")
        model.compile(optimizer, loss)
        preset.fit(model, x, y, verbose=0)
        return model


class AlignHiddenFeatures(WholeBatchSWAT):
    """Also matches the inputs of the last layer."""

    def hidden_features(self, classifier: keras.Model) -> list[keras.KerasTensor]:
        return [classifier.layers[-1].input]

    def loss(self, batch: Batch) -> dict[str, tf.Tensor]:
        features = batch.clean.features[0], batch.adversarial.features[0]
        distance = self.sliced(*features, labels=batch.labels, seed=batch.seed + 1)
        return super().loss(batch) | {"hidden": self.weight * distance}


@dataclasses.dataclass(frozen=True)
class _Resumed(Task):
    start: tf.Tensor | None = None

    def random_start(self) -> tf.Tensor:
        return self.start


def reusing_perturbations(x: np.ndarray) -> Method:
    """SWAT whose attack on each example starts where the last epoch's ended (Zheng et al. 2020)."""
    rows = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, -1)
    rows.insert(_hashes(x), tf.range(len(x), dtype=tf.int64))
    # In epsilons, so that the moves grow with the warm-up.
    moves = tf.Variable(tf.random.stateless_uniform(x.shape, (0, 0), -1.0, 1.0))

    class ReusePerturbations(WholeBatchSWAT):
        def perturb(self, shard: Shard) -> tf.Tensor:
            ball = shard.task.ball
            places = tf.reshape(rows.lookup(_hashes(ball.center)), [-1])
            start = ball.project(ball.center + ball.epsilon * tf.gather(moves, places))
            perturbed = shard.attack(_Resumed(**vars(shard.task), start=start))
            move = tf.math.divide_no_nan(perturbed - ball.center, ball.epsilon)
            moves.scatter_update(tf.IndexedSlices(move, places))
            return perturbed

    return ReusePerturbations()


def _hashes(x: tf.Tensor) -> tf.Tensor:
    return tf.bitcast(tf.fingerprint(x), tf.int64)


def _weighted(
    name: str, weights: tuple[float, ...], make: Callable[[float], Method], length: float = 1.0
) -> list[Variant]:
    def variant(weight: float) -> Variant:
        return Variant(f"{name} {weight:g}", lambda _: make(weight), length)

    return [variant(weight) for weight in weights]


def _sinkhorn(weight: float) -> Method:
    # The usual 50 sweeps would take as long as the rest of the step, and so halve the epochs.
    return WholeBatchSWAT(weight, by_label=False, distance=layers.Sinkhorn(sweeps=10))


# Each term's first two trials. The guard alone has no weight, so they go to the learning rate.
TERMS = {
    "Guard alone": [
        Variant("guard", lambda _: Madry(attack="guarded", warmup=WARMUP), length=1.2, learning_rate=rate)
        for rate in (3e-3, 6e-3)
    ],
    "Logit pairing": _weighted(
        "pairing", (2, 6), lambda w: WholeBatchSWAT(w, distance=layers.LogitPairing())
    ),
    "Sliced": _weighted("sliced", (2, 6), lambda w: WholeBatchSWAT(w, by_label=False)),
    "Sliced, by label": _weighted("by label", (2, 6), WholeBatchSWAT),
    # Its cost is a sum over ten logits, where the others take a mean.
    "Sinkhorn": _weighted("sinkhorn", (0.2, 0.6), _sinkhorn, length=0.9),
}

WIDENINGS = {
    "None": TERMS["Sliced, by label"][0],
    "Learning rate × 2": TERMS["Sliced, by label"][0].at_twice_the_rate(),
    "Epsilon × 1.25": Variant("larger epsilon", epsilon_factor=1.25),
    "Weight averaging, 0.99": Variant("averaging", averaging=0.99),
    "Weight perturbation, 0.005": Variant(
        "weight perturbation", lambda _: WholeBatchSWAT(weight_perturbation=0.005)
    ),
    "Label smoothing, 0.1": Variant("smoothing", label_smoothing=0.1),
    "Hidden features aligned": Variant("hidden", lambda _: AlignHiddenFeatures()),
    "Perturbations reused": Variant("reuse", reusing_perturbations),
}
