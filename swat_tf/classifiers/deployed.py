"""TensorFlow Lite and ONNX files, each in its official runtime."""

import hashlib
import importlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from swat_tf.classifiers import base
from swat_tf.classifiers.functions import FunctionClassifier
from swat_tf.classifiers.logits import pick_name
from swat_tf.data.packing import Packing
from swat_tf.storage import fingerprint

_CHANNELS = (1, 3)
# TensorFlow Lite gives a quantised softmax or sigmoid this scale.
_PROBABILITY_STEP = 1 / 256


class _Runtime(NamedTuple):
    """`run` takes a batch of `shape`, where None is any length, and gives the chosen output."""

    run: Callable[[np.ndarray], np.ndarray]
    shape: tuple[int | None, ...]
    input_range: tuple[float, float] | None
    gives_probabilities: bool | None = None


class DeployedClassifier(FunctionClassifier):
    """A file whose images may have their channels first. It takes them either way."""

    def __init__(
        self,
        path: Path,
        *,
        output: str | int | None = None,
        signature: str | None = None,
        probabilities: bool | None = None,
        **options: Any,
    ) -> None:
        self._runtime = OPENERS[path.suffix.lower()](path, output, signature)
        with path.open("rb") as file:
            self._identity = [hashlib.file_digest(file, "sha256").hexdigest(), str(output), str(signature)]
        self._twin: base.Classifier | None = None
        probabilities = self._runtime.gives_probabilities if probabilities is None else probabilities
        super().__init__(self._run, probabilities=probabilities, **options)
        shape = self._runtime.shape[1:]
        self.inputs = {"input": tf.TensorSpec(self._runtime.shape)}
        self._moves_channels = len(shape) == 3 and shape[0] in _CHANNELS and shape[2] not in _CHANNELS
        self.input_shape = (*shape[1:], shape[0]) if self._moves_channels else shape

    def prepare(self, example_shape: tuple[int, ...], packing: Packing | None = None) -> None:
        if tf.TensorShape(self._runtime.shape[1:]).is_compatible_with(example_shape):
            self._moves_channels, self.input_shape = False, self._runtime.shape[1:]
        super().prepare(example_shape, packing)

    def take_record_of(self, twin: base.Classifier) -> None:
        self._twin, self.metadata = twin, twin.metadata
        if self.preprocessing is not None and twin.preprocessing is None and twin.metadata.threat is None:
            twin.use_preprocessing(self.preprocessing)

    def check_default_bounds(self) -> None:
        if self._twin:
            self._twin.check_default_bounds()
        lowest, highest = self._runtime.input_range or (0, 1)
        if (lowest < -0.25 or highest > 2) and self.preprocessing is None and self.metadata.threat is None:
            raise ValueError(
                f"The file takes inputs from {lowest:.3g} to {highest:.3g}, not from 0 to 1. Name its "
                "`preprocessing`, or give that range as `bounds` and epsilon in those units."
            )

    def fingerprint(self) -> str:
        return fingerprint.of_arrays([*self._identity, repr(self.preprocessing)])

    def _can_be_traced(self) -> bool:
        return False

    def _run(self, x: np.ndarray) -> np.ndarray:
        x = np.moveaxis(x, -1, 1) if self._moves_channels else x
        size = self._runtime.shape[0] or len(x)
        rows = np.minimum(np.arange(len(x) + -len(x) % size), len(x) - 1).reshape(-1, size)
        return np.concatenate([self._runtime.run(x[batch]) for batch in rows])[: len(x)]


def _open_tflite(path: Path, output: str | int | None, signature: str | None) -> _Runtime:
    litert = _imported("ai_edge_litert.interpreter", "tflite")
    try:
        interpreter = litert.Interpreter(model_path=str(path), num_threads=os.process_cpu_count())
        interpreter.allocate_tensors()
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"Can't open {path} as a TensorFlow Lite model: {error}") from error
    names = interpreter.get_signature_list()
    runner = (
        interpreter.get_signature_runner(base.pick_signature(names, signature, ours=False))
        if names or signature
        else _WithoutSignature(interpreter)
    )
    inputs, outputs = runner.get_input_details(), runner.get_output_details()
    types = ["float32" if each["quantization"][0] else each["dtype"] for each in inputs.values()]
    _check_input(list(inputs), types)
    ((name, given),), taken = inputs.items(), pick_name(sorted(outputs), output)
    (scale, zero), (output_scale, output_zero) = given["quantization"], outputs[taken]["quantization"]

    def run(x: np.ndarray) -> np.ndarray:
        scores = runner(**{name: _as_type(x / scale + zero if scale else x, given["dtype"])})[taken]
        return (scores.astype("float32") - output_zero) * output_scale if output_scale else scores

    # One batch size throughout, since each change of shape prepares the kernels anew.
    shape = (int(given["shape"][0]), *(None if n < 0 else n for n in given["shape_signature"][1:].tolist()))
    return _Runtime(
        run, shape, _range_of(given["dtype"], scale, zero), output_scale == _PROBABILITY_STEP or None
    )


class _WithoutSignature:
    """An older file, behind the methods of a signature's runner."""

    def __init__(self, interpreter: Any) -> None:
        self._interpreter = interpreter
        self._inputs, self._outputs = (
            {each["name"]: each for each in details}
            for details in (interpreter.get_input_details(), interpreter.get_output_details())
        )

    def get_input_details(self) -> dict[str, Any]:
        return self._inputs

    def get_output_details(self) -> dict[str, Any]:
        return self._outputs

    def __call__(self, **inputs: np.ndarray) -> dict[str, np.ndarray]:
        interpreter, ((name, x),) = self._interpreter, inputs.items()
        interpreter.resize_tensor_input(self._inputs[name]["index"], x.shape)
        interpreter.allocate_tensors()
        interpreter.set_tensor(self._inputs[name]["index"], x)
        interpreter.invoke()
        return {name: interpreter.get_tensor(each["index"]) for name, each in self._outputs.items()}


def _open_onnx(path: Path, output: str | int | None, signature: str | None) -> _Runtime:
    if signature is not None:
        raise ValueError("An ONNX file has no `signature` to choose.")
    onnxruntime = _imported("onnxruntime", "onnx")
    settings = onnxruntime.SessionOptions()
    # Threads that wait by spinning would take the cores from the attack between two calls.
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        session = onnxruntime.InferenceSession(str(path), settings, providers=["CPUExecutionProvider"])
    except Exception as error:  # Its errors have no narrower base.
        raise ValueError(f"Can't open {path} as an ONNX model: {error}") from error
    inputs = session.get_inputs()
    types = [each.type.removeprefix("tensor(").removesuffix(")") for each in inputs]
    _check_input([each.name for each in inputs], types)
    name = pick_name([each.name for each in session.get_outputs()], output)
    dtype = tf.as_dtype(types[0]).as_numpy_dtype

    def run(x: np.ndarray) -> np.ndarray:
        (scores,) = session.run([name], {inputs[0].name: _as_type(x, dtype)})
        # scikit-learn's converter gives each row as a dictionary by class.
        return np.array([list(row.values()) for row in scores]) if isinstance(scores, list) else scores

    return _Runtime(
        run, tuple(size if isinstance(size, int) else None for size in inputs[0].shape), _range_of(dtype)
    )


OPENERS = {".tflite": _open_tflite, ".onnx": _open_onnx}


def _check_input(names: list[str], types: list[Any]) -> None:
    if len(names) > 1:
        raise ValueError(
            f"The file has {len(names)} inputs: {names}. A .tflite or .onnx file must have one. Pass a "
            "function of a dictionary that runs it."
        )
    base.check_input(names, types)


def _range_of(dtype: Any, scale: float = 0, zero: int = 0) -> tuple[float, float] | None:
    if not np.issubdtype(dtype, np.integer):
        return None
    return (np.iinfo(dtype).min - zero) * (scale or 1), (np.iinfo(dtype).max - zero) * (scale or 1)


def _as_type(x: np.ndarray, dtype: Any) -> np.ndarray:
    if np.issubdtype(dtype, np.integer):
        x = np.rint(x).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.ascontiguousarray(x, dtype)


def _imported(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise ImportError(f"A .{extra} file needs its runtime: pip install 'swat-tf[{extra}]'.") from None
