"""Plain result objects. They print as tables, and save as JSON that holds no inputs or paths."""

from swat_tf.results.base import Result, ResultWarning, interval, load
from swat_tf.results.evaluation import Evaluation, Gallery

__all__ = ["Evaluation", "Gallery", "Result", "ResultWarning", "interval", "load"]
