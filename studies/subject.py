"""A trained model, and the papers' measurements of it. Each is kept beside the model, and made once."""

import dataclasses
import functools
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import tensorflow as tf

import swat_tf
from swat_tf import classifiers
from swat_tf.attacks import EAD, Attack, CarliniWagner
from swat_tf.data import Split
from swat_tf.evaluation.runner import is_correct
from swat_tf.results import Certification, Curve, Distortion
from swat_tf.results.base import Result
from swat_tf.results.measurement import Measurement
from swat_tf.session import default_batch_size
from swat_tf.storage import fingerprint
from swat_tf.storage.workspace import Workspace


@dataclasses.dataclass
class Subject:
    """`worst_case` is what `compare` found, and `place` is that run's folder. `epochs` counts replays."""

    label: str
    epochs: int
    worst_case: Measurement
    place: Path
    input_shape: tuple[int, ...]

    @functools.cached_property
    def _model(self) -> classifiers.Classifier:
        model = classifiers.load(self.place / "model")
        model.prepare(self.input_shape)
        return model

    def curve(self, test: Split, attack: Attack, epsilons: Sequence[float]) -> Curve:
        """Accuracy under one multi-step attack, with each budget attacked apart, as in both papers."""
        options = {"attacks": [attack], "epsilons": epsilons, "protocol": "poster"}
        return self._kept(Curve, swat_tf.accuracy_curve, test, options)

    def worst_curve(self, test: Split, epsilons: Sequence[float]) -> Curve:
        return self._kept(Curve, swat_tf.accuracy_curve, test, {"attacks": "quick", "epsilons": epsilons})

    def distortion(self, test: Split, attack: CarliniWagner | EAD) -> Distortion:
        return self._kept(Distortion, swat_tf.minimal_distortion, test, {"attack": attack})

    def certification(self, test: Split, sigma: float, draws: int) -> Certification:
        return self._kept(Certification, swat_tf.certify, test, {"sigma": sigma, "draws": draws})

    def accuracy(self, test: Split, attack: Attack, epsilon: float) -> float:
        """Under that attack alone, even a one-step one. An example that was wrong already stays wrong."""
        clean, attacked = self.logits(test), self.logits(test, attack, epsilon)
        return float(np.mean(is_correct(clean, test[1]) & is_correct(attacked, test[1])))

    def logits(self, test: Split, attack: Attack | None = None, epsilon: float = 0.0) -> np.ndarray:
        """After the attack, if any. C&W has no budget, and leaves an example clean where it fails."""

        def compute() -> tuple[np.ndarray]:
            x: Any = test[0]
            if isinstance(attack, CarliniWagner):
                x = swat_tf.minimal_distortion(self._model, *test, attack=attack).adversarial_examples
            elif attack and epsilon:
                x = attack.generate(self._model, *test, epsilon=epsilon)
            batches = np.array_split(x, -(-len(x) // default_batch_size(self.input_shape)))
            return (np.concatenate([self._model.logits(tf.constant(batch)) for batch in batches]),)

        return Workspace(self.place / "measured").recall(_question(test, attack, epsilon), compute)[0]

    def _kept[AnyResult: Result](
        self, kind: type[AnyResult], measure: Callable[..., AnyResult], test: Split, options: dict[str, Any]
    ) -> AnyResult:
        scratch = self.place / "measured" / fingerprint.of_arrays(_question(test, kind.kind, options))
        path = scratch.with_suffix(".json")
        if not path.exists():
            measure(self._model, *test, keep_examples=False, directory=scratch, **options).save(
                path, labels=True
            )
            shutil.rmtree(scratch)
        return kind.load(path)


def _question(test: Split, *settings: Any) -> list[Any]:
    return [fingerprint.of_attacks(), orjson.dumps(settings, default=Attack.describe).decode(), *test]
