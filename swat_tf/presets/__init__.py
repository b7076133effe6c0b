"""Named training recipes: the papers' settings for each of their data sets, and our default."""

from swat_tf.presets.augmentation import Augmentation, crop_and_flip
from swat_tf.presets.optimizers import CoupledSGD, FallingMuon, SteppedSGD, WarmCosineAdam, WarmCosineAdamW
from swat_tf.presets.recipe import Preset, Steps
from swat_tf.presets.table import NAMES, PRESETS, default, get

__all__ = [
    "NAMES",
    "PRESETS",
    "Augmentation",
    "CoupledSGD",
    "FallingMuon",
    "Preset",
    "SteppedSGD",
    "Steps",
    "WarmCosineAdam",
    "WarmCosineAdamW",
    "crop_and_flip",
    "default",
    "get",
]
