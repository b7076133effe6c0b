"""Make a Keras classifier robust to adversarial examples, and measure how robust it is."""

import os

# TensorFlow reads this when it is imported. oneDNN's convolutions are much faster on a CPU.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

from swat_tf import attacks, data, distances, layers, methods, networks, presets, results
from swat_tf.evaluation import evaluate
from swat_tf.serving import export
from swat_tf.training import AdversarialModel, CollapseWarning, TrainingDiverged

__all__ = [
    "AdversarialModel",
    "CollapseWarning",
    "TrainingDiverged",
    "attacks",
    "data",
    "distances",
    "evaluate",
    "export",
    "layers",
    "methods",
    "networks",
    "presets",
    "results",
]
