"""The REST API's predict call, in its row (`instances`) and column (`inputs`) formats."""

from typing import Any

import numpy as np

from swat_tf.formats import exports, json_tensors
from swat_tf.serving.repository import Refusal, Servable


def answer(servable: Servable, body: bytes | bytearray) -> bytes:
    try:
        with json_tensors.without_garbage_collection():
            signature, inputs, in_rows = _read(servable, json_tensors.loads(body))
    except ValueError as error:
        raise Refusal(str(error)) from None
    outputs = servable.predict(signature, inputs)
    encoded = {name: json_tensors.encode(name, array) for name, array in outputs.items()}
    alone = next(iter(encoded.values())) if len(encoded) == 1 else None
    if not in_rows:
        return json_tensors.dumps({"outputs": encoded if alone is None else alone})
    if len({array.shape[:1] for array in outputs.values()}) != 1 or any(
        a.ndim == 0 for a in outputs.values()
    ):
        raise Refusal("The outputs don't share a batch size, so they have no rows. Use the 'inputs' format.")
    if alone is None:
        alone = [dict(zip(encoded, row, strict=True)) for row in zip(*encoded.values(), strict=True)]
    return json_tensors.dumps({"predictions": alone})


def _read(servable: Servable, request: Any) -> tuple[str, dict[str, np.ndarray], bool]:
    """The signature, its inputs, and whether they came in rows."""
    if not isinstance(request, dict):
        raise ValueError("The request must be a JSON object.")
    signature = request.get("signature_name", "")
    if not isinstance(signature, str):
        raise ValueError("'signature_name' must be a string.")
    signature = signature or exports.DEFAULT_SIGNATURE
    if not servable.has_signature(signature):
        raise ValueError(f'Serving signature name: "{signature}" not found in signature def')
    if "instances" in request and "inputs" in request:
        raise ValueError("A request has either 'inputs' or 'instances', not both.")
    if "instances" not in request and "inputs" not in request:
        raise ValueError("Missing 'inputs' or 'instances' key")
    types = servable.input_types(signature)
    columns = request["inputs"] if "inputs" in request else _as_columns(request["instances"])
    if not _is_named(columns):
        if len(types) != 1:
            raise ValueError(f"The signature takes the inputs {sorted(types)}, so each needs its name.")
        columns = dict.fromkeys(types, columns)
    if "instances" in request or set(types) - set(columns):  # The column format ignores other names.
        servable.input_types(signature, columns)
    inputs = {
        name: json_tensors.decode(name, columns[name], np.dtype(dtype.as_numpy_dtype))
        for name, dtype in types.items()
    }
    return signature, inputs, "instances" in request


def _as_columns(instances: Any) -> Any:
    if not isinstance(instances, list) or not instances:
        raise ValueError("'instances' must be a list with at least one item.")
    if not _is_named(instances[0]):
        return instances
    if not all(_is_named(row) and row.keys() == instances[0].keys() for row in instances):
        raise ValueError("Every item of 'instances' must name the same inputs.")
    return {name: [row[name] for row in instances] for name in instances[0]}


def _is_named(value: Any) -> bool:
    return isinstance(value, dict) and not json_tensors.is_binary(value)
