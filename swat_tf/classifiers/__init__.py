"""One adapter that turns a live, exported or served model into logits and input gradients."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import keras

from swat_tf.classifiers.base import Classifier, QueryBudgetExceeded
from swat_tf.classifiers.live import LiveClassifier
from swat_tf.formats.metadata import Metadata

__all__ = ["Classifier", "QueryBudgetExceeded", "load"]


def load(model: Any, **options: Any) -> Classifier:
    """Opens anything that can be attacked.

    Args:
        model: A Keras model, an `AdversarialModel`, a `.keras` file or a TensorFlow callable.
        **options: `output` picks one of several outputs. `probabilities` says whether the scores are
            probabilities, which is otherwise found by trying the model.
    """
    if isinstance(model, Classifier):
        return model
    if isinstance(model, str | os.PathLike):
        path = Path(model)
        if not path.exists():
            raise ValueError(f"There is no model at {path}.")
        model = keras.saving.load_model(path, compile=False)
    if isinstance(getattr(model, "metadata", None), Metadata):
        return LiveClassifier(model.classifier, model.metadata, **options)
    if not callable(model):
        raise ValueError(f"Expected a model, a path or an address. Received a {type(model).__name__}.")
    return LiveClassifier(model, **options)
