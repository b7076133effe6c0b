"""Opens a saved result of any kind."""

import os
from pathlib import Path
from typing import Any

import orjson

from swat_tf.results import comparison, search
from swat_tf.results.base import Result


def load(path: str | os.PathLike[str]) -> Any:
    """Opens any saved result: of an evaluation or its kin, a search, or a comparison."""
    kinds: dict[str, Any] = {search.KIND: search.SearchResult, comparison.KIND: comparison.Comparison}
    kinds |= {cls.kind: cls for cls in Result.__subclasses__()}
    try:
        kind = kinds[orjson.loads(Path(path).expanduser().read_bytes())["format"]]
    except orjson.JSONDecodeError, KeyError, TypeError:
        raise ValueError(f"{path} is not a swat-tf result.") from None
    return kind.load(path)
