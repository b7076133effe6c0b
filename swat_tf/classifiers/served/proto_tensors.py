"""Tensors in the messages of TensorFlow Serving's gRPC API, with few copies."""

import math
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto

_FLOAT = tf.float32.as_datatype_enum
# On the wire, packed `float_val` and `tensor_content` differ only in their first byte, the field's tag.
_FLOAT_VAL_TAG = bytes([TensorProto.FLOAT_VAL_FIELD_NUMBER << 3 | 2])

# Metadata with which our client tells our server that it reads `tensor_content`, which takes fewer copies.
READS_CONTENT = ("swat-tf-reads", "tensor-content")
# A batch then goes in one HTTP/2 frame, not in hundreds.
LARGE_FRAMES = ("grpc.http2.max_frame_size", 2**22)


def write_content(proto: Any, array: np.ndarray) -> None:
    """Fills `proto` in the compact form that requests use."""
    if array.dtype.kind in "OS":
        proto.CopyFrom(tf.make_tensor_proto(array))
        return
    _write_header(proto, array)
    proto.tensor_content = array.tobytes()


def write_values(proto: Any, array: np.ndarray) -> None:
    """Fills `proto` as TensorFlow Serving replies: in `float_val`, `int_val` and so on."""
    _write_header(proto, array)
    if array.dtype != np.float32:
        values = array.view("uint16") if _value_field(proto) == "half_val" else array
        getattr(proto, _value_field(proto)).extend(values.reshape(-1).tolist())
    elif array.size:
        content = TensorProto(tensor_content=array.tobytes()).SerializeToString()
        proto.MergeFromString(_FLOAT_VAL_TAG + memoryview(content)[1:])


def read(proto: Any, *, fill_up_to: int = 0) -> np.ndarray:
    """The array in `proto`.

    A message may list fewer values than its shape needs, and the last one then fills the rest. That is
    refused for a tensor of more than `fill_up_to` bytes.
    """
    shape = [dim.size for dim in proto.tensor_shape.dim]
    if min(shape, default=0) < 0:
        raise ValueError(f"A tensor has the invalid shape {shape}.")
    dtype, size = np.dtype(tf.as_dtype(proto.dtype).as_numpy_dtype), math.prod(shape)
    content = proto.tensor_content
    count = len(content) / dtype.itemsize if content else len(getattr(proto, _value_field(proto)))
    if count != size and (content or count > size or size * dtype.itemsize > fill_up_to):
        raise ValueError(f"A tensor of shape {shape} came with {count:.0f} values.")
    if content:
        return np.frombuffer(content, dtype).reshape(shape)
    if proto.dtype != _FLOAT or count != size or not size:
        return tf.make_ndarray(proto)
    alone = TensorProto()
    alone.CopyFrom(proto)
    alone.DiscardUnknownFields()
    for field, _ in proto.ListFields():
        if field.name != "float_val":
            alone.ClearField(field.name)
    packed = alone.SerializeToString()
    return np.frombuffer(packed, "<f4", offset=len(packed) - 4 * size).reshape(shape)


def _write_header(proto: Any, array: np.ndarray) -> None:
    proto.dtype = tf.as_dtype(array.dtype).as_datatype_enum
    proto.tensor_shape.CopyFrom(tf.TensorShape(array.shape).as_proto())


def _value_field(proto: Any) -> str:
    name = tf.as_dtype(proto.dtype).name
    if name in ("int64", "uint32", "uint64", "bool", "string"):
        return f"{name}_val"
    floats = {"float16": "half_val", "bfloat16": "half_val", "float32": "float_val", "float64": "double_val"}
    return floats.get(name, "int_val")
