"""Plain result objects. They print as tables, and save as JSON that holds no inputs, labels or paths."""

from typing import Any

from swat_tf.results.base import Result, interval
from swat_tf.results.certification import Certification
from swat_tf.results.comparison import Comparison
from swat_tf.results.curve import Curve, auac
from swat_tf.results.distortion import Distortion
from swat_tf.results.evaluation import Evaluation, Gallery
from swat_tf.results.trials import SearchResult
from swat_tf.results.trust import Gate, ResultWarning
from swat_tf.storage import documents
from swat_tf.storage.atomic import Location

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


def load(path: Location) -> Any:
    """Opens any saved result: of an evaluation or its kin, a search, or a comparison."""

    def parse(document: Any) -> Any:
        for kind in (Evaluation, Curve, Distortion, Certification, SearchResult, Comparison):
            if isinstance(document, dict) and document.get("format") == kind.kind:
                return kind.from_dict(document)
        raise ValueError("It is not a swat-tf result.")

    return documents.parse(path, parse)
