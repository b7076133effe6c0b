"""Attacks. Each takes its settings when made, and the model, data and epsilon when run."""

from swat_tf.attacks.base import Attack, Task
from swat_tf.attacks.descent import FGSM, PGD

__all__ = ["FGSM", "PGD", "Attack", "Task"]
