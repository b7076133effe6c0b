"""Data sets by name, and users' own files, as NumPy arrays."""

from swat_tf.data.containers import Data, Split
from swat_tf.data.loading import load
from swat_tf.data.sampling import hold_out, subsample

__all__ = ["Data", "Split", "hold_out", "load", "subsample"]
