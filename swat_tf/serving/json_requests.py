"""Reads the body of a REST request, in memory that is a small multiple of its size.

Parsed whole, an image would become a Python list for each pixel. So tensors stay text until their shape is
known, and their numbers are then parsed a piece at a time.
"""

import math
import re
from typing import Any

import msgspec
import numpy as np

from swat_tf.classifiers.served import json_tensors
from swat_tf.serving.repository import Servable
from swat_tf.storage import exports

type Text = bytes | bytearray | msgspec.Raw

_PIECE_BYTES = 2**16
_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b"[],"))
_MOST_AXES = 32


class _Binary(msgspec.Struct, forbid_unknown_fields=True):
    b64: bytes


def read(servable: Servable, body: Text) -> tuple[str, dict[str, np.ndarray], bool]:
    """The signature, its inputs, and whether they came in rows."""
    request = _members(body, dict[str, msgspec.Raw])
    if request is None:
        raise ValueError("The request must be a JSON object.")
    signature = _members(request.get("signature_name", b'""'), str)
    if signature is None:
        raise ValueError("'signature_name' must be a string.")
    signature = signature or exports.DEFAULT_SIGNATURE
    if not servable.has_signature(signature):
        raise ValueError(f'Serving signature name: "{signature}" not found in signature def')
    if "instances" in request and "inputs" in request:
        raise ValueError("A request has either 'inputs' or 'instances', not both.")
    if "instances" not in request and "inputs" not in request:
        raise ValueError("Missing 'inputs' or 'instances' key")
    types, in_rows = servable.input_types(signature), "instances" in request
    given = request["instances" if in_rows else "inputs"]
    columns = _as_columns(given) if in_rows else _by_name(given)
    if columns is None:
        if len(types) != 1:
            raise ValueError(f"The signature takes the inputs {sorted(types)}, so each needs its name.")
        columns = dict.fromkeys(types, given)
    if in_rows or set(types) - set(columns):  # The column format ignores other names.
        servable.input_types(signature, columns)
    inputs = {
        name: _tensor(name, bytes(columns[name]), np.dtype(dtype.as_numpy_dtype))
        for name, dtype in types.items()
    }
    return signature, inputs, in_rows


def _members(text: Text, kind: Any) -> Any:
    """The top level of some JSON, or None if it is of another kind."""
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.ValidationError:
        return None
    except (ValueError, RecursionError) as error:
        hint = ". Inputs must be finite" if re.search(rb"NaN|Infinity", memoryview(text)) else ""
        raise ValueError(f"JSON Parse error: {error}{hint}") from None


def _by_name(text: Text) -> dict[str, Text] | None:
    named = _members(text, dict[str, msgspec.Raw])
    return None if named is None or list(named) == ["b64"] else named


def _as_columns(instances: Text) -> dict[str, Text] | None:
    """Rows that name their inputs, as the text of one list for each input. None for other rows."""
    start = re.match(rb"\[\s*([^]\s])", memoryview(instances))
    if not start:
        raise ValueError("'instances' must be a list with at least one item.")
    rows = _members(instances, list[msgspec.Raw]) if start[1] == b"{" else []
    if not rows or (first := _by_name(rows[0])) is None:
        return None
    columns = {name: bytearray() for name in first}
    for row in map(_by_name, rows):
        if row is None or row.keys() != columns.keys():
            raise ValueError("Every item of 'instances' must name the same inputs.")
        for name, column in columns.items():
            column += b","
            column += row[name]
    return {name: b"[" + column[1:] + b"]" for name, column in columns.items()}


def _tensor(name: str, text: bytes, dtype: np.dtype) -> np.ndarray:
    # msgspec decodes base64 several times as fast as Python does.
    if dtype.kind == "O" and (rows := _members(text, list[_Binary])):
        return np.array([row.b64 for row in rows], object)
    if dtype.kind == "O" or len(text) < _PIECE_BYTES:
        return json_tensors.decode(name, json_tensors.loads(text), dtype)
    shape = _shape(name, text.translate(None, _ALL_BUT_STRUCTURE))
    values, start, count = np.empty(math.prod(shape), dtype), 0, 0
    while start < len(text):
        comma = text.find(b",", start + _PIECE_BYTES)
        end = len(text) if comma < 0 else comma
        flat = json_tensors.loads(b"[%b]" % text[start:end].translate(None, b"[]"))
        values[count : count + len(flat)] = json_tensors.decode(name, flat, dtype)
        start, count = end + 1, count + len(flat)
    if count != len(values):
        raise ValueError(f"The lists of {name!r} have unequal lengths.")
    return values.reshape(shape)


def _shape(name: str, structure: bytes) -> list[int]:
    """The shape of nested lists, from their brackets and commas alone."""
    rank = min(len(structure) - len(structure.lstrip(b"[")), _MOST_AXES)
    shape, expected = list[int](), b""
    for depth in range(1, rank + 1):
        # The first list of each depth gives the length that all the others must have.
        inside = structure.find(b"]" * depth) + depth - (rank - depth + 1)
        shape.insert(0, inside // (len(expected) + 1))
        expected = b"[" + (expected + b",") * (shape[0] - 1) + expected + b"]"
    if structure != expected:
        raise ValueError(f"The lists of {name!r} have unequal lengths.")
    return shape
