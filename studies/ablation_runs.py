"""Trains and attacks variants, and keeps each result so that an interrupted study goes on."""

import copy
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np

import swat_tf
from studies.variants import Variant
from swat_tf.attacks import EAD, PGD
from swat_tf.data import Data
from swat_tf.storage import documents

type Figures = dict[str, float]

VALIDATION_FRACTION = 0.1
VALIDATION_EXAMPLES = 3000
TEST_EXAMPLES = 2000
CURVE_EXAMPLES = 1000
CURVE_MULTIPLES = (0.0, 0.5, 1.0, 1.5, 2.0)
L2_EXAMPLES = 500
EAD_EXAMPLES = 100


class Runs:
    """Every model trains on the same nine tenths of the training set. The rest is for choosing."""

    def __init__(self, data: Data, epsilon: float, l2_epsilon: float, epochs: int, folder: Path) -> None:
        assert data.train is not None and data.test is not None
        train, held_out = swat_tf.data.hold_out(data.train, VALIDATION_FRACTION)
        self.validation = swat_tf.data.subsample(held_out, VALIDATION_EXAMPLES)
        self.data, self.test = copy.replace(data, train=train), data.test
        self.epsilon, self.l2_epsilon, self.epochs, self.folder = epsilon, l2_epsilon, epochs, folder

    def on_validation(self, variant: Variant, seed: int) -> Figures:
        return self._measured("validation", variant, seed, lambda model: self._robust(model, self.validation))

    def on_test(self, variant: Variant, seed: int) -> Figures:
        return self._measured("test", variant, seed, self._all_attacks)

    def trained(self, variant: Variant, seed: int) -> Figures:
        def train() -> Figures:
            # Processor time, unlike the clock's, hardly depends on what else the machine is doing.
            start = time.process_time()
            model = variant.train(self.data, self.epsilon, self.epochs, seed)
            seconds = time.process_time() - start
            model.classifier.save(self._place(variant, seed) / "classifier.keras")
            return {"CPU seconds": seconds, "Attack steps": float(model.guard.steps)}

        return self._kept("training", variant, seed, train)

    def _measured(
        self, name: str, variant: Variant, seed: int, measure: Callable[[Path], Figures]
    ) -> Figures:
        cost, model = self.trained(variant, seed), self._place(variant, seed) / "classifier.keras"
        return self._kept(name, variant, seed, functools.partial(measure, model)) | cost

    def _kept(self, name: str, variant: Variant, seed: int, work: Callable[[], Figures]) -> Figures:
        path = self._place(variant, seed) / f"{name}.json"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            figures = work()
            documents.write(path, "ablation run", figures)
            keras.utils.clear_session()
            shown = ", ".join(f"{column} {value:.2f}" for column, value in figures.items())
            print(f"{variant.label}, seed {seed}, {name}: {shown}", flush=True)
        return documents.read(path, "ablation run")

    def _place(self, variant: Variant, seed: int) -> Path:
        return self.folder / variant.folder_name(self.validation[0]) / f"seed-{seed}"

    def _robust(self, model: Path, examples: tuple[np.ndarray, np.ndarray], **options: Any) -> Figures:
        result = swat_tf.evaluate(model, *examples, epsilon=self.epsilon, attacks="quick", **options)
        return {
            "Clean": 100 * result.clean_accuracy,
            "Robust": 100 * result.robust_accuracy,
            "Warnings": len(result.warnings),
        }

    def _all_attacks(self, model: Path) -> Figures:
        budgets = [multiple * self.epsilon for multiple in CURVE_MULTIPLES]
        curve = swat_tf.accuracy_curve(
            model, *self.test, epsilons=budgets, attacks=[PGD(20)], max_examples=CURVE_EXAMPLES
        )
        l2 = swat_tf.evaluate(
            model,
            *self.test,
            epsilon=self.l2_epsilon,
            norm="l2",
            attacks="quick",
            max_examples=L2_EXAMPLES,
        )
        ead = EAD(100, search_steps=6, constant=0.1)
        distortion = swat_tf.minimal_distortion(model, *self.test, attack=ead, max_examples=EAD_EXAMPLES)
        return self._robust(model, self.test, max_examples=TEST_EXAMPLES) | {
            "AUAC": 100 * curve.auac,
            "Robust in L2": 100 * l2.robust_accuracy,
            "EAD's L1": distortion.l1,
            "EAD's success": 100 * distortion.success_rate,
        }
