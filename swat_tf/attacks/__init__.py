"""Attacks. Each takes its settings when made, and the model, data and epsilon when run."""

from swat_tf.attacks.apgd import APGD
from swat_tf.attacks.base import Attack
from swat_tf.attacks.carlini_wagner import CarliniWagner
from swat_tf.attacks.deepfool import DeepFool
from swat_tf.attacks.descent import FGSM, PGD
from swat_tf.attacks.ead import EAD
from swat_tf.attacks.fab import FAB
from swat_tf.attacks.finite_differences import FiniteDifferences
from swat_tf.attacks.shrinking import ShrinkingPGD
from swat_tf.attacks.square import Square
from swat_tf.core.task import Task

__all__ = [
    "APGD",
    "EAD",
    "FAB",
    "FGSM",
    "PGD",
    "Attack",
    "CarliniWagner",
    "DeepFool",
    "FiniteDifferences",
    "ShrinkingPGD",
    "Square",
    "Task",
]
