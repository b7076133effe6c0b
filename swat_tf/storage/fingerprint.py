"""Short digests that tell whether weights, data or a network have changed."""

import functools
import hashlib
import inspect
import types
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

# Python sets these by where a class is, or by what has been done with it.
_BOOKKEEPING = ("__module__", "__firstlineno__", "__slotnames__", "__annotations_cache__")
_ATTACK_CODE = (
    "attacks/*",
    "classifiers/**/*",
    "core/*",
    "evaluation/*",
    "experiments/measuring",
    "results/trust",
    "session",
    "shortcuts/*",
    "tf_compat/*",
    "tuning/hypermodel",
)


def of_arrays(arrays: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for value in arrays:
        if hasattr(value, "in_blocks"):  # It is too large to read at once, and gets the same digest.
            digest.update(f"{value.dtype}{value.shape}".encode())
            for block in value.in_blocks():
                digest.update(block.data)
            continue
        array = np.ascontiguousarray(value)
        if array.dtype.kind in "OT":
            array = np.array(array.tolist(), "U")
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(array.reshape(-1).view("uint8").data)
    return digest.hexdigest()[:32]


def of_config(model: Any) -> str:
    """A digest of the settings, wiring and weights' shapes of a Keras object, whatever its parts' names."""
    shapes = [tuple(weight.shape) for weight in getattr(model, "weights", [])]  # An optimizer has none.
    return hashlib.sha256(repr((_without_names(model), shapes)).encode()).hexdigest()[:32]


def of_own_code(objects: Iterable[Any]) -> str:
    """A suffix for a name, which changes with the classes that a user wrote. Empty if there are none."""
    classes = [base for each in objects if hasattr(each, "get_config") for base in _own_classes(type(each))]
    code = [
        (name, _member(item))
        for cls in classes
        for name, item in vars(cls).items()
        if name not in _BOOKKEEPING
    ]
    return f"-{hashlib.sha256(repr(code).encode()).hexdigest()[:12]}" if code else ""


@functools.cache
def of_attacks() -> str:
    """Of the code that decides what attacks find and score. Work is replayed only by the code that did it."""
    package = Path(__file__).parents[1]
    files = sorted(file for part in _ATTACK_CODE for file in package.glob(f"{part}.py"))
    return of_arrays(file.read_text("utf-8") for file in files)


def _without_names(value: Any) -> Any:
    if hasattr(value, "layers") and not isinstance(value, type):
        parts = [_without_names(part) for part in getattr(value, "operations", value.layers)]
        return [type(value).__name__, parts, *_wiring(value), *_own_code(type(value))]
    if hasattr(value, "get_config"):
        return [type(value).__name__, _without_names(_settings(value)), *_own_code(type(value))]
    if isinstance(value, dict):
        per_run = ("name", "shared_object_id", "seed")
        return {key: _without_names(item) for key, item in value.items() if key not in per_run}
    if isinstance(value, list | tuple):
        return [_without_names(item) for item in value]
    return value if isinstance(value, str | int | float | None) else type(value).__name__


def _settings(value: Any) -> dict[str, Any]:
    try:
        return value.get_config()
    except NotImplementedError, TypeError:  # One argument can't be saved. The others still count.
        return {k: v for k, v in vars(value).items() if k[0] != "_" and type(v) in (int, float, str)}


def _wiring(model: Any) -> list[Any]:
    """What each operation of a Functional model is applied to, with positions in place of names."""
    entries = _settings(model).get("layers", []) if hasattr(model, "operations") else []
    positions = {entry.get("name"): position for position, entry in enumerate(entries)}

    def numbered(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: numbered(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [numbered(item) for item in value]
        return positions.get(value, value) if isinstance(value, str) else value

    return [_without_names(numbered(entry["inbound_nodes"])) for entry in entries if "inbound_nodes" in entry]


def _own_classes(cls: type) -> list[type]:
    libraries = ("keras", "keras_hub", "tf_keras", "tensorflow", "swat_tf", "builtins", "abc")
    return [base for base in cls.__mro__ if base.__module__.partition(".")[0] not in libraries]


def _member(item: Any) -> Any:
    """Also looks inside properties, static methods and class methods."""
    inner = inspect.unwrap(item.fget if isinstance(item, property) else item)  # type: ignore[arg-type]
    return _code(inner.__code__) if inspect.isfunction(inner) else _without_names(item)


def _own_code(cls: type) -> list[Any]:
    """The methods and public attributes that a user wrote."""
    return [
        (name, _code(inspect.unwrap(item).__code__) if inspect.isfunction(item) else _without_names(item))
        for base in _own_classes(cls)
        for name, item in vars(base).items()
        if inspect.isfunction(item) or name[0] != "_"
    ]


def _code(value: Any) -> Any:
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_names, [_code(constant) for constant in value.co_consts]
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value
