"""`AdversarialModel` and its one training step."""

from swat_tf.training.faults import TrainingDiverged
from swat_tf.training.guard import CollapseWarning
from swat_tf.training.model import AdversarialModel

__all__ = ["AdversarialModel", "CollapseWarning", "TrainingDiverged"]
