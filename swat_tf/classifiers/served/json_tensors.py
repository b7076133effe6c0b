"""Tensors in the JSON of TensorFlow Serving's REST API, which allows NaN and Infinity."""

import base64
import contextlib
import gc
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson

from swat_tf.storage import exports

_PYTHON_TYPES: dict[str, set[type]] = {"f": {float, int}, "i": {int}, "u": {int}, "b": {bool}}


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Images parse into a list per pixel, and collecting while those live takes most of the time."""
    was_on = gc.isenabled()
    if was_on:  # Else another thread may be about to turn it back on.
        gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def loads(text: bytes | bytearray) -> Any:
    try:
        with contextlib.suppress(orjson.JSONDecodeError):  # It refuses NaN and Infinity.
            return orjson.loads(text)
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"JSON Parse error: {error}") from None


def dumps(value: Any) -> bytes:
    """`value` may hold arrays from `encode`."""
    text = orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
    if re.search(rb"null[],}]", text):  # What orjson writes for NaN and the infinities.
        # Row by row, so that there is never a list for each pixel.
        return json.dumps(value, default=lambda it: list(it) if it.ndim > 1 else it.tolist()).encode()
    return text


def encode(name: str, array: np.ndarray) -> Any:
    if array.dtype.kind in "OS":
        binary = name.endswith(exports.BYTES)
        texts = [
            {"b64": base64.b64encode(b).decode()} if binary else b.decode(errors="replace")
            for b in array.flat
        ]
        return np.array(texts, object).reshape(array.shape).tolist()
    if array.dtype.kind not in "iub" and array.itemsize < 4:
        array = array.astype("float32")
    return np.ascontiguousarray(array) if array.ndim else array.item()


def decode(name: str, value: Any, dtype: np.dtype) -> np.ndarray:
    """Nested lists as an array. Unlike NumPy, this refuses null, and text where a number belongs."""
    flat, shape = [value], []
    while (found := set(map(type, flat))) == {list} and len(lengths := set(map(len, flat))) == 1:
        shape.append(lengths.pop())
        flat = list(itertools.chain.from_iterable(flat))
    if list in found:
        raise ValueError(f"The lists of {name!r} have unequal lengths.")
    if dtype.kind == "O":
        return np.array([_as_bytes(name, item) for item in flat], object).reshape(shape)
    if wrong := found - _PYTHON_TYPES.get(dtype.kind, _PYTHON_TYPES["f"]):
        raise ValueError(f"{name!r} must hold {dtype} values, but holds a {wrong.pop().__name__}.")
    try:
        with np.errstate(over="ignore"):  # A float that is too large becomes infinite.
            return np.array(flat, dtype).reshape(shape)
    except OverflowError:
        raise ValueError(f"{name!r} holds a number that doesn't fit {dtype}.") from None


def is_binary(value: Any) -> bool:
    return isinstance(value, dict) and list(value) == ["b64"] and isinstance(value["b64"], str)


def _as_bytes(name: str, item: Any) -> bytes:
    if isinstance(item, str):
        return item.encode()
    if not is_binary(item):
        raise ValueError(f"{name!r} must hold strings, but holds a {type(item).__name__}.")
    return base64.b64decode(item["b64"], validate=True)
