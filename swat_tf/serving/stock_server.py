"""Edits a SavedModel so that it runs on TensorFlow Serving's CPU build, where XLA is off by default."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from swat_tf.serving.cpu_operations import Substitute, substitute
from swat_tf.tf_compat.exporting import drop_xla, stored_shapes
from swat_tf.tf_compat.runtime import load_into_session


def adapt(folder: Path, samples: Callable[[], dict[str, np.ndarray]]) -> None:
    """Where that can't be done, it warns and leaves the SavedModel as it was.

    Args:
        folder: The SavedModel.
        samples: Gives inputs by name, on which to try the signatures after an edit.
    """
    file = folder / "saved_model.pb"
    original = file.read_bytes()
    stored = SavedModel.FromString(original)
    library = stored.meta_graphs[0].graph_def.library
    # Keras 2 stores a cuDNN and a plain implementation of each recurrent layer, and the server picks one.
    kinds = {
        node.op for each in library.function if "api_implements" not in each.attr for node in each.node_def
    }
    if special := sorted(kind for kind in kinds if kind.startswith(("CudnnRNN", "Xla"))):
        _warn(f"It holds the operations {special}.")
        return
    for function in list(library.function):
        drop_xla(function)
        shapes = stored_shapes(function)
        for node in function.node_def:
            if found := substitute(node, shapes):
                _call_instead(node, found, library)
    if stored == SavedModel.FromString(original):
        return
    file.write_bytes(stored.SerializeToString(deterministic=True))
    try:
        _run_on_cpu(folder, samples())
    except tf.errors.OpError as error:
        file.write_bytes(original)
        _warn(f"Without them it fails: {getattr(error.__context__, 'message', error.message)[:300]}")
    else:
        (folder / "fingerprint.pb").unlink(missing_ok=True)  # It is optional, and describes the old graph.


def _call_instead(node: Any, replacement: Substitute, library: Any) -> None:
    body, specs = replacement
    traced = tf.function(lambda *inputs: body(*inputs), autograph=False).get_concrete_function(*specs)
    library.function.append(traced.function_def)
    node.op = "PartitionedCall"
    for name in [name for name in node.attr if not name.startswith("_")]:
        del node.attr[name]
    node.attr["f"].func.name = traced.function_def.signature.name
    node.attr["Tin"].list.type.extend(spec.dtype.as_datatype_enum for spec in specs)
    node.attr["Tout"].list.type.append(traced.outputs[0].dtype.as_datatype_enum)


def _run_on_cpu(folder: Path, samples: dict[str, np.ndarray]) -> None:
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0}, allow_soft_placement=True)
    with tf.compat.v1.Session(graph=tf.Graph(), config=config) as session:
        for signature in load_into_session(session, folder).signature_def.values():
            if signature.inputs and set(signature.inputs) <= set(samples):
                feeds = {info.name: samples[key] for key, info in signature.inputs.items()}
                session.run([info.name for info in signature.outputs.values()], feeds)


def _warn(cause: str) -> None:
    warnings.warn(
        "This export needs a GPU or XLA (`--xla_cpu_compilation_enabled`), so a stock TensorFlow Serving on "
        f"a CPU will refuse it. {cause}",
        stacklevel=4,
    )
