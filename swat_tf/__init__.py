"""Make a Keras classifier robust to adversarial examples, and measure how robust it is."""

import keras

if keras.backend.backend() != "tensorflow":
    raise ImportError(
        f"swat-tf needs Keras's TensorFlow back end, and Keras is set to {keras.backend.backend()}. Set "
        "KERAS_BACKEND=tensorflow before Keras is imported. A .keras file from any back end opens that way."
    )

from swat_tf import (
    attacks,
    classifiers,
    data,
    distances,
    evaluation,
    layers,
    methods,
    networks,
    optimizers,
    presets,
    pretrained,
    report,
    results,
    serving,
    tuning,
)
from swat_tf.core.budgets import AnyCategory, Change
from swat_tf.evaluation import accuracy_curve, certify, evaluate, minimal_distortion
from swat_tf.experiments.comparing import compare
from swat_tf.results import auac
from swat_tf.serving import export
from swat_tf.training import AdversarialModel, CollapseWarning, TrainingDiverged
from swat_tf.tuning import tune

__all__ = [
    "AdversarialModel",
    "AnyCategory",
    "Change",
    "CollapseWarning",
    "TrainingDiverged",
    "accuracy_curve",
    "attacks",
    "auac",
    "certify",
    "classifiers",
    "compare",
    "data",
    "distances",
    "evaluate",
    "evaluation",
    "export",
    "layers",
    "methods",
    "minimal_distortion",
    "networks",
    "optimizers",
    "presets",
    "pretrained",
    "report",
    "results",
    "serving",
    "tune",
    "tuning",
]
