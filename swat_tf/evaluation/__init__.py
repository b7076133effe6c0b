"""Measures robustness: the worst case over attacks, curves, minimal distortion and certificates."""

from swat_tf.evaluation.curve import accuracy_curve
from swat_tf.evaluation.distortion import minimal_distortion, sweep_constants
from swat_tf.evaluation.smoothing import certify
from swat_tf.evaluation.worst_case import evaluate

__all__ = ["accuracy_curve", "certify", "evaluate", "minimal_distortion", "sweep_constants"]
