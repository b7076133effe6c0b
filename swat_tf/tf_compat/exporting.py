"""What an export needs from inside Keras and TensorFlow: graphs for a CPU, and the shapes in a stored one."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import keras
import tensorflow as tf
from keras.src.backend.tensorflow import rnn
from keras.src.backend.tensorflow.ops import nn
from tensorflow.python.framework import op_def_registry

_PATCHING = threading.RLock()


@contextlib.contextmanager
def gpus_hidden_from_keras(model: Any) -> Iterator[None]:
    """Keras picks cuDNN and channels-first kernels when it sees a GPU, whichever device will run them."""
    layers = model._flatten_layers() if isinstance(model, keras.Layer) else []
    with _PATCHING, contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(rnn, "_is_gpu_available", lambda: False))
        patches.enter_context(mock.patch.object(nn, "_cpu_only", lambda: True))
        for layer in layers:
            if getattr(layer, "use_cudnn", None) is True:
                patches.enter_context(mock.patch.object(layer, "use_cudnn", False))
        yield


def drop_xla(function: Any) -> None:
    """Makes a `FunctionDef`, and the calls in it, ordinary ones."""
    for attributes in (function.attr, *(node.attr for node in function.node_def)):
        if "_XlaMustCompile" in attributes and attributes["_XlaMustCompile"].b:
            del attributes["_XlaMustCompile"]
            attributes.pop("_noinline", None)


def stored_shapes(function: Any) -> dict[str, tf.TensorShape]:
    """The shapes that a `FunctionDef` records, by the names under which its nodes read the tensors."""

    def listed(attributes: Any, key: str) -> list[tf.TensorShape]:
        return list(map(tf.TensorShape, attributes[key].list.shape)) if key in attributes else []

    arguments = [argument.name for argument in function.signature.input_arg]
    shapes = dict(zip(arguments, listed(function.attr, "_input_shapes"), strict=False))
    for node in function.node_def:
        names = [each.name for each in getattr(op_def_registry.get(node.op), "output_arg", ())]
        for place, shape in enumerate(listed(node.attr, "_output_shapes")):
            if len(names) == 1:  # One tensor, or one list of them.
                shapes[f"{node.name}:{names[0]}:{place}"] = shape
            elif place < len(names):
                shapes[f"{node.name}:{names[place]}:0"] = shape
    return shapes
