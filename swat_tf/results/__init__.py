"""Plain result objects. They print as tables, and save as JSON that holds no inputs or paths."""

import os
from pathlib import Path
from typing import Any

import orjson

from swat_tf.results.base import Result, interval
from swat_tf.results.certification import Certification
from swat_tf.results.comparison import Comparison
from swat_tf.results.curve import Curve, auac
from swat_tf.results.distortion import Distortion
from swat_tf.results.evaluation import Evaluation, Gallery
from swat_tf.results.trials import SearchResult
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


def load(path: str | os.PathLike[str]) -> Any:
    """Opens any saved result: of an evaluation or its kin, a search, or a comparison."""
    classes: list[Any] = [SearchResult, Comparison, *Result.__subclasses__()]
    kinds = {cls.kind: cls for cls in classes}
    try:
        kind = kinds[orjson.loads(Path(path).expanduser().read_bytes())["format"]]
    except orjson.JSONDecodeError, KeyError, TypeError:
        raise ValueError(f"{path} is not a swat-tf result.") from None
    return kind.load(path)
