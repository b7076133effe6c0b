"""Pretrained image classifiers, as Keras models that take pixels from 0 to 1."""

from swat_tf.pretrained.freezing import freeze
from swat_tf.pretrained.hub import load
from swat_tf.pretrained.preprocessing import with_preprocessing

__all__ = ["freeze", "load", "with_preprocessing"]
