"""Plain result objects. They print as tables, and save as JSON that holds no inputs or paths."""

from swat_tf.results.base import Result, interval
from swat_tf.results.certification import Certification
from swat_tf.results.comparison import Comparison
from swat_tf.results.curve import Curve, auac
from swat_tf.results.distortion import Distortion
from swat_tf.results.evaluation import Evaluation, Gallery
from swat_tf.results.loading import load
from swat_tf.results.search import SearchResult
from swat_tf.results.trust import Gate, ResultWarning

__all__ = [
    "Certification",
    "Comparison",
    "Curve",
    "Distortion",
    "Evaluation",
    "Gallery",
    "Gate",
    "Result",
    "ResultWarning",
    "SearchResult",
    "auac",
    "interval",
    "load",
]
