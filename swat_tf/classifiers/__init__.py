"""One adapter that turns a live, exported or served model into logits and input gradients."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

import keras
import tensorflow as tf

from swat_tf.classifiers import deployed, exported
from swat_tf.classifiers.base import Classifier, QueryBudgetExceeded
from swat_tf.classifiers.functions import FunctionClassifier
from swat_tf.classifiers.live import LiveClassifier
from swat_tf.classifiers.served import client
from swat_tf.classifiers.served.connection import ServingError
from swat_tf.pretrained import hub
from swat_tf.pretrained.preprocessing import Preprocessing
from swat_tf.storage import exports
from swat_tf.storage.atomic import Location
from swat_tf.storage.exports import Metadata

__all__ = ["Classifier", "LoadOptions", "QueryBudgetExceeded", "ServingError", "load"]

_ANY_MODEL = ("output", "probabilities", "preprocessing")
_SAVED_MODEL = (*_ANY_MODEL, "signature", "version")


class LoadOptions(TypedDict, total=False):
    """How to open a model. None means the default.

    Attributes:
        output: Picks one of several outputs, by name or position.
        probabilities: Whether the scores are probabilities, which is otherwise found by trying the model.
        preprocessing: What the model expects to be done to images first, as for `with_preprocessing`. The
            examples are then pixels from 0 to 1. Not for a served model.
        jit_compile: Whether attacks run the model under XLA. By default they do on a GPU, if XLA can take it.
        signature, version: For a SavedModel or a served model. A `.tflite` file has signatures too.

    The others are for a served model: see `ServedClassifier`.
    """

    output: str | int | None
    probabilities: bool | None
    preprocessing: Preprocessing | None
    jit_compile: bool | Literal["auto"] | None
    signature: str | None
    version: int | None
    headers: Mapping[str, str] | None
    query_budget: int | None
    request_size: int | None
    timeout: float | None
    retries: int | None
    parallel_requests: int | None
    ca_file: Location | None
    cert_file: Location | None
    key_file: Location | None
    allow_unencrypted: bool | None


def load(model: Any, **given: Unpack[LoadOptions]) -> Classifier:
    """Opens anything that can be attacked.

    Args:
        model: A Keras model, an `AdversarialModel`, a `.keras` file, a SavedModel (loaded, its folder, or a
            folder of versions), a `.tflite` or `.onnx` file, a pretrained preset, a function of tensors or of
            NumPy arrays, or the address of a served model.
        **given: See `LoadOptions`.
    """
    options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if unknown := sorted(options.keys() - LoadOptions.__optional_keys__):
        raise ValueError(f"`{unknown[0]}` doesn't apply here: this call has no such argument.")
    jit_compile = options.pop("jit_compile", None)
    classifier = _opened(model, options)
    if jit_compile is not None:
        classifier.jit_compile = None if jit_compile == "auto" else bool(jit_compile)
    return classifier


def _opened(model: Any, options: dict[str, Any]) -> Classifier:
    if isinstance(model, Classifier):
        _only(options, (), "a model that is already open")
        return model
    if isinstance(model, str | os.PathLike) and hub.is_preset(model):
        _only(options, ("output", "probabilities"), "a pretrained preset")
        return LiveClassifier(hub.task(model), preprocessing=hub.FROM_PIXELS, **options)
    if isinstance(model, str) and "://" in model:
        if "preprocessing" in options:
            raise ValueError("A served model takes no `preprocessing`. Give the examples as it takes them.")
        return client.ServedClassifier(model, **options)
    if isinstance(model, str | os.PathLike):
        path = Path(model).expanduser()
        if not path.exists():
            raise ValueError(f"There is no model at {path}.")
        if path.suffix.lower() in deployed.OPENERS:
            _only(options, (*_ANY_MODEL, "signature"), f"a {path.suffix} file")
            return deployed.DeployedClassifier(path, **options)
        if path.name == "saved_model.pb":
            path = path.parent
        if exports.is_saved_model(path) or (path.is_dir() and not (path / "config.json").exists()):
            _only(options, _SAVED_MODEL, "a SavedModel")
            return exported.open_folder(path, **options)
        model = _load_keras_file(path)
    if isinstance(getattr(model, "signatures", None), Mapping):
        _only(options, (*_ANY_MODEL, "signature"), "a loaded SavedModel")
        return exported.from_loaded(model, **options)
    _only(options, _ANY_MODEL, "a live model")
    if isinstance(getattr(model, "metadata", None), Metadata):
        return LiveClassifier(model.classifier, model.metadata, **options)
    inputs = getattr(model, "inputs", None) if hasattr(model, "layers") else None
    if inputs and len(inputs) == 1 and inputs[0].dtype == tf.uint8 and not isinstance(model, keras.Model):
        # A Keras 2 model, whose input can be made real only in its graph.
        model = tf.function(model, input_signature=[tf.TensorSpec(inputs[0].shape, tf.uint8)])
    if isinstance(model, tf.types.experimental.PolymorphicFunction) and model.input_signature:
        return exported.ExportedClassifier(model.get_concrete_function(), owner=model, **options)
    if isinstance(model, tf.types.experimental.ConcreteFunction):
        return exported.ExportedClassifier(model, **options)
    if not callable(model):
        raise ValueError(f"Expected a model, a path or an address. Received a {type(model).__name__}.")
    is_tensorflow = isinstance(model, keras.Layer | tf.Module | tf.types.experimental.PolymorphicFunction)
    return (LiveClassifier if is_tensorflow else FunctionClassifier)(model, **options)


def _load_keras_file(path: Path) -> keras.Model:
    try:
        return keras.saving.load_model(path, compile=False, safe_mode=True)
    except (OSError, ValueError, TypeError, KeyError) as error:
        cause = str(error).strip().splitlines()[0][:300]
        raise ValueError(
            f"Can't open {path} as a Keras model: {cause} If it has layers of your own, import their module "
            "first (the commands take --import). If it is from Keras 2, load it in Python and pass the "
            "model, or export it."
        ) from error


def _only(options: dict[str, Any], allowed: tuple[str, ...], kind: str) -> None:
    if others := sorted(set(options) - set(allowed)):
        raise ValueError(f"The options {others} don't apply to {kind}, which takes {list(allowed)}.")
