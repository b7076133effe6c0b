"""Data sets by name, and users' own files."""

from swat_tf.data.containers import Data, Split
from swat_tf.data.loading import load
from swat_tf.data.on_disk import ImagesOnDisk
from swat_tf.data.sampling import hold_out, subsample

__all__ = ["Data", "ImagesOnDisk", "Split", "hold_out", "load", "subsample"]
