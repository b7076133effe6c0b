"""The versions of one model on disk, loaded when asked for, and the checks on a request to one."""

import copy
import functools
import threading
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import get_model_metadata_pb2, get_model_status_pb2

from swat_tf.storage import exports
from swat_tf.tf_compat.runtime import load_into_session

_VERSIONS_IN_MEMORY = 4
# A network's activations take hundreds of times the memory of its inputs, so it gets this much at a time.
_SLICE_BYTES = 2**18
_MOST_RECORDS = 256


class Refusal(Exception):
    """A request that can't be answered. `code` is the name of a gRPC status."""

    def __init__(self, message: str, code: str = "INVALID_ARGUMENT") -> None:
        super().__init__(message[:1000])
        self.code = code


class Servable:
    """One loaded version. It runs in a session, as in TensorFlow Serving."""

    def __init__(self, version: int, path: Path) -> None:
        self.version = version
        # In the request's own thread: a client in this process may be holding TensorFlow's shared ones.
        config = tf.compat.v1.ConfigProto(inter_op_parallelism_threads=-1, allow_soft_placement=True)
        config.gpu_options.allow_growth = True
        self._session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
        try:
            stored = load_into_session(self._session, path)
        except (OSError, RuntimeError, tf.errors.OpError) as error:
            raise ValueError(f"Can't load the SavedModel in {path}: {error}") from error
        self.signatures = {name: copy.deepcopy(each) for name, each in stored.signature_def.items()}

    def has_signature(self, name: str) -> bool:
        return name in self.signatures and not name.startswith("__")

    def input_types(self, signature: str, sent: Collection[str] | None = None) -> dict[str, tf.DType]:
        """The signature's inputs, which must be those in `sent`."""
        types = {name: tf.as_dtype(info.dtype) for name, info in self.signatures[signature].inputs.items()}
        if sent is not None and set(sent) != set(types):
            raise Refusal(
                f"The signature {signature!r} takes the inputs {sorted(types)}, not {sorted(sent)}."
            )
        return types

    def predict(self, signature: str, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        definition = self.signatures[signature]
        for name, array in inputs.items():
            declared = tf.TensorShape(definition.inputs[name].tensor_shape)
            if not declared.is_compatible_with(array.shape):
                raise Refusal(f"The input {name!r} must have shape {declared}, not {array.shape}.")
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                raise Refusal(f"The input {name!r} holds NaN or an infinity. Inputs must be finite.")
            if signature == exports.METADATA_SIGNATURE and array.size > _MOST_RECORDS:
                raise Refusal(f"Each row gets the whole record, so ask for at most {_MOST_RECORDS}.")
        count, step = _slicing(definition, inputs)
        if count <= step:
            return self._run(definition, inputs)
        parts = []
        for start in range(0, count, step):
            part = self._run(
                definition, {name: array[start : start + step] for name, array in inputs.items()}
            )
            if any(len(array) != min(step, count - start) for array in part.values()):
                return self._run(definition, inputs)  # Its first axis is not one of examples after all.
            parts.append(part)
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _run(self, definition: Any, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        feeds = {definition.inputs[name].name: array for name, array in inputs.items()}
        try:
            outputs = self._session.run({name: info.name for name, info in definition.outputs.items()}, feeds)
        except tf.errors.OpError as error:
            # Python's part of the message is a traceback through this machine's files.
            cause = getattr(error.__context__, "message", type(error).__name__)
            code = "INVALID_ARGUMENT" if isinstance(error, tf.errors.InvalidArgumentError) else "INTERNAL"
            raise Refusal(cause, code) from None
        return {
            name: np.asarray(value, object if isinstance(value, bytes) else None)
            for name, value in outputs.items()
        }


def _slicing(definition: Any, inputs: dict[str, np.ndarray]) -> tuple[int, int]:
    """How many examples there are, and how many to run at once. Without a batch axis, there is one."""
    shapes = [info.tensor_shape for info in (*definition.inputs.values(), *definition.outputs.values())]
    is_open = all(shape.dim and shape.dim[0].size == -1 for shape in shapes)
    if not is_open or len(counts := {len(array) for array in inputs.values()}) != 1:
        return 1, 1
    size = sum(sum(map(len, it.flat)) if it.dtype.kind == "O" else it.nbytes for it in inputs.values())
    count = counts.pop()
    return count, max(1, count * _SLICE_BYTES // max(size, 1))


class Repository:
    """A folder of versions, or one SavedModel. A version that appears later is served too."""

    def __init__(self, folder: Path, name: str | None = None) -> None:
        self._folder = folder = folder.expanduser().absolute()
        if not folder.is_dir() or not self.versions():
            raise ValueError(f"{folder} holds no SavedModel. Give a folder that an export wrote.")
        own = folder.resolve() if folder.name == ".." else folder
        is_version = exports.is_saved_model(own) and exports.version_of(own) is not None
        self.name = name or (own.parent if is_version else own).name
        if not self.name or {"/", ":"} & set(self.name):
            raise ValueError(f"A model's name can't be empty or hold '/' or ':', as {self.name!r} does.")
        self._loading = threading.Lock()
        self._load = functools.lru_cache(_VERSIONS_IN_MEMORY)(
            lambda version, path, _: Servable(version, path)
        )
        self._open(max(self.versions()))

    def versions(self) -> dict[int, Path]:
        if exports.is_saved_model(self._folder):
            version = exports.version_of(self._folder)
            return {1 if version is None else version: self._folder}
        return exports.versions(self._folder) if self._folder.is_dir() else {}

    def status(self, name: str, version: int | None, label: str | None = None) -> list[int]:
        """The available versions that a request names, newest first."""
        self._refuse_label(label)
        found = sorted(self.versions(), reverse=True) if name == self.name else []
        if not found:
            raise Refusal(f"Could not find any versions of model {name}", "NOT_FOUND")
        if version is not None and version not in found:
            raise Refusal(f"Could not find version {version} of model {name}", "NOT_FOUND")
        return found if version is None else [version]

    def get(self, name: str, version: int | None, label: str | None = None) -> Servable:
        self._refuse_label(label)
        found = self.versions() if name == self.name else {}
        if not found or (version is not None and version not in found):
            wanted = f"Latest({name})" if version is None else f"Specific({name}, {version})"
            raise Refusal(f"Servable not found for request: {wanted}", "NOT_FOUND")
        version = max(found) if version is None else version
        try:
            return self._open(version, found[version])
        except ValueError, OSError:
            raise Refusal(f"Version {version} of {name} can't be loaded.", "UNAVAILABLE") from None

    def _open(self, version: int, path: Path | None = None) -> Servable:
        path = path or self.versions()[version]
        # A version that is deleted and exported again has the same number, and a new time.
        written = (path / "saved_model.pb").stat().st_mtime_ns
        with self._loading:
            return self._load(version, path, written)

    def _refuse_label(self, label: str | None) -> None:
        if label:
            raise Refusal(f"Unrecognized servable version label: {label}")


SIGNATURES = "signature_def"


def status_message(versions: Iterable[int]) -> Any:
    reply = get_model_status_pb2.GetModelStatusResponse()
    for version in versions:
        reply.model_version_status.add(version=version, state="AVAILABLE").status.SetInParent()
    return reply


def metadata_message(name: str, servable: Servable) -> Any:
    reply = get_model_metadata_pb2.GetModelMetadataResponse()
    reply.model_spec.name = name
    reply.model_spec.version.value = servable.version
    reply.metadata[SIGNATURES].Pack(get_model_metadata_pb2.SignatureDefMap(signature_def=servable.signatures))
    return reply
