"""Attacks. Each takes its settings when made, and the model, data and epsilon when run."""

from swat_tf.attacks.apgd import APGD
from swat_tf.attacks.base import Attack
from swat_tf.attacks.descent import FGSM, PGD
from swat_tf.attacks.task import Task

__all__ = ["APGD", "FGSM", "PGD", "Attack", "Task"]
