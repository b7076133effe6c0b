"""Short digests that tell whether weights, data or a network have changed."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np


def of_arrays(arrays: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for value in arrays:
        array = np.ascontiguousarray(value)
        if array.dtype.kind in "OT":
            array = np.array(array.tolist(), "U")
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(array.reshape(-1).view("uint8").data)
    return digest.hexdigest()[:32]


def of_network(model: Any) -> str:
    """A digest of a Keras model's layers, their settings and its weights' shapes, whatever their names."""
    shapes = [tuple(weight.shape) for weight in getattr(model, "weights", [])]  # An optimizer has none.
    return hashlib.sha256(repr((_without_names(model), shapes)).encode()).hexdigest()[:32]


def _without_names(value: Any) -> Any:
    if hasattr(value, "layers"):
        return [type(value).__name__, [_without_names(layer) for layer in value.layers]]
    if hasattr(value, "get_config"):
        try:
            return [type(value).__name__, _without_names(value.get_config())]
        except (NotImplementedError, TypeError):
            return type(value).__name__
    if isinstance(value, dict):
        per_run = ("name", "shared_object_id", "seed")
        return {key: _without_names(item) for key, item in value.items() if key not in per_run}
    if isinstance(value, list | tuple):
        return [_without_names(item) for item in value]
    return value if isinstance(value, str | int | float | None) else type(value).__name__
