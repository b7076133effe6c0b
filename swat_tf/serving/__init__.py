"""Exports for TensorFlow Serving, and a local server that stands in for it."""

from swat_tf.serving.exporting import export

__all__ = ["export"]
