"""Measures robustness: the worst case over attacks, curves, minimal distortion and certificates."""

from swat_tf.evaluation.worst_case import evaluate

__all__ = ["evaluate"]
